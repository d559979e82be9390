"""Work out how long a trial may be silent, from its own pace or else from that of the other trials.

The epoch bounds every silence. Where the trial is known to be quick, as inside a step, a tighter limit holds too. Each
limit is a multiple of a usual time, but has a floor, so that a short stall of the machine kills no quick trial.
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
"""A silence with signs of life may last at least this long."""
MARGIN = 3
"""A limit is at least so many times the longest healthy silence at that line."""
_IDLE_FLOOR_OF_A_PLACE, _BUSY_FLOOR_OF_A_PLACE = 90.0, 275.0
_EPOCHS_REMEMBERED = 20


@dataclass(frozen=True)
class Limits:
    idle: float
    """The limit for a silence in which the process tree uses next to no CPU or GPU."""
    busy: float
    """The limit for a silence without a sign of life, however much it computes."""
    stale: float = 48 * HOUR
    """The limit for progress that completes no epoch."""
    overrun: float = 48 * HOUR
    """The tighter limit for that after many epochs' worth of steps, which a slow machine cannot explain."""


BEFORE_ANYTHING_IS_KNOWN = Limits(idle=15 * MINUTE, busy=12 * HOUR)
"""These are wide, since a healthy first epoch can take hours."""


@dataclass(frozen=True)
class Pace:
    """This is what is known of how long one trial's work takes, in seconds."""

    warm_up: float | None = None
    """The time from its launch to its first report."""
    later: tuple[float, ...] = ()
    """The times of its latest epochs, newest first."""
    timings: LearnedTimings = field(default_factory=LearnedTimings)
    """What all the search's trials have shown."""
    killed_after: float = 0.0
    """The limit at which an earlier attempt was killed as hung, until the trial has come further than that one."""
    was_killed_in_a_step: bool = False

    @classmethod
    def of(cls, trial: TrialRecord, timings: LearnedTimings) -> "Pace":
        """Return the pace that the trial's reports show, with the limit of its last hang if it is not yet past that."""
        pace = cls(trial.curve.warm_up, _latest_epoch_times(trial), timings)
        hang = next((incident for incident in reversed(trial.incidents) if incident.cause == "hung"), None)
        if hang is None or trial.position > (hang.position or 0):
            return pace
        return replace(pace, killed_after=hang.evidence.get("limit", 0.0), was_killed_in_a_step="step" in hang.evidence)

    @property
    def usual(self) -> float | None:
        """The time to expect of an epoch, or `None` before the trial's first report."""
        if not self.later:
            return self.warm_up
        if len(self.later) < 3:
            # So few epochs may happen to be quick ones. The first counts too, but is capped, as it includes start-up.
            longest = max(self.later)
            return max(longest, min(self.warm_up or 0.0, 3 * longest))
        return fmean(self.later)  # Unlike a median, the mean counts a long validation in every tenth epoch.

    @property
    def second_chance(self) -> float:
        """The least limit for a retry after a kill, which may have been a false alarm. It is 0 without a kill."""
        if not self.killed_after:
            return 0.0
        # Half an hour is aimed at, within two to eight times the old limit.
        limit = min(8 * self.killed_after, max(2 * self.killed_after, 30 * MINUTE))
        if self.was_killed_in_a_step:
            return limit
        # Outside a step, it may have been at some rare long work, such as a full evaluation.
        return max(limit, min(128 * (self.usual or 0.0), 24 * HOUR))


def _latest_epoch_times(trial: TrialRecord) -> tuple[float, ...]:
    """Return the seconds of the latest epochs, newest first.

    An attempt's first is left out, as it includes start-up.
    """
    timed_reports = (report for report in reversed(trial.history.values()) if report.seconds)
    latest = islice(timed_reports, _EPOCHS_REMEMBERED + 1)
    return tuple(report.seconds for report, before in pairwise(latest) if report.attempt == before.attempt)


def limits_by_epoch(phase: Phase, pace: Pace, makes_steps: bool = False) -> Limits:
    """Return the limits that hold anywhere in this phase, as multiples of the time that the trial usually needs."""
    epoch = pace.usual
    if epoch is None:
        return _limits_from_other_trials(phase, pace.timings.longest)
    usual = max(epoch, _known_time_of_a_slow_phase(phase, pace))
    stale, overrun = max(HOUR, 500 * usual), max(10 * MINUTE, 40 * usual)
    if phase == "finishing":  # An export or a test has nothing to do with an epoch's length, so it gets higher floors.
        return replace(limits_at_a_place(usual), stale=stale, overrun=overrun)
    idle, busy = max(IDLE_FLOOR, IDLE_EPOCHS * usual), max(BUSY_FLOOR, BUSY_EPOCHS * usual)
    if makes_steps:  # It shows progress all through an epoch, so even with long epochs it need not idle for many.
        idle = min(idle, max(30 * MINUTE, usual))
    return Limits(idle, busy, stale, overrun)


def _known_time_of_a_slow_phase(phase: Phase, pace: Pace) -> float:
    """Return how long this phase has taken before, if it is one that may take longer than an epoch, and otherwise 0.

    Limits from the epoch alone would kill a quick trial during a slow start-up, save or final test.
    """
    if phase in ("startup", "first_epoch"):
        return pace.warm_up or 0.0
    if phase in ("checkpoint", "finishing"):
        return pace.timings.longest.get(phase, 0.0)
    return 0.0


def limits_at_a_place(usual: float) -> Limits:
    """Return the limits for one place in the code, such as a step, where a silence usually takes this long."""
    return Limits(max(_IDLE_FLOOR_OF_A_PLACE, IDLE_EPOCHS * usual), max(_BUSY_FLOOR_OF_A_PLACE, BUSY_EPOCHS * usual))


def _limits_from_other_trials(phase: Phase, longest_by_phase: dict[Phase, float]) -> Limits:
    """Return the limits for a trial that has not reported yet, from the longest that others took to get as far.

    They are wide, since this config may be 50 times slower than any before it, on a machine that has slowed.
    """
    longest = longest_by_phase.get("first_epoch")
    if phase == "startup":
        longest = longest_by_phase.get("startup", longest)
    if longest is None:
        return BEFORE_ANYTHING_IS_KNOWN
    # Slowness makes a trial busier, not idler, so the idle limit need not grow without bound.
    idle_cap = max(30 * MINUTE, MARGIN * longest)
    stale = max(2 * HOUR, 2000 * longest_by_phase.get("first_epoch", longest))
    return Limits(
        idle=min(max(MINUTE, 120 * longest), idle_cap),
        busy=max(10 * MINUTE, 1000 * longest),
        stale=stale,
        overrun=stale,
    )
