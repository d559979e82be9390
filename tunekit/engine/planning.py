"""Turn an experiment into what the driver and the supervisors are given."""

import os
import sys
from pathlib import Path
from typing import Any

from tunekit.spec.errors import refusal
from tunekit.spec.experiment import Experiment
from tunekit.store.folder import SearchFolder
from tunekit.store.records import SearchRecord
from tunekit.supervision import preload
from tunekit.supervision.plan import Plan
from tunekit.system import pickling
from tunekit.tracking.target import resolve_uri
from tunekit.training.protocol import Code
from tunekit.watchdog.endings import budget_ending


def make_plan(experiment: Experiment) -> Plan:
    code, libraries = code_and_libraries(experiment.trainable, experiment.root)
    spawn = experiment.isolation == "spawn" or (experiment.isolation == "auto" and sys.platform != "linux")
    return Plan(
        code,
        SearchFolder(experiment.folder),
        experiment.objective,
        experiment.epochs,
        experiment.watchdog,
        experiment.checkpoints,
        experiment.patience,
        experiment.target,
        experiment.rungs,
        threads=experiment.threads,
        gpu=experiment.resources.gpu > 0,
        memory=experiment.resources.memory,
        spawn=spawn,
        preload=[] if spawn else libraries,
    )


def code_and_libraries(trainable: Any, root: Path) -> tuple[Code, list[str]]:
    sys_path = tuple(os.path.abspath(path) for path in sys.path)
    if isinstance(trainable, str):
        return Code(root, trainable, sys_path=sys_path), preload.for_reference(trainable, root)
    return Code(root, pickled=pickled(trainable, "trainable"), sys_path=sys_path), preload.for_this_process()


def pickled(value: object, key: str) -> bytes:
    try:
        return pickling.dumps(value)
    except Exception as error:  # noqa: BLE001 - an object's own reducer can raise anything
        fix = "create such objects inside the training function"
        raise refusal(f"cannot be sent to the trials: {error}", fix, (key,)) from None


def describe(experiment: Experiment) -> dict[str, Any]:
    described = experiment.describe()
    if experiment.mlflow:
        described["mlflow"]["uri"] = resolve_uri(experiment.mlflow.uri, experiment.root)
    return described


def ray_address(experiment: Experiment) -> str | None:
    """`None` for a private Ray."""
    address = experiment.ray.address or os.environ.get("RAY_ADDRESS")
    if not address and "ray" in sys.modules and sys.modules["ray"].is_initialized():
        address = sys.modules["ray"].get_runtime_context().gcs_address
    if address and address.startswith("ray://"):
        fix = "run tunekit on a node of the cluster, with `auto` or the head's host:port"
        raise refusal("Ray Client addresses cannot be used", fix, ("ray", "address"))
    return None if address in ("", "local") else address


def has_work(experiment: Experiment, record: SearchRecord, retry_failed: bool) -> bool:
    """False for a finished search whose budget has not grown."""
    trials = record.trials.values()
    if record.state != "finished":
        return True
    if budget_ending(experiment, record.best.score if record.best else None, record.spent):
        return False
    if any(not trial.is_final or (retry_failed and trial.status == "failed") for trial in trials):
        return True
    if record.reason == "space" and record.experiment["space"] == experiment.search_space.describe():
        return False
    return not experiment.trials or len(trials) < experiment.trials
