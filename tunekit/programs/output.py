"""Turn a program's output into reports.

A line with the objective is a report. A line that shows progress inside an epoch, such as a bar or a batch's line, is
held back instead, and only the last one of its epoch counts.
"""

import re
from collections import deque
from collections.abc import Collection
from dataclasses import replace

from tunekit.model.axis import Axis
from tunekit.programs import grammar
from tunekit.protocol.attempt import Notice, Report

_LONGEST_LINE = 10_000
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|\x08")
_FRACTION = re.compile(r"(?<![\w./])(\d+)/(\d+)(?![\w./])")
_HEADING = re.compile(rf"\W*{grammar.EPOCH.pattern}", re.IGNORECASE)
_BAR = re.compile(r"[━█]|%\||\dit/s|\ds/it")
_ROUND = re.compile(r"\[(\d+)\]\t")  # XGBoost's and LightGBM's.
_USE_FILES = "for exact values, name the program's own log in `command`'s `metrics`"


class OutputReader:
    def __init__(self, objective: str | None, axis: Axis, pattern: str | None, values: Collection[object] = ()) -> None:
        """`values` are the config's, of which one may be a shorter length."""
        self._lengths = [axis.end, *(value for value in values if type(value) is int and value < axis.end)]
        self.lines_with_numbers: deque[str] = deque(maxlen=500)
        """The latest that were no report."""
        self._objective, self._axis, self._pattern = objective or "", axis, pattern
        self._unfinished = b""
        self._qualifier: str | None = None
        self._heading: float | None = None
        self._is_under_a_bar = False
        self._first_round: int | None = None
        self._held: Report | None = None
        self._redrawn: set[float] = set()
        self._news: list[Report | Notice] = []

    def read(self, data: bytes, is_last: bool) -> list[Report | Notice]:
        """Raises `Ambiguous`."""
        *parts, rest = re.split(rb"(\r*\n|\r(?=[^\r\n]))", self._unfinished + data + b"\n" * is_last)
        self._unfinished, self._news = rest[-_LONGEST_LINE:], []
        for text, ending in zip(parts[::2], parts[1::2], strict=True):
            self._take(_COLOUR.sub("", text[:_LONGEST_LINE].decode(errors="replace")), is_redrawn=ending == b"\r")
        if is_last:
            self._release()
        return self._news

    def _take(self, text: str, is_redrawn: bool) -> None:
        if self._pattern:
            line = grammar.parse_by_pattern(text, self._pattern, self._objective)
        else:
            line = grammar.parse(text, self._objective, self._axis.unit) if self._objective else None
        if line is None or not self._is_the_objective(line):
            self._note_other_line(text)
            return
        self._check_total(line.total)
        metrics = line.metrics if self._heading is None or self._pattern else {"epoch": self._heading} | line.metrics
        if numbered := _ROUND.match(text):
            self._first_round = int(numbered[1]) if self._first_round is None else self._first_round
            metrics = {self._axis.unit: int(numbered[1]) + (self._first_round == 0)} | metrics
        report = Report(metrics, source=f"in the line `{text.strip()[:100]}`", origin=re.sub(grammar.NUMBER, "", text))
        report = replace(report, is_from_a_bar=self._is_under_a_bar or bool(_BAR.search(text)))
        fraction = _FRACTION.search(grammar.EPOCH.sub("", text))
        is_placed = "epoch" in metrics and "step" not in metrics and self._axis.unit == "epoch"
        if is_placed and (is_redrawn or (fraction and not self._pattern)):
            self._hold(report)
            if fraction and fraction[1] == fraction[2] and not is_redrawn and "%|" not in text:
                self._release()
        elif is_redrawn:
            self._redrawn.add(metrics.get(self._objective, 0.0))
        else:
            if self._held and self._held.metrics["epoch"] == metrics.get("epoch"):
                self._held = None  # This line sums the epoch up.
            self._release()
            self._news.append(report)
            if self._redrawn - {metrics.get(self._objective)}:
                self._warn_of_progress("only the state in which a line ends is a report")
            self._redrawn.clear()

    def _is_the_objective(self, line: grammar.Line) -> bool:
        """Once `loss` has come by itself, `test loss` is another name."""
        self._qualifier = line.qualifier if self._qualifier is None else self._qualifier
        if self._qualifier and line.qualifier != self._qualifier:
            raise grammar.ambiguous_name(self._objective, [self._qualifier, line.qualifier])
        return line.qualifier == self._qualifier

    def _note_other_line(self, text: str) -> None:
        if re.search(r"\d", text):
            self.lines_with_numbers.append(text.strip()[:300])
        heading = _HEADING.match(text) if self._axis.unit == "epoch" and "=" not in text[:8] else None
        if heading and (self._heading is not None or heading["total"] or float(heading["count"]) <= 1):
            self._heading, self._is_under_a_bar = float(heading["count"]), bool(_BAR.search(text))
            self._check_total(int(heading["total"]) if heading["total"] else None)
            if self._held and self._heading > self._held.metrics["epoch"]:
                self._release()

    def _hold(self, report: Report) -> None:
        if self._held and self._held.metrics["epoch"] != report.metrics["epoch"]:
            self._release()
        elif self._held and self._held.metrics.get(self._objective) != report.metrics.get(self._objective):
            self._warn_of_progress("the last value of each epoch is taken, which may be rounded or of one batch")
        self._held = report

    def _release(self) -> None:
        if self._held:
            self._news.append(self._held)
            self._held = None

    def _warn_of_progress(self, consequence: str) -> None:
        message = f"{self._objective} is read from a progress bar or from lines for each batch, so {consequence}"
        self._news.append(Notice("progress_lines", f"{message}; {_USE_FILES}"))

    def _check_total(self, total: int | None) -> None:
        end, key = self._axis.end, self._axis.key
        if total and {total, total + 1}.isdisjoint(self._lengths):  # A count from 0 may give its last number.
            message = f"the program counts to {total:,} {key}, but the search has `{key}: {end}`"
            self._news.append(Notice("own_total", f"{message}; pass {{{key}}} to the program, or change `{key}`"))
