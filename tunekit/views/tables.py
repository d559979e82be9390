"""Give a search as pandas DataFrames. Repeats are left out, and a table without rows still has its fixed columns."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from tunekit.basics.secrets import masked
from tunekit.basics.values import flatten
from tunekit.model.search_record import SearchRecord
from tunekit.views.rows import TrialFields, fields_of
from tunekit.views.status import incident_json

_HISTORY_COLUMNS = ["trial", "epoch", "position"]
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
    """Return a row per trial, with its config under `config.` and its summary metrics under `summary.`."""
    rows = [
        {
            **fields_of(record.standing.rows[trial.id]),
            **{f"config.{name}": value for name, value in flatten(masked(trial.config)).items()},
            **{f"summary.{name}": value for name, value in trial.summary.items()},
        }
        for trial in record.own_trials
    ]
    frame = _frame(rows, TrialFields._fields)
    # With `Int64`, whole numbers stay whole although some are missing.
    return frame.astype({"score": "float64", "epoch": "Int64", "parent": "Int64", "rank": "Int64"})


def history(record: SearchRecord) -> pd.DataFrame:
    """Return a row per report. A metric that is named like a fixed column goes under `reported.`."""
    rows = []
    for trial in record.own_trials:
        for position, report in trial.history.items():
            row = {"trial": trial.id, "epoch": trial.epoch_at(position), "position": position}
            for name, value in report.metrics.items():
                column = f"reported.{name}" if name in _HISTORY_COLUMNS else name
                row[column] = value
            rows.append(row)
    return _frame(rows, _HISTORY_COLUMNS)


def incidents(record: SearchRecord) -> pd.DataFrame:
    """Return a row per incident."""
    rows = [incident_json(incident) for trial in record.own_trials for incident in trial.incidents]
    return pd.DataFrame(rows, columns=_INCIDENT_COLUMNS)


def _frame(rows: list[dict[str, Any]], columns_if_empty: Sequence[str]) -> pd.DataFrame:
    """Return the rows as a table. An empty one still gets its columns, so that code which selects them works."""
    if not rows:
        return pd.DataFrame(columns=list(columns_if_empty))
    return pd.DataFrame(rows)
