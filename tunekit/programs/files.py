"""Turn the files in which a program logs its metrics into reports, while they grow."""

import csv
import glob
import io
import json
import math
import os
import re
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

from tunekit.basics.values import flatten
from tunekit.model.axis import Axis
from tunekit.programs.grammar import Ambiguous, numbers
from tunekit.protocol.attempt import Report, Summary

Row = dict[str, float]

_COUNTS = {"epoch": "epoch", "step": "step", "global_step": "step", "_step": "step", "current_steps": "step"}
_COMPARED_BYTES = 2000


class _TextFile:
    """CSV or JSON lines. Of a file that is written anew, only the rows with a new count or score are given."""

    def __init__(self, path: str, is_csv: bool, objective: str) -> None:
        self._path, self._name, self._is_csv, self._objective = path, Path(path).name, is_csv, objective
        self._given: list[int] = []
        self._inherited = 0
        self._begin()

    def _begin(self) -> None:
        self._offset, self._end, self._rows, self._delimiter = 0, b"", 0, ","
        self._header: list[str] = []
        self._scored: Row | None = None
        self._unscored: list[Row] = []
        """The rows since then whose cell for the objective is empty."""
        self._gaps: list[int] = []

    def new_rows(self, is_last: bool, is_old: bool) -> Iterator[Row]:
        with open(self._path, "rb") as file:
            file.seek(self._offset - len(self._end))
            if is_rewritten := file.read(len(self._end)) != self._end:
                self._begin()
                file.seek(0)
            data = file.read()
        whole = data if is_last else data[: data.rfind(b"\n") + 1]
        data = data if is_old else whole  # What is appended after a torn line begins a new one.
        self._offset, self._end = self._offset + len(data), (self._end + data)[-_COMPARED_BYTES:]
        text = whole.decode("utf-8-sig", errors="replace")
        records = self._table(text) if self._is_csv else self._objects(text, is_old)
        rows = [self._row(cells, is_old) for cells in records]
        if is_rewritten and len(rows) < self._inherited:  # The program has started over, and may repeat itself.
            self._given.clear()
        if is_old or is_rewritten:
            self._inherited = len(rows) if is_old else 0
        for row in rows:
            self._rows += 1
            digest = hash(tuple(f"{row.get(name, math.nan):.12g}" for name in ("epoch", "step", self._objective)))
            if self._given[self._rows - 1 : self._rows] != [digest]:
                self._given[self._rows - 1 :] = [digest]
                yield row
        # pandas writes NaN as an empty cell. Only the scores' rhythm tells that from an epoch without an evaluation.
        gaps, missed = set(self._gaps[1:] or self._gaps), self._missed()
        if is_last and len(gaps) <= 1 and len(missed) > max(gaps, default=0):
            yield from (row | {self._objective: math.nan} for row in missed)

    def _table(self, text: str) -> Iterator[dict[str | None, Any]]:
        """As `csv.DictReader` does, it puts cells beyond the header under `None`."""

        def split(delimiter: str) -> Iterator[list[str]]:
            lines = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
            return ([cell.strip() for cell in cells] for cells in lines if any(cells) or cells == [""])

        if text and self._objective not in self._header:
            self._delimiter = max(",;\t", key=lambda d: (any(self._objective in c for c in split(d)), text.count(d)))
        for cells in split(self._delimiter):
            may_be_a_header = self._objective not in self._header or set(cells) & set(self._header) - {""}
            if not self._header or (may_be_a_header and not numbers(dict(zip(cells, cells, strict=True)))):
                self._header = cells
            else:
                yield {None: cells[len(self._header) :], **dict(zip(self._header, cells, strict=False))}

    def _objects(self, text: str, is_old: bool) -> Iterator[dict[str, Any]]:
        for line in text.split("\n"):
            try:
                yield flatten(json.loads(line), "/")
            except (ValueError, AttributeError):
                is_whole = line.count("{") == line.count("}") > 0  # A kill can leave half a line.
                if is_whole and self._objective.rpartition("/")[2] in line and not is_old:
                    problem = f"`{line.strip()[:100]}` in {self._name} is not a JSON object"
                    raise Ambiguous(problem, "Let the program write each line with `json.dumps`.") from None

    def _row(self, cells: dict[Any, Any], is_old: bool) -> Row:
        surplus, cell = cells.pop(None, []), cells.get(self._objective)
        found = numbers({name: each for name, each in cells.items() if self._delimiter == "," or "," not in each})
        row = {_COUNTS.get(name.lower(), name): value for name, value in found.items()}
        if any(surplus) and self._objective in cells and not is_old:
            problem = f"the row `{self._delimiter.join([*cells.values(), *surplus])[:100]}` is longer than its header"
            raise Ambiguous(f"{problem}, in {self._name}", "Name each column, and write 0.5 for 0,5.")
        if self._objective in row:
            self._scored = row
            self._gaps.append(len(self._missed()))
            self._unscored = []
        elif re.search(r"\d", str(cell)) and not is_old:
            raise Ambiguous(f"`{cell}` in {self._name} is not a plain number", "Let the program write it like 0.5.")
        elif self._objective in cells:
            self._unscored.append(row)
        return row

    def _missed(self) -> list[Row]:
        """A row with other metrics than the scores' rows, as in Lightning's log, was never meant to have a score."""
        return [row for row in self._unscored if self._scored is None or row.keys() <= self._scored.keys()]


