"""Stand in for Tune inside an attempt. Every private name of Ray's that this takes is used here alone."""

import filecmp
import inspect
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from tunekit.basics.errors import TunekitError
from tunekit.integrations.ray.private_names import lacking, replace, require
from tunekit.protocol.attempt import Explanation
from tunekit.standalone.imports import when_imported
from tunekit.training.session import Session

_BOOKKEEPING = ("trial_id", "should_checkpoint", "num_training_step_calls_per_iteration")
_INSTEAD_OF_RAY_TRAIN = "make the workers' loop the `trainable`, and set `ranks` to their number"


def install(session: Session) -> None:
    """Serve `ray.tune.report`, `get_checkpoint` and `get_context`, which all go through one variable."""
    stand_in = _TuneSession(session)

    def patch() -> None:
        replace("ray.train._internal.session", "_session", stand_in)
        # Ray's own `report` has dropped the older `tune.report(loss=...)`.
        sys.modules["ray.tune"].report = stand_in.report  # type: ignore[attr-defined]

    when_imported("ray.tune", patch)
    if not session.job.code.command:
        when_imported("ray", _forbid_a_second_ray)


def _forbid_a_second_ray() -> None:
    """Make `ray.init` fail with advice, unless the attempt runs in Ray already.

    The code's first use of Ray would otherwise start one, which knows nothing of the trial's reservation.
    """
    ray: Any = sys.modules["ray"]

    def init(*arguments: object, **keywords: object) -> None:
        if ray.is_initialized():
            return
        message = "the training code uses Ray itself; set `isolation: ray`, and reserve `resources.extra`"
        if "ray.train.torch" in sys.modules:
            message += f". For a TorchTrainer, {_INSTEAD_OF_RAY_TRAIN}"
        raise Explanation(needs_ray=True).on(TunekitError(message))

    ray.init = init


def construct(kind: Any, config: dict[str, Any], session: Session) -> Any:
    """Make a `Trainable` that knows its trial, and whose `logdir` is `trial.dir` rather than in the home folder."""
    from ray.tune import Trainable

    replace("ray.tune.trainable.trainable", "DEFAULT_STORAGE_PATH", str(session.link.folder.path))
    replace(Trainable, "logdir", property(lambda self: str(session.dir)))
    stand_in = _TuneSession(session)
    info = SimpleNamespace(
        trial_id=stand_in.trial_id, trial_name=stand_in.trial_name, trial_resources=stand_in.trial_resources
    )
    return kind(config={**config, require("ray.tune.result", "TRIAL_INFO"): info})


def set_iteration(trainable: Any, epoch: int) -> None:
    """Set a `Trainable`'s count of its iterations after a restore. Ray has no public way to do so."""
    replace(trainable, "_iteration", epoch)


def without_bookkeeping(result: Mapping[str, Any]) -> dict[str, Any]:
    """Return a result without what Ray adds to each, such as times and ids. `done` stays, as it ends the trial.

    They are not the code's metrics, and would clutter the journal and MLflow.
    """
    bookkeeping = (*require("ray.tune.result", "AUTO_RESULT_KEYS"), *_BOOKKEEPING)
    return {name: value for name, value in result.items() if name == "done" or name not in bookkeeping}


def with_parameters(kind: Any, parameters: Mapping[str, Any]) -> Any:
    """Return a subclass of this `Trainable` whose `setup` also gets these keywords, as `tune.with_parameters` does.

    When that is applied around `tunekit.wrap`, its keywords reach only the wrapper, and must be passed on to the class.
    """
    if not parameters:
        return kind

    def setup(self: Any, config: dict[str, Any]) -> None:
        kind.setup(self, config, **parameters)

    return type(kind.__name__, (kind,), {"setup": setup})


def resources_of(function: Any) -> Any:
    """Return what `tune.with_resources` has attached to a function, or `None`."""
    return getattr(function, "_resources", None)


def bundles_of(request: Any) -> list[dict[str, float]]:
    """Return the bundles that are not empty, of a `PlacementGroupFactory` or of a dict such as `{"cpu": 2}`.

    Code may state its resources to Ray in either form. An empty bundle reserves nothing.
    """
    if isinstance(request, dict):
        request = require("ray.tune.execution.placement_groups", "resource_dict_to_pg_factory")(request)
    if not request:
        return []
    return [bundle for bundle in request.bundles if bundle]


