"""Answer the two questions of an attempt that checks in: whether to save, and whether to go on.

The driver's `Decision` says what the trial is to do. The `Verdict` for the attempt carries that out at the right
moment: only once the attempt has come as far as the decision, and has saved what must not be lost.
"""

import math
from collections.abc import Callable
from dataclasses import replace

from tunekit.model.events import Decision, Position
from tunekit.protocol.attempt import AskToProceed, AskToSave, ProceedAnswer, SaveAnswer, Verdict
from tunekit.store.remote import Remote
from tunekit.supervision.attempt_state import Outcome, Stage
from tunekit.supervision.checkpointing import Checkpointing
from tunekit.supervision.running_attempt import RunningAttempt
from tunekit.supervision.sealing import Sealing
from tunekit.training.background_save import SMALL_BYTES
from tunekit.watchdog.diagnoses import NO_CHECKPOINT_FOR_PBT
from tunekit.watchdog.finding import Finding


class CheckIns:
    def __init__(
        self,
        running: RunningAttempt,
        checkpointing: Checkpointing,
        sealing: Sealing,
        decision: Decision,
        ask_for_a_decision: Callable[[], Decision],
    ) -> None:
        """`decision` is the one that holds as the attempt starts."""
        self._running, self._record, self._progress = running, running.record, running.progress
        self._checkpointing, self._saves, self._sealing = checkpointing, checkpointing.policy, sealing
        self._decision, self._ask_for_a_decision = decision, ask_for_a_decision

    @property
    def has_a_new_checkpoint(self) -> bool:
        """Whether a restart would go on from further than this attempt did."""
        return self._progress.can_resume and self._saves.position > self._progress.began_at

    def whether_to_save(self, question: AskToSave, now: float) -> SaveAnswer:
        """Answer with the position for which to save, or with `None` if there is nothing new or no save is due.

        The state behind a score from after the loop is filed under that score's position, where the best checkpoint is
        looked for.
        """
        if question.is_final:
            is_possible = question.possible and self._running.outcome == "completed"
            is_due = is_possible and self._checkpointing.should_save_final(now)
            return SaveAnswer(self._record.best_position if is_due else None)
        self._progress.arrive(question.position or 0)
        stage = self._running.stage
        is_finishing = stage is Stage.FINISHING
        if stage <= Stage.FINISHING and self._checkpointing.is_offered_out_of_turn(question, is_finishing):
            self._checkpointing.begin_a_late_save(now)
            return SaveAnswer(self._progress.position)
        if stage is not Stage.TRAINING or not self._progress.has_unchecked_progress:
            return SaveAnswer(None)
        self._look_at_its_resources(question, now)
        is_saving = self._sealing.is_saving_in_the_background
        if not self._checkpointing.should_save(question, now, self._is_the_last_chance_to_save, is_saving):
            return SaveAnswer(None)
        self._running.watch.enter("checkpoint", now)
        return SaveAnswer(self._progress.position, self._headroom(), self._checkpointing.outdates_earlier_saves)

    def whether_to_proceed(self, question: AskToProceed) -> ProceedAnswer:
        """Answer with the verdict, and with where to check in next.

        The flag that asks the attempt to check in is cleared, as it has now done so.
        """
        running = self._running
        running.polls_for_interrupts = question.polls_interrupt_flag
        running.turns_at_the_last_check_in = running.observer.turns
        running.attempt.want_attention(False)
        verdict = self._verdict(question)
        # An Optuna objective cannot be completed from outside, so it is pruned when it is out of patience.
        is_pruned = self._is_pruned or (self._progress.awaits_result and self._is_out_of_patience)
        return ProceedAnswer(verdict, self._next_check_in, is_pruned)

    def _verdict(self, question: AskToProceed) -> Verdict:
        """Tell the attempt what to do now.

        The driver is asked only if there is news for it, as that holds up the training, and only about whole epochs.
        """
        running, progress = self._running, self._progress
        if running.stage is not Stage.TRAINING:
            return "end" if running.stage is Stage.FINISHING else "abort"
        had_progress = progress.has_unchecked_progress
        progress.has_unchecked_progress, progress.checked_in_at = False, progress.position
        if progress.has_news and question.can_be_pruned and not progress.epoch.is_open:
            self._get_a_new_decision()
        if self._checkpointing.lacks_checkpoints_for_pbt():
            finding = Finding("bad_report", "it has no checkpoint to pause at").diagnosed(NO_CHECKPOINT_FOR_PBT)
            running.fail(finding, is_between_epochs=True)
            return self._abort()
        # An interrupt may have come since the attempt asked whether to save.
        is_unsaved = had_progress and self._saves.position < progress.position
        if running.uplink.interrupt and is_unsaved and question.can_save:
            progress.has_unchecked_progress = True
            return "save"
        if self._outcome or self._must_restart_for_a_leak:
            return self._verdict_at_an_end(question)
        running.outcome = None
        return "go"

    def _verdict_at_an_end(self, question: AskToProceed) -> Verdict:
        """Return the verdict for an attempt that is due to end, or to restart for a leak.

        It may end only once its last checkpoint is sealed. A restart for a leak waits for a new checkpoint of this very
        position, so that it loses no training and the next attempt comes further.
        """
        running = self._running
        self._sealing.seal()
        if running.failure:
            return "abort"
        if self._sealing.is_saving_in_the_background:
            return "wait"
        running.outcome = self._outcome
        # Code with a loop of its own cannot be told to leave it, so it is left to finish only at its own end.
        if running.has_ended_well and (question.in_loop or self._progress.is_at_the_end):
            running.leave_the_training(Stage.FINISHING)
            return "end"
        if running.outcome:
            return self._abort()
        if self._is_saved and self.has_a_new_checkpoint:
            running.fail(replace(self._leak(), action="restart"), is_between_epochs=True)
            return self._abort()
        return "go"

    def _abort(self) -> Verdict:
        self._running.leave_the_training(Stage.UNWINDING)
        return "abort"

    def _get_a_new_decision(self) -> None:
        """Ask the driver about the latest reports.

        The clock stops meanwhile, since a slow scheduler is no hang of the trial's.
        """
        self._progress.has_news = False
        with self._running.clock.paused():
            self._decision = self._ask_for_a_decision()
        self._running.follow_the_rules()

    @property
    def _outcome(self) -> Outcome | None:
        """How the attempt ends here, or `None` if it trains on.

        An Optuna objective, which `awaits_result`, is neither completed nor pruned from here, as it must end by itself.
        An open epoch is not cut short. At the trial's end the code is left to finish, and gives the rest of it then.
        """
        if self._progress.is_complete and not self._progress.awaits_result:
            return "completed"
        if self._progress.epoch.is_open:
            return None
        if not self._progress.awaits_result:
            if self._is_pruned:
                return "pruned"
            if self._is_out_of_patience:
                return "completed"
        # A pause waits for a checkpoint, so that it costs no training.
        can_pause = self._record.is_pausing and self._is_saved and self._progress.position >= self._record.position
        if self._running.uplink.interrupt or can_pause or self._decision is Decision.INTERRUPT:
            return "interrupted"
        return None

    @property
    def _is_pruned(self) -> bool:
        """A restart from an earlier checkpoint first trains up to where the decision was made."""
        return self._record.pruned_at is not None and self._progress.has_reached(self._record.pruned_at)

    @property
    def _is_out_of_patience(self) -> bool:
        return self._decision is Decision.COMPLETE and self._is_at_the_latest_score

    @property
    def _is_at_the_latest_score(self) -> bool:
        return bool(self._record.scores) and self._progress.has_reached(self._record.scores[-1].position)

    @property
    def _is_saved(self) -> bool:
        progress = self._progress
        return progress.can_resume and self._saves.position == progress.position and not progress.epoch.is_open

    @property
    def _is_the_last_chance_to_save(self) -> bool:
        """The attempt saves before its report is decided on, so this foresees what the trial's limits will say."""
        meets_a_limit = self._running.plan.rules.limits.decide(self._record) is not Decision.GO
        is_ending = self._outcome is not None or (meets_a_limit and self._is_at_the_latest_score)
        return is_ending or self._record.is_pausing or self._must_restart_for_a_leak

    @property
    def _next_check_in(self) -> Position:
        """Where a loop must check in, even if it reports nothing.

        That is after each epoch, or under `steps` at the next planned checkpoint or at the end, so that other steps
        cost no message.
        """
        axis = self._running.plan.rules.axis
        if axis.unit == "epoch":
            return math.floor(self._progress.position) + 1
        return min(axis.end, self._saves.next_position)

    def _headroom(self) -> int | None:
        """Return the bytes that it may use for a save in the background, or `None` if it must save in place.

        A trial that has once run out of memory gets no room for a copy of its state.
        """
        plan = self._running.plan
        # Ranks save together, and a Tuner of the user's takes each checkpoint with its report.
        if plan.placement.ranks > 1 or plan.rules.judges_checkpoints or isinstance(plan.placement.storage, Remote):
            return None
        if self._record.checkpoints and self._record.checkpoints[-1].size <= SMALL_BYTES:
            return None  # Measuring would take as long as the save.
        has_run_out_of_memory = any(incident.cause == "oom" for incident in self._record.incidents)
        return 0 if has_run_out_of_memory else self._running.observer.headroom()

    def _look_at_its_resources(self, question: AskToSave, now: float) -> None:
        """Warn of a leak or an idle GPU.

        Memory is measured only between epochs, where one reading compares with the last.
        """
        observer, progress = self._running.observer, self._progress
        if not question.alone and progress.is_at_a_boundary:
            observer.measure_at_boundary(now)
        is_leaking = observer.leak.rate is not None
        if is_leaking and observer.leak.is_worth_a_warning(observer.memory_limit(), progress.intervals_left):
            leak = self._leak()
            progress.warn_once("leak", f"{leak.message}. {leak.fix}")
        if observer.gpu_is_idle:
            message = "its reserved GPU has been idle so far; move the model and the batches to `trial.device`"
            progress.warn_once("idle_gpu", message)

    @property
    def _must_restart_for_a_leak(self) -> bool:
        """Whether the next epoch would reach the memory limit, so that a clean process must go on from a checkpoint.

        Code that cannot resume is left to run, as a restart would only bring it to the same place again.
        """
        observer = self._running.observer
        is_leaking = observer.leak.rate is not None
        return self._progress.can_resume and is_leaking and observer.leak.must_restart(observer.memory_limit())

    def _leak(self) -> Finding:
        observer = self._running.observer
        return observer.out_of_memory(observer.memory_limit())
