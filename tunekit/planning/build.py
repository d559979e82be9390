"""Turn an experiment into what the driver and the supervisors are given."""

import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from tunekit.basics.errors import InputError, refusal
from tunekit.basics.secrets import by_reference
from tunekit.entry import preload
from tunekit.experiment.experiment import Experiment
from tunekit.experiment.optuna_objective import is_objective
from tunekit.experiment.ray_private import refers_to_ray
from tunekit.experiment.settings import Bundle, Resources
from tunekit.importers.optuna_history import GivenStudy, configs_in_database
from tunekit.integrations.ray import tune_session
from tunekit.integrations.ray.trainables import Bundles
from tunekit.model.events import Draws
from tunekit.model.search_record import SearchRecord
from tunekit.planning import provenance
from tunekit.planning.closures import texts_in, unpicklable_part
from tunekit.protocol.attempt import Code, Loaded
from tunekit.protocol.plan import Placement, Plan, Rules
from tunekit.sampling.warm_start import best_configs, leading_configs
from tunekit.scheduling.packing import MOST_ON_A_GPU
from tunekit.store.folder import SearchFolder
from tunekit.store.remote import place
from tunekit.store.view import SearchView
from tunekit.supervision.folder.working_folder import with_a_survey
from tunekit.system import gpus, pickling
from tunekit.system.version import VERSION
from tunekit.tracking.target import default_uri, resolve_uri
from tunekit.workspace.experiment_project import project_of
from tunekit.workspace.sources import Sources, read_sources, write_snapshot


@contextmanager
def placing_problems(experiment: Experiment) -> Iterator[None]:
    """Give each refusal in the block the file and line of its key, which the code that raises it does not know."""
    try:
        yield
    except InputError as error:
        raise InputError(*(experiment.locate(p) if p.key else p for p in error.problems)) from None


def sources_of(experiment: Experiment) -> Sources:
    return read_sources(experiment, texts_in(experiment.trainable))


def with_snapshot(plan: Plan, experiment: Experiment, sources: Sources, snapshot: Path) -> Plan:
    """Write the code that trials are to run into the new folder `snapshot`, and look at the rest of the project.

    Trials run that copy, so an edit while the search runs reaches none of them.
    """
    write_snapshot(sources, snapshot)
    project = replace(project_of(experiment, sources, texts_in(experiment.trainable)), snapshot=snapshot)
    return with_a_survey(replace(plan, code=replace(plan.code, project=project)))


def with_first_seed(plan: Plan, record: SearchRecord) -> Plan:
    """Return the plan with the seed under which the search's first trials imported the code.

    An import may split the data at random, and all trials must get the same split, even if `seed` is edited.
    """
    if record.first_seed is None or not record.trials:
        return plan
    return replace(plan, code=replace(plan.code, seed=record.first_seed % 2**32))


def make_plan(experiment: Experiment, sources: Sources | None = None) -> Plan:
    """Return all that is the same for every trial: its code, the rules that it runs by, and where it runs.

    Supervisors get this in place of the experiment, whose space, sampler and budget are only the driver's concern.
    """
    code, libraries, uses_ray = _code(experiment)
    sources = sources_of(experiment) if sources is None else sources
    project = project_of(experiment, sources, texts_in(experiment.trainable))
    code = replace(code, project=project, seed=experiment.seed % 2**32)
    isolation = _isolation(experiment, uses_ray)
    rules = Rules(
        experiment.objective,
        experiment.axis,
        experiment.watchdog,
        experiment.checkpoints,
        experiment.patience,
        experiment.target,
        experiment.concurrency,
        interval=experiment.interval,
        spools=experiment.mlflow is not None,
        tracking_uri=_tracking_uri(experiment),
    )
    placement = Placement(
        SearchFolder(experiment.folder),
        threads=experiment.threads,
        takes_workers=bool(experiment.ray.workers),
        runs_trials_locally=experiment.ray.runs_trials_locally,
        has_default_cpu=experiment.resources.cpu is None,
        memory=experiment.resources.memory and experiment.resources.memory * experiment.ranks,
        ranks=experiment.ranks,
        spawn=isolation == "spawn",
        nested=isolation == "ray",
        import_once=experiment.import_once,
        preload=libraries if isolation == "fork" else [],
        **_gpu_placement(experiment.resources),
    )
    return Plan(code, rules, placement)


