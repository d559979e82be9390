"""How long a trial may be silent: learned from its own pace and the other trials', or set by the user."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import islice, pairwise
from statistics import fmean

from tunekit.spec.events import Phase
from tunekit.spec.settings import Watchdog
from tunekit.store.records import TrialRecord

MINUTE, HOUR = 60.0, 3600.0
IDLE_FLOOR, IDLE_EPOCHS = 25.0, 8
BUSY_FLOOR, BUSY_EPOCHS = 150.0, 18
_EPOCHS_REMEMBERED = 20


@dataclass(frozen=True)
class Limits:
    idle: float
    """For silence while the process tree uses next to no CPU, I/O or GPU."""
    busy: float
    """For any silence."""
    stale: float
    """For progress without an epoch."""
    overrun: float
    """The same, once the trial has made many epochs' worth of steps. A slow machine cannot explain that."""


# A healthy first epoch can take hours.
_BEFORE_ANYTHING_IS_KNOWN = Limits(idle=30 * MINUTE, busy=12 * HOUR, stale=48 * HOUR, overrun=48 * HOUR)


@dataclass(frozen=True)
class Pace:
    warm_up: float | None = None
    """From launch to this trial's first report."""
    later: tuple[float, ...] = ()
    """Its latest epochs, newest first."""
    peers: Mapping[Phase, float] = field(default_factory=dict)
    """The longest that any trial has needed for each phase."""

    @classmethod
    def of(cls, trial: TrialRecord, peers: Mapping[Phase, float]) -> "Pace":
        ends = (report for report in reversed(trial.history.values()) if report.seconds)
        latest = islice(ends, _EPOCHS_REMEMBERED + 1)
        # An attempt's first epoch includes its start-up.
        later = tuple(new.seconds for new, old in pairwise(latest) if new.attempt == old.attempt)
        return cls(trial.warm_up, later, peers)

    @property
    def usual(self) -> float | None:
        """The mean rather than the median, so that a long validation every tenth epoch counts."""
        if not self.later:
            return self.warm_up
        if len(self.later) < 3:
            return max(*self.later, min(self.warm_up or 0.0, 3 * max(self.later)))
        return fmean(self.later)


def limits_for(phase: Phase, pace: Pace, settings: Watchdog, retries_used: int = 0) -> Limits:
    if phase == "shutdown":
        return Limits(*[settings.shutdown] * 4)
    learned = _learned(phase, pace)
    leniency = 2 ** min(retries_used, 3)
    silence = settings.startup if phase == "startup" else settings.hang
    return Limits(
        idle=silence or learned.idle * leniency,
        busy=silence or learned.busy * leniency,
        stale=settings.stale or learned.stale * leniency,
        overrun=settings.stale or learned.overrun * leniency,
    )


def _learned(phase: Phase, pace: Pace) -> Limits:
    usual = pace.usual
    if usual is None:
        return _from_peers(phase, pace.peers)
    if phase in ("startup", "first_epoch"):
        usual = max(usual, pace.warm_up or 0.0)
    elif phase in ("checkpoint", "finishing"):
        usual = max(usual, pace.peers.get(phase, 0.0))
    return Limits(
        idle=max(IDLE_FLOOR, IDLE_EPOCHS * usual),
        busy=max(BUSY_FLOOR, BUSY_EPOCHS * usual),
        stale=max(HOUR, 500 * usual),
        overrun=max(10 * MINUTE, 40 * usual),
    )


def _from_peers(phase: Phase, peers: Mapping[Phase, float]) -> Limits:
    """Wide, since this config may be 50 times slower than any before it, on a machine that has slowed."""
    longest = peers.get("startup") if phase == "startup" and "startup" in peers else peers.get("first_epoch")
    if longest is None:
        return _BEFORE_ANYTHING_IS_KNOWN
    stale = max(2 * HOUR, 2000 * peers.get("first_epoch", longest))
    return Limits(
        # Slowness makes a trial busier, not idler, so waiting need not scale without bound.
        idle=min(max(MINUTE, 120 * longest), max(_BEFORE_ANYTHING_IS_KNOWN.idle, 3 * longest)),
        busy=max(10 * MINUTE, 1000 * longest),
        stale=stale,
        overrun=stale,
    )
