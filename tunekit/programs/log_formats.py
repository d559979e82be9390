"""Read rows of numbers from a program's log while it grows: CSV, JSON lines, or TensorBoard's events.

Each row is given once, even if the program writes its whole file anew. A score that cannot be read is refused.
"""

import csv
import io
import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tunekit.basics.values import flatten
from tunekit.programs.grammar import Ambiguous, numbers

Row = dict[str, float]

COUNTS = {"epoch": "epoch", "step": "step", "global_step": "step", "_step": "step", "current_steps": "step"}
"""The names under which loggers write their count, and what tunekit calls each."""
_COMPARED_BYTES = 2000


class TextLog:
    """A log in CSV or in JSON lines."""

    is_of_add_hparams = False

    def __init__(self, path: str, is_csv: bool, objective: str) -> None:
        self._path = path
        self._name = Path(path).name
        self._is_csv = is_csv
        self._objective = objective
        self._given: list[int] = []
        """A digest of each row that has been given out."""
        self._inherited = 0
        """How many rows an earlier attempt left."""
        self._go_to_the_start()

    def _go_to_the_start(self) -> None:
        """Forget how far the file was read, as for a new one. `_given` stays, so that no row is given out twice."""
        self._offset = 0
        self._last_bytes = b""
        """The bytes just before the offset. If they change, the file has been written anew."""
        self._rows_read = 0
        self._delimiter = ","
        self._header: list[str] = []
        self._scored: Row | None = None
        """The latest row with a score."""
        self._unscored: list[Row] = []
        """The rows since then whose cell for the objective is empty."""
        self._gaps: list[int] = []
        """How many such rows came before each score."""

    def new_rows(self, is_last: bool, is_old: bool) -> Iterator[Row]:
        """Yield the rows that are new since the last call.

        `is_last` says that the file is whole. `is_old` says that an earlier attempt wrote it, so nothing is refused.
        """
        text, is_rewritten = self._new_text(is_last, is_old)
        records = self._csv_records(text) if self._is_csv else self._json_records(text, is_old)
        rows = [self._row(cells, is_old) for cells in records]
        if is_rewritten:
            if len(rows) < self._inherited:
                self._given.clear()  # The program has started over, and may repeat itself.
            self._inherited = 0
        if is_old:
            self._inherited = len(rows)
        yield from filter(self._note_and_tell_if_new, rows)
        if is_last:
            yield from self._rows_that_diverged()

    def _new_text(self, is_last: bool, is_old: bool) -> tuple[str, bool]:
        """Return the whole lines that have been added, and whether the file was written anew and so is read again."""
        with open(self._path, "rb") as file:
            file.seek(self._offset - len(self._last_bytes))
            is_rewritten = file.read(len(self._last_bytes)) != self._last_bytes
            if is_rewritten:
                self._go_to_the_start()
                file.seek(0)
            data = file.read()
        whole_lines = data if is_last else data[: data.rfind(b"\n") + 1]
        # A line that an earlier attempt left torn is skipped, as what is appended after it begins a new one.
        consumed = data if is_old else whole_lines
        self._offset += len(consumed)
        self._last_bytes = (self._last_bytes + consumed)[-_COMPARED_BYTES:]
        return whole_lines.decode("utf-8-sig", errors="replace"), is_rewritten

    def _note_and_tell_if_new(self, row: Row) -> bool:
        """Count a row as read. It is new unless one with its count and its score was given out at its place before."""
        index = self._rows_read
        self._rows_read += 1
        digest = hash(tuple(f"{row.get(name, math.nan):.12g}" for name in ("epoch", "step", self._objective)))
        if index < len(self._given) and self._given[index] == digest:
            return False
        self._given[index:] = [digest]
        return True

    def _rows_that_diverged(self) -> list[Row]:
        """Return the last rows with NaN as their score, if their empty cells break the rhythm of the scores.

        pandas writes NaN as an empty cell. Only that rhythm tells it from an epoch without an evaluation.
        """
        usual_gaps = set(self._gaps[1:] or self._gaps)
        missed = self._rows_that_lack_their_score()
        if len(usual_gaps) > 1 or len(missed) <= max(usual_gaps, default=0):
            return []
        return [row | {self._objective: math.nan} for row in missed]

    def _rows_that_lack_their_score(self) -> list[Row]:
        """Return the rows since the last score, less those with other metrics, as Lightning writes for the training."""
        return [row for row in self._unscored if self._scored is None or row.keys() <= self._scored.keys()]

    def _csv_records(self, text: str) -> Iterator[dict[str | None, Any]]:
        """Yield each line's cells by their column. As in `csv.DictReader`, cells beyond the header are under `None`."""
        if text and self._objective not in self._header:
            self._delimiter = _delimiter_of(text, self._objective)
        for cells in _split(text, self._delimiter):
            if self._is_a_header(cells):
                self._header = cells
            else:
                yield {None: cells[len(self._header) :], **dict(zip(self._header, cells, strict=False))}

    def _is_a_header(self, cells: list[str]) -> bool:
        """Tell whether a line names the columns. A later one may, after a title or when a logger adds a column."""
        if not self._header:
            return True
        repeats_a_name = bool(set(cells) & set(self._header) - {""})
        if self._objective in self._header and not repeats_a_name:
            return False
        return not numbers(dict(zip(cells, cells, strict=True)))

    def _json_records(self, text: str, is_old: bool) -> Iterator[dict[str, Any]]:
        """Yield each line's object. Any other line is skipped, unless it seems to hold a score."""
        for line in text.split("\n"):
            try:
                yield flatten(json.loads(line), "/")
            except (ValueError, AttributeError):
                is_whole = line.count("{") == line.count("}") > 0  # A kill can leave half a line.
                if is_whole and self._objective.rpartition("/")[2] in line and not is_old:
                    problem = f"`{line.strip()[:100]}` in {self._name} is not a JSON object"
                    raise Ambiguous(problem, "Let the program write each line with `json.dumps`.") from None

    def _row(self, cells: dict[Any, Any], is_old: bool) -> Row:
        """Return a record's numbers, and note whether the score is among them."""
        surplus = cells.pop(None, [])
        # Where commas do not divide the cells, one inside a cell may be a decimal comma.
        found = numbers({name: cell for name, cell in cells.items() if self._delimiter == "," or "," not in cell})
        row = {COUNTS.get(name.lower(), name): value for name, value in found.items()}
        if self._objective in cells and not is_old:
            self._refuse_an_unreadable_score(cells, surplus, row)
        if self._objective in row:
            self._scored = row
            self._gaps.append(len(self._rows_that_lack_their_score()))
            self._unscored = []
        elif self._objective in cells:
            self._unscored.append(row)
        return row

    def _refuse_an_unreadable_score(self, cells: dict[Any, Any], surplus: list[str], row: Row) -> None:
        """Raise `Ambiguous` for a score such as `0,5`, which would otherwise be misread or silently go missing.

        In a file divided by commas, a decimal comma shows as a row that is longer than its header.
        """
        if any(surplus):
            problem = f"the row `{self._delimiter.join([*cells.values(), *surplus])[:100]}` is longer than its header"
            raise Ambiguous(f"{problem}, in {self._name}", "Name each column, and write 0.5 for 0,5.")
        cell = cells[self._objective]
        if self._objective not in row and re.search(r"\d", str(cell)):
            raise Ambiguous(f"`{cell}` in {self._name} is not a plain number", "Let the program write it like 0.5.")


