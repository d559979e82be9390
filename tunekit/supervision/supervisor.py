"""Run one trial to its end, over as many attempts as it needs and deserves."""

import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from tunekit.spec.events import (
    Action,
    AttemptEnded,
    AttemptStarted,
    Cause,
    Event,
    Incident,
    Phase,
    Reported,
    Status,
    TrialEnded,
    Warned,
)
from tunekit.store.remote import Remote
from tunekit.store.storage import checkpoints_in
from tunekit.supervision import findings
from tunekit.supervision.attempt_loop import AttemptLoop, Trial, Trouble
from tunekit.supervision.plan import Assignment, Plan, Uplink
from tunekit.supervision.process.attempt import Attempt
from tunekit.supervision.process.launcher import Host, Hosts
from tunekit.supervision.process.log import TrialLog
from tunekit.supervision.process.program import ProgramAttempt, RankedProgramAttempt
from tunekit.supervision.process.ranks import RankedAttempt
from tunekit.system.files import replace_file
from tunekit.training.protocol import Job
from tunekit.watchdog.diagnoses import CURABLE

_LEARNED_PHASES: tuple[Phase, ...] = ("startup", "finishing")


class Supervisor:
    def __init__(
        self,
        plan: Plan,
        assignment: Assignment,
        launcher: Hosts,
        uplink: Uplink,
        on_event: Callable[[Event], None] = lambda event: None,
    ) -> None:
        self.record = assignment.record
        self._trial = Trial(plan, self.record, uplink, self._emit, assignment.pruned_at)
        self._plan = plan
        self._assignment = assignment
        self._launcher = launcher
        self._uplink = uplink
        self._on_event = on_event
        self._log = TrialLog(plan.placement.folder.log(self.record.id), plan.placement.echo)
        self._files = (plan.placement.folder.lend_files if plan.placement.lends_files else plan.placement.folder.files)(
            self.record.id
        )
        self._offered = self.record.epochs
        self._judged = max(
            (epoch for epoch in self.record.history if self.record.score_at(epoch) is not None), default=0
        )

    def run(self) -> Iterator[Reported]:
        """Yields each epoch that the scheduler must judge, once, while the trial waits.

        To prune the trial, call `prune` before taking the next. At the end, `record` has its final status.
        """
        while True:
            host = self._launcher.host(self._keep_waiting)
            if host is None or not self._keep_waiting():
                self._end("interrupted")
                return
            self._emit(AttemptStarted(self.record.id, self.record.attempts + 1))
            self._log.begin_attempt(self.record.attempts)
            attempt = _kind_of_attempt(self._plan)(host, self._job(host), self._log, self._plan.placement.spawn)
            try:
                self.loop = loop = AttemptLoop(self._trial, attempt)
                for _ in loop.run():
                    yield from self._epochs_to_judge()
            finally:
                survivors = attempt.destroy()
            if survivors:
                pids = ", ".join(str(process.pid) for process in survivors)
                self._emit(Warned(self.record.id, "unkillable", f"process {pids} outlived SIGKILL, in the kernel"))
            if self._conclude(loop):
                return
            yield from self._epochs_to_judge()

    def prune(self) -> None:
        self._trial.pruned_at = self._offered

    @property
    def others(self) -> dict[str, Any]:
        """The latest epoch's values that are not numbers."""
        return self.loop.progress.others

    def _emit(self, event: Event) -> None:
        self.record.apply(event)
        self._on_event(event)
        self._uplink.send(event)

    def _keep_waiting(self) -> bool:
        self._uplink.pulse(None)
        self._uplink.listen()
        return self._uplink.interrupt is None

    def _epochs_to_judge(self) -> Iterator[Reported]:
        rungs = self._plan.rules.rungs
        while self._offered < self.record.epochs and self._trial.pruned_at is None:
            self._offered = epoch = self._offered + 1
            if epoch not in self.record.history:
                continue  # It began from a borrowed checkpoint.
            if rungs is not None:
                if self.record.score_at(epoch) is None:
                    continue
                before, self._judged = self._judged, epoch
                if epoch >= self._plan.rules.epochs or not any(before < rung <= epoch for rung in rungs):
                    continue
            self._uplink.settle(fully=True)
            yield self.record.history[epoch]

    def _job(self, host: Host) -> Job:
        plan, record = self._plan, self.record
        code = plan.code
        if isinstance(code.pickled, bytes):
            code = replace(code, pickled=_written_once(host.scratch, code.pickled))
        paths = [(saved.epoch, plan.placement.folder.locate(saved.path)) for saved in reversed(record.checkpoints)]
        # Retention may have deleted older ones. If the newest is missing, the attempt says so.
        paths[1:] = [(epoch, path) for epoch, path in paths[1:] if isinstance(path, Remote) or path.exists()]
        paths += filter(None, [self._assignment.borrowed])
        return Job(
            code,
            self._assignment.config,
            record.id,
            record.attempts,
            record.seed,
            plan.rules.objective.metric,
            plan.rules.epochs,
            files=self._files,
            checkpoints=checkpoints_in(plan.placement.storage or plan.placement.folder.path, record.id)
            if plan.rules.checkpoints
            else None,
            resume_from=tuple(paths),
            spool=plan.placement.folder.spool(record.id).path if plan.rules.spools else None,
            threads=plan.placement.threads,
            gpu=plan.placement.gpu,
            supervisor=os.getpid(),
            ranks=plan.placement.ranks,
            parameters=self._assignment.parameters,
            tune_trial=self._assignment.tune_trial,
        )

    def _conclude(self, loop: AttemptLoop) -> bool:
        """Record how the attempt went. True if the trial is over."""
        record, trouble, ending = self.record, loop.trouble, loop.ending
        spans = loop.observer.watch.spans
        healthy = {phase: round(spans[phase], 3) for phase in _LEARNED_PHASES if phase in spans}
        is_typical = not trouble and ending != "interrupted"
        self._emit(AttemptEnded(record.id, record.attempts, round(loop.clock.now(), 3), healthy if is_typical else {}))
        if self._log.failure:
            loop.progress.warn_once("log", f"its log is incomplete: {self._log.failure}")
        if trouble:
            action = self._action(trouble, is_done=ending in ("completed", "pruned"))
            self._record_incident(trouble, action, loop)
            if action in ("retry", "restart"):
                return False
            if action == "fail":
                return self._end("failed", trouble.finding.cause)
        if ending in (None, "interrupted"):
            return self._end("interrupted")
        if record.objective.metric and record.score is None:
            finding = findings.never_scored(record, loop.progress.others)
            self._record_incident(Trouble(finding, record.epochs, "finishing", self._log.tail()), "fail", loop)
            return self._end("failed", finding.cause)
        return self._end(ending)

    def _action(self, trouble: Trouble, is_done: bool) -> Action:
        if is_done:
            return "keep"
        action = _wish(trouble.finding)
        out_of_retries = self.record.retries_used >= self._plan.rules.watchdog.retries
        return "fail" if action == "retry" and out_of_retries else action

    def _record_incident(self, trouble: Trouble, action: Action, loop: AttemptLoop) -> None:
        record, finding = self.record, trouble.finding
        saved = record.checkpoints[-1].epoch if record.checkpoints else 0
        will_resume = saved and (loop.progress.can_resume or not loop.progress.epoch)
        restart = f"restarting from epoch {saved}" if will_resume else "starting over"
        attempts = record.attempts + self._plan.rules.watchdog.retries - record.retries_used
        outcomes = {
            "retry": f"{restart}, attempt {record.attempts + 1} of {attempts}",
            "restart": f"{restart} in a clean process, which uses up no retry",
            "fail": "failed, with no retry left" if _wish(finding) == "retry" else "failed",
            "keep": f"warning only: its epochs were done, so it stays {loop.ending}",
            "stop_search": "stopping the search; the trial can be resumed",
        }
        self._emit(
            Incident(
                record.id,
                record.attempts,
                finding.cause,
                trouble.epoch,
                trouble.phase,
                finding.message,
                action,
                outcomes[action],
                finding.location,
                finding.fix,
                finding.stack,
                trouble.log_tail,
                signature=" | ".join([finding.cause, finding.kind, finding.location]),
                evidence=finding.evidence,
            )
        )
        if action == "keep":
            self._emit(Warned(record.id, "after_last_epoch", f"it was killed after its last epoch: {finding.message}"))

    def _end(self, status: Status, cause: Cause | None = None) -> bool:
        self._emit(TrialEnded(self.record.id, status, cause))
        self._uplink.settle(fully=True)
        return True


def _wish(finding: findings.Finding) -> Action:
    return finding.action or ("retry" if finding.cause in CURABLE else "fail")


def _kind_of_attempt(plan: Plan) -> type[Attempt]:
    if plan.code.command:
        return RankedProgramAttempt if plan.placement.ranks > 1 else ProgramAttempt
    return RankedAttempt if plan.placement.ranks > 1 else Attempt


def _written_once(folder: Path, data: bytes) -> Path:
    """Pickled code may hold large arrays. Python remembers the hash of a bytes object, so this is quick."""
    path = folder / f"code{hash(data):x}"
    if not path.exists():
        replace_file(path, data)
    return path