def _isolation(experiment: Experiment, uses_ray: bool) -> str:
    """Return how attempts start. Code that uses Ray must run as a Ray actor, and forking is safe only on Linux."""
    if experiment.isolation != "auto":
        return experiment.isolation
    can_be_an_actor = experiment.ranks == 1 and not experiment.command
    if can_be_an_actor and (uses_ray or experiment.resources.extra):
        return "ray"
    return "fork" if sys.platform == "linux" else "spawn"


def _tracking_uri(experiment: Experiment) -> str | None:
    """Return the search's real MLflow store, in which the training code's own MLflow calls create its models."""
    if not experiment.mlflow:
        return None
    return resolve_uri(experiment.mlflow.uri, experiment.directory) or default_uri(experiment.folder)


def with_resources(experiment: Experiment, plan: Plan, loaded: Loaded | None) -> tuple[Plan, Bundles]:
    """Return the plan, and what a trial reserves: the experiment's `resources`, or what its code asks Ray for."""
    resources = experiment.resources
    extra = [bundle for bundle in map(_bundle, resources.extra) if bundle]
    # RLlib knows what its workers need. Any other code's request gives way to the experiment's.
    if loaded and loaded.bundles and (loaded.needs_ray or not resources.model_fields_set):
        return _with_the_codes_request(experiment, plan, loaded.bundles, loaded.needs_ray), [*loaded.bundles, *extra]
    gpu = 0 if resources.gpu == "auto" else plan.placement.gpu  # Under `auto`, the driver decides for each trial.
    own = Bundle(cpu=resources.cpu or 1, gpu=gpu, memory=resources.memory)
    return plan, [_bundle(own, experiment.ranks), *extra]


def _with_the_codes_request(experiment: Experiment, plan: Plan, bundles: Bundles, needs_ray: bool) -> Plan:
    """Fit the plan to the resources that the code itself asks Ray for, as RLlib and `tune.with_resources` do.

    The first bundle is the trial's own, and sets its threads and GPUs. Further ones are for actors, which only an
    attempt that is itself an actor can start.
    """
    own, *of_its_actors = bundles
    starts_actors = needs_ray or bool(of_its_actors)
    is_nested = plan.placement.nested or (experiment.isolation == "auto" and starts_actors)
    threads = max(1, int(own.get("CPU", 1) / experiment.ranks))
    plan = plan.with_placement(threads=threads, has_default_cpu=False, nested=is_nested)
    if starts_actors or own.get("GPU"):
        plan = plan.with_placement(gpu=own.get("GPU", 0) / experiment.ranks, gpu_rule=None)
    return plan.with_rules(warns_of_text=not needs_ray)  # RLlib's results are full of text.


def _gpu_placement(resources: Resources) -> dict[str, Any]:
    """Return the fields of `Placement` that say how a trial gets its GPUs."""
    # Apple's GPU lacks float64, and cannot show that it is unused. Actors with GPUs of their own do the trial's work.
    if resources.gpu == "auto" and (gpus.is_apple_silicon() or any(bundle.gpu for bundle in resources.extra)):
        return {}
    if isinstance(resources.gpu, str):
        return {"gpu": 1 if resources.gpu == "auto" else 1 / MOST_ON_A_GPU, "gpu_rule": resources.gpu}
    return {"gpu": resources.gpu, "gpu_rule": None if resources.gpu else "hide"}


def _bundle(wanted: Bundle, times: int = 1) -> dict[str, float]:
    amounts = {"CPU": wanted.cpu, "GPU": wanted.gpu, "memory": wanted.memory}
    return {name: amount * times for name, amount in amounts.items() if amount}


