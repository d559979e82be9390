"""Judge one attempt from what is seen of it. Every method takes the time, so nothing here waits."""

from dataclasses import dataclass
from typing import Literal

from tunekit.spec.events import Phase
from tunekit.spec.settings import Watchdog
from tunekit.watchdog.limits import Limits, Pace, limits_for

WARN_AT = 0.6
_OVERRUN_EPOCHS = 20


@dataclass(frozen=True)
class Reading:
    """Time against one limit."""

    cause: Literal["hung", "stale", "timeout"]
    elapsed: float
    limit: float
    setting: str | None = None
    """Where the limit comes from, unless it was learned."""

    @property
    def fraction(self) -> float:
        return self.elapsed / self.limit


class Watch:
    def __init__(
        self, settings: Watchdog, pace: Pace, now: float, retries_used: int = 0, time_used: float = 0.0
    ) -> None:
        self.pace = pace
        self.phase: Phase = "startup"
        self.spans: dict[Phase, float] = {}
        self.steps = self.repeats = 0
        """Since the last epoch."""
        self._settings = settings
        self._retries_used = retries_used
        self._trial_began = now - time_used
        self._phase_began = self._progressed = self._busy = self._epoch_began = now
        self._most_work = 0
        self._allowance: float | None = None
        self._allowance_began = now

    @property
    def limits(self) -> Limits:
        return limits_for(self.phase, self.pace, self._settings, self._retries_used)

    def enter(self, phase: Phase, now: float) -> None:
        self.spans[self.phase] = self.spans.get(self.phase, 0.0) + now - self._phase_began
        self.phase = phase
        self._phase_began = self._progressed = self._busy = self._epoch_began = now

    def busy(self, now: float) -> None:
        self._busy = now

    def progress(self, now: float, steps: int = 0, repeats: int = 0) -> None:
        if self.phase == "startup":
            self.enter("first_epoch", now)
        if self.phase != "shutdown":
            self._progressed = self._busy = now
        self.steps += steps
        self.repeats += repeats

    def advanced(self, now: float) -> None:
        """The trial has moved along the axis, so it is not stale, however long ago its last score was."""
        self.progress(now)
        self._epoch_began = now

    def epoch_done(self, now: float) -> None:
        self._most_work = max(self._most_work, self.steps + self.repeats, 1)
        self.steps = self.repeats = 0
        self.enter("epoch", now)

    def allow(self, seconds: float | None, now: float) -> None:
        """Begin a declared quiet stretch, or with `None` end it."""
        if self._allowance is not None:
            self._epoch_began += now - max(self._allowance_began, self._epoch_began)
        self._allowance, self._allowance_began = seconds, now
        self._progressed = self._busy = now

    def silent_for(self, now: float) -> float:
        return now - self._progressed

    def reading(self, now: float) -> Reading:
        """The limit that the attempt is closest to, or furthest past."""
        limits, settings = self.limits, self._settings
        key = {"startup": "startup", "shutdown": "shutdown"}.get(self.phase, "hang")
        setting = f"watchdog.{key}" if getattr(settings, key) else None
        readings = [
            Reading("hung", now - self._progressed, limits.busy, setting),
            Reading("hung", now - self._busy, limits.idle, setting),
        ]
        if self.phase not in ("startup", "shutdown", "checkpoint"):
            overrun = 0 < _OVERRUN_EPOCHS * self._most_work < self.steps + self.repeats
            limit = limits.overrun if overrun else limits.stale
            # Counted up to the last sign of progress: a trial that then went silent is hung, not stale.
            elapsed = self._progressed - self._epoch_began
            readings.append(Reading("stale", elapsed, limit, "watchdog.stale" if settings.stale else None))
        if self._allowance is not None:
            allowed = Reading("hung", now - self._allowance_began, self._allowance, "trial.allow")
            readings = [min(allowed, max(readings, key=_urgency), key=_urgency)]
        worst = max(readings, key=_urgency)
        if settings.timeout and now - self._trial_began >= settings.timeout:
            return Reading("timeout", now - self._trial_began, settings.timeout, "watchdog.timeout")
        return worst


def _urgency(reading: Reading) -> float:
    return reading.fraction
