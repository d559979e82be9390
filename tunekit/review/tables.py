"""A search as pandas DataFrames."""

from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd

from tunekit.review.status import incident_json
from tunekit.spec.secrets import masked
from tunekit.spec.values import flatten
from tunekit.store.records import SearchRecord

_TRIAL_COLUMNS = ["id", "status", "cause", "score", "epoch", "epochs", "attempts", "seconds", "position"]
_OF_THE_SCORE = {"epoch": "best_epoch", "position": "best_position"}
_INCIDENT_COLUMNS = [
    "trial",
    "attempt",
    "cause",
    "epoch",
    "phase",
    "action",
    "message",
    "location",
    "fix",
    "stack",
    "position",
]


def trials(record: SearchRecord) -> pd.DataFrame:
    rows = [
        {
            **{name: getattr(trial, _OF_THE_SCORE.get(name, name)) for name in _TRIAL_COLUMNS},
            **{f"config.{name}": value for name, value in flatten(masked(trial.config)).items()},
            **{f"summary.{name}": value for name, value in trial.summary.items()},
        }
        for trial in record.own_trials
    ]
    return _frame(rows, _TRIAL_COLUMNS).astype({"score": "float64", "epoch": "Int64"})


def history(record: SearchRecord) -> pd.DataFrame:
    own = ["trial", "epoch", "position"]
    rows = (
        {"trial": trial.id, "epoch": report.epoch, "position": position}
        | {f"reported.{name}" if name in own else name: value for name, value in report.metrics.items()}
        for trial in record.own_trials
        for position, report in trial.history.items()
    )
    return _frame(rows, own)


def incidents(record: SearchRecord) -> pd.DataFrame:
    rows = [incident_json(incident) for trial in record.own_trials for incident in trial.incidents]
    return pd.DataFrame(rows, columns=_INCIDENT_COLUMNS)


def _frame(rows: Iterable[Mapping[str, Any]], columns_if_empty: list[str]) -> pd.DataFrame:
    frame = pd.DataFrame(list(rows))
    return frame if len(frame) else pd.DataFrame(columns=columns_if_empty)
