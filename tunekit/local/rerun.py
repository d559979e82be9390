"""Repeat one trial in the foreground, in a folder of its own, with the watchdog's limits lifted."""

from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import cloudpickle

from tunekit.local.single_trial import SingleTrial
from tunekit.planning import build
from tunekit.review.view import SearchView
from tunekit.spec.errors import refusal
from tunekit.spec.events import Event
from tunekit.spec.experiment import Experiment
from tunekit.spec.settings import Watchdog
from tunekit.spec.validation import build_experiment
from tunekit.store.records import TrialRecord
from tunekit.supervision.plan import Assignment, Uplink

_A_WEEK = 7 * 86400.0
_KEPT = ("name", "metric", "mode", "score", "epochs", "steps", "patience", "ranks", "resources", "command")


def rerun(view: SearchView, trial: TrialRecord, root: Path | None, on_event: Callable[[Event], None]) -> TrialRecord:
    """`root` is the experiment file's folder, if that was named. Returns what the trial did this time."""
    experiment = _experiment(view, root)
    plan = build.make_plan(experiment)
    limits: dict[str, Any] = dict.fromkeys(("startup", "hang", "stale", "shutdown"), _A_WEEK)
    watchdog = Watchdog(retries=0, nan_grace=view.record.experiment["watchdog"]["nan_grace"], **limits)
    record = TrialRecord(trial.id, trial.objective, trial.config, trial.draws, trial.seed, trial.unit)
    record.proposal = trial.proposal
    record.pruned_at = trial.position if trial.status == "pruned" else None
    plan = plan.with_rules(watchdog=watchdog).with_placement(echo=True)
    config = {} if view.record.suggested else trial.config
    with closing(SingleTrial(plan, Assignment(record, cloudpickle.dumps(config)), Uplink())) as single:
        single.run(on_event)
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
    written = {key: described[key] for key in _KEPT if key in described} | {"trainable": trainable, "trials": 1}
    return build_experiment(written | {"isolation": described["isolation"]}, root)
