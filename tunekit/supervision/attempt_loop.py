"""Follow one attempt from its launch to its exit: take each of its messages, and hold it to the watchdog's limits.

Reports go to the adapters in `reports`, questions to `CheckIns`, checkpoints to `Sealing`, and an interrupt to
`Interruption`.
"""

import math
import signal
from collections.abc import Callable
from dataclasses import replace

from tunekit.attempts.code_server_handle import Start
from tunekit.attempts.launcher import Reaper
from tunekit.entry.launch import Exited
from tunekit.model.events import Decision, Suggested, UnsavedStateFound, UserAttrSet
from tunekit.protocol.attempt import (
    Allow,
    AskToProceed,
    AskToSave,
    Drafted,
    Imported,
    LeftLoop,
    Loading,
    Misused,
    Notice,
    ProceedAnswer,
    Raised,
    RankDied,
    Replaced,
    Report,
    Resumed,
    Returned,
    Saved,
    Sealed,
    Stopping,
    Summary,
)
from tunekit.supervision import findings
from tunekit.supervision.attempt_state import Stage
from tunekit.supervision.check_ins import CheckIns
from tunekit.supervision.checkpointing import Checkpointing
from tunekit.supervision.folder.working_folder import WorkingFolder
from tunekit.supervision.interruption import Interruption
from tunekit.supervision.routing import Reports
from tunekit.supervision.running_attempt import SECONDS_TO_ANSWER_A_SIGNAL, RunningAttempt
from tunekit.supervision.sealing import Sealing
from tunekit.system import machine
from tunekit.watchdog.limits import Pace

_POLL_SECONDS = 0.25
_SECONDS_FOR_OTHER_RANKS = 3.0


