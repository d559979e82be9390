"""How long a trial may be silent: learned from its own pace and the other trials', or set by the user.

The epoch bounds every silence. Where the trial is known to be quick, as inside a step, a tighter limit holds too.
"""

from dataclasses import dataclass, field, replace
from itertools import islice, pairwise
from statistics import fmean

from tunekit.model.events import Phase
from tunekit.model.timings import LearnedTimings
from tunekit.model.trial_record import TrialRecord

MINUTE, HOUR = 60.0, 3600.0
IDLE_FLOOR, IDLE_EPOCHS = 25.0, 8
BUSY_FLOOR, BUSY_EPOCHS = 150.0, 18
ACTIVE_FLOOR = 15 * MINUTE
"""For a silence with signs of life."""
MARGIN = 3
"""A limit is at least so many times the longest healthy silence at that line."""
_IDLE_FLOOR_OF_A_STEP, _BUSY_FLOOR_OF_A_STEP = 90.0, 275.0
_EPOCHS_REMEMBERED = 20


@dataclass(frozen=True)
class Limits:
    idle: float
    """For silence while the process tree uses next to no CPU or GPU."""
    busy: float
    """For silence without a sign of life."""
    stale: float = 48 * HOUR
    """For progress without an epoch."""
    overrun: float = 48 * HOUR
    """The same, once the trial has made many epochs' worth of steps. A slow machine cannot explain that."""


# A healthy first epoch can take hours.
BEFORE_ANYTHING_IS_KNOWN = Limits(idle=15 * MINUTE, busy=12 * HOUR)


@dataclass(frozen=True)
class Pace:
    warm_up: float | None = None
    """From launch to this trial's first report."""
    later: tuple[float, ...] = ()
    """Its latest epochs, newest first."""
    timings: LearnedTimings = field(default_factory=LearnedTimings)
    killed_after: float = 0.0
    """The limit that ended its last attempt, until it has come further than that one."""
    was_killed_in_a_step: bool = False

    @classmethod
    def of(cls, trial: TrialRecord, timings: LearnedTimings) -> "Pace":
        ends = (report for report in reversed(trial.history.values()) if report.seconds)
        latest = islice(ends, _EPOCHS_REMEMBERED + 1)
        # An attempt's first epoch includes its start-up.
        later = tuple(new.seconds for new, old in pairwise(latest) if new.attempt == old.attempt)
        hang = next((incident for incident in reversed(trial.incidents) if incident.cause == "hung"), None)
        evidence = hang.evidence if hang and trial.position <= (hang.position or 0) else {}
        return cls(trial.curve.warm_up, later, timings, evidence.get("limit", 0.0), "step" in evidence)

    @property
    def usual(self) -> float | None:
        """The mean rather than the median, so that a long validation every tenth epoch counts."""
        if not self.later:
            return self.warm_up
        if len(self.later) < 3:
            return max(*self.later, min(self.warm_up or 0.0, 3 * max(self.later)))
        return fmean(self.later)

    @property
    def second_chance(self) -> float:
        """The least limit after a kill, which may have been a false alarm."""
        limit = min(8 * self.killed_after, max(2 * self.killed_after, 30 * MINUTE))
        is_unknown_work = self.killed_after and not self.was_killed_in_a_step
        return max(limit, min(128 * (self.usual or 0.0), 24 * HOUR)) if is_unknown_work else limit


def limits_by_epoch(phase: Phase, pace: Pace, makes_steps: bool = False) -> Limits:
    usual, longest = pace.usual, pace.timings.longest
    if usual is None:
        return _from_other_trials(phase, longest)
    if phase in ("startup", "first_epoch"):
        usual = max(usual, pace.warm_up or 0.0)
    elif phase in ("checkpoint", "finishing"):
        usual = max(usual, longest.get(phase, 0.0))
    # An export or a test has nothing to do with the length of an epoch.
    limits = (
        limits_by_usual(usual)
        if phase == "finishing"
        else Limits(max(IDLE_FLOOR, IDLE_EPOCHS * usual), max(BUSY_FLOOR, BUSY_EPOCHS * usual))
    )
    idle = min(limits.idle, max(30 * MINUTE, usual)) if makes_steps and phase != "finishing" else limits.idle
    return replace(limits, idle=idle, stale=max(HOUR, 500 * usual), overrun=max(10 * MINUTE, 40 * usual))


def limits_by_usual(usual: float) -> Limits:
    """For a place where silences take this long."""
    return Limits(max(_IDLE_FLOOR_OF_A_STEP, IDLE_EPOCHS * usual), max(_BUSY_FLOOR_OF_A_STEP, BUSY_EPOCHS * usual))


def _from_other_trials(phase: Phase, peers: dict[Phase, float]) -> Limits:
    """Wide, since this config may be 50 times slower than any before it, on a machine that has slowed."""
    longest = peers.get("startup") if phase == "startup" and "startup" in peers else peers.get("first_epoch")
    if longest is None:
        return BEFORE_ANYTHING_IS_KNOWN
    stale = max(2 * HOUR, 2000 * peers.get("first_epoch", longest))
    return Limits(
        # Slowness makes a trial busier, not idler, so waiting need not scale without bound.
        idle=min(max(MINUTE, 120 * longest), max(30 * MINUTE, MARGIN * longest)),
        busy=max(10 * MINUTE, 1000 * longest),
        stale=stale,
        overrun=stale,
    )
