"""Judge one attempt from what its supervisor sees of it. Every method is given the time, so nothing here waits.

An attempt shows three degrees of activity. *Progress*, such as a report or an optimizer step, ends a silence. A *sign
of life*, such as output or traffic, only stretches it. Being *busy* on a CPU or GPU earns a wider limit than idling.

It is `hung` if a silence passes its limit, and `stale` if it makes progress but completes no epoch. A silence that ends
well raises the limit at its lines.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from tunekit.experiment.settings import Watchdog
from tunekit.model.events import Phase
from tunekit.watchdog.limits import ACTIVE_FLOOR, MARGIN, MINUTE, Limits, Pace, limits_at_a_place, limits_by_epoch
from tunekit.watchdog.silence import Silence, StepPace

WARN_AT = 0.6
_EARLY_WARNING = Limits(idle=45.0, busy=5 * MINUTE)
_OVERRUN_EPOCHS = 20
_STEPS_OF_A_PACE, _LINES_OF_A_PACE = 20, 200
_MOST_DOUBLINGS_FOR_RETRIES = 3
_CLEARLY_LONGER = 1.2


@dataclass(frozen=True)
class Reading:
    """This is the time that has passed against one limit."""

    cause: Literal["hung", "stale", "timeout"]
    elapsed: float
    limit: float
    setting: str | None = None
    """Where the user has set the limit. It is `None` for a learned one."""
    step: float | None = None
    """The usual seconds of a step, if the limit is derived from them."""

    @property
    def fraction(self) -> float:
        """How much of the limit is used up. From 1 on, the attempt is to be ended."""
        return self.elapsed / self.limit


class ObservedSilence(NamedTuple):
    """This silence has ended well."""

    locations: list[str]
    seconds: float
    is_active: bool
    """Whether it had signs of life."""


class _SetLimit(NamedTuple):
    seconds: float
    setting: str


class Watch:
    def __init__(
        self, settings: Watchdog, pace: Pace, now: float, retries_used: int = 0, time_used: float = 0.0
    ) -> None:
        """Begin to watch an attempt that is launched now. `time_used` is that of its trial's earlier attempts."""
        self.settings = settings
        self.pace = pace
        self.phase: Phase = "startup"
        self.has_begun_its_loop = False
        self.spans: dict[Phase, float] = {}
        """The seconds that it has spent in each phase that is over."""
        self.steps = 0
        """The optimizer steps since the last epoch."""
        self.repeats = 0
        """The reports since the last epoch that did not move the trial along its axis."""
        self.silence = Silence.since(now)
        self.observed_silences: list[ObservedSilence] = []
        """The healthy silences that other trials should know of. The caller takes them out."""
        self._retries_used = retries_used
        self._trial_began = now - time_used
        self._phase_began = self._epoch_began = now
        self._most_work_in_an_epoch = 0
        self._optimizer_pace, self._heartbeat_pace, self._output_pace = StepPace(), StepPace(), StepPace()
        self._longest_silences: dict[tuple[str, bool], float] = {}
        """This attempt's longest healthy silence, by its line and by whether it had signs of life."""
        self._allowance: float | None = None
        """The seconds that `trial.allow` has granted, while the code is in such a block."""
        self._allowance_began = now

    # What the supervisor has seen

    def enter(self, phase: Phase, now: float) -> None:
        """Move the attempt to this phase, whose limits hold from now on, and add the last phase's time to `spans`.

        That is progress, and starts the time of an epoch anew.
        """
        self._end_silence(now)
        self.spans[self.phase] = self.spans.get(self.phase, 0.0) + now - self._phase_began
        self.phase = phase
        self._phase_began = self._epoch_began = now

    def busy(self, now: float) -> None:
        """Note that it uses a CPU or GPU, which starts the count towards the idle limit anew."""
        self.silence.busy = now

    def alive(self, now: float, lines: int = 0) -> None:
        """End the silence's present gap at a sign of life, which stretches the limits.

        `lines` of a program's output can also set its pace.
        """
        self.silence.note_life(now)
        if lines:
            self._output_pace.add(lines, now)

    def progress(self, now: float, steps: int = 0, beats: int = 0, repeats: int = 0) -> None:
        """Count progress, which ends the silence, and the start-up if it is the first.

        `steps` are an optimizer's, `beats` are heartbeats or turns of a loop, and `repeats` are reports that did not
        move the trial along its axis.
        """
        if self.phase == "startup":
            self.enter("first_epoch", now)
        if self.phase != "shutdown":  # An attempt that was told to end gains no time by training on.
            self._end_silence(now)
        if steps:
            self._optimizer_pace.add(steps, now)
        if beats:
            self._heartbeat_pace.add(beats, now)
        self.steps += steps
        self.repeats += repeats

    def advanced(self, now: float, beats: int = 0) -> None:
        """Note that the trial has moved along its axis. So it is not stale, however long ago its last score was."""
        self.progress(now, beats=beats)
        self._epoch_began = now

    def epoch_done(self, now: float) -> None:
        """Begin the next epoch, and remember how much work an epoch can hold, by which an endless one is recognised."""
        self._most_work_in_an_epoch = max(self._most_work_in_an_epoch, self.steps + self.repeats, 1)
        self.steps = self.repeats = 0
        self.enter("epoch", now)

    def allow(self, seconds: float | None, now: float) -> None:
        """Begin a stretch that `trial.allow` lets be silent for so many seconds, or with `None` end it."""
        if self._allowance is not None:
            # The time in the stretch is not charged to the epoch, so it cannot make the trial stale.
            self._epoch_began += now - max(self._allowance_began, self._epoch_began)
        self._allowance, self._allowance_began = seconds, now
        self._end_silence(now)

    def discard_silence(self, now: float) -> None:
        """Begin a new silence without learning from this one.

        One that a failure or a signal has ended is not normal.
        """
        self.silence = Silence.since(now)

    # What the supervisor asks

    @property
    def step(self) -> float | None:
        """The usual seconds of an optimizer step, or else of a heartbeat. It is `None` until there have been enough.

        It sets the tighter limit inside a step.
        """
        for pace in (self._optimizer_pace, self._heartbeat_pace):
            if pace.count >= _STEPS_OF_A_PACE:
                return pace.usual
        return None

    @property
    def is_paced_by_output(self) -> bool:
        """Whether it shows no steps, but prints so much that its lines can stand in for them."""
        return self.step is None and self._output_pace.count >= _LINES_OF_A_PACE

    @property
    def seconds_between_stacks(self) -> float | None:
        """How often to take a stack in a silence, so that its place is known well before the tightest limit.

        It is `None` while a limit that the user has set holds, since that does not depend on the place.
        """
        if self.phase == "shutdown" or self._allowance is not None or self._limit_set_by_the_user():
            return None
        return self._idle_limit(is_in_a_step=True) / (MARGIN + 1)

    def time_in_the_phase(self, now: float) -> float:
        return now - self._phase_began

    def silent_for(self, now: float) -> float:
        return now - self.silence.began

    def reading(self, now: float) -> Reading:
        """Return the reading of the limit that the attempt is closest to, or furthest past."""
        timeout, running_time = self.settings.timeout, now - self._trial_began
        if timeout and running_time >= timeout:
            return Reading("timeout", running_time, timeout, "watchdog.timeout")
        worst = max([*self._silence_readings(now), *self._stale_readings()], key=_urgency)
        if self._allowance is None:
            return worst
        # `trial.allow` can only give more time, so the attempt must be past both that and its usual limit.
        allowed = Reading("hung", now - self._allowance_began, self._allowance, "trial.allow")
        return min(allowed, worst, key=_urgency)

    def is_unusual(self, now: float) -> bool:
        """Tell whether the silence deserves an early warning: it is long, and twice what is normal at its place."""
        if self.seconds_between_stacks is None:
            return False  # The user has said how long a silence may be.
        idle_for, lifeless_for = now - self.silence.busy, now - self.silence.alive
        is_long = idle_for >= _EARLY_WARNING.idle or lifeless_for >= _EARLY_WARNING.busy
        normal = self._longest_healthy_silence_here(is_active=False)
        if self.step is None:  # Code that shows no steps is silent for a whole epoch.
            normal = max(normal, self.pace.usual or self.pace.timings.longest.get("first_epoch", 0.0))
        return is_long and lifeless_for > 2 * normal

    # The limits

    @property
    def _limits_by_epoch(self) -> Limits:
        return limits_by_epoch(self.phase, self.pace, makes_steps=self.step is not None)

    def _idle_limit(self, is_in_a_step: bool) -> float:
        """Return the limit for an idle silence, before any raise for its line. In a step, the tighter of two holds."""
        limit = self._limits_by_epoch.idle
        if is_in_a_step:
            return min(limit, _limits_in_a_step(self.step or 0.0).idle)
        return limit

    def _limit_set_by_the_user(self) -> _SetLimit | None:
        """Return the setting that limits a silence in this phase, if there is one. It overrules all that is learned."""
        settings = self.settings
        if self.phase == "shutdown":
            return _SetLimit(settings.shutdown, "watchdog.shutdown")
        if self.phase == "startup":
            return self._limit_set_for_the_startup()
        if settings.hang:
            return _SetLimit(settings.hang, "watchdog.hang")
        return None

    def _limit_set_for_the_startup(self) -> _SetLimit | None:
        """Return `watchdog.startup`. Without it, `watchdog.hang` applies once the time that a start takes is known."""
        settings, warm_up = self.settings, self.pace.warm_up
        if settings.startup:
            return _SetLimit(settings.startup, "watchdog.startup")
        if settings.hang and warm_up and self.has_begun_its_loop:  # An earlier attempt has shown the warm-up.
            return _SetLimit(settings.hang + warm_up, "watchdog.hang")
        return None

    def _silence_readings(self, now: float) -> list[Reading]:
        """Return the silence's readings against the user's limit, or else against every learned limit that applies."""
        silence, timings = self.silence, self.pace.timings
        if limit := self._limit_set_by_the_user():
            return [Reading("hung", now - silence.began, limit.seconds, limit.setting)]
        readings = self._readings_against(self._limits_by_epoch, silence.began, now)
        if self.phase in ("startup", "first_epoch", "epoch"):
            readings += self._readings_at_its_place(now)
        if "first_epoch" not in timings.longest and silence.location in timings.fatal_hangs:
            # A whole trial has waited here in vain, and none has ever got through an epoch.
            readings.append(Reading("hung", now - silence.busy, max(MINUTE, self.settings.hang or 0.0)))
        return readings

    def _readings_at_its_place(self, now: float) -> list[Reading]:
        """Return the readings against the tighter limits of a step, or of a line whose usual time is known."""
        silence, step = self.silence, self.step
        if silence.is_in_a_step and self.is_paced_by_output:
            step = self._output_pace.usual
            idle, lifeless, _in_all = self._readings_against(_limits_in_a_step(step), silence.arrived, now, step)
            return [idle, lifeless]  # Its output is all that it shows, so that may go on for a whole epoch.
        if step is None:
            return []
        if silence.is_in_a_step:
            return self._readings_against(_limits_in_a_step(step), silence.arrived, now, step)
        if usual := self._longest_silences.get((silence.location or "", False)):
            return self._readings_against(limits_at_a_place(usual), silence.arrived, now)
        return []

    def _readings_against(self, limits: Limits, since: float, now: float, step: float | None = None) -> list[Reading]:
        """Return three readings of the time since `since`: how long it is idle, without a sign of life, and in all.

        Each limit is first raised to allow for what has proved healthy here, a kill that may have been a false alarm,
        and `watchdog.hang`, which is only seen here before the first progress.
        """
        silence = self.silence
        healthy = max(silence.last_gap, self._longest_healthy_silence_here(is_active=False))
        least = max(MARGIN * healthy, self.pace.second_chance, self.settings.hang or 0.0)
        least_in_all = max(least, ACTIVE_FLOOR, MARGIN * self._longest_healthy_silence_here(is_active=True))
        return [
            Reading("hung", now - max(since, silence.busy), max(limits.idle, least), step=step),
            Reading("hung", now - max(since, silence.alive), max(limits.busy, least), step=step),
            Reading("hung", now - since, max(limits.busy, least_in_all), step=step),
        ]

    def _stale_readings(self) -> list[Reading]:
        """Return the reading of how long it has made progress but completed no epoch, in phases where it can."""
        if self.phase in ("startup", "shutdown", "checkpoint"):
            return []
        # The time counts only up to the last progress, since a trial that then went silent is hung and not stale.
        elapsed = self.silence.began - self._epoch_began
        if self.settings.stale:
            return [Reading("stale", elapsed, self.settings.stale, "watchdog.stale")]
        return [Reading("stale", elapsed, self._learned_stale_limit())]

    def _learned_stale_limit(self) -> float:
        """Return how long an epoch may take: less once it has had far too many steps, and more after each retry."""
        limits, work = self._limits_by_epoch, self.steps + self.repeats
        is_overrun = self._most_work_in_an_epoch > 0 and work > _OVERRUN_EPOCHS * self._most_work_in_an_epoch
        limit = limits.overrun if is_overrun else limits.stale
        limit *= 2 ** min(self._retries_used, _MOST_DOUBLINGS_FOR_RETRIES)
        # An epoch must have room for the silences that are tolerated in it.
        longest_tolerated_silence = max([self.settings.hang or 0.0, *self._longest_silences.values()])
        return max(limit, MARGIN * longest_tolerated_silence)

    # Learning from healthy silences

    def _longest_healthy_silence_here(self, is_active: bool) -> float:
        """Return the longest silence that has ended well at the present lines, in this attempt or in any trial.

        The limit is raised above it, so that a line which is known to be slow is not taken for a hang.
        """
        lines = self.silence.locations if is_active else self.silence.quiet_locations
        longest = 0.0
        for line in lines:
            key = (line, is_active)
            longest = max(longest, self._longest_silences.get(key, 0.0), self.pace.timings.silences.get(key, 0.0))
        return longest

    def _end_silence(self, now: float) -> None:
        """Learn from a silence that has ended well, from each of its gaps and as a whole, and begin a new one."""
        silence = self.silence
        silence.end_the_gap(now)
        for gap in silence.gaps:
            self._learn(gap.locations, gap.seconds, self._idle_limit(gap.is_in_a_step), is_active=False)
        # For a program that is paced by its output, a silence full of output is simply its training.
        if silence.is_active and silence.locations and not self.is_paced_by_output:
            self._learn(silence.locations, now - silence.began, ACTIVE_FLOOR, is_active=True)
        self.silence = Silence.since(now)

    def _learn(self, locations: set[str], seconds: float, limit: float, is_active: bool) -> None:
        """Remember that a silence of this length is healthy at these lines.

        Other trials only learn of it if it came near its limit and is news to them. Otherwise a slow config's usual
        steps would blunt their watch.
        """
        known_to_others = min(self.pace.timings.silences.get((line, is_active), 0.0) for line in locations)
        if MARGIN * seconds > limit and seconds > _CLEARLY_LONGER * known_to_others:
            self.observed_silences.append(ObservedSilence(sorted(locations), round(seconds, 1), is_active))
        for line in locations:
            self._longest_silences[line, is_active] = max(seconds, self._longest_silences.get((line, is_active), 0.0))


def _limits_in_a_step(step: float) -> Limits:
    """Return the limits inside a training step that usually takes so many seconds."""
    return limits_at_a_place(MARGIN * step)


def _urgency(reading: Reading) -> float:
    return reading.fraction
