"""Carry out an interrupt: let the attempt save, signal it at a safe moment, and kill it at the deadline."""

import math

from tunekit.protocol.uplink import Interrupt
from tunekit.supervision.attempt_state import Stage
from tunekit.supervision.running_attempt import SECONDS_TO_ANSWER_A_SIGNAL, RunningAttempt
from tunekit.supervision.saving import SavePolicy
from tunekit.supervision.sealing import Sealing

_LEEWAY = 2
"""A step or an epoch that has taken this many times the usual is no longer expected to end soon."""


class Interruption:
    def __init__(self, running: RunningAttempt, saves: SavePolicy, sealing: Sealing) -> None:
        self._running, self._saves, self._sealing = running, saves, sealing
        self._interrupt: Interrupt | None = None
        self._began, self._deadline = 0.0, math.inf

    def must_kill(self, now: float) -> bool:
        """Return whether the attempt's time after an interrupt is up, so that it must be killed.

        Until then, each call asks it to check in. It is signalled once that would lose no work, or at the last moment.
        """
        running, interrupt = self._running, self._running.uplink.interrupt
        if interrupt is None:
            return now >= self._deadline
        is_saving = self._is_on_its_way_to_a_checkpoint(now)
        self._set_the_deadline(interrupt, is_saving, now)
        running.attempt.want_attention(True)
        is_the_last_moment = now >= self._deadline - SECONDS_TO_ANSWER_A_SIGNAL
        if running.stage < Stage.SIGNALLED and (is_the_last_moment or not (is_saving or self._would_lose_work)):
            if running.stage <= Stage.FINISHING:
                running.outcome = "interrupted"
            running.signal()
        ignores_the_signal = (
            running.stage is Stage.SIGNALLED and now >= running.stage_began + SECONDS_TO_ANSWER_A_SIGNAL
        )
        return ignores_the_signal or now >= self._deadline

    def _set_the_deadline(self, interrupt: Interrupt, is_saving: bool, now: float) -> None:
        """A later interrupt can only shorten it. It moves back while the attempt saves, up to `seconds_to_save`."""
        if interrupt != self._interrupt:
            self._interrupt, self._began = interrupt, now
            self._deadline = min(self._deadline, now + interrupt.seconds)
        if is_saving:
            extended = min(now + interrupt.seconds, self._began + interrupt.seconds_to_save)
            self._deadline = max(self._deadline, extended)

    @property
    def _would_lose_work(self) -> bool:
        """Whether the stop signal should be put off, as it would throw away work that is about to be safe.

        That is a step, a reported epoch that is not yet saved, a file that is being written, or the work after the
        loop.
        """
        running = self._running
        if running.stage is not Stage.TRAINING:
            return True
        return running.polls_for_interrupts or running.progress.has_unchecked_progress or running.attempt.is_writing

    def _is_on_its_way_to_a_checkpoint(self, now: float) -> bool:
        """Tell whether the attempt is saving or soon will, which earns it more time before it is killed.

        A trial that has hung is not, and neither is one that would save no more than a part of an epoch.
        """
        running = self._running
        watch, progress = running.watch, running.progress
        if running.stage is not Stage.TRAINING or not running.plan.rules.checkpoints:
            return False
        if watch.phase == "checkpoint" or running.attempt.is_writing or self._sealing.is_saving_in_the_background:
            return True
        if not progress.can_resume:
            return False
        if running.polls_for_interrupts:
            return watch.silent_for(now) < _LEEWAY * (watch.step or watch.pace.usual or 0.0)
        has_unsaved_epochs = progress.position > self._saves.position
        return has_unsaved_epochs and watch.time_in_the_phase(now) < _LEEWAY * (watch.pace.usual or 0.0)
