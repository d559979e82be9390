"""Turn a program's output into reports.

A line with the objective is a report. A line that shows progress inside an epoch, such as a bar or a batch's line, is
held back instead, and only the last one of its epoch counts.
"""

import re
from collections import deque
from collections.abc import Collection

from tunekit.model.axis import Axis
from tunekit.programs import grammar
from tunekit.protocol.attempt import Notice, Report

_LONGEST_LINE = 10_000
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|\x08")
_FRACTION = re.compile(r"(?<![\w./])(\d+)/(\d+)(?![\w./])")
_HEADING = re.compile(rf"\W*{grammar.EPOCH.pattern}", re.IGNORECASE)
_BAR = re.compile(r"[━█]|%\||\dit/s|\ds/it")
_ROUND = re.compile(r"\[(\d+)\]\t")  # XGBoost and LightGBM begin each round's line like this.
_USE_FILES = "for exact values, name the program's own log in `command`'s `metrics`"
_LINE_END = re.compile(rb"(\r*\n|\r(?=[^\r\n]))")
"""It matches the end of a line, or the carriage return with which a bar goes back to draw itself again."""


class OutputReader:
    def __init__(self, objective: str | None, axis: Axis, pattern: str | None, values: Collection[object] = ()) -> None:
        """`values` are the config's, of which one may be a shorter length than the search's."""
        self.lines_with_numbers: deque[str] = deque(maxlen=500)
        """The latest lines that have numbers and were no report. A hint shows them if no score is ever found."""
        self._objective = objective or ""
        self._axis = axis
        self._pattern = pattern
        self._possible_lengths = [axis.end, *(value for value in values if type(value) is int and value < axis.end)]
        self._unfinished_line = b""
        self._qualifier: str | None = None
        """The word that stood before the objective's name when it first came, as in "val loss"."""
        self._heading: float | None = None
        """The epoch of the latest heading, such as "Epoch 3/10" on a line of its own."""
        self._is_under_a_bar = False
        self._first_round: int | None = None
        self._held: Report | None = None
        """The latest line of progress in this epoch. It becomes a report unless a better line follows."""
        self._redrawn_scores: set[float] = set()
        self._messages: list[Report | Notice] = []

    def read(self, data: bytes, is_last: bool) -> list[Report | Notice]:
        """Parse more output, and return the reports and notices in the lines that it completes. Raises `Ambiguous`."""
        if is_last:
            data += b"\n"
        *parts, rest = _LINE_END.split(self._unfinished_line + data)
        self._unfinished_line = rest[-_LONGEST_LINE:]
        self._messages = []
        for line, ending in zip(parts[::2], parts[1::2], strict=True):
            text = _COLOUR.sub("", line[:_LONGEST_LINE].decode(errors="replace"))
            self._take(text, is_redrawn=ending == b"\r")
        if is_last:
            self._release()
        return self._messages

    def _take(self, text: str, is_redrawn: bool) -> None:
        """Pass a line with the objective on as a report, or hold it back if it only shows progress inside an epoch.

        A passing state of a bar gives no report, unless its epoch places it. A line without the objective may be a
        heading.
        """
        line = self._parse(text)
        if line is None or not self._is_the_objective(line):
            self._note_other_line(text)
            return
        self._check_total(line.total)
        report = self._report_of(line, text)
        batches = _FRACTION.search(grammar.EPOCH.sub("", text))
        shows_progress = is_redrawn or bool(batches and not self._pattern)
        if shows_progress and self._is_placed_by_its_epoch(report):
            self._hold(report)
            is_the_last_batch = batches and batches[1] == batches[2]
            # tqdm may draw a full bar once more, with newer values.
            if is_the_last_batch and not is_redrawn and "%|" not in text:
                self._release()
        elif is_redrawn:
            self._redrawn_scores.add(report.metrics.get(self._objective, 0.0))
        else:
            self._pass_on(report)

    def _parse(self, text: str) -> grammar.Line | None:
        """Read a line by the user's `pattern` if there is one, and otherwise by the usual rules for the objective."""
        if self._pattern:
            return grammar.parse_by_pattern(text, self._pattern, self._objective)
        if self._objective:
            return grammar.parse(text, self._objective, self._axis.unit)
        return None

    def _report_of(self, line: grammar.Line, text: str) -> Report:
        """Make a line's report. A count of its own wins over that of a heading, or of a boosting round."""
        metrics = line.metrics
        if self._heading is not None and not self._pattern:
            metrics = {"epoch": self._heading} | metrics
        if numbered := _ROUND.match(text):
            metrics = {self._axis.unit: self._counted_from_1(int(numbered[1]))} | metrics
        return Report(
            metrics,
            source=f"in the line `{text.strip()[:100]}`",
            origin=re.sub(grammar.NUMBER, "", text),
            is_from_a_bar=self._is_under_a_bar or bool(_BAR.search(text)),
        )

    def _counted_from_1(self, boosting_round: int) -> int:
        """Return a boosting round as a position. XGBoost counts from 0 and LightGBM from 1, so the first decides."""
        if self._first_round is None:
            self._first_round = boosting_round
        return boosting_round + 1 if self._first_round == 0 else boosting_round

    def _is_placed_by_its_epoch(self, report: Report) -> bool:
        return self._axis.unit == "epoch" and "epoch" in report.metrics and "step" not in report.metrics

    def _pass_on(self, report: Report) -> None:
        """Pass a finished line on as a report, after any that is held from an earlier epoch."""
        if self._held and self._held.metrics["epoch"] == report.metrics.get("epoch"):
            self._held = None  # This line sums the epoch up.
        self._release()
        self._messages.append(report)
        if self._redrawn_scores - {report.metrics.get(self._objective)}:
            self._warn_of_progress("only the state in which a line ends is a report")
        self._redrawn_scores.clear()

    def _is_the_objective(self, line: grammar.Line) -> bool:
        """Tell whether the line names the objective as the first such line did.

        Once `loss` has come by itself, `test loss` is another metric. After `val loss` it is ambiguous, and raises.
        """
        if self._qualifier is None:
            self._qualifier = line.qualifier
        if self._qualifier and line.qualifier != self._qualifier:
            raise grammar.ambiguous_name(self._objective, [self._qualifier, line.qualifier])
        return line.qualifier == self._qualifier

    def _note_other_line(self, text: str) -> None:
        """If this line without the objective is a heading, give its epoch to the lines below it.

        A line with a number is also kept, for the hint on where to find an objective that never comes.
        """
        if re.search(r"\d", text):
            self.lines_with_numbers.append(text.strip()[:300])
        heading = self._heading_in(text)
        if heading is None:
            return
        self._heading = float(heading["count"])
        self._is_under_a_bar = bool(_BAR.search(text))
        if heading["total"]:
            self._check_total(int(heading["total"]))
        if self._held and self._heading > self._held.metrics["epoch"]:
            self._release()

    def _heading_in(self, text: str) -> re.Match[str] | None:
        """Match a line that announces an epoch. To be believed, the first must give a total or begin the count."""
        is_a_setting = "=" in text[:8]
        heading = _HEADING.match(text)
        if self._axis.unit != "epoch" or is_a_setting or heading is None:
            return None
        is_credible = self._heading is not None or heading["total"] or float(heading["count"]) <= 1
        return heading if is_credible else None

    def _hold(self, report: Report) -> None:
        """Keep a line of progress in place of the one before it, which is passed on only if its epoch is over."""
        if self._held and self._held.metrics["epoch"] != report.metrics["epoch"]:
            self._release()
        elif self._held and self._held.metrics.get(self._objective) != report.metrics.get(self._objective):
            self._warn_of_progress("the last value of each epoch is taken, which may be rounded or of one batch")
        self._held = report

    def _release(self) -> None:
        """Pass the held line of progress on as its epoch's report, now that no better line of that epoch can come."""
        if self._held:
            self._messages.append(self._held)
            self._held = None

    def _warn_of_progress(self, consequence: str) -> None:
        message = f"{self._objective} is read from a progress bar or from lines for each batch, so {consequence}"
        self._messages.append(Notice("progress_lines", f"{message}; {_USE_FILES}"))

    def _check_total(self, total: int | None) -> None:
        """Warn if the program counts to another length than the search has. A count from 0 may end one short."""
        end, key = self._axis.end, self._axis.key
        if total and {total, total + 1}.isdisjoint(self._possible_lengths):
            message = f"the program counts to {total:,} {key}, but the search has `{key}: {end}`"
            self._messages.append(Notice("own_total", f"{message}; pass {{{key}}} to the program, or change `{key}`"))