class _EventFile:
    def __init__(self, path: str) -> None:
        from tensorboard.backend.event_processing.event_file_loader import EventFileLoader

        self._loader = EventFileLoader(path)
        self._has_scalars = self.is_of_add_hparams = False

    def new_rows(self, is_last: bool, is_old: bool) -> Iterator[Row]:
        from tensorboard.util.tensor_util import make_ndarray

        for event in self._loader.Load():
            for value in event.summary.value:
                if value.tag == "_hparams_/session_end_info":
                    self.is_of_add_hparams |= not self._has_scalars
                elif (tensor := make_ndarray(value.tensor)).shape == () and tensor.dtype.kind in "fiu":
                    self._has_scalars = True
                    name = _COUNTS.get(value.tag.lower(), value.tag)
                    yield {"step": event.step, name: float(str(tensor))}  # As short as a float32 can be written.


class FileReader:
    """What is there when it is made belongs to an earlier attempt, and is only in `earlier`."""

    def __init__(self, kind: str, pattern: str, objective: str | None, axis: Axis) -> None:
        self.names: dict[str, None] = {}
        self.pattern = pattern
        self._kind, self._objective, self._axis = kind, objective or "", axis
        self._files: dict[str, _TextFile | _EventFile] = {}
        self._first_step: float | None = None
        self._folder_of_the_objective: str | None = None
        self._others: Row = {}
        self._summaries: list[tuple[Row, str]] = []
        self._scores = self._old_files = 0
        self.earlier = self.read(is_last=False, is_old=True)
        self._old_files = len(self._files)

    def read(self, is_last: bool, is_old: bool = False) -> list[Report]:
        """`is_last` once the program has ended well, so that its files are whole. Raises `Ambiguous`."""
        self._find_files()
        reports: list[Report | None] = []
        for path, file in self._files.items():
            own = self._own_name(path)
            try:
                rows = list(file.new_rows(is_last, is_old))
            except FileNotFoundError:
                continue  # The program is replacing it.
            except csv.Error as error:
                raise Ambiguous(f"{Path(path).name} is not CSV: {error}", "Correct `metrics`.") from None
            is_a_summary = getattr(file, "is_of_add_hparams", False) and len(self._files) > self._old_files + 1
            for row in _merged([{self._objective if name == own else name: row[name] for name in row} for row in rows]):
                self.names |= dict.fromkeys(row)
                if not is_a_summary:
                    reports.append(self._report(row, path, is_old))
                elif not is_old:
                    self._summaries.append((row, path))
        if is_last and not self._folder_of_the_objective:  # `add_hparams` mostly repeats a score, at step 0.
            reports += [self._report(row, path, is_old) for row, path in self._summaries]
        if is_last and self._scores and (rest := {k: v for k, v in self._others.items() if k not in _COUNTS}):
            reports.append(Summary(rest))  # The rows after the last score, such as a test's.
        return [report for report in reports if report]

    def _find_files(self) -> None:
        is_events, is_csv = self._kind == "tensorboard", self._kind == "csv"
        pattern = f"{self.pattern}/**/*tfevents*" if is_events and "tfevents" not in self.pattern else self.pattern
        for path in sorted(glob.glob(pattern, recursive=True)):
            if path not in self._files and os.path.isfile(path):
                self._files[path] = _EventFile(path) if is_events else _TextFile(path, is_csv, self._own_name(path))

    def _own_name(self, path: str) -> str:
        """Runs with the same tags lie in folders of their own, which the objective's name may begin with."""
        return self._objective.removeprefix(f"{Path(path).parent.name}/")

    def _report(self, row: Row, path: str, is_old: bool) -> Report | None:
        """A row without the objective only adds to the next one of its epoch."""
        if self._others.get("epoch") != row.get("epoch", self._others.get("epoch")):
            self._others = {}
        metrics = self._others = self._others | row
        if self._objective not in row:
            return None
        self._others, self._scores, step = {}, self._scores + 1, metrics.get("step", 0)
        if self._first_step is None:
            self._first_step = step
        if (self._scores, self._first_step) == (2, 0) and step and metrics.get("epoch", step <= self._axis.end) == 0:
            self._first_step = step  # These steps are no epochs. This report keeps its own, to show the baseline.
        elif self._axis.unit == "epoch" and metrics.pop("step", None) is not None and "epoch" not in metrics:
            metrics["epoch" if self._first_step <= 1 else "global_step"] = step  # TensorBoard calls any count a step.
        if not is_old:
            self._check_folder(Path(path).parent.name)
        source = f"in {Path(path).name}, " + " ".join(f"{key}={row[key]:g}" for key in ("epoch", "step") if key in row)
        return Report(metrics, source=source.removesuffix(", "), origin=path)

    def _check_folder(self, folder: str) -> None:
        first = self._folder_of_the_objective = self._folder_of_the_objective or folder
        if folder != first:
            fix = f"Name the one that you mean, like `metric: {folder}/{self._objective}`, or narrow `metrics`."
            raise Ambiguous(f"`{self._objective}` is ambiguous: it is logged in `{first}` and in `{folder}`", fix)


def _merged(rows: list[Row]) -> Iterator[Row]:
    """Loggers write the values of one step in several rows. A name that comes again begins another."""
    for _, same in groupby(rows, lambda row: row.get("step", row.get("epoch"))):
        merged: Row = {}
        for row in same:
            repeated = row.keys() & merged.keys()
            if any(name not in ("step", "epoch") or row[name] != merged[name] for name in repeated):
                yield merged
                merged = {}
            merged |= row
        yield merged
