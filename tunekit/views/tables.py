"""A search as pandas DataFrames."""

from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd

from tunekit.basics.secrets import masked
from tunekit.basics.values import flatten
from tunekit.model.search_record import SearchRecord
from tunekit.views.rows import FIELDS, fields_of
from tunekit.views.status import incident_json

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
            **fields_of(record.standing.rows[trial.id]),
            **{f"config.{name}": value for name, value in flatten(masked(trial.config)).items()},
            **{f"summary.{name}": value for name, value in trial.summary.items()},
        }
        for trial in record.own_trials
    ]
    frame = _frame(rows, [*FIELDS, "rank", "role", "feasible"])
    return frame.astype({"score": "float64", "epoch": "Int64", "parent": "Int64", "rank": "Int64"})


def history(record: SearchRecord) -> pd.DataFrame:
    own = ["trial", "epoch", "position"]
    rows = (
        {"trial": trial.id, "epoch": trial.epoch_at(position), "position": position}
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
