"""See one attempt through, from launch to exit."""

import signal
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

from tunekit.spec.events import Event, Phase, Summarized
from tunekit.store.records import TrialRecord
from tunekit.supervision import findings
from tunekit.supervision.findings import Finding
from tunekit.supervision.observer import Observer
from tunekit.supervision.plan import Plan, Uplink
from tunekit.supervision.process.attempt import Attempt
from tunekit.supervision.process.forking import Exited
from tunekit.supervision.progress import Progress
from tunekit.system import machine
from tunekit.system.clock import WatchClock
from tunekit.training import protocol
from tunekit.watchdog.limits import Pace

_POLL_SECONDS = 0.25
_SECONDS_FOR_THE_HUNG = 1.0
_SECONDS_FOR_OTHER_RANKS = 3.0

Ending = Literal["completed", "pruned", "interrupted"]


@dataclass
class Trial:
    """What outlasts an attempt."""

    plan: Plan
    record: TrialRecord
    uplink: Uplink
    emit: Callable[[Event], None]
    pruned_at: int | None


@dataclass(frozen=True)
class Trouble:
    finding: Finding
    epoch: int
    phase: Phase
    log_tail: str


class AttemptLoop:
    """`run` yields after each epoch, while the trial waits, and the caller may then set `pruned_at`."""

    def __init__(self, trial: Trial, attempt: Attempt) -> None:
        self.ending: Ending | None = None
        self.trouble: Trouble | None = None
        self.resumed_at: float | None = None
        """When the code asked for its checkpoint, which it does just before its first epoch."""
        self.clock = WatchClock()
        now = self.clock.now()
        self.progress = Progress(trial.plan.rules, trial.record, trial.emit, now)
        self.observer = Observer(trial.plan, trial.record, attempt, trial.emit, now)
        self._watch = self.observer.watch
        self._trial = trial
        self._attempt = attempt
        self._oom_kills = machine.oom_kills()
        self._exited = self._returned = self._signalled = self._answered_signal = False
        self._leak: Finding | None = None
        self._kill_at: float | None = None
        self._hung_at = float("inf")

    def run(self) -> Iterator[None]:
        uplink = self._trial.uplink
        while True:
            for message in self._attempt.poll(_POLL_SECONDS, uplink.sources()):
                now = self.clock.now()
                self.observer.count_beats(now)
                if isinstance(message, protocol.AskToProceed):
                    verdict = yield from self._verdict(message)
                    self._attempt.reply(
                        protocol.ProceedAnswer(verdict, self.progress.epoch < self._trial.plan.rules.epochs)
                    )
                else:
                    self._handle(message, now)
            uplink.listen()
            now = self.clock.now()
            self.observer.count_beats(now)
            if self._exited or self._must_kill(now):
                return
            if self.observer.sample(now):
                self._judge(now)

    def _judge(self, now: float) -> None:
        self._trial.uplink.pulse(self.observer.vitals(self._current_epoch, now))
        self._watch.pace = Pace.of(self._trial.record, self._trial.uplink.peers)
        if self._kill_at is None and (finding := self.observer.judge(now)):
            self._fail(finding)
            self._signal(self.clock.now())
            self._kill_at = self._hung_at

    def _must_kill(self, now: float) -> bool:
        """Drives a stop: ask at a safe moment, and give up at the deadline or if the interpreter is deaf."""
        if interrupt := self._trial.uplink.interrupt:
            self._kill_at = min(self._kill_at or float("inf"), now + interrupt.seconds)
        if self._kill_at is None:
            return False
        # An epoch that is reported but not yet saved, and the work after the last one, get time to finish.
        is_delicate = self.progress.unsettled or self._watch.phase in ("finishing", "shutdown")
        if not self._signalled and (not is_delicate or now >= self._kill_at - _SECONDS_FOR_THE_HUNG):
            if not self._returned and self._watch.phase != "shutdown":
                self.ending = "interrupted"
            self._signal(now)
        is_deaf = self._signalled and not self._answered_signal and now >= self._hung_at
        return is_deaf or now >= self._kill_at

    def _signal(self, now: float) -> None:
        self._signalled, self._hung_at = True, now + _SECONDS_FOR_THE_HUNG
        self._attempt.ask_to_stop()

    def _handle(self, message: Any, now: float) -> None:
        progress, watch = self.progress, self._watch
        match message:
            case protocol.Report() if not self.trouble and not self.ending:
                if progress.count(message, now):
                    watch.epoch_done(now)
                else:
                    watch.progress(now, repeats=1)
                if (value := progress.diverged) is not None:
                    self._fail(findings.diverged(self._trial.plan.rules.objective.metric, value), progress.epoch)
                    self._wind_down(now)
                    self._signal(now)
            case protocol.Summary():
                self._trial.emit(Summarized(self._trial.record.id, message.metrics))
                watch.progress(now)
            case protocol.Loading():
                watch.enter("checkpoint", now)
            case protocol.Resumed():
                progress.resumed(message.epoch)
                self.resumed_at = now
                if watch.phase == "checkpoint":
                    watch.enter("startup", now)
            case protocol.AskToSave():
                self._attempt.reply(protocol.SaveAnswer(progress.epoch if self._should_save(message, now) else None))
            case protocol.Drafted():
                watch.enter("epoch", now)
            case protocol.Saved():
                progress.saved(message, self._trial.plan.placement.folder, now)
                watch.enter("epoch", now)
            case protocol.LeftLoop() if not self.trouble and not self.ending:
                self.ending, progress.unsettled = "completed", False
                watch.enter("finishing", now)
            case protocol.Allow():
                watch.allow(message.seconds, now)
            case protocol.Notice():
                progress.warn_once(message.kind, message.message)
            case protocol.Stopping():
                self._answered_signal = True
            case protocol.Returned():
                self._returned = True
                self.ending = self.ending or (None if self.trouble else "completed")
                self._wind_down(now)
            case protocol.Raised():
                self._raised(findings.raised(message, self._trial.plan.code.root))
                self._wind_down(now)
                if message.rank is not None:  # The others may be stuck in a collective, where no signal reaches.
                    self._kill_at, self._signalled = now + _SECONDS_FOR_OTHER_RANKS, True
            case protocol.RankDied():
                self._crashed(message.code, f"rank {message.rank}")
                self._wind_down(now)
                self._kill_at, self._signalled = now + _SECONDS_FOR_OTHER_RANKS, True
            case Exited():
                self._on_exit(message.code)

    def _should_save(self, question: protocol.AskToSave, now: float) -> bool:
        if self.trouble or self.ending or not self.progress.unsettled:
            return False
        if not question.alone:  # Memory is measured once per epoch.
            self._check_for_leak(now)
        if self.observer.gpu_is_idle:
            message = "its reserved GPU has been idle so far; move the model and the batches to `trial.device`"
            self.progress.warn_once("idle_gpu", message)
        is_last = self.progress.ending(self._trial.pruned_at) or self._leak or self._is_cut_short
        if not self.progress.should_save(question, now, last_chance=bool(is_last)):
            return False
        self._watch.enter("checkpoint", now)
        return True

    def _verdict(self, question: protocol.AskToProceed) -> Generator[None, None, Literal["go", "end", "abort"]]:
        trial, progress = self._trial, self.progress
        if self.trouble or self.ending:
            return "abort"
        if progress.unsettled:
            progress.unsettled = False
            with self.clock.paused():
                trial.uplink.settle(fully=False)
                yield
        self.ending = progress.ending(trial.pruned_at)
        if self.ending and question.in_loop:
            self._watch.enter("finishing", self.clock.now())
            return "end"
        if not self.ending and self._is_cut_short:
            self.ending = "interrupted"
        elif not self.ending and self._leak and progress.saved_epoch == progress.epoch > progress.began_at:
            self._fail(self._leak, progress.epoch)
        if self.ending or self.trouble:
            self._wind_down(self.clock.now())
            return "abort"
        return "go"

    @property
    def _is_cut_short(self) -> bool:
        plan = self._trial.plan
        return bool(self._trial.uplink.interrupt) or plan.rules.objective.reaches(
            self._trial.record.score, plan.rules.target
        )

    def _check_for_leak(self, now: float) -> None:
        observer, leak = self.observer, self.observer.leak
        observer.measure_at_boundary(now)
        if (rate := leak.rate) is None:
            return
        limit = observer.memory_limit()
        finding = findings.out_of_memory(observer.memory, limit, rate)
        if leak.is_worth_a_warning(limit, self._trial.plan.rules.epochs - self.progress.epoch):
            self.progress.warn_once("leak", f"{finding.message}. {finding.fix}")
        if leak.must_restart(limit) and self.progress.can_resume:
            self._leak = replace(finding, action="restart")

    def _raised(self, finding: Finding) -> None:
        if self.trouble or self.ending == "interrupted":
            self.progress.warn_once("error_while_stopping", f"while it was being stopped: {finding.message}")
        else:
            self.ending = None  # An error in the user's code fails the trial even after its last epoch.
            self._fail(finding)

    def _on_exit(self, code: int | None) -> None:
        self._exited = True
        if not (self.trouble or self._signalled or (self._returned and not code)):
            self._crashed(code, "the process")

    def _crashed(self, code: int | None, who: str) -> None:
        for_memory = code == -signal.SIGKILL and machine.oom_kills() > self._oom_kills
        log_tail = self._attempt.log.tail(200)
        self._fail(findings.crashed(code, log_tail, self._trial.plan.code.root, for_memory, who))

    def _wind_down(self, now: float) -> None:
        self.progress.unsettled = False
        if self._watch.phase != "shutdown":
            self._watch.allow(None, now)
            self._watch.enter("shutdown", now)

    @property
    def _current_epoch(self) -> int:
        is_between_epochs = self.progress.unsettled or self._watch.phase in ("finishing", "shutdown")
        return self.progress.epoch + (0 if is_between_epochs else 1)

    def _fail(self, finding: Finding, epoch: int | None = None) -> None:
        """The first trouble is the cause; what follows from it is not."""
        if self.trouble is None:
            finding = replace(finding, evidence=self.observer.evidence() | finding.evidence)
            self.trouble = Trouble(finding, epoch or self._current_epoch, self._watch.phase, self._attempt.log.tail())