def _code(experiment: Experiment) -> tuple[Code, list[str], bool]:
    """Return the code, the libraries to preload for it, and whether it seems to use Ray itself."""
    code = Code(
        experiment.directory, sys_path=tuple(os.path.abspath(path) for path in sys.path), command=experiment.command
    )
    trainable = resolve_registered(experiment.trainable)
    if experiment.command:
        return code, [], False
    if isinstance(trainable, str):
        libraries = preload.for_reference(trainable, code.directory)
        if not experiment.search_space.params and is_objective(trainable, code.directory):
            # Its `trial` is Optuna's, though its file need not import that.
            libraries += ["optuna", "tunekit.integrations.optuna"]
        return replace(code, reference=trainable), libraries, preload.uses_ray(trainable, code.directory)
    data = pickled(trainable, "trainable")
    return replace(code, pickled=data, argv=tuple(sys.argv)), preload.for_this_process(), refers_to_ray(data)


def resolve_registered(trainable: Any) -> Any:
    """Return the code behind a name that this process has given to `tune.register_trainable`.

    Trials run in other processes, whose registry lacks that name. Anything else is returned as it is.
    """
    if isinstance(trainable, str) and ":" not in trainable and "ray.tune" in sys.modules:
        return tune_session.registered_here(trainable) or trainable
    return trainable


def versions() -> dict[str, str]:
    libraries = {name: version(name) for name in ("ray", "optuna", "torch", "mlflow")}
    return {"tunekit": VERSION, "python": platform.python_version(), **libraries}


def pickled(value: object, key: str) -> bytes:
    """Pickle it, or refuse this key of the experiment and name the part that cannot be pickled."""
    try:
        return pickling.dumps(value)
    except Exception as error:  # noqa: BLE001 - an object's own reducer can raise anything
        fix = "create such objects inside the training function"
        raise refusal(
            f"{unpicklable_part(value) or 'it'} cannot be sent to the trials ({error})", fix, (key,)
        ) from None


def describe(experiment: Experiment, sources: Sources | None = None) -> dict[str, Any]:
    """Return the experiment as the journal records it: as plain values, with its code's digests and no secrets."""
    described: dict[str, Any] = experiment.describe() | {
        "source": provenance.source(experiment, sources_of(experiment) if sources is None else sources),
        "planned_trials": experiment.planned_trials,
    }
    if experiment.storage:
        described["storage"] = str(place(experiment.storage, experiment.directory.resolve()))
    if experiment.mlflow:
        described["mlflow"]["uri"] = resolve_uri(experiment.mlflow.uri, experiment.directory)
    return described | {key: by_reference(described[key]) for key in described.keys() - {"source"}}


def ray_address(experiment: Experiment) -> str | None:
    """Return the address of the Ray to join, or `None` if the search starts a private one.

    A script or notebook that has called `ray.init` itself is taken to mean that Ray.
    """
    if experiment.ray.workers:
        return None
    address = experiment.ray.address or os.environ.get("RAY_ADDRESS")
    if not address and "ray" in sys.modules and sys.modules["ray"].is_initialized():
        address = sys.modules["ray"].get_runtime_context().gcs_address
    if address and address.startswith("ray://"):
        fix = "run tunekit on a node of the cluster, with `auto` or the head's host:port"
        raise refusal("Ray Client addresses cannot be used", fix, ("ray", "address"))
    return None if address in ("", "local") else address


def warm_start_configs(experiment: Experiment, record: SearchRecord) -> list[Draws]:
    """Return the configs of `warm_start`. A resume reads them from its journal, as their sources may have changed."""
    if record.experiment.get("warm_start") == experiment.warm_start:
        return list(record.experiment.get("warm_start_configs", []))
    sources = []
    for index, path in enumerate(experiment.warm_start):
        try:
            sources.append(_earlier_configs(path, experiment.directory))
        except InputError as error:
            raise InputError(*(replace(problem, key=("warm_start", index)) for problem in error.problems)) from None
        if not best_configs(sources[-1:], experiment):
            message = f"{path} has no scored trial that shares a hyperparameter with this search"
            raise refusal(message, "remove it, or spell the names as it does", ("warm_start", index))
    return best_configs(sources, experiment)


def _earlier_configs(source: str, root: Path) -> list[dict[str, Any]]:
    """Return the best configs of one `warm_start` entry: an Optuna study, its database, or an earlier search."""
    if isinstance(source, GivenStudy):
        return source.configs
    if "://" in source:
        return configs_in_database(source, root)
    return leading_configs(SearchView.read(root / source).record)
