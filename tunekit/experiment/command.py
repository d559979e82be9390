"""`command` makes any program the training code. This module builds its command line, and no shell is ever involved.

A trial's values reach the program through placeholders like `{config.lr}`, or are appended in the command's `style`.
The docstring of each field is user documentation, which `make docs` copies into the manual and the JSON Schema.
"""

import json
import math
import re
import shlex
import sys
from collections.abc import Iterable, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, get_args

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from tunekit.basics.errors import refusal
from tunekit.basics.values import flatten, is_within, value_at
from tunekit.experiment import wandb_arguments
from tunekit.experiment.config_file import CONFIG_FORMATS
from tunekit.experiment.settings import Section

OWN_PYTHON = ("python", "python3")
"""As the first word of a command, these stand for the search's own interpreter."""
_SHELL_WORDS = {"|", "||", "&&", ";", ">", ">>", "<", "2>&1", "&"}
_PLACEHOLDER = re.compile(r"(?<!\$)\{(?P<name>config\.[^{}\s]+|[^\W\d]\w*|\{[^\W\d]\w*\})\}")
"""This matches `{config.lr}`, `{seed}` and the escaped `{{name}}`, but not `${NAME}`."""
_PLAIN_FOR_HYDRA = re.compile(r"(?!(true|false|null|inf|nan)$)[A-Za-z/][\w./-]*", re.IGNORECASE | re.ASCII)


def _as_words(value: object) -> object:
    """Return a command line as a list of texts. A single text is split as a shell would, but may not need a shell."""
    if isinstance(value, list):
        return [str(word) if isinstance(word, int | float | Path) else word for word in value]
    if not isinstance(value, str):
        return value
    try:
        words = shlex.split(value)
    except ValueError as error:
        raise refusal(f"cannot be split into words ({error})", "close the quote, or write a list") from None
    if operators := _SHELL_WORDS.intersection(words):
        raise refusal(f"`{min(operators)}` needs a shell, and none is used", "put the pipeline into a script")
    return words


def _as_text(value: Any) -> str:
    """Return a value as a program gets it in an argument: a text as it is, and almost anything else as JSON."""
    if isinstance(value, str):
        return value
    if isinstance(value, float) and not math.isfinite(value):
        return repr(value)
    if isinstance(value, float) and value < 0 and "e" in repr(value):
        return f"{Decimal(repr(value)):f}"  # argparse would take -1e-05 for an option, so the digits are written out.
    return json.dumps(value, separators=(",", ":"), default=str)


def _validate_pattern(value: str) -> str:
    """Refuse a `pattern` that is no regular expression, or that has no named group to give a metric."""
    try:
        groups = re.compile(value).groupindex
    except re.error as error:
        raise refusal(f"is not a regular expression ({error})", "correct it, in single quotes") from None
    if not groups:
        raise refusal(r"has no named group", r"name each metric like (?P<val_loss>\S+)")
    return value


def _validate_config_format(value: str) -> str:
    if not value.lower().endswith(CONFIG_FORMATS):
        raise refusal("is of no known format", f"use one of: {', '.join(CONFIG_FORMATS)}")
    return value


class MetricPlace(NamedTuple):
    format: str
    path: str
    """The path, which may have placeholders and `*`."""


class MetricFiles(Section):
    tensorboard: str | None = None
    """The folder of its event files, at any depth."""
    csv: str | None = None
    """A file with a header. `*` matches any name, as in `version_*/metrics.csv`."""
    jsonl: str | None = None
    """A file with one JSON object on each line."""

    @model_validator(mode="after")
    def _require_exactly_one(self) -> "MetricFiles":
        if len(self.model_dump(exclude_none=True)) != 1:
            raise refusal("needs one place", 'write it like {csv: "{dir}/metrics.csv"}')
        return self

    @property
    def place(self) -> MetricPlace:
        """The one format that is set, with its path."""
        [(format_, path)] = self.model_dump(exclude_none=True).items()
        return MetricPlace(format_, path)


Tracker = Literal["wandb", "mlflow", "lightning"]


def _as_metrics(value: object) -> object:
    """Validate files and a tracker's name apart, so that a mistake gets one message and not one for each form."""
    if isinstance(value, Mapping):
        return MetricFiles.model_validate(value)
    if isinstance(value, MetricFiles) or value in (None, *get_args(Tracker)):
        return value
    fix = 'write `wandb`, `mlflow`, `lightning`, or a file like {csv: "{dir}/metrics.csv"}'
    raise refusal("is no place for metrics", fix)


