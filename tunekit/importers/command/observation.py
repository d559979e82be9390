"""What `tunekit init` has seen of a command in one short run."""

import math
import re
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any, Literal

OptionSource = Literal["hydra", "parser", "config", "wandb"]
"""Where a program takes its values from. `parser` is argparse, click or tyro, and `config` is a file."""


@dataclass(frozen=True)
class Option:
    name: str
    """The name by which it is passed. A nested one has dots."""
    value: Any
    """Its value in this run: the default, unless the command has set it."""
    flags: list[str] = field(default_factory=list)
    false_flags: str | None = None
    """For a boolean, the `false_flags` that can make it false."""
    is_float: bool = False
    """Whether it is declared a float, though its value may be written as a whole number."""
    choices: list[Any] = field(default_factory=list)
    """The only values that it takes, if its parser lists them."""
    goes_before: list[str] = field(default_factory=list)
    """The subcommands of its parser. It is not accepted after one of them."""

    @property
    def key(self) -> str:
        """The last part of its name, in lower case and with underscores, by which its meaning is guessed."""
        return re.sub(r"[-\s]", "_", self.name.rpartition(".")[2]).lower()

    @property
    def number(self) -> int | float | None:
        """Its value if that is a number. argparse leaves a default such as "1e-3" as text until it has finished."""
        if type(self.value) in (int, float) and math.isfinite(self.value):
            return float(self.value) if self.is_float else self.value
        if isinstance(self.value, str) and re.fullmatch(r"-?\d*\.?\d+[eE][-+]?\d+|-?\d*\.\d+", self.value):
            return float(self.value)
        return None


@dataclass(frozen=True)
class Series:
    """The values that one metric has had."""

    name: str
    source: str
    """A format of `metrics`, such as `csv` or `wandb`, or else `output`."""
    place: str
    """The log's path, or for the output the pattern that reads it."""
    rows: list[dict[str, float]]
    """Each value under the metric's name, with its `epoch` and `step` if those are known."""
    is_of_batches: bool = False
    """Whether it comes in a progress bar, or beside a count of batches."""

    @property
    def title(self) -> str:
        """Its name with that of its log, which may be all that says which data it is of, as in `eval.csv`."""
        if self.source in ("csv", "jsonl"):
            return f"{PurePath(self.place).stem} {self.name}"
        return self.name


@dataclass
class Observation:
    words: list[str]
    """The command, as `run` would have it."""
    options: dict[OptionSource, list[Option]] = field(default_factory=dict)
    config_file: str | None = None
    series: list[Series] = field(default_factory=list)
    has_ended: bool = False
    """Whether it ran to its own end, and was not stopped."""
    idle_gpu: str = ""
    """How little of a GPU it has used, in words, if that leaves room for other trials."""
    made: list[str] = field(default_factory=list)
    """The files that it has written, relative to its folder."""
    replaced: list[str] = field(default_factory=list)
    """Those of them that the project has too, as from an earlier run."""