def _delimiter_of(text: str, objective: str) -> str:
    """Return the delimiter that makes the objective a column, or else the commonest one.

    Some programs write semicolons or tabs into a file that they call CSV.
    """

    def fit(delimiter: str) -> tuple[bool, int]:
        return any(objective in cells for cells in _split(text, delimiter)), text.count(delimiter)

    return max(",;\t", key=fit)


def _split(text: str, delimiter: str) -> Iterator[list[str]]:
    """Yield the cells of each line that is not blank. A single empty cell is a row, as pandas writes NaN so."""
    for cells in csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True):
        if any(cells) or cells == [""]:
            yield [cell.strip() for cell in cells]


class EventLog:
    """A file of TensorBoard's events."""

    def __init__(self, path: str) -> None:
        from tensorboard.backend.event_processing.event_file_loader import EventFileLoader

        self.is_of_add_hparams = False
        """Whether `add_hparams` wrote it. Such a file holds final values, all at step 0."""
        self._loader = EventFileLoader(path)
        self._has_scalars = False

    def new_rows(self, is_last: bool, is_old: bool) -> Iterator[Row]:
        """Yield a row for each scalar that is new since the last call."""
        from tensorboard.util.tensor_util import make_ndarray

        for event in self._loader.Load():
            for value in event.summary.value:
                if value.tag == "_hparams_/session_end_info":
                    self.is_of_add_hparams |= not self._has_scalars
                    continue
                tensor = make_ndarray(value.tensor)
                if tensor.shape == () and tensor.dtype.kind in "fiu":
                    self._has_scalars = True
                    name = COUNTS.get(value.tag.lower(), value.tag)
                    # By way of its text, a float32 of 0.1 becomes 0.1 and not 0.10000000149.
                    yield {"step": event.step, name: float(str(tensor))}
