"""Run one trial to its end, over as many attempts as it needs and deserves."""

import errno
import os
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from tunekit.spec.events import (
    Action,
    AttemptEnded,
    AttemptStarted,
    Cause,
    Event,
    Phase,
    Position,
    Reported,
    Rewound,
    Status,
    TrialEnded,
    Warned,
)
from tunekit.spec.units import format_size
from tunekit.store.remote import Remote
from tunekit.store.storage import checkpoints_in
from tunekit.supervision import crowding, findings
from tunekit.supervision.attempt_loop import AttemptLoop
from tunekit.supervision.attempt_state import AttemptState, Failure, Stage
from tunekit.supervision.earlier_files import EarlierFiles
from tunekit.supervision.plan import Assignment, Plan, Uplink
from tunekit.supervision.process.attempt import Attempt
from tunekit.supervision.process.code_server_handle import CodeServerHandle
from tunekit.supervision.process.launcher import Host, Hosts, Reaper, attempt_environment
from tunekit.supervision.process.log import TrialLog
from tunekit.supervision.process.program import ProgramAttempt, RankedProgramAttempt
from tunekit.supervision.process.ranks import RankedAttempt
from tunekit.supervision.programs.invocation import Invocation, with_config_file
from tunekit.supervision.recovery import Recovery
from tunekit.supervision.repeated_downloads import built_again
from tunekit.supervision.shared_import import SharedImport, why_no_shared_import
from tunekit.supervision.unread_scores import record_unread_scores
from tunekit.supervision.working_folder import WENT_ON_FROM_AN_EARLIER_RUN, WorkingFolder
from tunekit.system import gpus
from tunekit.system.clock import wait_until
from tunekit.system.files import replace_file
from tunekit.training.protocol import Code, Job
from tunekit.watchdog.diagnoses import CURABLE
from tunekit.workspace.leftovers import has_lost_what_it_read

_LEARNED_PHASES: tuple[Phase, ...] = ("startup", "finishing")
_SECONDS_FOR_ROOM = 3600.0
_SECONDS_BETWEEN_ASKS = 0.2