class AttemptLoop:
    def __init__(
        self,
        running: RunningAttempt,
        folder: WorkingFolder,
        decision: Decision,
        ask_for_a_decision: Callable[[], Decision],
    ) -> None:
        self.running = running
        self.resumed_at: float | None = None
        """When the code asked for its checkpoint, which it does just before its first epoch."""
        self.imported: Imported | None = None
        self._folder, self._attempt, self._uplink = folder, running.attempt, running.uplink
        self._progress, self._watch = running.progress, running.watch
        self._reports = Reports(running.progress, lambda: running.uplink.timings)
        checkpointing = Checkpointing(running.progress, running.clock.now())
        self._saves, self._sealing = checkpointing.policy, Sealing(running, checkpointing)
        self._check_ins = CheckIns(running, checkpointing, self._sealing, decision, ask_for_a_decision)
        self._interruption = Interruption(running, self._saves, self._sealing)
        self._earlier_oom_kills = machine.oom_kills()

    def run(self) -> None:
        """Return once the attempt has exited, or is to be killed."""
        running = self.running
        while True:
            self._take_messages()
            running.follow_the_rules()
            now = running.clock.now()
            running.observer.count_beats(now)
            if running.stage is Stage.EXITED or self._interruption.must_kill(now) or now >= running.kill_at:
                self._sealing.close()
                return
            if running.observer.sample(now):
                self._apply_the_watchdog(now)

    def _take_messages(self) -> None:
        """Wait a moment for the attempt's messages, give each to `_take`, and seal any checkpoint that is left open.

        A checkpoint is sealed only after the attempt has been told to go on, so that it trains while the disk works. A
        user's own Tuner needs it before its verdict. The mark of a preemption tells the attempt to outlast its own
        SIGTERM.
        """
        running = self.running
        messages = self._attempt.poll(_POLL_SECONDS, self._uplink.sources())
        self._uplink.listen()
        if self._uplink.is_preempted:
            self._attempt.folder.preempted.touch()
        for message in messages:
            if running.plan.rules.judges_checkpoints or not isinstance(message, AskToProceed):
                self._sealing.seal()
            now = running.clock.now()
            running.observer.count_beats(now)
            self._note_a_preemption(message)
            self._take(message, now)
            self._fail_for_bad_reports()
        is_about_to_ask = bool(messages) and isinstance(messages[-1], Saved)
        if not is_about_to_ask:
            self._sealing.seal()

    def _take(self, message: object, now: float) -> None:
        """Answer or record one message, or give it to the helper that does, and tell the watchdog of a new phase.

        A report that comes while the attempt is being stopped matches no case, and is dropped.
        """
        running = self.running
        match message:
            case Summary():
                self._reports.adapter_for(message).take_a_summary(message)
                self._watch.progress(now)
            case Report() if running.stage is Stage.TRAINING:
                self._on_report(message, now)
            case Report() if running.stage is Stage.FINISHING:
                self._on_report_after_the_end(message, now)
            case AskToProceed():
                self._attempt.reply(self._check_ins.whether_to_proceed(message))
            case AskToSave():
                self._attempt.reply(self._check_ins.whether_to_save(message, now))
            case Drafted():
                self._watch.enter("epoch", now)
            case Saved():
                self._sealing.on_saved(message, now)
                if self._watch.phase != "finishing":
                    self._watch.enter("epoch", now)
            case Sealed():
                self._sealing.on_sealed_in_the_background(message)
            case Replaced():
                self._sealing.on_replaced()
            case Imported():
                self._on_imported(message)
            case Loading():
                self._watch.enter("checkpoint", now)
            case Resumed():
                self._on_resumed(message, now)
            case Allow():
                self._watch.allow(message.seconds, now)
            case Notice():
                self._progress.warn_once(message.kind, message.message)
            case Suggested() | UserAttrSet() | UnsavedStateFound():
                running.emit(message)
            case _:
                self._take_a_message_of_its_end(message, now)

    def _take_a_message_of_its_end(self, message: object, now: float) -> None:
        """Set the attempt's outcome or failure from a message about its end, and move it on to that stage.

        An exit is a crash unless the training code has returned and the status is 0, or the attempt has been signalled
        to stop.
        """
        running = self.running
        match message:
            case LeftLoop() if running.stage is Stage.TRAINING or (message.is_pruned and not running.failure):
                running.outcome = "pruned" if message.is_pruned else "completed"
                running.leave_the_training(Stage.FINISHING)
            case Stopping() if running.stage is Stage.SIGNALLED:
                running.enter(Stage.STOPPING)
            case Returned():
                self._reports.end(is_by_itself=running.stage <= Stage.FINISHING, now=now)
                if not (running.outcome or running.failure):
                    running.outcome = "completed"
                running.leave_the_training(Stage.RETURNED)
            case Raised():
                running.fail_for_an_error(findings.raised(message, running.plan.code.directory))
                running.leave_the_training(Stage.UNWINDING)
                if message.rank is not None:
                    self._end_the_other_ranks(now)
            case Misused():
                running.fail_for_an_error(findings.misused(message))
                running.leave_the_training(Stage.UNWINDING)
                self._attempt.reply(ProceedAnswer("abort"))
            case RankDied():
                if not (self._uplink.is_preempted and running.outcome == "interrupted"):
                    self._fail_as_crashed(message.code, f"rank {message.rank}")
                self._end_the_other_ranks(now)
            case Exited():
                if running.stage < Stage.RETURNED or (running.stage is Stage.RETURNED and message.code):
                    self._fail_as_crashed(message.code, "the process")
                running.enter(Stage.EXITED)

    def _on_imported(self, imported: Imported) -> None:
        """Under `import_once`, connect to the server that the attempt has left for later trials, or warn of its lack.

        The attempt waits for the reply, so that the import's files are copied before the training adds its own.
        """
        self.imported, host = imported, self._attempt.host
        if not (isinstance(host, Reaper) and host.code_server.start is Start.IMPORTS_AND_SERVES):
            return
        host.code_server.connect(imported)
        if imported.obstacle:
            message = f"each trial imports the code itself, as the import {imported.obstacle}"
            self._progress.warn_once("import_once", message)
            return
        with self.running.clock.paused():
            self._folder.copy_what_the_import_made(host.code_server.made_by_the_import)
        self._attempt.reply(imported)

    def _on_resumed(self, resumed: Resumed, now: float) -> None:
        """Go on from the position that the code has restored.

        The rest of its start-up is not held to a checkpoint's limits.
        """
        self._progress.resumed(resumed.position)
        self._saves.position, self.resumed_at = resumed.position, now
        self._watch.has_begun_its_loop = True
        if self._watch.phase == "checkpoint":
            self._watch.enter("startup", now)

    def _on_report(self, report: Report, now: float) -> None:
        """Record a report, tell the watchdog how far it has moved the trial, and stop a training that has diverged.

        A score is also the moment to ask whether the trial has gone on from an earlier run's files.
        """
        running, progress = self.running, self._progress
        match self._reports.adapter_for(report).take(report, now):
            case "summary":
                return
            case "interval":
                self._watch.epoch_done(now)
            case "position":
                self._watch.advanced(now)
            case "none":
                self._watch.progress(now, repeats=1)
        metric = running.plan.rules.objective.metric
        if running.record.score is not None:
            running.observer.note_score(now)
            if metric in report.metrics and not progress.misreading:
                progress.misreading = self._folder.note_a_score()
        if progress.diverged is not None:
            running.fail(findings.diverged(metric, progress.diverged), is_between_epochs=True)
            running.abort()

    def _on_report_after_the_end(self, report: Report, now: float) -> None:
        """Give the adapter a report of code that was left to finish, as to save or test its model.

        If the report shows that the code trains on, the attempt gets only the time of a shutdown.
        """
        running, adapter = self.running, self._reports.adapter_for(report)
        if adapter.reveals_a_baseline(report):
            # This is the only way back to an earlier stage: the code had not reached its end after all.
            running.stage, running.outcome = Stage.TRAINING, None
            self._on_report(report, now)
            return
        self._watch.progress(now)
        trains_on = adapter.take_after_the_end(report)
        if trains_on:
            running.leave_the_training(Stage.UNWINDING)

    def _fail_for_bad_reports(self) -> None:
        """A final score that is not finite, or reports that cannot be placed, undo even a completed training."""
        running, progress = self.running, self._progress
        if running.failure:
            return
        if progress.final_divergence is not None:
            running.outcome = None
            metric = running.plan.rules.objective.metric
            running.fail(findings.diverged(metric, progress.final_divergence), is_between_epochs=True)
        elif progress.misreading:
            running.outcome = None
            running.fail(progress.misreading, is_between_epochs=True)
            running.abort()

    def _note_a_preemption(self, message: object) -> None:
        """Count the attempt as interrupted if this message ends it in a preemption, so that the trial goes on later.

        After SIGTERM, code may die, or end in good order by a handler of its own. Neither is the trial's result.
        """
        running = self.running
        if not self._uplink.is_preempted or running.failure:
            return
        has_died = isinstance(message, Raised | RankDied | Exited) and running.stage <= Stage.FINISHING
        has_returned = isinstance(message, LeftLoop | Returned) or (isinstance(message, Report) and message.is_returned)
        if has_died or (has_returned and running.stage is Stage.TRAINING):
            running.outcome = "interrupted"
            running.enter(Stage.STOPPING)

    def _fail_as_crashed(self, code: int | None, who: str) -> None:
        """Fail the attempt for a process that has died.

        A kill for lack of memory looks like any other SIGKILL, so it is known by a rise in the kernel's count of such
        kills.
        """
        for_memory = code == -signal.SIGKILL and machine.oom_kills() > self._earlier_oom_kills
        root = self.running.plan.code.directory
        self.running.fail(findings.crashed(code, self._attempt.log.tail(200), root, for_memory, who))

    def _end_the_other_ranks(self, now: float) -> None:
        """They have been signalled, but may be stuck in a collective, where no signal handler runs."""
        self.running.leave_the_training(Stage.STOPPING)
        self.running.kill_at = now + _SECONDS_FOR_OTHER_RANKS

    def _apply_the_watchdog(self, now: float) -> None:
        """After each sample, send the vitals, call for a save that is due by time, and judge the attempt.

        One that has passed a limit is signalled first, so that its `finally` blocks can run, and is killed soon after.
        """
        running, observer = self.running, self.running.observer
        self._uplink.heartbeat(observer.vitals(running.epoch, running.position, now))
        if self._saves.is_due_by_time(now):
            self._attempt.want_attention(True)
        self._watch.pace = Pace.of(running.record, self._uplink.timings)
        finding = observer.judge(now) if running.kill_at == math.inf else None
        if finding is None:
            return
        if finding.cause == "oom" and self._would_a_restart_free_memory:
            finding = replace(finding, action="restart")
        running.fail(finding)
        running.signal()
        running.kill_at = running.clock.now() + SECONDS_TO_ANSWER_A_SIGNAL

    @property
    def _would_a_restart_free_memory(self) -> bool:
        """Whether an attempt at its memory limit deserves a restart rather than a failure.

        The next one keeps no second copy of its state, and has not yet leaked anything. After a leak, that helps only
        if this one has saved some progress, since the next would otherwise end at the same place.
        """
        is_leaking = bool(self.running.observer.leak.rate)
        return self._sealing.has_held_a_copy or (is_leaking and self._check_ins.has_a_new_checkpoint)
