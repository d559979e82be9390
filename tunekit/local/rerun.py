"""Repeat one trial in the foreground, in a folder of its own, with the watchdog's limits lifted."""

import os
import tempfile
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import cloudpickle

from tunekit.planning import build
from tunekit.ray_backend.environment import ray_environment
from tunekit.review.view import SearchView
from tunekit.spec.errors import refusal
from tunekit.spec.events import Event
from tunekit.spec.experiment import Experiment
from tunekit.spec.settings import Watchdog
from tunekit.spec.validation import build_experiment
from tunekit.store.folder import SearchFolder
from tunekit.store.records import TrialRecord
from tunekit.supervision.plan import Assignment, Uplink
from tunekit.supervision.process.foreground import Foreground
from tunekit.supervision.supervisor import Supervisor
from tunekit.system.processes import python_command

_A_WEEK = 7 * 86400.0
_KEPT = ("name", "metric", "mode", "epochs", "patience", "ranks", "resources", "command")


def rerun(view: SearchView, trial: TrialRecord, root: Path | None, on_event: Callable[[Event], None]) -> TrialRecord:
    """`root` is the experiment file's folder, if that was named. Returns what the trial did this time."""
    experiment = _experiment(view, root)
    plan = build.make_plan(experiment)
    limits: dict[str, Any] = dict.fromkeys(("startup", "hang", "stale", "shutdown"), _A_WEEK)
    watchdog = Watchdog(retries=0, nan_grace=view.record.experiment["watchdog"]["nan_grace"], **limits)
    record = TrialRecord(trial.id, trial.objective, trial.config, trial.draws, trial.seed)
    assignment = Assignment(record, cloudpickle.dumps(trial.config), trial.epochs if trial.status == "pruned" else None)
    entry = python_command(__name__ if plan.placement.nested else "tunekit.training.attempt")
    with (
        tempfile.TemporaryDirectory(prefix="tunekit-rerun-") as folder,
        closing(Foreground(plan, entry, ray_environment(None) if plan.placement.nested else {})) as host,
    ):
        plan = plan.with_rules(watchdog=watchdog, rungs=()).with_placement(
            folder=SearchFolder(Path(folder)), spawn=False, echo=True
        )
        for _ in Supervisor(plan, assignment, host, Uplink(), on_event).run():
            pass
    return record


def _experiment(view: SearchView, root: Path | None) -> Experiment:
    described = view.record.experiment
    source: dict[str, Any] = described.get("source", {})
    trainable = described.get("trainable")
    if source.get("is_object") and trainable and not trainable.startswith(("__main__.", "functools.")):
        trainable = ":".join(trainable.rsplit(".", 1))
    elif source.get("is_object") or not source:
        message = "this search's training code was defined in a notebook or script, and is not in its folder"
        raise refusal(message, "move it to a module, and search `trainable: train.py:train`")
    root = root or (view.folder.path / source["root"]).resolve()
    written = {key: described[key] for key in _KEPT} | {"trainable": trainable, "trials": 1}
    return build_experiment(written | {"isolation": described["isolation"]}, root)


def main() -> None:
    """The attempt of code that uses Ray itself, beside a private Ray."""
    from tunekit.ray_backend.ray_start import start_ray
    from tunekit.training import attempt
    from tunekit.training.protocol import ATTEMPT_VARIABLE

    start_ray(Path(os.environ[ATTEMPT_VARIABLE]).parent)
    attempt.main()