class Command(Section):
    run: Annotated[list[str], BeforeValidator(_as_words), Field(min_length=1)]
    """The program and its fixed arguments. `{config}`, `{config.NAME}`, `{dir}`, `{seed}`, `{trial}`, `{repeat}` and
    `{epochs}` or `{steps}` are filled in."""
    config: Annotated[str, AfterValidator(_validate_config_format)] | None = None
    """A YAML, JSON or TOML file. Each trial's copy of it gets that trial's values, and `{config}` names the copy."""
    resume: Annotated[list[str], BeforeValidator(_as_words)] = Field(default_factory=list)
    """Arguments that are added only when a restart can go on from the program's own files."""
    env: dict[str, Annotated[str, BeforeValidator(_as_text)]] = Field(default_factory=dict)
    """Environment variables, with the same placeholders as `run`."""
    style: Literal["--k=v", "--k v", "k=v", "hydra", "wandb", "none"] | None = None
    """How hyperparameters are added. `wandb` also puts them into `wandb.config`. Default: `--k=v`, or `none` with
    `config` or `{config}`."""
    false_flags: Literal["omit", "no", "value", "python", "empty"] = "omit"
    """True is `--k`. False is left out, or `--no-k`. `value` and `python` spell both out, as `false` and as `False`;
    `empty` gives False as an empty text."""
    pattern: Annotated[str, AfterValidator(_validate_pattern)] | None = None
    """A regular expression whose named groups are a report's metrics. Default: JSON or `name=value` lines."""
    metrics: Annotated[MetricFiles | Tracker | None, BeforeValidator(_as_metrics)] = None
    """The files in which the program writes its metrics, or the tracker to which it logs them. Default: its output."""

    @property
    def metric_files(self) -> MetricFiles | None:
        return self.metrics if isinstance(self.metrics, MetricFiles) else None

    @property
    def tracker(self) -> str | None:
        """The library whose logging calls give the metrics, if they come from one."""
        return self.metrics if isinstance(self.metrics, str) else None

    @property
    def used_style(self) -> str:
        """The `style`, or its default. Nothing is appended for a program that gets its values in a config file."""
        if self.style:
            return self.style
        if self.config or "config" in placeholders_in(self.texts):
            return "none"
        return "--k=v"

    @property
    def texts(self) -> list[str]:
        """The words of `run` and the values of `env`. They may hold placeholders, and every attempt gets them."""
        return [*self.run, *self.env.values()]

    @property
    def placed(self) -> list[str]:
        """The hyperparameters that `run` or `env` passes on through a placeholder like `{config.lr}`."""
        return [name.removeprefix("config.") for name in placeholders_in(self.texts) if name.startswith("config.")]

    @property
    def takes_the_length(self) -> bool:
        """Whether the program is told how long to train, through `{epochs}` or `{steps}`."""
        return not {"epochs", "steps"}.isdisjoint(placeholders_in(self.texts))

    def appended(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """Return the values to append to `run`, by their dotted names: all that no placeholder passes on already."""
        if self.used_style == "none":
            return {}
        placed = self.placed
        return {
            name: value for name, value in flatten(config).items() if not any(is_within(name, each) for each in placed)
        }

    def line(self, config: Mapping[str, Any], placeholders: Mapping[str, object], resumes: bool = False) -> list[str]:
        """Return an attempt's command line: `run`, then the appended values, and then `resume` if it resumes."""
        words = []
        for word in self._run_with_a_macro:
            if self.used_style == "wandb" and word in wandb_arguments.MACROS:
                words += wandb_arguments.expanded(word, self._not_placed(config))
            else:
                words.append(self._filled_word(word, config, placeholders))
        if words[0] in OWN_PYTHON:
            words[0] = sys.executable
        if self.used_style != "wandb":
            for name, value in self.appended(config).items():
                words += self._arguments_for(name, value)
        if resumes:
            words += [self._filled_word(word, config, placeholders) for word in self.resume]
        return words

    def options_for(self, config: Mapping[str, Any]) -> dict[str, list[str]]:
        """Return, for each value that is passed as an argument, the part before any `=` of its first word."""
        if self.used_style == "wandb":
            macros = [word for word in self._run_with_a_macro if word in wandb_arguments.MACROS]
            words = {
                name: [word for macro in macros for word in wandb_arguments.expanded(macro, {name: value})[:1]]
                for name, value in self._not_placed(config).items()
            }
        else:
            words = {name: self._arguments_for(name, value)[:1] for name, value in self.appended(config).items()}
        return {name: [word.partition("=")[0] for word in own] for name, own in words.items() if own}

    @property
    def _run_with_a_macro(self) -> list[str]:
        """The words of `run`. Under `style: wandb`, the values come last unless a macro says where and how."""
        if self.used_style == "wandb" and not any(word in wandb_arguments.MACROS for word in self.run):
            return [*self.run, "${args}"]
        return self.run

    def _not_placed(self, config: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in config.items() if name not in self.placed}

    def _filled_word(self, word: str, config: Mapping[str, Any], placeholders: Mapping[str, object]) -> str:
        """Fill in a word's placeholders. In an override for Hydra, the value is also quoted for Hydra's grammar."""
        key, _, template = word.partition("=")
        is_an_override = self.used_style == "hydra" and not key.startswith("-") and _PLACEHOLDER.search(template)
        is_in_hydras_syntax_already = template.startswith(("'", '"', "[")) or "${" in template
        if not is_an_override or is_in_hydras_syntax_already:
            return filled(word, config, placeholders)
        if placeholder := _PLACEHOLDER.fullmatch(template):
            value = _value_of(placeholder, config, placeholders)  # It keeps its type, so a list stays a list.
        else:
            value = filled(template, config, placeholders)
        return f"{key}={_for_hydra(value)}"

    def _arguments_for(self, name: str, value: Any) -> list[str]:
        """Return the words that pass one value to the program, as `style` and `false_flags` say."""
        style = self.used_style
        if style == "hydra":
            return [f"{name}={_for_hydra(value)}"]
        value = self._spelt_by_false_flags(value)
        if style == "k=v":
            return [f"{name}={_as_text(value)}"]
        if value is None:
            return []
        if isinstance(value, bool) and self.false_flags in ("omit", "no"):
            return self._bare_flag(name, value)
        looks_like_an_option = isinstance(value, str) and value.startswith("-")
        if style == "--k=v" or looks_like_an_option:
            return [f"--{name}={_as_text(value)}"]
        if isinstance(value, list | tuple):
            return [f"--{name}", *map(_as_text, value)]
        return [f"--{name}", _as_text(value)]

    def _spelt_by_false_flags(self, value: Any) -> Any:
        """Return the text that `false_flags: empty` or `python` prescribes for a boolean or null, or else the value."""
        if self.false_flags == "empty" and value is False:
            return ""
        if self.false_flags == "python" and isinstance(value, bool | None):
            return repr(value)
        return value

    def _bare_flag(self, name: str, is_on: bool) -> list[str]:
        """Return `--name` for true. For false, return `--no-name` under `false_flags: no`, and otherwise nothing."""
        if is_on:
            return [f"--{name}"]
        if self.false_flags == "no":
            return [f"--no-{name}"]
        return []


def as_command(value: object) -> object:
    """Accept a bare command line: `command: python train.py` is short for `command: {run: python train.py}`."""
    if isinstance(value, str | list):
        return {"run": value}
    return value


def placeholders_in(texts: Iterable[str]) -> list[str]:
    """Return what stands between the braces of each placeholder, such as `seed` or `config.lr`."""
    return [name for text in texts for name in _PLACEHOLDER.findall(text)]


def escaped(word: str) -> str:
    """Return the word so written that a `{name}` in it is passed on, and not taken for a placeholder."""
    return re.sub(r"(?<!\$)\{[^\W\d]\w*\}", r"{\g<0>}", word)


def filled(text: str, config: Mapping[str, Any], placeholders: Mapping[str, object]) -> str:
    """Return the text with each placeholder replaced by its value. Any other text in braces is left as it is."""
    return _PLACEHOLDER.sub(lambda placeholder: _as_text(_value_of(placeholder, config, placeholders)), text)


def _value_of(placeholder: re.Match[str], config: Mapping[str, Any], placeholders: Mapping[str, object]) -> Any:
    """Return the value for which a placeholder stands. An unknown one stands for itself."""
    name = placeholder["name"]
    if name.startswith("config."):
        # A hyperparameter that its `when` has left out of this config becomes an empty text.
        return value_at(config, name.removeprefix("config."), "")
    if name.startswith("{"):
        return name  # `{{name}}` is the way to pass `{name}` on.
    value = placeholders.get(name, placeholder[0])
    if isinstance(value, Path):
        return str(value)
    return value


def _for_hydra(value: Any) -> str:
    """Return the value in the grammar of Hydra's overrides. A text is quoted if Hydra would split or convert it."""
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{_for_hydra(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_for_hydra, value))}]"
    if not isinstance(value, str) or _PLAIN_FOR_HYDRA.fullmatch(value):
        return _as_text(value)
    # To Hydra, a backslash is only an escape before a quote, which includes the closing one, or before `${`.
    doubled = re.sub(r"(\\+)(?='|\$\{|\Z)", r"\1\1", value)
    return "'" + doubled.replace("'", "\\'").replace("${", "\\${") + "'"
