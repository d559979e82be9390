"""A search's one axis. Reports, rungs, checkpoints and the end are all positions on it, in epochs or in steps."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tunekit.model.events import Position, Unit


@dataclass(frozen=True)
class Axis:
    end: int
    unit: Unit = "epoch"

    @classmethod
    def of(cls, experiment: Mapping[str, Any]) -> "Axis":
        """From an experiment as the journal records it."""
        return cls(experiment["steps"], "step") if experiment.get("steps") else cls(experiment.get("epochs", 1))

    @property
    def key(self) -> str:
        """The experiment's key that sets the end."""
        return f"{self.unit}s"

    def name(self, position: Position) -> str:
        """Such as "step 1,500" or "epoch 2.5"."""
        return f"{self.unit} {format_position(position)}"

    def amount(self, length: Position) -> str:
        """Such as "1,500 steps"."""
        return f"{format_position(length)} {self.unit if length == 1 else self.key}"

    def is_whole_epoch(self, position: Position) -> bool:
        return self.unit == "epoch" and position == int(position) > 0


def as_position(number: float) -> Position:
    """Without float dust, so that equal positions compare equal, and as an `int` if it is whole."""
    rounded = round(number, 9)
    return int(rounded) if rounded == int(rounded) else rounded


def format_position(position: Position) -> str:
    return f"{position:,.4f}".rstrip("0").rstrip(".")


def ends_an_interval(before: Position, position: Position, interval: int) -> bool:
    """For the positions of two scores in a row."""
    return position // interval > before // interval
