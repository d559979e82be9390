"""Write a search's tables as CSV or Parquet, in a form that is safe to open and that each format can hold."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd

from tunekit.basics.errors import refusal, suggest
from tunekit.basics.values import label
from tunekit.model.search_record import SearchRecord
from tunekit.views import tables

_FORMATS = ("csv", "parquet")
_TABLES = {"trials": tables.trials, "history": tables.history, "incidents": tables.incidents}
_STARTS_OF_A_FORMULA = ("=", "+", "-", "@", "\t", "\r")


def export(record: SearchRecord, folder: Path, format: str) -> list[Path]:
    """Write each table into the folder, and return the files' paths."""
    if format not in _FORMATS:
        raise refusal(f"{format!r} is not a format for tables", suggest(format, _FORMATS))
    folder.mkdir(parents=True, exist_ok=True)
    write = _write_csv if format == "csv" else _write_parquet
    paths = []
    for name, make_table in _TABLES.items():
        path = folder / f"{name}.{format}"
        write(make_table(record), path)
        paths.append(path)
    return paths


def _write_csv(frame: pd.DataFrame, path: Path) -> None:
    """Write the table so that a spreadsheet takes neither a cell nor a heading for a formula."""
    _with_text_columns(frame, _as_inert_text).rename(columns=_as_inert_text).to_csv(path, index=False)


def _write_parquet(frame: pd.DataFrame, path: Path) -> None:
    """Write the table with only numbers and text. A Parquet column has one type, but a choice may mix several."""
    _with_text_columns(frame, _as_text).to_parquet(path, index=False)


def _with_text_columns(frame: pd.DataFrame, to_text: Callable[[Any], str]) -> pd.DataFrame:
    """Return a copy in which each column that is not all numbers is text. Missing values stay missing."""
    names = [name for name in frame if not pd.api.types.is_numeric_dtype(frame[name])]
    return frame.assign(**{str(name): frame[name].map(to_text, na_action="ignore") for name in names})


def _as_text(value: Any) -> str:
    """Return text as it is, and anything else as JSON."""
    return value if isinstance(value, str) else label(value)


def _as_inert_text(value: Any) -> str:
    """Return the value as text, with a leading apostrophe if a spreadsheet would otherwise run it as a formula."""
    if isinstance(value, str) and value.startswith(_STARTS_OF_A_FORMULA):
        return f"'{value}"
    return _as_text(value)
