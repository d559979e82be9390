"""Where a trial comes from: a new config, or another trial that it trains again."""

from dataclasses import dataclass
from enum import Enum, auto

from tunekit.model.events import Position, TrialCreated


class Kind(Enum):
    NEW_CONFIG = auto()
    """The sampler or the user has chosen its config. Only such a trial uses up the budget of `trials`."""
    CONTINUATION = auto()
    """It trains its parent's config on the same seed: for longer, or to the end after the parent was pruned."""
    MUTATION = auto()
    """It takes the place of a member of a population, with a leader's state and a changed config."""
    REPEAT = auto()
    """It trains its parent's config on another seed under `repeats`, and counts towards the parent's score."""
    CONFIRMATION = auto()
    """It trains a finalist's config on a fresh seed, and counts towards the confirmation."""

    @classmethod
    def of(cls, event: TrialCreated) -> "Kind":
        if event.confirms is not None:
            return cls.REPEAT if event.is_raced else cls.CONFIRMATION
        if event.replaces is not None:
            return cls.MUTATION
        return cls.NEW_CONFIG if event.parent is None else cls.CONTINUATION


@dataclass(frozen=True)
class Origin:
    kind: Kind = Kind.NEW_CONFIG
    parent: int | None = None
    first_with_this_config: int | None = None
    """The trial for which the config was chosen, unless that is this one."""
    start: Position = 0
    """The position at which it goes on from its parent's checkpoint. At 0 it trains from scratch."""
    ancestry: tuple[tuple[Position, int], ...] = ()
    """The trials that made its parent's state, each with the position at which it took over.

    It is a copy from the time of the fork, since the parent may start over later.
    """
    replaces: int | None = None
    """The member of a population whose place it takes."""
    repeat: int = 0
    """The number of its seed under `repeats`, from 0."""
    is_defaults: bool = False
    """Whether it was created to run the experiment's `defaults`. Such a trial is never pruned."""
