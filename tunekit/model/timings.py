"""What the trials of a search have taught the watchdog about how long things take."""

from dataclasses import dataclass, field, replace
from typing import TypeVar

from tunekit.model.events import AttemptEnded, CheckpointSaved, Event, Incident, Phase, Reported, SilenceEnded
from tunekit.model.trial_record import TrialRecord

Key = TypeVar("Key")


@dataclass
class LearnedTimings:
    longest: dict[Phase, float] = field(default_factory=dict)
    """The longest that any trial has needed for each phase."""
    silences: dict[tuple[str, bool], float] = field(default_factory=dict)
    """The longest healthy silence, by its line and by whether it showed signs of life."""
    fatal_hangs: set[str] = field(default_factory=set)
    """The lines at which trials have failed as hung, since the last start or resume."""
    furthest: float = 0
    """The greatest position that any trial has reported."""
    has_epoch_0_baseline: bool = False
    """Whether the program's `epoch 0` has proved to come before its training."""

    def copy(self) -> "LearnedTimings":
        return replace(self, longest=dict(self.longest), silences=dict(self.silences), fatal_hangs={*self.fatal_hangs})

    def learn(self, event: Event, trial: TrialRecord) -> None:
        match event:
            case Reported(position=0, metrics=metrics):
                self.has_epoch_0_baseline |= metrics.get("epoch") == 0 and "step" not in metrics
            case Reported():
                self.furthest = max(self.furthest, event.position)
                if trial.curve.warm_up:
                    _keep_the_longer(self.longest, "first_epoch", trial.curve.warm_up)
            case CheckpointSaved():
                _keep_the_longer(self.longest, "checkpoint", event.seconds)
            case AttemptEnded():
                for phase, seconds in event.phases.items():
                    _keep_the_longer(self.longest, phase, seconds)
            case SilenceEnded():
                for line in event.locations:
                    _keep_the_longer(self.silences, (line, event.is_active), event.seconds)
            case Incident(cause="hung", action="fail"):
                self.fatal_hangs.add(event.location)


def _keep_the_longer(longest: dict[Key, float], key: Key, seconds: float) -> None:
    longest[key] = max(seconds, longest.get(key, 0.0))
