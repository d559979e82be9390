"""Judge one attempt from what is seen of it. Every method takes the time, so nothing here waits."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from tunekit.experiment.settings import Watchdog
from tunekit.model.events import Phase
from tunekit.watchdog.limits import ACTIVE_FLOOR, MARGIN, MINUTE, Limits, Pace, limits_by_epoch, limits_by_usual
from tunekit.watchdog.silence import Silence, StepPace

WARN_AT = 0.6
_EARLY_WARNING = Limits(idle=45.0, busy=5 * MINUTE)
_OVERRUN_EPOCHS = 20
_STEPS_OF_A_PACE, _LINES_OF_A_PACE = 20, 200


@dataclass(frozen=True)
class Reading:
    """Time against one limit."""

    cause: Literal["hung", "stale", "timeout"]
    elapsed: float
    limit: float
    setting: str | None = None
    """Where the limit comes from, unless it was learned."""
    step: float | None = None
    """The usual step, if the limit is that of a step."""

    @property
    def fraction(self) -> float:
        return self.elapsed / self.limit


class ObservedSilence(NamedTuple):
    """A silence that has ended well."""

    locations: list[str]
    seconds: float
    is_active: bool


class Watch:
    def __init__(
        self, settings: Watchdog, pace: Pace, now: float, retries_used: int = 0, time_used: float = 0.0
    ) -> None:
        self.pace = pace
        self.phase: Phase = "startup"
        self.has_begun_its_loop = False
        self.spans: dict[Phase, float] = {}
        self.steps = self.repeats = 0
        """Since the last epoch."""
        self.silence = Silence.since(now)
        self.observed_silences: list[ObservedSilence] = []
        """Pauses that other trials should know of. The caller takes them."""
        self.settings = settings
        self._retries_used = retries_used
        self._trial_began = now - time_used
        self._phase_began = self._epoch_began = now
        self._most_work = 0
        self._optimizer, self._beats, self._output = StepPace(), StepPace(), StepPace()
        self._silences: dict[tuple[str, bool], float] = {}
        self._allowance: float | None = None
        self._allowance_began = now

    @property
    def step(self) -> float | None:
        """The usual time of a step, once there have been enough."""
        return next((pace.usual for pace in (self._optimizer, self._beats) if pace.count >= _STEPS_OF_A_PACE), None)

    @property
    def is_paced_by_output(self) -> bool:
        return self.step is None and self._output.count >= _LINES_OF_A_PACE

    @property
    def seconds_between_stacks(self) -> float | None:
        """Of a silence. `None` if it does not matter where that is."""
        if self.phase == "shutdown" or self._allowance is not None or self._users_limit():
            return None
        return min(self._by_epoch.idle, limits_by_usual(MARGIN * (self.step or 0.0)).idle) / (MARGIN + 1)

    def enter(self, phase: Phase, now: float) -> None:
        self._end_silence(now)
        self.spans[self.phase] = self.spans.get(self.phase, 0.0) + now - self._phase_began
        self.phase = phase
        self._phase_began = self._epoch_began = now

    def busy(self, now: float) -> None:
        self.silence.busy = now

    def alive(self, now: float, lines: int = 0) -> None:
        """A sign of life, which stretches the limits. `lines` are a program's output, which can set its pace."""
        silence = self.silence
        if silence.quiet_locations:
            silence.gaps.append((silence.quiet_locations, now - silence.alive, silence.is_in_a_step))
        silence.last_gap, silence.alive, silence.busy, silence.quiet_locations = now - silence.alive, now, now, set()
        if lines:
            self._output.add(lines, now)

    def progress(self, now: float, steps: int = 0, beats: int = 0, repeats: int = 0) -> None:
        """`steps` are an optimizer's, and `beats` are heartbeats or a loop's own steps."""
        if self.phase == "startup":
            self.enter("first_epoch", now)
        if self.phase != "shutdown":
            self._end_silence(now)
        for pace, count in (self._optimizer, steps), (self._beats, beats):
            if count:
                pace.add(count, now)
        self.steps += steps
        self.repeats += repeats

    def advanced(self, now: float, beats: int = 0) -> None:
        """The trial has moved along the axis, so it is not stale, however long ago its last score was."""
        self.progress(now, beats=beats)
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
        self._end_silence(now)

    def discard_silence(self, now: float) -> None:
        """It has ended in a failure or a signal, so it says nothing of what is normal."""
        self.silence = Silence.since(now)

    def time_in_the_phase(self, now: float) -> float:
        return now - self._phase_began

    def silent_for(self, now: float) -> float:
        return now - self.silence.began

    def reading(self, now: float) -> Reading:
        """The limit that the attempt is closest to, or furthest past."""
        settings = self.settings
        if settings.timeout and now - self._trial_began >= settings.timeout:
            return Reading("timeout", now - self._trial_began, settings.timeout, "watchdog.timeout")
        worst = max([*self._silence_readings(now), *self._stale_readings()], key=_urgency)
        if self._allowance is None:
            return worst
        return min(Reading("hung", now - self._allowance_began, self._allowance, "trial.allow"), worst, key=_urgency)

    def is_unusual(self, now: float) -> bool:
        """Whether the silence deserves a warning, even if its limit is far off."""
        silence, usual = self.silence, self._longest_pause(is_active=False)
        if self.step is None:
            usual = max(usual, self.pace.usual or self.pace.timings.longest.get("first_epoch", 0.0))
        is_long = now - silence.busy >= _EARLY_WARNING.idle or now - silence.alive >= _EARLY_WARNING.busy
        return is_long and now - silence.alive > 2 * usual and self.seconds_between_stacks is not None

    @property
    def _by_epoch(self) -> Limits:
        return limits_by_epoch(self.phase, self.pace, makes_steps=self.step is not None)

    def _users_limit(self) -> tuple[float, str] | None:
        hang, warm_up = self.settings.hang, self.pace.warm_up
        if self.phase == "startup" and self.has_begun_its_loop and hang and warm_up and not self.settings.startup:
            return hang + warm_up, "watchdog.hang"  # An earlier attempt has shown how long the start takes.
        key = {"startup": "startup", "shutdown": "shutdown"}.get(self.phase, "hang")
        return (limit, f"watchdog.{key}") if (limit := getattr(self.settings, key)) else None

    def _silence_readings(self, now: float) -> list[Reading]:
        silence, timings, by_epoch = self.silence, self.pace.timings, self._by_epoch
        if given := self._users_limit():
            return [Reading("hung", now - silence.began, *given)]
        least = max(self.pace.second_chance, MARGIN * max(silence.last_gap, self._longest_pause(is_active=False)))
        least = max(least, self.settings.hang or 0.0)  # It also covers the way to the first progress.
        least_if_active = max(least, ACTIVE_FLOOR, MARGIN * self._longest_pause(is_active=True))

        def against(limits: Limits, since: float, step: float | None = None) -> list[Reading]:
            return [
                Reading("hung", now - max(since, silence.busy), max(limits.idle, least), step=step),
                Reading("hung", now - max(since, silence.alive), max(limits.busy, least), step=step),
                Reading("hung", now - since, max(limits.busy, least_if_active), step=step),
            ]

        readings = against(by_epoch, silence.began)
        if self.phase in ("startup", "first_epoch", "epoch"):
            if silence.is_in_a_step and self.is_paced_by_output:
                step = self._output.usual  # Its output is all that it shows, so that may go on for a whole epoch.
                readings += against(limits_by_usual(MARGIN * step), silence.arrived, step)[:2]
            elif silence.is_in_a_step and self.step is not None:
                readings += against(limits_by_usual(MARGIN * self.step), silence.arrived, self.step)
            elif self.step is not None and (usual := self._silences.get((silence.location or "", False))):
                readings += against(limits_by_usual(usual), silence.arrived)
        if "first_epoch" not in timings.longest and silence.location in timings.fatal_hangs:
            # A whole trial has waited here in vain, and none has ever got through an epoch.
            readings.append(Reading("hung", now - silence.busy, max(MINUTE, self.settings.hang or 0.0)))
        return readings

    def _stale_readings(self) -> list[Reading]:
        if self.phase in ("startup", "shutdown", "checkpoint"):
            return []
        # Counted up to the last sign of progress: a trial that then went silent is hung, not stale.
        elapsed, limits = self.silence.began - self._epoch_began, self._by_epoch
        if self.settings.stale:
            return [Reading("stale", elapsed, self.settings.stale, "watchdog.stale")]
        is_overrun = 0 < _OVERRUN_EPOCHS * self._most_work < self.steps + self.repeats
        limit = (limits.overrun if is_overrun else limits.stale) * 2 ** min(self._retries_used, 3)
        permitted = max(0.0, self.settings.hang or 0.0, *self._silences.values())
        return [Reading("stale", elapsed, max(limit, MARGIN * permitted))]

    def _longest_pause(self, is_active: bool) -> float:
        """At the lines of this silence, by this attempt or by any trial."""
        lines = self.silence.locations if is_active else self.silence.quiet_locations
        known = (self._silences, self.pace.timings.silences)
        return max((silences.get((line, is_active), 0.0) for line in lines for silences in known), default=0.0)

    def _end_silence(self, now: float) -> None:
        silence = self.silence
        for gap in [*silence.gaps, (silence.quiet_locations, now - silence.alive, silence.is_in_a_step)]:
            self._learn(*gap, is_active=False)
        if silence.is_active and not self.is_paced_by_output:
            self._learn(silence.locations, now - silence.began, silence.is_in_a_step, is_active=True)
        self.silence = Silence.since(now)

    def _learn(self, locations: set[str], seconds: float, is_in_a_step: bool, is_active: bool) -> None:
        if not locations:
            return
        # Others only learn of a pause that came near a limit. A slow config's usual steps must not blunt their watch.
        limit = self._by_epoch.idle
        if is_in_a_step:
            limit = min(limit, limits_by_usual(MARGIN * (self.step or 0.0)).idle)
        known = min(self.pace.timings.silences.get((line, is_active), 0.0) for line in locations)
        if MARGIN * seconds > (ACTIVE_FLOOR if is_active else limit) and seconds > 1.2 * known:
            self.observed_silences.append(ObservedSilence(sorted(locations), round(seconds, 1), is_active))
        for line in locations:
            self._silences[line, is_active] = max(seconds, self._silences.get((line, is_active), 0.0))


def _urgency(reading: Reading) -> float:
    return reading.fraction
