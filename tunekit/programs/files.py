"""Turn the files in which a program logs its metrics into reports, while they grow.

A row with the objective is a report. The rows before it add their metrics to it, and so do those after it that are of
the same epoch. Any others after the last score are a summary.

    {"epoch": 9, "loss": 0.1}
    {"epoch": 9, "latency": 50}   This is of epoch 9, as earlier epochs have had a latency too.
    {"epoch": 9, "test": 0.7}     This name is new. It is of epoch 9 if another score follows, and otherwise a summary.
"""

import csv
import glob
import os
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

from tunekit.model.axis import Axis
from tunekit.programs.grammar import Ambiguous
from tunekit.programs.log_formats import COUNTS, EventLog, Row, TextLog
from tunekit.protocol.attempt import LateRow, Report, Summary


class FileReader:
    def __init__(self, kind: str, pattern: str, objective: str | None, axis: Axis) -> None:
        self.names: dict[str, None] = {}
        """All the names that have been logged, for a hint if the objective is not among them."""
        self.pattern = pattern
        self._kind = kind
        self._objective = objective or ""
        self._axis = axis
        self._logs: dict[str, TextLog | EventLog] = {}
        self._first_step: float | None = None
        self._folder_of_the_objective: str | None = None
        self._since_the_last_score: Row = {}
        self._latest_score: Row = {}
        """All that has been logged for the latest score so far, with its counts as the log has them."""
        self._names_of_earlier_epochs: set[str] = set()
        self._late_or_summary: Row = {}
        """New names after the latest score. They are of its epoch if another score comes, and otherwise a summary."""
        self._rows_of_add_hparams: list[tuple[Row, str]] = []
        self._scores = 0
        self._old_logs = 0
        self.earlier = self.read(is_last=False, is_old=True)
        """The reports that were in the files before this attempt. `read` never gives them again."""
        self._old_logs = len(self._logs)
        self._names_of_earlier_epochs.update(self._latest_score)
        self._latest_score, self._late_or_summary = {}, {}  # No new row adds to a score of an earlier attempt.

    def read(self, is_last: bool, is_old: bool = False) -> list[Report]:
        """Return the new reports. Set `is_last` once the program has ended well. Raises `Ambiguous`."""
        self._find_logs()
        reports: list[Report] = []
        for path, log in self._logs.items():
            rows = self._new_rows(path, is_last, is_old)
            # `add_hparams` writes a file of its own, which mostly repeats a score of the real log, at step 0.
            is_beside_a_real_log = log.is_of_add_hparams and len(self._logs) > self._old_logs + 1
            if not is_beside_a_real_log:
                reports += [report for row in rows for report in self._reports_of(row, path, is_old)]
            elif not is_old:
                self._rows_of_add_hparams += [(row, path) for row in rows]
        if is_last:
            reports += self._last_reports()
        return reports

    def _find_logs(self) -> None:
        """Begin to follow each new file that matches the pattern. A program creates its logs only as it runs."""
        pattern = self.pattern
        if self._kind == "tensorboard" and "tfevents" not in pattern:
            pattern += "/**/*tfevents*"
        for path in sorted(glob.glob(pattern, recursive=True)):
            if path in self._logs or not os.path.isfile(path):
                continue
            if self._kind == "tensorboard":
                self._logs[path] = EventLog(path)
            else:
                self._logs[path] = TextLog(path, self._kind == "csv", self._name_in(path))

    def _name_in(self, path: str) -> str:
        """Return the objective's name inside one log. `val/loss` may mean the `loss` in the folder `val`."""
        return self._objective.removeprefix(f"{Path(path).parent.name}/")

    def _new_rows(self, path: str, is_last: bool, is_old: bool) -> list[Row]:
        """Return a log's new rows, with one row for each step, and with the objective under its full name."""
        try:
            rows = list(self._logs[path].new_rows(is_last, is_old))
        except FileNotFoundError:
            return []  # The program is replacing it.
        except csv.Error as error:
            raise Ambiguous(f"{Path(path).name} is not CSV: {error}", "Correct `metrics`.") from None
        full_names = {self._name_in(path): self._objective}
        rows = list(
            merged_by_step([{full_names.get(name, name): value for name, value in row.items()} for row in rows])
        )
        for row in rows:
            self.names |= dict.fromkeys(row)
        return rows

    def _last_reports(self) -> list[Report]:
        """Return what counts only at the end: `add_hparams` if no other log had a score, and what followed the last."""
        reports: list[Report] = []
        if not self._folder_of_the_objective:
            for row, path in self._rows_of_add_hparams:
                reports += self._reports_of(row, path, is_old=False)
        rest = _without_counts(self._late_or_summary | self._since_the_last_score)
        if self._scores and rest:
            reports.append(Summary(rest, origin=self.pattern))
        return reports

    def _reports_of(self, row: Row, path: str, is_old: bool) -> Iterator[Report]:
        """Return the reports that this row completes.

        A row that is of the latest score's epoch is reported at once if earlier epochs have had its names too.
        """
        if not self._is_of_the_latest_score(row):
            yield from self._reports_of_the_next_score(row, path, is_old)
            return
        self._latest_score |= row
        metrics = _without_counts(row)
        if self._names_of_earlier_epochs.isdisjoint(metrics):
            self._late_or_summary |= metrics
        else:
            yield LateRow(metrics, origin=path)

    def _is_of_the_latest_score(self, row: Row) -> bool:
        """It is if no later epoch has begun, and it is counted as that score is and repeats no other name."""
        latest = self._latest_score
        if not latest or self._since_the_last_score or self._objective in row:
            return False
        counts, of_the_score = _counts_of(row), _counts_of(latest)
        has_its_count = counts.items() <= of_the_score.items() if counts else not of_the_score
        return has_its_count and latest.keys().isdisjoint(_without_counts(row))

    def _reports_of_the_next_score(self, row: Row, path: str, is_old: bool) -> Iterator[Report]:
        """Return the report of a row with a score. Any other row is kept, and adds to the next score of its epoch."""
        if "epoch" in row and row["epoch"] != self._since_the_last_score.get("epoch", row["epoch"]):
            self._since_the_last_score = {}
        self._since_the_last_score |= row
        if self._objective not in row:
            return
        if self._late_or_summary:
            yield LateRow(self._late_or_summary, origin=path)
        self._names_of_earlier_epochs.update(self._latest_score)
        metrics, self._since_the_last_score = self._since_the_last_score, {}
        self._latest_score, self._late_or_summary = dict(metrics), {}
        self._scores += 1
        self._interpret_the_step(metrics)
        if not is_old:
            self._check_folder(Path(path).parent.name)
        counts = " ".join(f"{name}={row[name]:g}" for name in ("epoch", "step") if name in row)
        source = f"in {Path(path).name}, {counts}".removesuffix(", ")
        yield Report(metrics, source=source, origin=path)

    def _interpret_the_step(self, metrics: Row) -> None:
        """Rename a report's `step` for a search in epochs, as TensorBoard calls any count a step.

        Steps that begin at 0 or 1 are epochs. Others are batches, which do not place the report.
        """
        step = metrics.get("step", 0)
        if self._first_step is None:
            self._first_step = step
        if self._shows_a_baseline(metrics, step):
            self._first_step = step  # This report keeps its `step`, from which the adapter learns of the baseline.
        elif self._axis.unit == "epoch" and "step" in metrics:
            del metrics["step"]
            if "epoch" not in metrics:
                metrics["epoch" if self._first_step <= 1 else "global_step"] = step

    def _shows_a_baseline(self, metrics: Row, step: float) -> bool:
        """Tell whether this second score shows that the first, at step 0, came before training that counts batches."""
        if self._scores != 2 or self._first_step != 0 or not step:
            return False
        if "epoch" in metrics:
            return metrics["epoch"] == 0
        return step > self._axis.end

    def _check_folder(self, folder: str) -> None:
        """Refuse an objective that is logged in two folders, such as `train` and `val`. Either might be meant."""
        first = self._folder_of_the_objective = self._folder_of_the_objective or folder
        if folder != first:
            fix = f"Name the one that you mean, like `metric: {folder}/{self._objective}`, or narrow `metrics`."
            raise Ambiguous(f"`{self._objective}` is ambiguous: it is logged in `{first}` and in `{folder}`", fix)


def _counts_of(row: Row) -> Row:
    return {name: value for name, value in row.items() if name in COUNTS}


def _without_counts(row: Row) -> Row:
    return {name: value for name, value in row.items() if name not in COUNTS}


def merged_by_step(rows: list[Row]) -> Iterator[Row]:
    """Join the several rows in which loggers write the values of one step. A metric that comes again begins another."""
    for _, of_one_step in groupby(rows, lambda row: row.get("step", row.get("epoch"))):
        merged: Row = {}
        for row in of_one_step:
            repeated = row.keys() & merged.keys()
            if any(name not in ("step", "epoch") or row[name] != merged[name] for name in repeated):
                yield merged
                merged = {}
            merged |= row
        yield merged
