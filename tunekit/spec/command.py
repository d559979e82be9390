"""A program as training code: its command line, and the metrics in its output. No shell is ever involved."""

import json
import re
import shlex
import shutil
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from tunekit.spec.errors import Problem
from tunekit.spec.settings import Section
from tunekit.spec.values import flatten

_NUMBER = r"[-+]?(?:\d+\.?\d*(?:[eE][-+]?\d+)?|\.\d+|nan\b|inf\b)"
_PAIR = re.compile(rf"(?<![\w/@.-])([A-Za-z_][\w/@.-]*)['\"]?\s*[=:]\s*['\"]?({_NUMBER})", re.IGNORECASE)
# Such as "Epoch [3/10]", "'epoch': 0.25" or "step 1,500".
_COUNTS = {
    "epoch": re.compile(r"\bepoch\W{0,3}(\d+(?:\.\d+)?)", re.IGNORECASE),
    "step": re.compile(r"\b(?:global_)?step\W{0,3}(\d{1,3}(?:,\d{3})+(?!\d)|\d+(?![.\d]*\d))", re.IGNORECASE),
}
_SHELL_WORDS = {"|", "||", "&&", ";", ">", ">>", "<", "2>&1", "&"}


def _words(value: object) -> object:
    if isinstance(value, list):
        return [str(word) if isinstance(word, int | float | Path) else word for word in value]
    if not isinstance(value, str):
        return value
    try:
        words = shlex.split(value)
    except ValueError as error:
        raise ValueError(f"cannot be split into words ({error}); close the quote, or write a list") from None
    if shell := _SHELL_WORDS.intersection(words):
        raise ValueError(f"`{min(shell)}` needs a shell, and none is used; put the pipeline into a script")
    return words


def _pattern(value: str) -> str:
    try:
        groups = re.compile(value).groupindex
    except re.error as error:
        raise ValueError(f"is not a regular expression ({error}); correct it, in single quotes") from None
    if not groups:
        raise ValueError(r"has no named group; name each metric like (?P<val_loss>\S+)")
    return value


class Command(Section):
    run: Annotated[list[str], BeforeValidator(_words), Field(min_length=1)]
    """The program and its fixed arguments. `{config}`, `{dir}`, `{seed}` and `{epochs}` or `{steps}` are filled in."""
    style: Literal["--k=v", "--k v", "k=v", "none"] | None = None
    """How hyperparameters are added. Default: `--k=v`, or `none` if `{config}` names their JSON file."""
    false_flags: Literal["omit", "no", "value"] = "omit"
    """True is `--k`. False is left out, or `--no-k`; with `value`, both are spelt out."""
    pattern: Annotated[str, AfterValidator(_pattern)] | None = None
    """A regular expression whose named groups are a report's metrics. Default: JSON or `name=value` lines."""

    def line(self, config: Mapping[str, Any], placeholders: Mapping[str, object]) -> list[str]:
        names = "|".join(placeholders)
        words = [re.sub(rf"\{{({names})\}}", lambda match: str(placeholders[match[1]]), word) for word in self.run]
        if words[0] in ("python", "python3"):
            words[0] = sys.executable
        style = self.style or ("none" if any("{config}" in word for word in self.run) else "--k=v")
        if style != "none":
            words += [word for name, value in flatten(config).items() for word in self._argument(style, name, value)]
        return words

    def metrics_in(self, line: str, objective: str | None) -> dict[str, float] | None:
        """The metrics on a line of output, if that line is a report."""
        if self.pattern:
            found: dict[str, Any] = match.groupdict() if (match := re.search(self.pattern, line)) else {}
            return _numbers(found) or None
        if not objective or objective.rpartition("/")[2] not in line:
            return None
        try:
            found = flatten(json.loads(line), "/")
        except (ValueError, AttributeError):
            found = dict(_PAIR.findall(line))
            for unit, pattern in _COUNTS.items():
                if count := pattern.search(line):
                    found = {name: value for name, value in found.items() if name.lower() != unit}
                    found[unit] = count[1].replace(",", "")
        metrics = _numbers(found)
        return metrics if objective in metrics else None

    def problems(self, root: Path) -> Iterator[Problem]:
        program = self.run[0]
        if program not in ("python", "python3") and not shutil.which(root / program if "/" in program else program):
            yield Problem(("command",), f"there is no program `{program}`", "install it, or make it executable")
        elif self.run[1:] and self.run[1].endswith(".py") and not (root / self.run[1]).exists():
            yield Problem(("command",), f"there is no {self.run[1]} in {root}", "paths start at the file's folder")

    def _argument(self, style: str, name: str, value: Any) -> list[str]:
        if style != "k=v" and value is None:
            return []
        if style != "k=v" and isinstance(value, bool) and self.false_flags != "value":
            return [f"--{name}"] if value else [f"--no-{name}"] if self.false_flags == "no" else []
        if style == "--k v":
            return [f"--{name}", *map(_text, value if isinstance(value, list | tuple) else [value])]
        return [f"{'--' if style == '--k=v' else ''}{name}={_text(value)}"]


def as_command(value: object) -> object:
    """`command: python train.py` is short for `command: {run: ...}`."""
    return {"run": value} if isinstance(value, str | list) else value


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), default=str)


def _numbers(found: Mapping[str, Any]) -> dict[str, float]:
    numbers = {}
    for name, value in found.items():
        try:
            numbers[name] = float(value)
        except (TypeError, ValueError):
            continue  # Text beside the numbers.
    return numbers
