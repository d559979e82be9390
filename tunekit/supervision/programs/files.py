"""Turn the files in which a program logs its metrics into reports, while they grow."""

import csv
import glob
import json
import os
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

from tunekit.spec.events import Unit
from tunekit.spec.values import flatten
from tunekit.supervision.programs.grammar import Ambiguous, numbers
from tunekit.training.protocol import Notice, Report

Row = dict[str, float]

_COUNTS = {"epoch": "epoch", "step": "step", "global_step": "step", "_step": "step", "current_steps": "step"}
_COMPARED_BYTES = 2000


class _TextFile:
    """CSV or JSON lines. A file that is written anew, as Lightning does for a new column, is read again."""

    def __init__(self, path: str, is_csv: bool) -> None:
        self._path, self._is_csv = path, is_csv
        self._offset, self._end = 0, b""
        self._header: list[str] = []
        self._given: list[int] = []
        self._rows = self._inherited = 0

    def new_rows(self, is_last: bool) -> Iterator[Row]:
        with open(self._path, "rb") as file:
            file.seek(self._offset - len(self._end))
            if is_rewritten := file.read(len(self._end)) != self._end:
                self._offset, self._end, self._header, self._rows = file.seek(0), b"", [], 0
            data = file.read()
        data = data if is_last else data[: data.rfind(b"\n") + 1]
        self._offset, self._end = self._offset + len(data), (self._end + data)[-_COMPARED_BYTES:]
        rows = list(self._parse(data.decode(errors="replace").splitlines()))
        if is_rewritten and len(rows) < self._inherited:  # The program has started over, and may repeat itself.
            self._given.clear()
        self._inherited *= not is_rewritten
        for row in rows:
            self._rows += 1
            if self._given[self._rows - 1 : self._rows] != [digest := hash(repr(sorted(row.items())))]:
                self._given[self._rows - 1 :] = [digest]
                yield row

    def skip(self) -> list[Row]:
        rows = list(self.new_rows(is_last=True))
        self._inherited = len(rows)
        return rows

    def _parse(self, lines: list[str]) -> Iterator[Row]:
        if self._is_csv:
            for cells in filter(None, csv.reader(lines)):
                self._header = self._header or [cell.strip() for cell in cells]
                yield from filter(None, [numbers(dict(zip(self._header, cells, strict=False)))])
            return
        for line in filter(str.strip, lines):
            try:
                yield numbers(flatten(json.loads(line), "/"))
            except (ValueError, AttributeError):
                continue  # A kill can leave half a line.


class _EventFile:
    def __init__(self, path: str) -> None:
        from tensorboard.backend.event_processing.event_file_loader import EventFileLoader

        self._loader = EventFileLoader(path)

    def new_rows(self, is_last: bool) -> Iterator[Row]:
        from tensorboard.util.tensor_util import make_ndarray

        for event in self._loader.Load():
            for value in event.summary.value:
                if (tensor := make_ndarray(value.tensor)).shape == () and tensor.dtype.kind in "fiu":
                    yield {"step": event.step, value.tag: float(str(tensor))}  # As short as a float32 can be written.

    def skip(self) -> list[Row]:
        return list(self.new_rows(is_last=True))


class FileReader:
    """What is there when it is made belongs to an earlier attempt, and is skipped."""

    def __init__(self, kind: str, pattern: str, objective: str | None, unit: Unit) -> None:
        self.names: dict[str, None] = {}
        self.pattern = pattern
        self._kind, self._objective, self._unit = kind, objective or "", unit
        self._files: dict[str, _TextFile | _EventFile] = {}
        self._first_step: float | None = None
        self._folder_of_the_objective: str | None = None
        self._others: Row = {}
        self._reports(is_last=True, skips=True)

    def read(self, is_last: bool) -> list[Report | Notice]:
        """Raises `Ambiguous`."""
        return list(self._reports(is_last, skips=False))

    def _reports(self, is_last: bool, skips: bool) -> list[Report]:
        self._find_files()
        reports: list[Report] = []
        for path, file in self._files.items():
            try:
                rows = [self._named(row, path) for row in (file.skip() if skips else file.new_rows(is_last))]
            except FileNotFoundError:
                continue  # The program is replacing it.
            for row in _merged(rows):
                self.names |= dict.fromkeys(row)
                reports += filter(None, [self._report(row, path, skips)])
        return reports

    def _find_files(self) -> None:
        is_events = self._kind == "tensorboard"
        pattern = f"{self.pattern}/**/*tfevents*" if is_events and "tfevents" not in self.pattern else self.pattern
        for path in sorted(glob.glob(pattern, recursive=True)):
            if path not in self._files and os.path.isfile(path):
                self._files[path] = _EventFile(path) if is_events else _TextFile(path, self._kind == "csv")

    def _named(self, row: Row, path: str) -> Row:
        """Runs with the same tags lie in folders of their own, which the objective's name may begin with."""
        own = self._objective.removeprefix(f"{Path(path).parent.name}/")
        return {_COUNTS.get(name.lower(), self._objective if name == own else name): row[name] for name in row}

    def _report(self, row: Row, path: str, is_old: bool) -> Report | None:
        """A row without the objective only adds to the next one of its epoch."""
        if self._others.get("epoch") != row.get("epoch", self._others.get("epoch")):
            self._others = {}
        metrics = self._others = self._others | row
        if self._objective not in row:
            return None
        self._others = {}
        if self._first_step is None:
            self._first_step = metrics.get("step", 0)
        if self._unit == "epoch" and (step := metrics.pop("step", None)) is not None and self._first_step <= 1:
            metrics.setdefault("epoch", step)  # TensorBoard calls any count a step.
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
