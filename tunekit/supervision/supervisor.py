"""Run one trial to its end, over as many attempts as it needs and deserves."""

import os
import re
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
    Incident,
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
from tunekit.supervision import crowding, findings, own_files
from tunekit.supervision.attempt_loop import AttemptLoop
from tunekit.supervision.attempt_state import Failure, Outcome, Stage
from tunekit.supervision.counter import counts_in
from tunekit.supervision.mirroring import Mirror
from tunekit.supervision.plan import Assignment, Plan, Uplink
from tunekit.supervision.process.attempt import Attempt
from tunekit.supervision.process.launcher import Host, Hosts, Reaper, attempt_environment
from tunekit.supervision.process.log import TrialLog
from tunekit.supervision.process.program import ProgramAttempt, RankedProgramAttempt
from tunekit.supervision.process.ranks import RankedAttempt
from tunekit.supervision.programs.invocation import Invocation, with_config_file
from tunekit.supervision.unread_scores import record_unread_scores
from tunekit.system import gpus
from tunekit.system.clock import wait_until
from tunekit.system.files import replace_file
from tunekit.training.protocol import Code, Job
from tunekit.watchdog.diagnoses import CURABLE

_LEARNED_PHASES: tuple[Phase, ...] = ("startup", "finishing")
_SECONDS_FOR_ROOM = 3600.0
_SECONDS_BETWEEN_ASKS = 0.2
_LOG = re.compile(r"\.(log|csv|jsonl)$|tfevents")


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
        self._earlier_files: dict[Path, int] = {}
        """What a program had made before this attempt, with the times."""

    def run(self) -> None:
        """When it returns, `record` has the trial's final status, or `paused` or `interrupted`."""
        if self.record.attempts or self.record.start:
            self._consult()  # Its files are in place once this is answered.
        while True:
            placement = self._plan.placement
            trial_folder = placement.folder.trial(self.record.id)
            self._take_stock_of_files()
            is_sound, has_files = False, bool(self.record.attempts or self.record.start) and self._has_files()
            with with_config_file(self._plan.code, self._assignment.config, self.record, trial_folder) as code:
                mirror = Mirror(code, trial_folder, placement.lends_files)
                try:
                    if not (loop := self._attempt(mirror.open(has_files), has_files)):
                        break
                    is_sound = loop.state.outcome in ("completed", "pruned")
                finally:
                    changed = mirror.close(is_sound)
            if changed:
                loop.disqualify(findings.written_through(changed))
            elif self._has_skipped_its_start and (taken_over := mirror.taken_over()):
                self._set_aside(placement.folder.made_by(self.record.id))
                self._emit(Rewound(self.record.id, 0))
                loop.disqualify(findings.taken_over(taken_over))
            if self._conclude(loop):
                return
        self._end("interrupted")

    def _attempt(self, code: Code, has_files: bool) -> AttemptLoop | None:
        """`None` if the trial is interrupted first."""
        host = self._hosts.host(self._keep_waiting, code)
        if host is None or not self._keep_waiting() or not self._take_a_shared_gpu():
            return None
        code = replace(code, env=code.env | attempt_environment(self._plan.placement))
        if self._earlier_files:
            record_unread_scores(self._plan, self._job(host, code), self.record, self._emit)
        if self.record.history:
            self._consult()  # The last attempt may have ended between a report and its verdict.
        plan, job = replace(self._plan, code=code), self._job(host, code)
        if server := host.code_server if isinstance(host, Reaper) else None:
            job = server.prepare(job, plan.placement.folder.path, has_files or not _can_share_an_import(plan))
        self._emit(AttemptStarted(self.record.id, job.attempt, Invocation(job).words if code.command else []))
        self._log.begin_attempt(job.attempt)
        self.attempt = _kind_of_attempt(plan)(host, job, self._log, plan.placement.spawn)
        try:
            self.loop = AttemptLoop(plan, self.record, self.attempt, self._uplink, self._emit, self._consult)
            self.loop.run()
        finally:
            survivors = self.attempt.destroy()
        if code.command and self.loop.state.outcome == "interrupted" and not self._is_told_to_stop:
            record_unread_scores(plan, job, self.record, self._emit)
        if server:
            state = self.loop.state
            was_killed = state.stage is not Stage.EXITED or (state.failure and state.failure.finding.cause in CURABLE)
            may_go_on = state.failure or state.outcome not in ("completed", "pruned")
            server.release(bool(was_killed), bool(may_go_on) and self._has_files())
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
    def _has_skipped_its_start(self) -> bool:
        positions = [score.position for score in self.record.scores[:2]]
        return len(positions) == 2 and positions[0] > positions[1] - positions[0]

    def _has_files(self) -> bool:
        return any((workdir := self._plan.placement.folder.workdir(self.record.id)).made()) or any(workdir.made_above())

    def _take_stock_of_files(self) -> None:
        """Set aside what no attempt can go on from, and note a program's other files, to see which it uses."""
        record, command, folder = self.record, self._plan.code.command, self._plan.placement.folder
        # An attempt that began as the driver died can have left files, and no line in the journal.
        are_stale = record.has_stale_files or not (record.attempts or record.start)
        if not (folder.made_by(record.id) if are_stale else command and record.attempts):
            return
        folder.workdir(record.id).clear()
        files = folder.made_by(record.id)
        has_saved = record.position and any(not _LOG.search(file.name) for file in files)
        # Without a count, nothing would show from where a program has gone on.
        is_uncounted = record.position and not (
            record.restart_points or counts_in(record.history[record.position].metrics)
        )
        if are_stale or is_uncounted or (command and command.resume and not has_saved):
            self._set_aside(files)
        else:
            own_files.mark_unread(files)
            self._earlier_files = {file: file.stat().st_mtime_ns for file in files}

    def _set_aside(self, files: list[Path]) -> None:
        folder, self._earlier_files = self._plan.placement.folder.trial(self.record.id), {}
        own_files.set_aside(files, folder, self.record.attempts)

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
        if isinstance(event, Rewound) and not event.position and self._earlier_files and not is_told_to_resume:
            folder = self._plan.placement.folder.trial(self.record.id)
            own_files.set_aside_unused(self._earlier_files, self.attempt.processes(), folder, self.record.attempts - 1)
            self._earlier_files = {}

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
            resumes=bool(self._earlier_files),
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
        if isinstance(host := self.attempt.host, Reaper) and "startup" in healthy:
            healthy["startup"] += host.code_server.seconds_saved  # The limit must also suit a trial that imports.
        is_typical = not failure and outcome in ("completed", "pruned")
        if outcome in ("completed", "pruned"):
            loop.progress.drop_later_reports()
        self._emit(AttemptEnded(record.id, record.attempts, round(loop.clock.now(), 3), healthy if is_typical else {}))
        if self._log.failure:
            loop.progress.warn_once("log", f"its log is incomplete: {self._log.failure}")
        if is_typical and (again := own_files.built_again(self._plan.placement.folder, record.id)):
            message = f"each trial makes the same `{again[0]}` of {format_size(again[1])}"
            loop.progress.warn_once("not_shared", f"{message}; if it is a download or a cache, list it under `shared`")
        if failure:
            failure = replace(failure, finding=crowding.blame(failure, self._plan, record))
            action = self._action(failure, outcome)
            self._record_incident(failure, action, loop)
            if action in ("retry", "restart"):
                if (position := self._way_back(failure)) is not None:
                    if not position:
                        self._set_aside(self._plan.placement.folder.made_by(record.id))
                    self._emit(Rewound(record.id, position))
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
            self._record_incident(
                Failure(finding, record.epochs, record.position, "finishing", self._log.tail()), "fail", loop
            )
            return self._end("failed", finding.cause)
        return self._end(outcome)

    def _action(self, failure: Failure, outcome: Outcome | None) -> Action:
        record, action = self.record, _usual_action(failure.finding)
        out_of_retries = record.retries_used >= self._plan.rules.watchdog.retries
        if outcome in ("completed", "pruned"):
            is_saved = any(saved.position == record.position for saved in record.restart_points)
            can_finish = outcome == "completed" and failure.finding.is_unfinished and is_saved
            return "retry" if can_finish and not out_of_retries else "keep"
        if self._way_back(failure) is not None:
            return "restart"
        return "fail" if action == "retry" and out_of_retries else action

    def _way_back(self, failure: Failure) -> Position | None:
        """For an error that only a restart has caused: from where to go on instead. At 0, it gets clean folders."""
        finding, progress, record = failure.finding, self.loop.progress, self.record
        if finding.cause != "exception" or finding.ends_search or progress.position > progress.began_at:
            return None
        if self._earlier_files and not progress.position:  # As at a torn checkpoint.
            return 0
        if finding.message.startswith("FileExistsError") and record.position and not self._plan.rules.interval:
            return 0
        if finding.message.startswith("UnboundLocalError") and failure.phase == "finishing" and progress.began_at:
            # Its loop had no turn left, and so has not set its variables.
            return max(
                (each.position for each in record.restart_points if each.position < progress.began_at), default=0
            )
        return None

    def _wait_for_room(self) -> None:
        if "room" in (incident := self.record.incidents[-1]).evidence:
            wait_until(lambda: not self._keep_waiting() or crowding.has_room(incident.evidence), _SECONDS_FOR_ROOM)

    def _record_incident(self, failure: Failure, action: Action, loop: AttemptLoop) -> None:
        record, finding = self.record, failure.finding
        saved = record.restart_points[-1].position if record.restart_points else 0
        will_resume = saved and (loop.progress.can_resume or not loop.progress.position)
        restart = f"restarting from {self._plan.rules.axis.name(saved)}" if will_resume else "starting over"
        if position := self._way_back(failure):
            restart = f"restarting from {self._plan.rules.axis.name(position)}"
        elif position == 0:
            restart = "starting over with its earlier files set aside,"
        elif self._plan.code.command and not will_resume and record.position:
            restart = "running its command again"
        attempts = record.attempts + self._plan.rules.watchdog.retries - record.retries_used
        how = (
            "with a GPU to itself"
            if finding.evidence.keys() & {"needs_gpu", "needs_whole_gpu"}
            else "in a clean process"
        )
        outcomes = {
            "retry": f"{restart}, attempt {record.attempts + 1} of {attempts}",
            "restart": f"{restart} {how}, which uses up no retry",
            "fail": "failed, with no retry left" if _usual_action(finding) == "retry" else "failed",
            "keep": f"warning only: its {record.unit}s were done, so it stays {loop.state.outcome}",
            "stop_search": "stopping the search; the trial can be resumed",
        }
        self._emit(
            Incident(
                record.id,
                record.attempts,
                finding.cause,
                failure.epoch,
                failure.phase,
                finding.message,
                action,
                outcomes[action],
                finding.location,
                finding.fix,
                finding.stack,
                failure.log_tail,
                signature=" | ".join([finding.cause, finding.kind, finding.location]),
                evidence=finding.evidence,
                ends_search=finding.ends_search if action == "stop_search" else None,
                position=failure.position,
                unit=record.unit,
            )
        )
        if action == "keep":
            again = "; --retry-failed runs that part again" if failure.phase == "finishing" else ""
            self._emit(
                Warned(
                    record.id,
                    "after_last_epoch",
                    f"it was killed after its last {record.unit}: {finding.message}" + again,
                )
            )

    def _end(self, status: Status, cause: Cause | None = None) -> bool:
        is_pruned = status == "interrupted" and self._is_told_to_stop
        self._emit(TrialEnded(self.record.id, "pruned" if is_pruned else status, cause))
        self._uplink.ask()
        return True


def _usual_action(finding: findings.Finding) -> Action:
    return finding.action or ("retry" if finding.cause in CURABLE else "fail")


def _can_share_an_import(plan: Plan) -> bool:
    return plan.placement.keeps_folder and not (plan.code.command or plan.placement.spawn or plan.placement.ranks > 1)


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
