"""A search as strict JSON, for `tunekit status --json`."""

import math
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from tunekit.review import wording
from tunekit.review.confirmation import confirmed_json
from tunekit.review.view import SearchView
from tunekit.spec.events import Incident, Warned
from tunekit.spec.secrets import masked
from tunekit.store.trial_record import TrialRecord, front_of


def status_json(view: SearchView) -> dict[str, Any]:
    record, best = view.record, view.record.best
    run, saved = wording.run_and_saved(record)
    by_steps = record.axis.unit == "step"
    return {
        "name": record.name,
        "folder": str(view.folder.path),
        "state": record.state,
        "reason": record.reason or None,
        "message": record.message or None,
        "metric": record.objective.metric,
        "mode": record.objective.mode,
        "seconds": round(record.spent, 3),
        "score": record.objective.rule,
        "unit": record.axis.unit,
        "epochs_run": sum(trial.epochs for trial in record.own_trials),
        "epochs_saved": 0 if by_steps else math.floor(saved),
        "steps_run": run if by_steps else None,
        "steps_saved": saved if by_steps else None,
        "best": best
        and {"id": best.id, "config": masked(best.config), "score": best.score, **_where_scored(view, best)},
        "trials": [_trial(view, trial) for trial in record.own_trials],
        "confirmed": confirmed_json(record),
        "confirmation_runs": [_trial(view, run) | {"confirms": run.confirms} for run in record.confirmation_runs],
        "front": [trial.id for trial in front_of(record.own_trials)],
        "queued": len(record.queue),
        "changed": {key: value for key, (_, value) in record.overrides.items()},
        "warnings": [_warning(warning) for warning in record.warnings],
        "mlflow": _mlflow(view) if view.uses_mlflow else None,
    }


def incident_json(incident: Incident) -> dict[str, Any]:
    fields = asdict(incident)
    del fields["event"], fields["signature"], fields["ends_search"], fields["unit"], fields["serial"]
    lines = [wording.headline(incident), wording.location_line(incident)]
    return fields | {"message": "; ".join(filter(None, lines))}


def _where_scored(view: SearchView, trial: TrialRecord) -> dict[str, Any]:
    saved = trial.best_checkpoint
    checkpoint = saved and str(view.folder.locate(saved.path))
    return {"epoch": trial.best_epoch, "position": trial.best_position, "checkpoint": checkpoint}


def _trial(view: SearchView, trial: TrialRecord) -> dict[str, Any]:
    vitals = view.live.trials.get(trial.id) if trial.status == "running" else None
    age = view.report_age(trial)
    return {
        "id": trial.id,
        "status": trial.status,
        "cause": trial.cause,
        "config": masked(trial.config),
        "score": trial.score,
        **_where_scored(view, trial),
        "epochs": trial.epochs,
        "last_position": trial.position,
        "attempts": trial.attempts,
        "code": (code := trial.code.get(trial.attempts)),
        "earlier_code": [earlier for earlier in dict.fromkeys(trial.code.values()) if earlier != code],
        "seed": trial.seed,
        "seconds": round(trial.seconds, 3),
        "log": str(view.folder.log(trial.id)),
        "last_report_age": None if age is None else round(age, 1),
        "live": vitals and {key: value for key, value in asdict(vitals).items() if key != "scratch"},
        "feasible": not trial.violation,
        "summary": _finite(trial.summary),
        "user_attrs": masked(trial.user_attrs),
        "history": [
            {"epoch": report.epoch, "position": position, "metrics": _finite(report.metrics)}
            for position, report in trial.history.items()
        ],
        "incidents": [incident_json(incident) for incident in trial.incidents],
        "warnings": [_warning(warning) for warning in trial.warnings],
    }


def _warning(warning: Warned) -> dict[str, Any]:
    return {"kind": warning.kind, "message": warning.message, "stack": warning.stack, "time": warning.time}


def _mlflow(view: SearchView) -> dict[str, Any]:
    tracking = view.tracking
    return {
        "uri": tracking.uri or None,
        "experiment_id": tracking.experiment_id,
        "parent_run_id": tracking.parent_run_id,
        "complete": view.mlflow_is_complete,
        "lag": round(view.mlflow_lag, 1),
        "error": tracking.error,
    }


def _finite(metrics: Mapping[str, float]) -> Mapping[str, float | None]:
    if math.isfinite(sum(metrics.values())):
        return metrics
    return {name: value if math.isfinite(value) else None for name, value in metrics.items()}
