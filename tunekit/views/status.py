"""Give a search as JSON, for `tunekit status --json`. docs/command-line-and-api.md explains each field."""

import math
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from tunekit.analysis import wording
from tunekit.analysis.confirmation import confirmed_json
from tunekit.analysis.cost import training_cost
from tunekit.analysis.defaults import defaults_json
from tunekit.analysis.outlook import outlook_json
from tunekit.basics.secrets import masked
from tunekit.model.events import Incident, Warned
from tunekit.model.origin import Kind
from tunekit.model.search_record import SearchRecord
from tunekit.model.spending import trainings_used
from tunekit.model.trial_record import TrialRecord
from tunekit.store.view import SearchView
from tunekit.views.rows import fields_of

_INTERNAL_VITALS = ("scratch", "steps", "gpu_size", "node")
_INTERNAL_INCIDENT_FIELDS = ("event", "signature", "ends_search", "unit", "serial")


def status_json(view: SearchView) -> dict[str, Any]:
    record = view.record
    confirmation_runs = _forks_of_kind(record, Kind.CONFIRMATION)
    repeat_runs = _forks_of_kind(record, Kind.REPEAT)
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
        **_cost_json(record),
        "trainings_run": round(trainings_used(record), 3),
        "best": _best_json(view),
        "trials": [_trial_json(view, trial) for trial in record.own_trials],
        "confirmed": confirmed_json(record),
        "defaults": defaults_json(record),
        "outlook": outlook_json(record),
        "challengers": [trial.id for trial in record.standing.challengers],
        "confirmation_runs": [_trial_json(view, run) | {"confirms": run.parent} for run in confirmation_runs],
        "repeat_runs": [_trial_json(view, run) | {"repeat": run.origin.repeat} for run in repeat_runs],
        "front": [trial.id for trial in record.standing.front],
        "machines": [asdict(machine) for machine in view.machines],
        "launches": [asdict(launch) for launch in view.launches],
        "queued": len(record.queue),
        "changed": {key: value for key, (_, value) in record.overrides.items()},
        "warnings": list(map(_warning_json, record.warnings)),
        "mlflow": _mlflow_json(view),
    }


def incident_json(incident: Incident) -> dict[str, Any]:
    """Return the incident's public fields. Its `message` is made whole, with the trial, the time and the line."""
    fields = {name: value for name, value in asdict(incident).items() if name not in _INTERNAL_INCIDENT_FIELDS}
    fields["message"] = wording.headline(incident)
    if incident.location:
        fields["message"] += f"; {wording.location_line(incident)}"
    return fields


def _forks_of_kind(record: SearchRecord, kind: Kind) -> list[TrialRecord]:
    return [fork for fork in record.forks if fork.origin.kind is kind]


def _cost_json(record: SearchRecord) -> dict[str, Any]:
    """Return what was trained and what pruning saved. In a search by steps, `epochs_run` counts the reports."""
    trained = [*record.own_trials, *_forks_of_kind(record, Kind.REPEAT)]
    epochs_run = sum(max(trial.epochs - trial.epoch_at(trial.start), 0) for trial in trained)
    cost = training_cost(record)
    if record.axis.unit == "step":
        return {"epochs_run": epochs_run, "epochs_saved": 0, "steps_run": cost.run, "steps_saved": cost.saved}
    return {"epochs_run": epochs_run, "epochs_saved": math.floor(cost.saved), "steps_run": None, "steps_saved": None}


def _best_json(view: SearchView) -> dict[str, Any] | None:
    best = view.record.best
    if best is None:
        return None
    return _brief_json(view, best) | {"schedule": wording.schedule_of(view.record, best)}


def _brief_json(view: SearchView, trial: TrialRecord) -> dict[str, Any]:
    """Return what `best` shares with each entry of `trials`: the trial's fields, its config and where its files are."""
    places = {name: str(place) if place else None for name, place in view.places_of(trial).items()}
    return {
        **fields_of(view.record.standing.rows[trial.id]),
        "config": masked(trial.config),
        "command": wording.command_line(view.record, trial) or None,
        **places,
        "repeats": trial.repeat_scores,
    }


def _trial_json(view: SearchView, trial: TrialRecord) -> dict[str, Any]:
    """Return all that is known of a trial, including every report and incident."""
    age = view.report_age(trial)
    last_code = trial.attempt_log.last_code
    return {
        **_brief_json(view, trial),
        "last_position": trial.position,
        "start": trial.start,
        "replaces": trial.origin.replaces,
        "code": last_code,
        "earlier_code": [code for code in dict.fromkeys(trial.attempt_log.code.values()) if code != last_code],
        "seed": trial.seed,
        "log": str(view.folder.log(trial.id)),
        "last_report_age": None if age is None else round(age, 1),
        "live": _vitals_json(view, trial),
        "summary": _non_finite_as_null(trial.summary),
        "user_attrs": masked(trial.user_attrs),
        "history": _history_json(trial),
        "incidents": list(map(incident_json, trial.incidents)),
        "warnings": list(map(_warning_json, trial.warnings)),
    }


def _vitals_json(view: SearchView, trial: TrialRecord) -> dict[str, Any] | None:
    """Return what the supervisor last saw of the trial, if it is running."""
    vitals = view.live.trials.get(trial.id)
    if vitals is None or trial.status != "running":
        return None
    return {name: value for name, value in asdict(vitals).items() if name not in _INTERNAL_VITALS}


def _history_json(trial: TrialRecord) -> list[dict[str, Any]]:
    entries = []
    for position, report in trial.history.items():
        metrics = _non_finite_as_null(report.metrics)
        entry: dict[str, Any] = {"epoch": trial.epoch_at(position), "position": position, "metrics": metrics}
        if report.further:
            entry["further"] = report.further
        entries.append(entry)
    return entries


def _warning_json(warning: Warned) -> dict[str, Any]:
    return {"kind": warning.kind, "message": warning.message, "stack": warning.stack, "time": warning.time}


def _mlflow_json(view: SearchView) -> dict[str, Any] | None:
    """Return where the search is in MLflow and how far that lags, or `None` if MLflow is off."""
    if not view.uses_mlflow:
        return None
    tracking = view.tracking
    return {
        "uri": tracking.uri or None,
        "experiment_id": tracking.experiment_id,
        "parent_run_id": tracking.parent_run_id,
        "complete": view.mlflow_is_complete,
        "lag": round(view.mlflow_lag, 1),
        "error": tracking.error,
    }


def _non_finite_as_null(metrics: Mapping[str, float]) -> Mapping[str, float | None]:
    """Replace NaN and infinity with `None`, since strict JSON has neither."""
    if math.isfinite(sum(metrics.values())):  # One quick test spares nearly every report a copy.
        return metrics
    return {name: value if math.isfinite(value) else None for name, value in metrics.items()}
