"""A search as strict JSON, for `tunekit status --json`."""

import math
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from tunekit.analysis import wording
from tunekit.analysis.confirmation import confirmed_json
from tunekit.basics.secrets import masked
from tunekit.model.events import Incident, Warned
from tunekit.model.origin import Kind
from tunekit.model.trial_record import TrialRecord
from tunekit.store.view import SearchView
from tunekit.views.rows import fields_of

_OF_THE_DRIVER = ("scratch", "steps", "gpu_size", "node")


def status_json(view: SearchView) -> dict[str, Any]:
    record, best = view.record, view.record.best
    run, saved = wording.run_and_saved(record)
    by_steps, repeats = record.axis.unit == "step", [run for run in record.forks if run.is_repeat]
    trained = [*record.own_trials, *(run for run in repeats if run.origin.kind is Kind.REPEAT)]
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
        "epochs_run": sum(max(trial.epochs - trial.epoch_at(trial.start), 0) for trial in trained),
        "epochs_saved": 0 if by_steps else math.floor(saved),
        "steps_run": run if by_steps else None,
        "steps_saved": saved if by_steps else None,
        "best": best and _identified(view, best) | {"schedule": wording.schedule_of(record, best)},
        "trials": [_trial(view, trial) for trial in record.own_trials],
        "confirmed": confirmed_json(record),
        "challengers": [trial.id for trial in record.standing.challengers],
        "confirmation_runs": [
            _trial(view, run) | {"confirms": run.parent} for run in repeats if run.origin.kind is not Kind.REPEAT
        ],
        "repeat_runs": [
            _trial(view, run) | {"repeat": run.origin.repeat} for run in repeats if run.origin.kind is Kind.REPEAT
        ],
        "front": [trial.id for trial in record.standing.front],
        "machines": [asdict(machine) for machine in view.machines],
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


def _identified(view: SearchView, trial: TrialRecord) -> dict[str, Any]:
    places = {name: place and str(place) for name, place in view.places_of(trial).items()}
    given = {"config": masked(trial.config), "command": wording.command_line(view.record, trial) or None}
    return fields_of(view.record.standing.rows[trial.id]) | given | places | {"repeats": trial.repeat_scores}


def _trial(view: SearchView, trial: TrialRecord) -> dict[str, Any]:
    vitals = view.live.trials.get(trial.id) if trial.status == "running" else None
    age = view.report_age(trial)
    return {
        **_identified(view, trial),
        "last_position": trial.position,
        "start": trial.start,
        "replaces": trial.origin.replaces,
        "code": trial.attempt_log.last_code,
        "earlier_code": [
            earlier
            for earlier in dict.fromkeys(trial.attempt_log.code.values())
            if earlier != trial.attempt_log.last_code
        ],
        "seed": trial.seed,
        "log": str(view.folder.log(trial.id)),
        "last_report_age": None if age is None else round(age, 1),
        "live": vitals and {key: value for key, value in asdict(vitals).items() if key not in _OF_THE_DRIVER},
        "summary": _finite(trial.summary),
        "user_attrs": masked(trial.user_attrs),
        "history": [
            {"epoch": trial.epoch_at(position), "position": position, "metrics": _finite(report.metrics)}
            | ({"further": report.further} if report.further else {})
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
