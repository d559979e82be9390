"""Follow one attempt from launch to exit: answer its questions, hold it to the limits, and stop it."""

import math
import signal
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from tunekit.spec.events import CheckpointSaved, Event, Position, Suggested, UserAttrSet
from tunekit.store.checkpoints import seal_checkpoint
from tunekit.store.remote import Remote
from tunekit.store.trial_record import TrialRecord
from tunekit.supervision import findings
from tunekit.supervision.attempt_state import AttemptState, Failure, Stage
from tunekit.supervision.checkpointing import Checkpointing
from tunekit.supervision.findings import Finding
from tunekit.supervision.observer import Observer
from tunekit.supervision.plan import Interrupt, Plan, Uplink
from tunekit.supervision.process.attempt import Attempt
from tunekit.supervision.process.code_server_handle import Start
from tunekit.supervision.process.launch import Exited
from tunekit.supervision.process.launcher import Reaper
from tunekit.supervision.reports.progress import Progress
from tunekit.supervision.reports.routing import Reports
from tunekit.supervision.working_folder import WorkingFolder
from tunekit.system import machine
from tunekit.system.background import call_within
from tunekit.system.clock import WatchClock
from tunekit.system.files import has_no_room
from tunekit.training import protocol
from tunekit.training.attempt import describe
from tunekit.training.background_save import SMALL_BYTES
from tunekit.watchdog.diagnoses import DISK_FULL, NO_CHECKPOINT_FOR_PBT
from tunekit.watchdog.limits import Pace

_POLL_SECONDS = 0.25
_SECONDS_TO_ANSWER_A_SIGNAL = 1.0
_SECONDS_FOR_OTHER_RANKS = 3.0
_LEEWAY = 2
_SECONDS_TO_SEAL = 1500.0  # A shared disk can stall for minutes.