class _TuneSession:
    """This stands in for Ray's own session, so its attributes have the names that Ray reads."""

    world_rank = None
    """By this Ray tells a Tune function from a Train worker."""
    experiment_name = "tunekit"

    def __init__(self, session: Session) -> None:
        self._session = session
        self._has_resumed = False
        self._checkpoint: Any = None
        self._has_given_a_checkpoint = False

    @property
    def trial_id(self) -> str:
        trial_id, _ = self._id_and_name()
        return trial_id

    @property
    def trial_name(self) -> str:
        _, name = self._id_and_name()
        return name

    def _id_and_name(self) -> tuple[str, str]:
        """Return those that a user's own Tuner has given the trial, or else ones made from tunekit's id."""
        self._session.is_used = True  # An import that has read them cannot be shared with other trials.
        job = self._session.job
        return job.tune_trial or (str(job.trial), f"trial_{job.trial}")

    @property
    def trial_dir(self) -> str:
        return str(self._session.dir)

    @property
    def trial_resources(self) -> Any:
        """The trial's CPUs and GPU, in the form in which Tune gives them."""
        from ray.tune import PlacementGroupFactory

        job = self._session.job
        return PlacementGroupFactory([{"CPU": job.threads, "GPU": int(job.gpu)}])

    @property
    def loaded_checkpoint(self) -> Any:
        """What `tune.get_checkpoint()` returns. The trial's checkpoint is fetched when the code first asks for it."""
        from ray.tune import Checkpoint

        def remember(folder: Path) -> None:
            self._checkpoint = Checkpoint.from_directory(folder)

        if not self._has_resumed:
            self._has_resumed = True
            self._session.own_loop.resume(remember)
        return self._checkpoint

    def report(self, metrics: Mapping[str, Any] | None = None, *, checkpoint: Any = None, **named: Any) -> None:
        """Serve `tune.report`: report the metrics, and keep the checkpoint that comes with them."""

        def copy(folder: Path) -> None:
            """Copy the files, and do not link them. Callers delete or overwrite theirs once the report returns."""
            with checkpoint.as_directory() as source:
                shutil.copytree(source, folder, dirs_exist_ok=True)

        repeats = False
        if checkpoint and not self._has_given_a_checkpoint:
            self._has_given_a_checkpoint = True
            repeats = self._repeats_the_restored_checkpoint(checkpoint)
        values = {**(metrics or {}), **named}
        self._session.report(values, copy if checkpoint else None, repeats_the_restored_checkpoint=repeats)

    def _repeats_the_restored_checkpoint(self, checkpoint: Any) -> bool:
        """Tell whether the restored checkpoint has each of this one's files, byte for byte.

        Code may write its new state into the restored folder itself, which leaves nothing to compare that with.
        """
        if self._checkpoint is None:
            return False
        with checkpoint.as_directory() as folder:
            if Path(folder).resolve() == Path(self._checkpoint.path).resolve():
                return False
            files = [str(path.relative_to(folder)) for path in Path(folder).rglob("*") if path.is_file()]
            equal, _, _ = filecmp.cmpfiles(folder, self._checkpoint.path, files, shallow=False)
        return bool(files) and equal == files

    def _get_or_create_inter_actor_queue(self) -> None:
        """Fail with advice. Ray Train asks for this queue to pass its workers' reports on to Tune."""
        raise TunekitError(f"Ray Train's workers cannot report to a trial; {_INSTEAD_OF_RAY_TRAIN}")


def registered_here(name: str) -> Any:
    """Return the function or class that `tune.register_trainable` was given under this name, or `None`.

    A trial's process lacks this process's registry, so the code itself has to be sent there.
    """
    if not require("ray.tune.registry", "_has_trainable")(name):
        return None
    kind = require("ray.tune.registry", "get_trainable_cls")(name)
    if not issubclass(kind, require("ray.tune.trainable", "FunctionTrainable")):
        return kind
    # Tune has wrapped the user's function in a class, one of whose methods holds it in its closure.
    enclosed = inspect.getclosurevars(require(kind, "_trainable_func")).nonlocals
    if "train_func" not in enclosed:
        raise lacking("train_func")
    return enclosed["train_func"]
