"""Find the metrics that a program prints, each with a `pattern` that reads just that one.

A number's *label* is the text between it and the number before it. A pattern keeps the words that begin the line, and
the labels of the metric and of the count, and lets anything stand between those.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from tunekit.importers.command.metrics import in_lower_case, is_held_out, mode_of
from tunekit.importers.command.observation import Series

_DIGITS = r"[\d.,]*\d"
_VALUE = rf"[-+]?(?:{_DIGITS}(?:[eE][-+]?\d+)?|(?i:nan|inf))"
_NUMBER = re.compile(r"(?<![\w@.])(?<![A-Za-z]-)[-+]?(?:(?:\d+(?:,\d{3})*\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|nan\b)(?!'s)")
"""This matches a number that stands by itself, unlike those in `top1`, `Acc@1`, `top-1` and LightGBM's `1's`."""
_THOUSANDS = re.compile(r"[kKM]\b")
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_COUNTS = {"epoch": r"\bepoch\W*$", "step": r"(\b|_)(step|steps|iter|iteration|timesteps)\W*$"}
_BATCHES = re.compile(r"(?<!epoch)(?<!epoch )(?<!epoch \[)(?<!epoch: )(?<![\d.])\d+ ?/ ?\d+|%\||it/s", re.IGNORECASE)
"""This matches a progress bar, or a fraction such as `64/640` that does not count epochs."""
_FILLER = re.compile(r"\b(tensor|array|np\.float\d+|set|INFO|DEBUG|WARNING)\b")
_LONGEST_LABEL = 32
_MOST_LINES = 20_000


class _Number(NamedTuple):
    label: str
    text: str
    start: int
    is_abbreviated: bool
    """Whether it counts thousands or millions, as in `2k`."""


def printed_series(output: str) -> list[Series]:
    """Return a series for each number in the output whose label is like a metric's name."""
    # Of a line that was drawn several times, only the last state is read.
    lines = [_COLOUR.sub("", line).rstrip("\r").rpartition("\r")[2] for line in output.split("\n")[-_MOST_LINES:]]
    one_of_each_kind = {_NUMBER.sub("", line): line for line in lines}
    found: dict[str, Series] = {}
    for line in one_of_each_kind.values():
        for name, pattern, is_of_batches in _readings_of(line):
            if pattern not in found:
                found[pattern] = Series(name, "output", pattern, list(_rows_in(lines, pattern)), is_of_batches)
    return [series for series in found.values() if series.rows]


def _rows_in(lines: list[str], pattern: str) -> Iterator[dict[str, float]]:
    for match in filter(None, map(re.compile(pattern).search, lines)):
        try:
            yield {name: float(text.replace(",", "")) for name, text in match.groupdict().items()}
        except ValueError:
            continue  # It only looks like a number, as a version does.


def _readings_of(line: str) -> Iterator[tuple[str, str, bool]]:
    """Yield the name and the pattern of each metric in the line, and whether a count of batches comes before it."""
    numbers = _numbers_in(line)
    for number in numbers:
        name = _name_of(number, line)
        if mode_of(name) is None:
            continue
        pattern = _pattern_for({name: number} | _counts_among(numbers), numbers[0])
        read = re.search(pattern, line)
        if read and read.start(name) == number.start:
            yield name, pattern, bool(_BATCHES.search(line, 0, number.start))


def _numbers_in(line: str) -> list[_Number]:
    numbers, end = [], 0
    for match in _NUMBER.finditer(line):
        is_abbreviated = bool(_THOUSANDS.match(line, match.end()))
        numbers.append(_Number(line[end : match.start()], match[0], match.start(), is_abbreviated))
        end = match.end() + is_abbreviated
    return numbers


def _name_of(number: _Number, line: str) -> str:
    """Name a number by the last words of its label. "Test set: loss 0.3, accuracy 0.9" has a `test_accuracy`."""
    label = _FILLER.sub("", number.label).rstrip(" |│")  # In a table, the name is in the cell before the number's.
    clause = re.split(r"[,;|│]|\s-\s", label)[-1]
    words = re.findall(r"[a-z][a-z0-9]*|(?<=[@-])\d+", in_lower_case(clause))[-4:]
    if mode_of("_".join(words)) and not is_held_out("_".join(words)) and not _names_the_training(words):
        earlier = re.findall(r"[a-z]+", line[: number.start].lower())
        splits = [word for word in earlier if is_held_out(word) or _names_the_training([word])]
        words = splits[-1:] + words
    return "_".join(words).lstrip("0123456789_")


def _names_the_training(words: list[str]) -> bool:
    return any(word.startswith("train") for word in words)


def _counts_among(numbers: list[_Number]) -> dict[str, _Number]:
    """Return the line's epoch, or else its step. Beside an epoch, a step is only a place inside that."""
    for unit, label in _COUNTS.items():
        for number in numbers:
            if re.search(label, number.label, re.IGNORECASE) and not number.is_abbreviated:
                return {unit: number}
    return {}


def _pattern_for(groups: dict[str, _Number], first: _Number) -> str:
    parts = []
    if first not in groups.values() and re.search("[A-Za-z]", first.label):
        parts.append(_literal(first.label.strip()[:_LONGEST_LABEL]))
    for name, number in sorted(groups.items(), key=lambda group: group[1].start):
        value = _DIGITS if name in _COUNTS else _VALUE
        label = re.sub(r"^[^A-Za-z]+", "", number.label[-_LONGEST_LABEL:])
        parts.append(rf"{_literal(label)}(?P<{name}>{value})")
    return ".*?".join(parts)


def _literal(text: str) -> str:
    """Return a pattern for this text, in which the spaces may vary, as they do where numbers are aligned."""
    return r"\s*".join(re.sub(r"([.^$*+?{}\[\]\\|()])", r"\\\1", part) for part in re.split(r"\s+", text))
