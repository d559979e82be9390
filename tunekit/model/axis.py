"""A search has one axis, in epochs or in steps. Reports, rungs, checkpoints and the end are all positions on it."""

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
        """Return the axis of an experiment as the journal records it, which sets either `steps` or `epochs`."""
        if experiment.get("steps"):
            return cls(experiment["steps"], "step")
        return cls(experiment.get("epochs", 1), "epoch")

    @property
    def key(self) -> str:
        """The experiment's key that sets the end: `epochs` or `steps`."""
        return f"{self.unit}s"

    def name(self, position: Position) -> str:
        """Return a position in words, such as "step 1,500" or "epoch 2.5"."""
        return f"{self.unit} {format_position(position)}"

    def amount(self, length: Position) -> str:
        """Return a length of training in words, such as "1 epoch" or "1,500 steps"."""
        if length == 1:
            return f"1 {self.unit}"
        return f"{format_position(length)} {self.unit}s"

    def is_whole_epoch(self, position: Position) -> bool:
        """Tell whether an epoch ends at this position. None does at 0, or on an axis of steps."""
        return self.unit == "epoch" and position > 0 and position == int(position)


def as_position(number: float) -> Position:
    """Round off floating-point error, so that equal positions compare equal. A whole number becomes an `int`."""
    rounded = round(number, 9)
    if rounded == int(rounded):
        return int(rounded)
    return rounded


def format_position(position: Position) -> str:
    """Return the position with up to four decimals, such as "1,500" or "2.5"."""
    return f"{position:,.4f}".rstrip("0").rstrip(".")


def ends_an_interval(before: Position, position: Position, interval: int) -> bool:
    """Tell whether a multiple of the interval was reached between two scores in a row, at `before` and `position`."""
    return position // interval > before // interval


def default_grace_in_steps(steps: int) -> float:
    """Return the steps that stand for a first epoch: the part of the training that one epoch is of 27."""
    return max(steps / 27, 1)
