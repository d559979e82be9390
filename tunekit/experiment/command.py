"""A program as training code: its command line, and where its metrics are. No shell is ever involved."""

import importlib.util
import json
import math
import re
import shlex
import shutil
import sys
from collections.abc import Iterator, Mapping
from decimal import Decimal
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from tunekit.basics.errors import Problem, refusal
from tunekit.basics.values import flatten, value_at
from tunekit.experiment.settings import Section

_SHELL_WORDS = {"|", "||", "&&", ";", ">", ">>", "<", "2>&1", "&"}
_PLACEHOLDER = re.compile(r"(?<!\$)\{(config\.[^{}\s]+|[^\W\d]\w*|\{[^\W\d]\w*\})\}")
_CONFIG_FORMATS = (".yaml", ".yml", ".json", ".toml")
_PLAIN_FOR_HYDRA = re.compile(r"(?!(true|false|null|inf|nan)$)[A-Za-z/][\w./-]*", re.IGNORECASE | re.ASCII)


def _words(value: object) -> object:
    if isinstance(value, list):
        return [str(word) if isinstance(word, int | float | Path) else word for word in value]
    if not isinstance(value, str):
        return value
    try:
        words = shlex.split(value)
    except ValueError as error:
        raise refusal(f"cannot be split into words ({error})", "close the quote, or write a list") from None
    if shell := _SHELL_WORDS.intersection(words):
        raise refusal(f"`{min(shell)}` needs a shell, and none is used", "put the pipeline into a script")
    return words


def _text(value: Any) -> str:
    if isinstance(value, float) and not math.isfinite(value):
        return repr(value)
    if isinstance(value, float) and value < 0 and "e" in repr(value):
        return f"{Decimal(repr(value)):f}"  # argparse would take -1e-05 for an option.
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), default=str)


def _pattern(value: str) -> str:
    try:
        groups = re.compile(value).groupindex
    except re.error as error:
        raise refusal(f"is not a regular expression ({error})", "correct it, in single quotes") from None
    if not groups:
        raise refusal(r"has no named group", r"name each metric like (?P<val_loss>\S+)")
    return value


def _config_file(value: str) -> str:
    if not value.endswith(_CONFIG_FORMATS):
        raise refusal("is of no known format", f"use one of: {', '.join(_CONFIG_FORMATS)}")
    return value


class MetricFiles(Section):
    tensorboard: str | None = None
    """The folder of its event files, at any depth."""
    csv: str | None = None
    """A file with a header. `*` matches any name, as in `version_*/metrics.csv`."""
    jsonl: str | None = None
    """A file with one JSON object on each line."""

    @model_validator(mode="after")
    def _names_one(self) -> "MetricFiles":
        if len(self.model_dump(exclude_none=True)) != 1:
            raise refusal("needs one place", 'write it like {csv: "{dir}/metrics.csv"}')
        return self

    @property
    def place(self) -> tuple[str, str]:
        """The format, and the path with its placeholders."""
        return next(iter(self.model_dump(exclude_none=True).items()))


