"""Find names and numbers in one line of a program's output, by the rules of docs/programs.md.

A line that could mean two different scores is refused, and never guessed at.
"""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from tunekit.basics.values import flatten
from tunekit.model.events import Unit

NUMBER = r"[-+]?(?:[1-9]\d{0,2}(?:,\d{3})+(?!\d)(?:\.\d+)?|(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|nan\b|inf\b)"
_START = r"(?<![\w/@.-])"
_VALUE = rf"['\"]?(?:(?:tensor|array|np\.float\d+)\(\[?)?(?P<value>{NUMBER})"
_SEPARATOR = r"['\"]?\s*[=:]\s*"
_PAIR = re.compile(rf"{_START}(?P<name>[A-Za-z_][\w/@.-]*){_SEPARATOR}{_VALUE}", re.IGNORECASE)
_WORD_BEFORE = re.compile(r"(?<![\w=/.-])([A-Za-z]+) $")
_WORDS_AFTER = re.compile(r" [A-Za-z]+ [A-Za-z]+\b(?!\s*[=:]|\s+[-+.]?\d)")
"""It matches words that run on after a number, as in "Monitoring val_loss: 3 epochs of patience"."""
_DURATION_BEFORE = re.compile(r"\d (m?s|sec(ond)?s?|min(ute)?s?|h(ours?)?) $")
_COUNT = re.compile(r"(epoch|step|iter\w*)\W{0,3}[\d,/]+", re.IGNORECASE)
_SUMMARIES = {"best", "lowest", "highest", "min", "max", "initial"}
# These match counts such as "Epoch [3/10]", "'epoch': 0.25" or "step 1,500".
EPOCH = re.compile(rf"{_START}epoch\W{{0,3}}(?P<count>\d+(?:\.\d+)?)(?: ?/ ?(?P<total>\d+))?", re.IGNORECASE)
_STEP = r"\W{0,3}(?P<count>\d{1,3}(?:,\d{3})+(?!\d)|\d+(?![.\d]*\d))(?: ?/ ?(?P<total>\d+))?"
_STEPS = {
    "epoch": re.compile(rf"{_START}(?:global_)?step{_STEP}", re.IGNORECASE),
    "step": re.compile(rf"{_START}(?:(?:global_)?step|iter(?:ation)?){_STEP}", re.IGNORECASE),
}


class Ambiguous(Exception):
    """A score cannot be read with certainty. The two arguments are the problem and its fix."""


class Line(NamedTuple):
    metrics: dict[str, float]
    qualifier: str = ""
    """The word before the objective's name, as in "test loss"."""
    total: int | None = None
    """The epochs or steps that the program says it has, as in "3/10"."""


def parse(line: str, objective: str, unit: Unit) -> Line | None:
    """Read a line of JSON or of text, if it has a value of the objective."""
    if objective.rpartition("/")[2] not in line:
        return None
    try:
        metrics = numbers(flatten(json.loads(line), "/"))
    except (ValueError, AttributeError):
        return _parse_text(line, objective, unit)
    return Line(metrics) if objective in metrics else None


def parse_by_pattern(line: str, pattern: str, objective: str) -> Line | None:
    """Read a line by the user's own pattern, in which each named group is a metric."""
    match = re.search(pattern, line)
    if match is None:
        return None
    found = numbers(match.groupdict())
    metrics = {objective if name == group_for(objective) else name: value for name, value in found.items()}
    return Line(metrics) if metrics else None


def group_for(objective: str) -> str:
    """Return the name of the objective's group in a pattern, which can only have letters, digits and underscores."""
    return re.sub(r"\W|^(?=\d)", "_", objective)


def numbers(found: Mapping[str, Any]) -> dict[str, float]:
    """Return those values that are numbers, or that spell one, such as "1,500"."""
    metrics = {}
    for name, value in found.items():
        try:
            metrics[name] = float(value.replace(",", "") if _is_number(value) else value)
        except (TypeError, ValueError):
            continue  # It is text beside the numbers.
    return metrics


def _is_number(value: object) -> bool:
    return isinstance(value, str) and bool(re.fullmatch(NUMBER, value))


def _parse_text(line: str, objective: str, unit: Unit) -> Line | None:
    """Read a line such as "epoch 3/10 loss=0.5 acc: 0.9". Raises `Ambiguous`."""
    values = _values_by_qualifier(line, objective)
    if not values:
        return None
    qualifier = "" if "" in values else next(iter(values))
    if qualifier and len(values) > 1:
        raise ambiguous_name(objective, list(values))
    score = _only_value(values[qualifier], line, objective)
    pairs = {match["name"]: match["value"] for match in _PAIR.finditer(line)}
    counts = {"epoch": EPOCH.search(line), "step": _STEPS[unit].search(line)}
    for name, count in counts.items():
        if count:
            pairs = {other: text for other, text in pairs.items() if other.lower() != name}
            pairs[name] = count["count"]
    own_count = counts[unit]
    total = int(own_count["total"]) if own_count and own_count["total"] else None
    return Line(numbers(pairs | {objective: score}), qualifier, total)


def _values_by_qualifier(line: str, objective: str) -> dict[str, set[str]]:
    """Return the objective's values in a line, by the word before its name. "best loss" and prose are left out."""
    separator = rf"(?:{_SEPARATOR}|\s+)" if " " in objective else _SEPARATOR
    # A tail such as the "k" of "12k", or the ",5" of "0,5", is kept, so that the value is refused and not misread.
    pattern = rf"{_START}{re.escape(objective)}{separator}(?i:{_VALUE})(?P<tail>[kKM]\b|,\d+\b)?"
    values: dict[str, set[str]] = {}
    for match in re.finditer(pattern, line):
        word = _qualifier_at(match.start(), line, objective)
        is_prose = word and _WORDS_AFTER.match(line, match.end()) and not _COUNT.search(line)
        if word.lower() not in _SUMMARIES and not is_prose:
            values.setdefault(word, set()).add(match["value"] + (match["tail"] or ""))
    return values


def _qualifier_at(start: int, line: str, objective: str) -> str:
    """Return the word before the objective's name, unless that is a unit of time, as in "12 sec loss=0.5".

    That word tells `val loss` from `train loss`, which are different metrics.
    """
    follows_a_duration = _DURATION_BEFORE.search(_COUNT.sub("", line[:start]))
    if follows_a_duration and line.count(objective) == 1:
        return ""
    word = _WORD_BEFORE.search(line, 0, start)
    return word[1] if word else ""


def _only_value(values: set[str], line: str, objective: str) -> str:
    """Return the objective's one value in a line. Raise `Ambiguous` if it has two, or one like `12k` or `0,5`."""
    value, *others = values
    if others:
        problem = f"`{objective}` has two values"
    elif not _is_number(value):
        problem = f"`{value}` is not a plain number"
    else:
        return value
    raise Ambiguous(f"{problem} in the line `{line.strip()[:100]}`", "Give `command` a `pattern`, or `metrics`.")


def ambiguous_name(objective: str, qualifiers: list[str]) -> Ambiguous:
    """Make the error for an objective that comes after different words. Its example is the one from a validation."""
    full_names = [f"{word} {objective}".strip() for word in qualifiers]
    names = " and ".join(f"`{name}`" for name in full_names)
    likeliest = min(filter(None, qualifiers), key=lambda word: not word.lower().startswith(("val", "eval", "dev")))
    example = f"{likeliest} {objective}"
    fix = f"Name the one that you mean in full, like `metric: {example}`, or give `command` a `pattern` or `metrics`."
    return Ambiguous(f"`{objective}` is ambiguous: the output has {names}", fix)
