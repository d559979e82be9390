"""Write a search's tables as CSV or Parquet."""

from pathlib import Path
from typing import Any

import pandas as pd

from tunekit.basics.errors import refusal, suggest
from tunekit.basics.values import label
from tunekit.model.search_record import SearchRecord
from tunekit.views import tables

_FORMATS = ("csv", "parquet")
_STARTS_A_FORMULA = ("=", "+", "-", "@", "\t", "\r")


def export(record: SearchRecord, folder: Path, kind: str) -> list[Path]:
    if kind not in _FORMATS:
        raise refusal(f"{kind!r} is not a format for tables", suggest(kind, _FORMATS))
    folder.mkdir(parents=True, exist_ok=True)
    written = []
    for table in (tables.trials, tables.history, tables.incidents):
        frame, path = table(record), folder / f"{table.__name__}.{kind}"
        if kind == "csv":
            _with_objects(frame, _inert).rename(columns=_inert).to_csv(path, index=False)
        else:
            _with_objects(frame, _text).to_parquet(path, index=False)
        written.append(path)
    return written


def _with_objects(frame: pd.DataFrame, convert: Any) -> pd.DataFrame:
    mixed = [name for name in frame if not pd.api.types.is_numeric_dtype(frame[name])]
    return frame.assign(**{str(name): frame[name].map(convert, na_action="ignore") for name in mixed})


def _text(value: Any) -> str:
    """A Parquet column has one type, and a choice may mix several."""
    return value if isinstance(value, str) else label(value)


def _inert(value: Any) -> str:
    """A spreadsheet would run text that looks like a formula; a leading apostrophe keeps it text."""
    return f"'{value}" if isinstance(value, str) and value.startswith(_STARTS_A_FORMULA) else _text(value)
