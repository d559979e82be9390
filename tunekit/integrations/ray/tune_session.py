"""Stand in for Tune inside an attempt. Every private name of Ray's that this takes is used here alone."""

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
    """The first use of Ray would start one, which knows nothing of the trial's reservation."""

    def init(*arguments: object, **keywords: object) -> None:
        if not ray.is_initialized():
            message = "the training code uses Ray itself; set `isolation: ray`, and reserve `resources.extra`"
            if "ray.train.torch" in sys.modules:
                message += f". For a TorchTrainer, {_INSTEAD_OF_RAY_TRAIN}"
            raise Explanation(needs_ray=True).on(TunekitError(message))

    ray: Any = sys.modules["ray"]
    ray.init = init


def construct(kind: Any, config: dict[str, Any], session: Session) -> Any:
    """A `Trainable` that knows its trial, and whose `logdir` is `trial.dir` rather than in the home folder."""
    from ray.tune import Trainable

    replace("ray.tune.trainable.trainable", "DEFAULT_STORAGE_PATH", str(session.link.folder.path))
    replace(Trainable, "logdir", property(lambda self: str(session.dir)))
    stand_in = _TuneSession(session)
    info = SimpleNamespace(**{name: getattr(stand_in, name) for name in ("trial_id", "trial_name", "trial_resources")})
    return kind(config={**config, require("ray.tune.result", "TRIAL_INFO"): info})


def set_iteration(trainable: Any, epoch: int) -> None:
    replace(trainable, "_iteration", epoch)


def without_bookkeeping(result: Mapping[str, Any]) -> dict[str, Any]:
    bookkeeping = (*require("ray.tune.result", "AUTO_RESULT_KEYS"), *_BOOKKEEPING)
    return {name: value for name, value in result.items() if name == "done" or name not in bookkeeping}


def with_parameters(kind: Any, parameters: Mapping[str, Any]) -> Any:
    def setup(self: Any, config: dict[str, Any]) -> None:
        kind.setup(self, config, **parameters)

    return type(kind.__name__, (kind,), {"setup": setup}) if parameters else kind


def resources_of(function: Any) -> Any:
    """What `tune.with_resources` has attached to a function, if anything."""
    return getattr(function, "_resources", None)


def bundles_of(request: Any) -> list[dict[str, float]]:
    """From a `PlacementGroupFactory`, or a dict such as `{"cpu": 2}`."""
    if isinstance(request, dict):
        request = require("ray.tune.execution.placement_groups", "resource_dict_to_pg_factory")(request)
    return [bundle for bundle in request.bundles if bundle] if request else []


class _TuneSession:
    world_rank = None  # How Ray tells a Tune function from a Train worker.
    experiment_name = "tunekit"

    def __init__(self, session: Session) -> None:
        self._session = session
        self._asked = False
        self._latest: Any = None

    trial_id = property(lambda self: self._names[0])
    trial_name = property(lambda self: self._names[1])

    @property
    def _names(self) -> tuple[str, str]:
        job, self._session.is_used = self._session.job, True
        return job.tune_trial or (str(job.trial), f"trial_{job.trial}")

    @property
    def trial_dir(self) -> str:
        return str(self._session.dir)

    @property
    def trial_resources(self) -> Any:
        from ray.tune import PlacementGroupFactory

        job = self._session.job
        return PlacementGroupFactory([{"CPU": job.threads, "GPU": int(job.gpu)}])

    @property
    def loaded_checkpoint(self) -> Any:
        from ray.tune import Checkpoint

        def remember(folder: Path) -> None:
            self._latest = Checkpoint.from_directory(folder)

        if not self._asked:
            self._asked = True
            self._session.own_loop.resume(remember)
        return self._latest

    def report(self, metrics: Mapping[str, Any] | None = None, *, checkpoint: Any = None, **named: Any) -> None:
        def copy(folder: Path) -> None:
            # A copy, not a link: callers delete their folder, or write over its files, once this returns.
            with checkpoint.as_directory() as source:
                shutil.copytree(source, folder, dirs_exist_ok=True)

        self._session.report({**(metrics or {}), **named}, copy if checkpoint else None)

    def _get_or_create_inter_actor_queue(self) -> None:
        """Ray Train asks for this, to pass its workers' reports on to Tune."""
        raise TunekitError(f"Ray Train's workers cannot report to a trial; {_INSTEAD_OF_RAY_TRAIN}")


def registered_here(name: str) -> Any:
    """What `tune.register_trainable` was given under this name, if anything."""
    if not require("ray.tune.registry", "_has_trainable")(name):
        return None
    kind = require("ray.tune.registry", "get_trainable_cls")(name)
    if not issubclass(kind, require("ray.tune.trainable", "FunctionTrainable")):
        return kind
    enclosed = inspect.getclosurevars(require(kind, "_trainable_func")).nonlocals
    if "train_func" not in enclosed:
        raise lacking("train_func")
    return enclosed["train_func"]