class AttemptLoop:
    """`consult` is called after new reports, while the attempt waits, and may change the record's `decision`."""

    def __init__(
        self,
        plan: Plan,
        record: TrialRecord,
        attempt: Attempt,
        uplink: Uplink,
        emit: Callable[[Event], None],
        consult: Callable[[], None],
        folder: WorkingFolder,
    ) -> None:
        self.state = AttemptState()
        self.resumed_at: float | None = None
        """When the code asked for its checkpoint, which it does just before its first epoch."""
        self.imported: protocol.Imported | None = None
        self.clock = WatchClock()
        self.progress = Progress(plan.rules, record, emit, self.clock.now())
        self._reports = Reports(self.progress, lambda: uplink.timings)
        self._checkpointing = Checkpointing(self.progress, self.clock.now())
        self.observer = Observer(plan, record, attempt, emit, self.clock.now())
        self._watch = self.observer.watch
        self._plan, self._record, self._attempt, self._sent_rules = plan, record, attempt, uplink.rules
        self._uplink, self._emit, self._consult, self._folder = uplink, emit, consult, folder
        self._oom_kills = machine.oom_kills()
        self._unsealed: tuple[Path, CheckpointSaved] | None = None
        self._in_flight: list[CheckpointSaved] = []
        """What the attempt saves in the background."""
        self._polls_interrupt_flag = self._has_a_copy = False
        self._turns_at_check_in = 0
        self._interrupt: Interrupt | None = None
        self._interrupted_at, self._interrupt_ends = 0.0, math.inf

    def run(self) -> None:
        while True:
            messages = self._attempt.poll(_POLL_SECONDS, self._uplink.sources())
            self._uplink.listen()
            if self._uplink.is_preempted:
                self._attempt.folder.preempted.touch()
            for message in messages:
                if self._plan.rules.judges_checkpoints or not isinstance(message, protocol.AskToProceed):
                    self._seal()
                now = self.clock.now()
                self.observer.count_beats(now)
                self._handle(message, now)
            if not (messages and isinstance(messages[-1], protocol.Saved)):  # Then its question is about to come.
                self._seal()
            self._follow_the_rules()
            now = self.clock.now()
            self.observer.count_beats(now)
            if self.state.stage is Stage.EXITED or self._must_kill(now):
                self._seal()
                return
            if self.observer.sample(now):
                self._judge(now)

    def disqualify(self, finding: Finding) -> None:
        """For what shows only once the attempt is over, and outweighs how it ended."""
        self.state.outcome = self.state.failure = None
        self._fail(finding)

    def _follow_the_rules(self) -> None:
        if self._uplink.rules is not self._sent_rules:
            self._sent_rules = self._uplink.rules
            self._plan = self._plan.for_trial(self._record, self._sent_rules)
            self.progress.rules = self._plan.rules
            self.observer.follow(self._plan)

    def _seal(self) -> None:
        """Sync and record the checkpoint that the attempt has left unsealed, if any.

        Only the answer that the attempt may go on comes before this, so it trains while the disk works.
        """
        if not self._unsealed:
            return
        (folder, event), self._unsealed = self._unsealed, None
        began = time.monotonic()
        try:
            call_within(_SECONDS_TO_SEAL, partial(seal_checkpoint, folder, event.position))
        except OSError as error:
            self._fail_to_save(error)
            return
        self._watch.discard_silence(self.clock.now())  # The attempt may have been waiting for an answer.
        self.progress.saves.sealed(seconds := time.monotonic() - began)
        self._emit(replace(event, seconds=round(event.seconds + seconds, 4)))

    def _fail_to_save(self, error: Exception) -> None:
        finding = findings.raised(describe(error), self._plan.code.directory)
        self._raised(replace(finding, message=f"its checkpoint could not be synced: {finding.message}"))
        self._advance(Stage.UNWINDING, self.clock.now())
        self._signal(self.clock.now())

    def _judge(self, now: float) -> None:
        self._uplink.heartbeat(self.observer.vitals(self._current_epoch, self._position, now))
        if self.progress.saves.is_due_by_time(now):
            self._attempt.want_attention(True)
        self._watch.pace = Pace.of(self._record, self._uplink.timings)
        if self.state.kill_at == math.inf and (finding := self.observer.judge(now)):
            is_curable = finding.cause == "oom" and (self._has_a_copy or (self.observer.leak.rate and self._has_saved))
            self._fail(replace(finding, action="restart") if is_curable else finding)
            self._signal(self.clock.now())
            self.state.kill_at = self.clock.now() + _SECONDS_TO_ANSWER_A_SIGNAL

    def _must_kill(self, now: float) -> bool:
        """Carries out an interrupt: signal at a safe moment, and kill at the deadline or if nothing answers."""
        state = self.state
        if interrupt := self._uplink.interrupt:
            if interrupt != self._interrupt:
                self._interrupt, self._interrupted_at = interrupt, now
                self._interrupt_ends = min(self._interrupt_ends, now + interrupt.seconds)
            if is_saving := self._is_on_its_way_to_a_checkpoint(now):
                latest = self._interrupted_at + interrupt.seconds_to_save
                self._interrupt_ends = max(self._interrupt_ends, min(now + interrupt.seconds, latest))
            self._attempt.want_attention(True)
            # A step, an epoch that is reported but not yet saved, and the work after the loop get time to finish.
            is_busy = (
                is_saving
                or self.progress.has_unchecked_progress
                or self._polls_interrupt_flag
                or self._attempt.is_writing
            )
            is_safe = state.stage is Stage.TRAINING and not is_busy
            if state.stage < Stage.SIGNALLED and (is_safe or now >= self._interrupt_ends - _SECONDS_TO_ANSWER_A_SIGNAL):
                if state.stage <= Stage.FINISHING:
                    state.outcome = "interrupted"
                self._signal(now)
            if state.stage is Stage.SIGNALLED and now >= state.since + _SECONDS_TO_ANSWER_A_SIGNAL:
                return True
        return now >= min(state.kill_at, self._interrupt_ends)

    def _is_on_its_way_to_a_checkpoint(self, now: float) -> bool:
        """A trial that has hung is not, and neither is one that would save no more than a part of an epoch."""
        watch, progress = self._watch, self.progress
        if self.state.stage is not Stage.TRAINING or not self._plan.rules.checkpoints:
            return False
        if watch.phase == "checkpoint" or self._attempt.is_writing or self._in_flight:
            return True
        if self._polls_interrupt_flag:
            return progress.can_resume and watch.silent_for(now) < _LEEWAY * (watch.step or watch.pace.usual or 0.0)
        is_on_time = watch.time_in_the_phase(now) < _LEEWAY * (watch.pace.usual or 0.0)
        return progress.can_resume and progress.position > progress.saves.position and is_on_time

    @property
    def _has_saved(self) -> bool:
        return self.progress.can_resume and self.progress.saves.position > self.progress.began_at

    def _handle(self, message: Any, now: float) -> None:
        state, progress, watch = self.state, self.progress, self._watch
        if self._uplink.is_preempted and not state.failure and _is_cut_off_by(message, state.stage):
            state.outcome = "interrupted"
            state.advance(Stage.STOPPING, now)
        match message:
            case protocol.Summary():
                self._reports.adapter_for(message).take_a_summary(message)
                watch.progress(now)
            case protocol.Report() if state.stage is Stage.TRAINING:
                self._report(message, now)
            case protocol.Report() if state.stage is Stage.FINISHING:
                self._report_after_the_end(message, now)
            case protocol.AskToProceed():
                self._polls_interrupt_flag, self._turns_at_check_in = message.polls_interrupt_flag, self.observer.turns
                self._attempt.want_attention(False)
                verdict = self._verdict(message)
                self._attempt.reply(protocol.ProceedAnswer(verdict, progress.next_stop, progress.is_pruned))
            case protocol.Imported():
                self._imported(message)
            case protocol.Loading():
                watch.enter("checkpoint", now)
            case protocol.Resumed():
                progress.resumed(message.position)
                self.resumed_at = now
                watch.has_begun_its_loop = True
                if watch.phase == "checkpoint":
                    watch.enter("startup", now)
            case protocol.AskToSave(is_final=True):
                is_due = (
                    message.possible and state.outcome == "completed" and self._checkpointing.should_save_final(now)
                )
                self._attempt.reply(protocol.SaveAnswer(self._record.best_position if is_due else None))
            case protocol.AskToSave():
                progress.arrive(message.position or 0)
                answer = (progress.position, self._headroom()) if self._should_save(message, now) else (None,)
                self._attempt.reply(protocol.SaveAnswer(*answer))
            case protocol.Drafted():
                watch.enter("epoch", now)
            case protocol.Saved():
                event = self._checkpointing.saved(message, self._plan.placement.folder.as_recorded(message.folder), now)
                self._has_a_copy |= message.has_a_copy
                if isinstance(message.folder, Path) and message.sealed_by == "supervisor":
                    self._unsealed = message.folder, event
                elif message.sealed_by == "background":
                    self._in_flight.append(event)
                else:
                    self._emit(event)
                if watch.phase != "finishing":
                    watch.enter("epoch", now)
            case protocol.Sealed():
                event = replace(self._in_flight.pop(0), size=message.size)
                if message.error:
                    self._fail_to_save(message.error)
                elif not progress.misreading:
                    progress.has_news = True
                    self._emit(event)
            case protocol.LeftLoop() if state.stage is Stage.TRAINING or (message.is_pruned and not state.failure):
                state.outcome = "pruned" if message.is_pruned else "completed"
                self._advance(Stage.FINISHING, now)
            case protocol.Allow():
                watch.allow(message.seconds, now)
            case protocol.Notice():
                progress.warn_once(message.kind, message.message)
            case protocol.Stopping() if state.stage is Stage.SIGNALLED:
                state.advance(Stage.STOPPING, now)
            case protocol.Returned():
                self._reports.end(state.stage <= Stage.FINISHING, now)
                state.outcome = state.outcome or (None if state.failure else "completed")
                self._advance(Stage.RETURNED, now)
            case protocol.Raised():
                self._raised(findings.raised(message, self._plan.code.directory))
                self._advance(Stage.UNWINDING, now)
                if message.rank is not None:
                    self._end_other_ranks(now)
            case protocol.Misused():
                self._raised(Finding(message.cause, message.message, message.fix, kind="misused"))
                self._advance(Stage.UNWINDING, now)
                self._attempt.reply(protocol.ProceedAnswer("abort"))
            case Suggested() | UserAttrSet():
                self._emit(message)
            case protocol.RankDied():
                if not (self._uplink.is_preempted and state.outcome == "interrupted"):
                    self._crashed(message.code, f"rank {message.rank}")
                self._end_other_ranks(now)
            case Exited():
                if state.stage < Stage.RETURNED or (state.stage is Stage.RETURNED and message.code):
                    self._crashed(message.code, "the process")
                state.advance(Stage.EXITED, now)
        if progress.final_divergence is not None and not state.failure:
            state.outcome = None
            self._fail(findings.diverged(self._plan.rules.objective.metric, progress.final_divergence), is_between=True)
        if progress.misreading and not state.failure:
            state.outcome = None
            self._fail(progress.misreading, is_between=True)
            self._advance(Stage.UNWINDING, now)
            self._signal(now)

    def _imported(self, imported: protocol.Imported) -> None:
        self.imported, host = imported, self._attempt.host
        if not (isinstance(host, Reaper) and host.code_server.start is Start.IMPORTS_AND_SERVES):
            return
        host.code_server.take_note(imported)
        if imported.obstacle:
            self.progress.warn_once(
                "import_once", f"each trial imports the code itself, as the import {imported.obstacle}"
            )
        else:
            with self.clock.paused():
                self._folder.copy_what_the_import_made(host.code_server.made_by_the_import)
            self._attempt.reply(imported)

    def _report(self, report: protocol.Report, now: float) -> None:
        match self._reports.adapter_for(report).take(report, now):
            case "summary":
                return
            case "interval":
                self._watch.epoch_done(now)
            case "position":
                self._watch.advanced(now)
            case "none":
                self._watch.progress(now, repeats=1)
        if self._record.score is not None:
            self.observer.note_score(now)
            if self._plan.rules.objective.metric in report.metrics:
                self.progress.misreading = self.progress.misreading or self._folder.note_a_score()
        if (value := self.progress.diverged) is not None:
            self._fail(findings.diverged(self._plan.rules.objective.metric, value), is_between=True)
            self._advance(Stage.UNWINDING, now)
            self._signal(now)

    def _report_after_the_end(self, report: protocol.Report, now: float) -> None:
        adapter = self._reports.adapter_for(report)
        if adapter.reveals_a_baseline(report):
            # This is the only way back to an earlier stage: the code had not reached its end after all.
            self.state.stage, self.state.outcome = Stage.TRAINING, None
            self._report(report, now)
            return
        self._watch.progress(now)
        if adapter.take_after_the_end(report):
            self._advance(Stage.UNWINDING, now)

    def _should_save(self, question: protocol.AskToSave, now: float) -> bool:
        progress = self.progress
        if self.state.stage is not Stage.TRAINING or not progress.has_unchecked_progress:
            return False
        if not question.alone and progress.is_at_a_boundary:
            self.observer.measure_at_boundary(now)
        if self.observer.leak.rate is not None:
            self._warn_of_a_leak()
        if self.observer.gpu_is_idle:
            message = "its reserved GPU has been idle so far; move the model and the batches to `trial.device`"
            progress.warn_once("idle_gpu", message)
        is_last = progress.outcome() or self._must_restart_for_a_leak or self._is_cut_short or self._record.is_pausing
        if not self._checkpointing.should_save(
            question, now, last_chance=bool(is_last), is_saving=bool(self._in_flight)
        ):
            return False
        self._watch.enter("checkpoint", now)
        return True

    def _headroom(self) -> int | None:
        """Ranks save together, and a Tuner of the user's takes each checkpoint with its report."""
        plan = self._plan
        if plan.placement.ranks > 1 or plan.rules.judges_checkpoints or isinstance(plan.placement.storage, Remote):
            return None
        if any(saved.size <= SMALL_BYTES for saved in self._record.checkpoints[-1:]):
            return None  # Measuring would take as long as the save.
        was_short = any(incident.cause == "oom" for incident in self._record.incidents)
        return 0 if was_short else self.observer.headroom()

    def _verdict(self, question: protocol.AskToProceed) -> protocol.Verdict:
        state, progress = self.state, self.progress
        if state.stage is not Stage.TRAINING:
            return "end" if state.stage is Stage.FINISHING else "abort"
        had_progress = progress.has_unchecked_progress
        progress.has_unchecked_progress, progress.checked_in_at = False, progress.position
        if progress.has_news and question.can_be_pruned:
            progress.has_news = False
            with self.clock.paused():
                self._consult()
            self._follow_the_rules()
        if self._checkpointing.lacks_checkpoints_for_pbt():
            self._fail(Finding("bad_report", "it has no checkpoint to pause at").diagnosed(NO_CHECKPOINT_FOR_PBT), True)
            self._advance(Stage.UNWINDING, self.clock.now())
            return "abort"
        if (
            question.can_save
            and had_progress
            and self._uplink.interrupt
            and progress.saves.position < progress.position
        ):
            progress.has_unchecked_progress = True
            return "save"
        if progress.outcome() or self._is_cut_short or self._must_restart_for_a_leak:
            self._seal()  # The attempt may end only with its last checkpoint.
            if state.failure:
                return "abort"
            if self._in_flight:
                return "wait"
        state.outcome = progress.outcome()
        if state.outcome and (question.in_loop or progress.is_at_the_end):
            self._advance(Stage.FINISHING, self.clock.now())
            return "end"
        if not state.outcome and self._is_cut_short:
            state.outcome = "interrupted"
        elif not state.outcome:
            if not (progress.saves.position == progress.position > progress.began_at and self._must_restart_for_a_leak):
                return "go"
            self._fail(replace(self._leak(), action="restart"), is_between=True)
        self._advance(Stage.UNWINDING, self.clock.now())
        return "abort"

    @property
    def _is_cut_short(self) -> bool:
        """A pause waits for a checkpoint, so that it costs no training."""
        rules, record, progress = self._plan.rules, self._record, self.progress
        is_saved = progress.can_resume and progress.saves.position == progress.position
        is_paused = record.is_pausing and is_saved and progress.position >= record.position
        is_at_the_target = record.confirms is None and rules.objective.reaches(record.settled_score, rules.target)
        return bool(self._uplink.interrupt) or is_paused or is_at_the_target

    @property
    def _must_restart_for_a_leak(self) -> bool:
        leak = self.observer.leak
        return self.progress.can_resume and leak.rate is not None and leak.must_restart(self.observer.memory_limit())

    def _leak(self) -> Finding:
        return self.observer.out_of_memory(self.observer.memory_limit())

    def _warn_of_a_leak(self) -> None:
        if self.observer.leak.is_worth_a_warning(self.observer.memory_limit(), self.progress.intervals_left):
            leak = self._leak()
            self.progress.warn_once("leak", f"{leak.message}. {leak.fix}")

    def _raised(self, finding: Finding) -> None:
        if self.state.failure or self.state.outcome == "interrupted":
            self.progress.warn_once("error_while_stopping", f"while it was being stopped: {finding.message}")
        else:
            self.state.outcome = None  # An error in the user's code fails the trial even after its last epoch.
            self._fail(self._blaming_a_full_disk(finding))

    def _blaming_a_full_disk(self, finding: Finding) -> Finding:
        """Libraries have many words for a full disk, such as "unexpected pos" or "4000 requested and 80 written"."""
        is_full = finding.cause == "exception" and not finding.action and has_no_room(self._plan.placement.folder.path)
        return finding.diagnosed(DISK_FULL) if is_full else finding

    def _crashed(self, code: int | None, who: str) -> None:
        for_memory = code == -signal.SIGKILL and machine.oom_kills() > self._oom_kills
        self._fail(findings.crashed(code, self._attempt.log.tail(200), self._plan.code.directory, for_memory, who))

    def _end_other_ranks(self, now: float) -> None:
        """They have been signalled, but may be stuck in a collective, where no signal handler runs."""
        self._advance(Stage.STOPPING, now)
        self.state.kill_at = now + _SECONDS_FOR_OTHER_RANKS

    def _signal(self, now: float) -> None:
        self.state.advance(Stage.SIGNALLED, now)
        self._watch.discard_silence(now)
        self._attempt.ask_to_stop()

    def _advance(self, stage: Stage, now: float) -> None:
        """Leave the training, and put the attempt under the limits of what comes after it."""
        self.state.advance(stage, now)
        self.progress.has_unchecked_progress = False
        if stage is Stage.FINISHING:
            self._watch.enter("finishing", now)
        elif self._watch.phase != "shutdown":
            self._watch.allow(None, now)
            self._watch.enter("shutdown", now)

    @property
    def _position(self) -> Position:
        """Under `steps`, a loop may have come further than its last message says."""
        progress, turns = self.progress, self.observer.turns - self._turns_at_check_in
        return max(progress.position, progress.checked_in_at + turns if self._record.unit == "step" else 0)

    @property
    def _current_epoch(self) -> int:
        return self._epoch(self.progress.has_unchecked_progress or self._watch.phase in ("finishing", "shutdown"))

    def _epoch(self, is_between: bool) -> int:
        position = self.progress.position
        return self._record.epoch_at(position) + (not is_between and position == int(position))

    def _fail(self, finding: Finding, is_between: bool = False) -> None:
        """The first failure is the cause; what follows from it is not."""
        self._watch.discard_silence(self.clock.now())
        if self.state.failure is None:
            finding = replace(finding, evidence=self.observer.evidence() | finding.evidence)
            epoch = self._epoch(is_between=True) if is_between else self._current_epoch
            self.state.failure = Failure(finding, epoch, self._position, self._watch.phase, self._attempt.log.tail())


def _is_cut_off_by(message: object, stage: Stage) -> bool:
    """After SIGTERM, code may die, or end in good order by a handler of its own. Neither is the trial's result."""
    if isinstance(message, protocol.Raised | protocol.RankDied | Exited):
        return stage <= Stage.FINISHING
    is_returned = isinstance(message, protocol.Report) and message.is_returned
    return stage is Stage.TRAINING and (is_returned or isinstance(message, protocol.LeftLoop | protocol.Returned))