class Command(Section):
    run: Annotated[list[str], BeforeValidator(_words), Field(min_length=1)]
    """The program and its fixed arguments. `{config}`, `{config.NAME}`, `{dir}`, `{seed}`, `{trial}`, `{repeat}` and
    `{epochs}` or `{steps}` are filled in."""
    config: Annotated[str, AfterValidator(_config_file)] | None = None
    """A YAML, JSON or TOML file. Each trial's copy of it gets that trial's values, and `{config}` names the copy."""
    resume: Annotated[list[str], BeforeValidator(_words)] = Field(default_factory=list)
    """Arguments that are added only when a restart can go on from the program's own files."""
    env: dict[str, Annotated[str, BeforeValidator(_text)]] = Field(default_factory=dict)
    """Environment variables, with the same placeholders as `run`."""
    style: Literal["--k=v", "--k v", "k=v", "hydra", "none"] | None = None
    """How hyperparameters are added. Default: `--k=v`, or `none` with `config` or `{config}`."""
    false_flags: Literal["omit", "no", "value", "python", "empty"] = "omit"
    """True is `--k`. False is left out, or `--no-k`. `value` and `python` spell both out, as `false` and as `False`;
    `empty` gives False as an empty text."""
    pattern: Annotated[str, AfterValidator(_pattern)] | None = None
    """A regular expression whose named groups are a report's metrics. Default: JSON or `name=value` lines."""
    metrics: MetricFiles | None = None
    """The files in which the program writes its metrics. Default: its output."""

    @property
    def used_style(self) -> str:
        return self.style or ("none" if self.config or "config" in self._names(self.texts) else "--k=v")

    @property
    def texts(self) -> list[str]:
        """All that may hold a placeholder, and reaches the program in every attempt."""
        return [*self.run, *self.env.values()]

    @property
    def placed(self) -> list[str]:
        """The hyperparameters that `run` or `env` names."""
        return [name.removeprefix("config.") for name in self._names(self.texts) if name.startswith("config.")]

    @property
    def takes_the_length(self) -> bool:
        return not {"epochs", "steps"}.isdisjoint(self._names(self.texts))

    def appended(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """The values that follow `run`, by dotted name."""
        placed = tuple(f"{name}." for name in self.placed)
        values = flatten(config) if self.used_style != "none" else {}
        return {name: value for name, value in values.items() if not f"{name}.".startswith(placed)}

    def line(self, config: Mapping[str, Any], placeholders: Mapping[str, object], resumes: bool = False) -> list[str]:
        words = [self._word(word, config, placeholders) for word in self.run]
        if words[0] in ("python", "python3"):
            words[0] = sys.executable
        words += [word for name, value in self.appended(config).items() for word in self._argument(name, value)]
        return words + [self._word(word, config, placeholders) for word in self.resume if resumes]

    def unknown_placeholders(self, axis: str) -> Iterator[Problem]:
        """A word with a space, or after `-c`, is a script or JSON, which has braces of its own."""
        known = ["config", "dir", "seed", "trial", "repeat", axis]
        words = [word for flag, word in pairwise(["", *self.texts, *self.resume]) if flag != "-c" and " " not in word]
        for name in dict.fromkeys(self._names([*words, self.metrics.place[1] if self.metrics else ""])):
            if name not in known and not name.startswith(("config.", "{")):
                listed = ", ".join(f"{{{each}}}" for each in [*known, "config.NAME"])
                fix = f"use one of {listed}; or write {{{{{name}}}}} to pass it to the program as it is"
                yield Problem(("command",), f"{{{name}}} is not a known placeholder", fix)

    @staticmethod
    def _names(texts: list[str]) -> list[str]:
        return [name for text in texts for name in _PLACEHOLDER.findall(text)]

    def problems(self, root: Path) -> Iterator[Problem]:
        program = self.run[0]
        if program not in ("python", "python3") and not shutil.which(root / program if "/" in program else program):
            yield Problem(("command",), f"there is no program `{program}`", "install it, or make it executable")
        script = self.run[1] if self.run[1:] and self.run[1].endswith(".py") else None
        for key, path in (("command",), script), (("command", "config"), self.config):
            if path and not (root / path).is_file():
                yield Problem(key, f"there is no {path} in {root}", "paths start at the file's folder")
        if self.metrics and self.pattern:
            yield Problem(("command", "pattern"), "is for the output, but `metrics` names a file", "remove one of them")
        if self.metrics and self.metrics.tensorboard and not importlib.util.find_spec("tensorboard"):
            yield Problem(("command", "metrics"), "needs TensorBoard's reader", "install 'tunekit-ray[tensorboard]'")

    def _word(self, word: str, config: Mapping[str, Any], placeholders: Mapping[str, object]) -> str:
        key, _, rest = word.partition("=")
        if self.used_style == "hydra" and not key.startswith("-") and _PLACEHOLDER.search(rest):
            whole = _PLACEHOLDER.fullmatch(rest)
            value = _value(whole[1], config, placeholders, rest) if whole else filled(rest, config, placeholders)
            is_quoted_already = rest[:1] in "'\"[" or "${" in rest
            return filled(word, config, placeholders) if is_quoted_already else f"{key}={_for_hydra(value)}"
        return filled(word, config, placeholders)

    def _argument(self, name: str, value: Any) -> list[str]:
        style = self.used_style
        if style == "hydra":
            return [f"{name}={_for_hydra(value)}"]
        if value is False and self.false_flags == "empty":
            value = ""
        if self.false_flags == "python" and (isinstance(value, bool) or value is None):
            value = repr(value)
        if style == "k=v":
            return [f"{name}={_text(value)}"]
        if value is None:
            return []
        if isinstance(value, bool) and self.false_flags in ("omit", "no"):
            return [f"--{name}"] if value else [f"--no-{name}"] if self.false_flags == "no" else []
        if style == "--k=v" or (isinstance(value, str) and value.startswith("-")):
            return [f"--{name}={_text(value)}"]
        return [f"--{name}", *map(_text, value if isinstance(value, list | tuple) else [value])]


def as_command(value: object) -> object:
    """`command: python train.py` is short for `command: {run: ...}`."""
    return {"run": value} if isinstance(value, str | list) else value


def filled(text: str, config: Mapping[str, Any], placeholders: Mapping[str, object]) -> str:
    """Other text in braces is left as it is."""
    return _PLACEHOLDER.sub(lambda match: _text(_value(match[1], config, placeholders, match[0])), text)


def _value(name: str, config: Mapping[str, Any], placeholders: Mapping[str, object], otherwise: str) -> Any:
    if name.startswith("config."):
        return value_at(config, name.removeprefix("config."), "")  # Its condition may have left it out.
    value = name if name.startswith("{") else placeholders.get(name, otherwise)
    return str(value) if isinstance(value, Path) else value


def _for_hydra(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{_for_hydra(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_for_hydra, value))}]"
    if not isinstance(value, str) or _PLAIN_FOR_HYDRA.fullmatch(value):
        return _text(value)
    # A backslash only escapes before a quote, the closing one included, or an interpolation.
    doubled = re.sub(r"(\\+)(?='|\$\{|\Z)", r"\1\1", value)
    return "'" + doubled.replace("'", "\\'").replace("${", "\\${") + "'"
