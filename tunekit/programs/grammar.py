"""Names and numbers in a line of output (docs/programs.md)."""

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
"""As in "Monitoring val_loss: 3 epochs of patience"."""
_DURATION_BEFORE = re.compile(r"\d (m?s|sec(ond)?s?|min(ute)?s?|h(ours?)?) $")
_COUNT = re.compile(r"(epoch|step|iter\w*)\W{0,3}[\d,/]+", re.IGNORECASE)
_SUMMARIES = {"best", "lowest", "highest", "min", "max", "initial"}
# Such as "Epoch [3/10]", "'epoch': 0.25" or "step 1,500".
EPOCH = re.compile(rf"{_START}epoch\W{{0,3}}(?P<count>\d+(?:\.\d+)?)(?: ?/ ?(?P<total>\d+))?", re.IGNORECASE)
_STEP = r"\W{0,3}(?P<count>\d{1,3}(?:,\d{3})+(?!\d)|\d+(?![.\d]*\d))(?: ?/ ?(?P<total>\d+))?"
_STEPS = {
    "epoch": re.compile(rf"{_START}(?:global_)?step{_STEP}", re.IGNORECASE),
    "step": re.compile(rf"{_START}(?:(?:global_)?step|iter(?:ation)?){_STEP}", re.IGNORECASE),
}


class Ambiguous(Exception):
    """With a problem and its fix."""


class Line(NamedTuple):
    metrics: dict[str, float]
    qualifier: str = ""
    """The word before the objective's name, as in "test loss"."""
    total: int | None = None
    """The epochs or steps that the program says it has, as in "3/10"."""


def parse(line: str, objective: str, unit: Unit) -> Line | None:
    """`None` if the line has no value of the objective."""
    if objective.rpartition("/")[2] not in line:
        return None
    try:
        metrics = numbers(flatten(json.loads(line), "/"))
    except (ValueError, AttributeError):
        return _parse_text(line, objective, unit)
    return Line(metrics) if objective in metrics else None


def parse_by_pattern(line: str, pattern: str, objective: str) -> Line | None:
    found = numbers(match.groupdict()) if (match := re.search(pattern, line)) else {}
    metrics = {objective if name == group_for(objective) else name: value for name, value in found.items()}
    return Line(metrics) if metrics else None


def group_for(objective: str) -> str:
    """A group's name can only have letters, digits and underscores."""
    return re.sub(r"\W|^(?=\d)", "_", objective)


def numbers(found: Mapping[str, Any]) -> dict[str, float]:
    metrics = {}
    for name, value in found.items():
        try:
            metrics[name] = float(value.replace(",", "") if _is_number(value) else value)
        except (TypeError, ValueError):
            continue  # Text beside the numbers.
    return metrics


def _is_number(value: object) -> bool:
    return isinstance(value, str) and bool(re.fullmatch(NUMBER, value))


def _parse_text(line: str, objective: str, unit: Unit) -> Line | None:
    separator = rf"(?:{_SEPARATOR}|\s+)" if " " in objective else _SEPARATOR
    found: dict[str, set[str]] = {}
    own = rf"{_START}{re.escape(objective)}{separator}(?i:{_VALUE})(?P<tail>[kKM]\b|,\d+\b)?"
    for match in re.finditer(own, line):
        word = before[1] if (before := _WORD_BEFORE.search(line, 0, match.start())) else ""
        if _DURATION_BEFORE.search(_COUNT.sub("", line[: match.start()])) and line.count(objective) == 1:
            word = ""
        is_prose = word and _WORDS_AFTER.match(line, match.end()) and not _COUNT.search(line)
        if word.lower() not in _SUMMARIES and not is_prose:
            found.setdefault(word, set()).add(match["value"] + (match["tail"] or ""))
    if not found:
        return None
    qualifier = "" if "" in found else next(iter(found))
    if qualifier and len(found) > 1:
        raise ambiguous_name(objective, list(found))
    [value, *others] = found[qualifier]
    if others or not _is_number(value):
        problem = f"`{objective}` has two values" if others else f"`{value}` is not a plain number"
        raise Ambiguous(f"{problem} in the line `{line.strip()[:100]}`", "Give `command` a `pattern`, or `metrics`.")
    pairs = {match["name"]: match["value"] for match in _PAIR.finditer(line)}
    total = None
    for name, pattern in ("epoch", EPOCH), ("step", _STEPS[unit]):
        if count := pattern.search(line):
            pairs = {other: text for other, text in pairs.items() if other.lower() != name} | {name: count["count"]}
            total = int(count["total"]) if name == unit and count["total"] else total
    return Line(numbers(pairs | {objective: value}), qualifier, total)


def ambiguous_name(objective: str, qualifiers: list[str]) -> Ambiguous:
    names = " and ".join(f"`{f'{word} {objective}'.strip()}`" for word in qualifiers)
    likeliest = min(filter(None, qualifiers), key=lambda word: not word.lower().startswith(("val", "eval", "dev")))
    example = f"{likeliest} {objective}"
    fix = f"Name the one that you mean in full, like `metric: {example}`, or give `command` a `pattern` or `metrics`."
    return Ambiguous(f"`{objective}` is ambiguous: the output has {names}", fix)