class Supervisor:
    """Where no coordinator decides, `judge` gets each new report and returns whether the trial may go on."""

    def __init__(
        self,
        plan: Plan,
        assignment: Assignment,
        hosts: Hosts,
        uplink: Uplink,
        on_event: Callable[[Event], None] = lambda event: None,
        judge: Callable[[Reported], bool] = lambda report: True,
    ) -> None:
        self.record = record = assignment.record
        self._given_plan, self._assignment, self._hosts = plan, assignment, hosts
        self._uplink, self._on_event, self._judge = uplink, on_event, judge
        folder = plan.placement.folder
        self._log = TrialLog(folder.log(record.id), plan.placement.echo)
        self._files = (folder.lend_files if plan.placement.lends_files else folder.files)(record.id)
        self._judged = record.position
        self._workdir = folder.workdir(record.id)
        self._earlier_files = EarlierFiles(folder, record)
        self._needs_a_copy = False
        self._seconds_saved = 0.0
        """The seconds of the import that the latest attempt was spared."""

    def run(self) -> None:
        """When it returns, `record` has the trial's final status, or `paused` or `interrupted`."""
        if self.record.attempts or self.record.start:
            self._consult()  # Its files are in place once this is answered.
        if (project := self._plan.code.project) and has_lost_what_it_read(project, self._workdir):
            self._rewind(0)  # It may have gone on from an earlier run's file, which later trials do not get.
        try:
            while loop := self._attempt_in_its_folder():
                if self._conclude(loop):
                    return
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            self._emit(findings.no_room_for_its_folder(self.record, error))
        self._end("interrupted")

    def _attempt_in_its_folder(self) -> AttemptLoop | None:
        """Return `None` if the trial is interrupted first."""
        plan, workdir, loop = self._plan, self._workdir, None
        workdir.take_files_out()
        self._earlier_files.take_stock(plan.code)
        shared_import = SharedImport(plan, workdir, self._code_server())
        with with_config_file(plan.code, self._assignment.config, self.record, workdir.trial_folder) as code:
            folder = WorkingFolder(code, plan.placement, workdir, shared_import.sandbox, self._needs_a_copy)
            try:
                loop = self._attempt(folder, shared_import)
                if loop and (question := folder.question()):
                    loop.disqualify(question)
            finally:
                has_ended_well = loop is not None and loop.state.outcome in ("completed", "pruned")
                folder.close(has_ended_well)
                self._earlier_files.stop_watching()
                has_failed = loop is not None and loop.state.failure is not None
                shared_import.release(_was_killed(loop), may_go_on=has_failed or not has_ended_well)
        if loop and loop.state.failure:
            self._learn_from_the_folder(folder, loop.state)
        return loop

    def _learn_from_the_folder(self, folder: WorkingFolder, state: AttemptState) -> None:
        assert state.failure
        finding = state.failure.finding
        state.failure = replace(state.failure, finding=folder.explained(finding))
        if finding.kind == WENT_ON_FROM_AN_EARLIER_RUN:
            self._rewind(0)
        elif folder.would_work_in_a_copy(finding):
            self._needs_a_copy = True
            if not self.record.position:
                self._rewind(0)  # It does everything again, so it must find the project as it was.

    def _code_server(self) -> CodeServerHandle | None:
        if not self._plan.placement.import_once or why_no_shared_import(self._plan):
            return None
        host = self._hosts.host(self._keep_waiting, self._plan.code)
        return host.code_server if isinstance(host, Reaper) else None

    def _attempt(self, folder: WorkingFolder, shared_import: SharedImport) -> AttemptLoop | None:
        code = folder.open()
        self._earlier_files.watch(code.holder)
        host = self._hosts.host(self._keep_waiting, code)
        if host is None or not self._keep_waiting() or not self._take_a_shared_gpu():
            return None
        code = replace(code, env=code.env | attempt_environment(self._plan.placement))
        if self._earlier_files.kept:
            record_unread_scores(self._plan, self._job(host, code), self.record, self._emit)
        if self.record.history:
            self._consult()  # The last attempt may have ended between a report and its verdict.
        plan = replace(self._plan, code=code)
        job = replace(self._job(host, code), may_leave_a_server=shared_import.may_leave_a_server)
        self._seconds_saved = shared_import.seconds_saved
        self._emit(AttemptStarted(self.record.id, job.attempt, Invocation(job).words if code.command else []))
        self._log.begin_attempt(job.attempt)
        self.attempt = _kind_of_attempt(plan)(host, job, self._log, plan.placement.spawn, folder.scores_come_through)
        try:
            self.loop = AttemptLoop(plan, self.record, self.attempt, self._uplink, self._emit, self._consult, folder)
            self.loop.run()
        finally:
            survivors = self.attempt.destroy()
        if code.command and self.loop.state.outcome == "interrupted" and not self._is_told_to_stop:
            record_unread_scores(plan, job, self.record, self._emit)
        if survivors:
            pids = ", ".join(str(process.pid) for process in survivors)
            self._emit(Warned(self.record.id, "unkillable", f"process {pids} outlived SIGKILL, in the kernel"))
        return self.loop

    def _take_a_shared_gpu(self) -> bool:
        """False if the trial is interrupted first. The trials before it have deadlines of their own."""
        placement, alone = self._plan.placement, self.record.needs_a_whole_gpu
        while placement.shared_gpus:
            if device := self._uplink.ask_for_gpu(placement.node, placement.shared_gpus, alone):
                gpus.make_visible(device)
                break
            time.sleep(_SECONDS_BETWEEN_ASKS)
            if not self._keep_waiting():
                return False
        return True

    @property
    def _plan(self) -> Plan:
        return self._given_plan.for_trial(self.record, self._uplink.rules)

    @property
    def _is_told_to_stop(self) -> bool:
        return bool(self._uplink.interrupt and self._uplink.interrupt.prunes)

    def _emit(self, event: Event) -> None:
        self.record.apply(event)
        self._on_event(event)
        self._uplink.send(event)
        is_told_to_resume = (command := self._given_plan.code.command) and command.resume
        if isinstance(event, Rewound) and not event.position and self._earlier_files.kept and not is_told_to_resume:
            self._earlier_files.started_over(self.attempt.processes())

    def _keep_waiting(self) -> bool:
        self._uplink.heartbeat()
        return self._uplink.interrupt is None

    def _consult(self) -> None:
        record = self.record
        decision = self._uplink.ask()
        if decision == "go" and record.pruned_at is None and self._judged < record.position:
            self._judged = record.position
            decision = "go" if self._judge(record.history[record.position]) else "stop"
        record.is_pausing = decision == "pause"
        if decision == "stop":
            record.pruned_at = record.pruned_at or record.position

    def _job(self, host: Host, code: Code) -> Job:
        plan, record = self._plan, self.record
        if isinstance(code.pickled, bytes):
            code = replace(code, pickled=_written_once(host.scratch, code.pickled))
        paths = [
            (saved.position, plan.placement.folder.locate(saved.path)) for saved in reversed(record.restart_points)
        ]
        # Retention may have deleted older ones. If the newest is missing, the attempt says so.
        paths[1:] = [(at, path) for at, path in paths[1:] if isinstance(path, Remote) or path.exists()]
        paths += filter(None, [self._assignment.borrowed])
        return Job(
            code,
            self._assignment.config,
            record.id,
            record.attempts + 1,
            record.seed,
            plan.rules.objective.metric,
            plan.rules.axis,
            repeat=record.repeat,
            is_in_a_population=bool(plan.rules.interval),
            files=self._files,
            resumes=bool(self._earlier_files.kept),
            checkpoints=checkpoints_in(plan.placement.storage or plan.placement.folder.path, record.id)
            if plan.rules.checkpoints
            else None,
            resume_from=tuple(paths),
            spool=plan.placement.folder.spool(record.id).path if plan.rules.spools else None,
            tracking=(plan.rules.tracking_uri, plan.placement.folder.tracking) if plan.rules.tracking_uri else None,
            threads=plan.placement.threads,
            gpu=plan.placement.gpu > 0,
            is_gpu_optional=plan.placement.gpu_rule == "auto",
            supervisor=os.getpid(),
            ranks=plan.placement.ranks,
            parameters=self._assignment.parameters,
            tune_trial=self._assignment.tune_trial,
            suggestions=record.proposal | record.draws,
            fixed=(*record.fixed, *record.draws),
            rule=plan.rules.objective.rule,
            mode=plan.rules.objective.mode,
        )

    def _conclude(self, loop: AttemptLoop) -> bool:
        """Record how the attempt went. True if the trial is over."""
        record, failure, outcome = self.record, loop.state.failure, loop.state.outcome
        spans = loop.observer.watch.spans
        healthy = {phase: round(spans[phase], 3) for phase in _LEARNED_PHASES if phase in spans}
        if "startup" in healthy:
            healthy["startup"] += self._seconds_saved  # The limit must also suit a trial that imports.
        is_typical = not failure and outcome in ("completed", "pruned")
        if outcome in ("completed", "pruned"):
            loop.progress.drop_later_reports()
        ended = AttemptEnded(record.id, record.attempts, round(loop.clock.now(), 3), healthy if is_typical else {})
        if loop.imported and not loop.imported.obstacle and not why_no_shared_import(self._plan):
            ended.import_seconds = round(loop.imported.seconds, 3)
        self._emit(ended)
        if self._plan.placement.import_once and (reason := why_no_shared_import(self._plan)):
            loop.progress.warn_once("import_once", f"each trial imports the code itself, as {reason}")
        if self._log.failure:
            loop.progress.warn_once("log", f"its log is incomplete: {self._log.failure}")
        if is_typical and (again := built_again(self._plan.placement.folder, record.id)):
            message = f"each trial makes the same `{again[0]}` of {format_size(again[1])}"
            loop.progress.warn_once("not_shared", f"{message}; if it is a download or a cache, list it under `shared`")
        if failure:
            failure = replace(failure, finding=crowding.blame(failure, self._plan, record))
            action = self._record_incident(failure)
            if action in ("retry", "restart"):
                if "needs_gpu" in failure.finding.evidence:
                    return self._end("interrupted")  # Only another actor can have one.
                self._wait_for_room()
                return False
            if action == "fail":
                return self._end("failed", failure.finding.cause)
        if outcome in (None, "interrupted"):
            return self._end(
                "paused" if record.is_pausing and not (failure or self._uplink.interrupt) else "interrupted"
            )
        if record.objective.metric and record.score is None and not (outcome == "pruned" and record.pruned_at is None):
            finding = findings.never_scored(record, loop.progress.others)
            finding = replace(finding, fix=self.attempt.missing_objective() or finding.fix)
            failure = Failure(finding, record.epochs, record.position, "finishing", self._log.tail())
            self._record_incident(failure, "fail")
            return self._end("failed", finding.cause)
        return self._end(outcome)

    def _wait_for_room(self) -> None:
        if "room" in (incident := self.record.incidents[-1]).evidence:
            wait_until(lambda: not self._keep_waiting() or crowding.has_room(incident.evidence), _SECONDS_FOR_ROOM)

    def _record_incident(self, failure: Failure, action: Action | None = None) -> Action:
        """Rewinds the trial if its restart needs that. Returns what follows, which is `action` if one is given."""
        record, outcome = self.record, self.loop.state.outcome
        recovery = Recovery(failure, self._plan, record, self.loop.progress, bool(self._earlier_files.kept))
        action = action or recovery.action(outcome)
        self._emit(recovery.incident(action, outcome))
        if action == "keep":
            again = "; --retry-failed runs that part again" if failure.phase == "finishing" else ""
            message = f"it was killed after its last {record.unit}: {failure.finding.message}{again}"
            self._emit(Warned(record.id, "after_last_epoch", message))
        elif action in ("retry", "restart") and recovery.rewinds_to is not None:
            self._rewind(recovery.rewinds_to)
        return action

    def _rewind(self, position: Position) -> None:
        if not position:
            self._earlier_files.set_all_aside()
        self._emit(Rewound(self.record.id, position))

    def _end(self, status: Status, cause: Cause | None = None) -> bool:
        is_pruned = status == "interrupted" and self._is_told_to_stop
        self._emit(TrialEnded(self.record.id, "pruned" if is_pruned else status, cause))
        self._uplink.ask()
        return True


def _was_killed(loop: AttemptLoop | None) -> bool:
    if loop is None:
        return False
    failure = loop.state.failure
    return loop.state.stage is not Stage.EXITED or bool(failure and failure.finding.cause in CURABLE)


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
