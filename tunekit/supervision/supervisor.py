"""Run one trial to its end, over as many attempts as it needs and deserves.

For each attempt, the supervisor opens a working folder, launches the process, follows it with an `AttemptLoop`, and
records how it went. It decides nothing about the search: whether the trial goes on, and whether it has a retry left,
it asks through its `Uplink`.
"""

import errno
import time
from collections.abc import Callable
from dataclasses import replace

from tunekit.attempts.attempt import Attempt
from tunekit.attempts.code_server_handle import CodeServerHandle
from tunekit.attempts.environment import attempt_environment
from tunekit.attempts.launcher import Host, Hosts, Reaper
from tunekit.attempts.log import TrialLog
from tunekit.attempts.ranks import RankedAttempt
from tunekit.basics.units import format_size
from tunekit.model.events import (
    Action,
    AttemptEnded,
    AttemptStarted,
    Cause,
    Decision,
    Event,
    Phase,
    Position,
    Reported,
    Rewound,
    Status,
    TrialEnded,
    Warned,
)
from tunekit.model.gpu_load import usual_load
from tunekit.model.place import Place
from tunekit.programs.attempt import ProgramAttempt, RankedProgramAttempt
from tunekit.programs.invocation import Invocation, with_config_file
from tunekit.programs.unread_scores import record_unread_scores
from tunekit.protocol.attempt import Job
from tunekit.protocol.plan import Assignment, Plan
from tunekit.protocol.uplink import Uplink
from tunekit.supervision import crowding, findings, relocation
from tunekit.supervision.attempt_loop import AttemptLoop
from tunekit.supervision.attempt_state import Failure, Stage
from tunekit.supervision.folder.earlier_files import EarlierFiles
from tunekit.supervision.folder.repeated_downloads import find_repeated_download
from tunekit.supervision.folder.shared_import import SharedImport, why_no_shared_import
from tunekit.supervision.folder.working_folder import WorkingFolder
from tunekit.supervision.jobs import make_job
from tunekit.supervision.recovery import Recovery
from tunekit.supervision.running_attempt import RunningAttempt
from tunekit.system import gpus
from tunekit.system.clock import wait_until
from tunekit.watchdog.diagnoses import CURABLE
from tunekit.workspace.leftovers import has_lost_what_it_read

_LEARNED_PHASES: tuple[Phase, ...] = ("startup", "finishing")
_SECONDS_FOR_MEMORY = 3600.0
_SECONDS_BETWEEN_ASKS = 0.2


class Supervisor:
    loop: AttemptLoop
    """That of the latest attempt."""

    def __init__(
        self,
        plan: Plan,
        assignment: Assignment,
        hosts: Hosts,
        uplink: Uplink,
        on_event: Callable[[Event], None] = lambda event: None,
        judge: Callable[[Reported], Decision] = lambda report: Decision.GO,
    ) -> None:
        """`judge` takes the scheduler's place outside a search, as in a user's own Tuner. It gets each new report."""
        self.record = record = assignment.record
        self._given_plan, self._assignment, self._hosts = plan, assignment, hosts
        self._uplink, self._on_event, self._judge = uplink, on_event, judge
        folder = plan.placement.folder
        self._log = TrialLog(folder.log(record.id), plan.placement.echo)
        self._files = folder.lend_files(record.id) if plan.placement.lends_files else folder.files(record.id)
        self._workdir = folder.workdir(record.id)
        self._earlier_files = EarlierFiles(folder, record)
        self._judged_position = record.position
        self._judged_score_position = record.scores[-1].position if record.scores else 0
        self._needs_a_copy = False
        """Whether an attempt has failed at something that only an overlay refuses."""
        self._import_seconds_saved = 0.0
        """What `import_once` has spared the latest attempt."""

    def run(self) -> None:
        """When this returns, `record` has the trial's final status, or `paused` or `interrupted`."""
        if self.record.attempts or self.record.start:
            self._ask_for_a_decision()  # The driver answers only once the trial's files are in place.
        project = self._plan.code.project
        if project and has_lost_what_it_read(project, self._workdir):
            self._rewind(0)  # It may have gone on from an earlier run's file, which later trials do not get.
        try:
            while places := self._uplink.usable_places(self._plan.placement.places):
                running = self._run_an_attempt(places)
                if running is None:
                    break
                self._record_the_attempts_end(running)
                if self._end_the_trial_unless_it_is_retried(running):
                    return
            else:
                self._move()
                return
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            self._emit(findings.no_room_for_its_folder(self.record, error))
        self._end("interrupted")

    @property
    def _plan(self) -> Plan:
        return self._given_plan.for_trial(self.record, self._uplink.rules)

    # One attempt

    def _run_an_attempt(self, places: list[Place]) -> RunningAttempt | None:
        """Run it in a working folder of its own. Return `None` if the trial is interrupted before it starts."""
        plan, workdir, running = self._plan, self._workdir, None
        workdir.take_files_out()
        self._earlier_files.keep_or_set_aside(plan.code)
        shared_import = SharedImport(plan, workdir, self._code_server())
        with with_config_file(plan.code, self._assignment.config, self.record, workdir.trial_folder) as code:
            folder = WorkingFolder(code, plan.placement, workdir, shared_import.sandbox, self._needs_a_copy)
            try:
                running = self._launch_and_follow(folder, shared_import, places)
                if running and (question := folder.question()):
                    running.disqualify(question)
            finally:
                has_ended_well = running is not None and running.has_ended_well
                folder.close(has_ended_well)
                self._earlier_files.stop_watching()
                has_failed = running is not None and running.failure is not None
                shared_import.release(_was_killed(running), may_go_on=has_failed or not has_ended_well)
        if running and running.failure:
            running.failure = self._explained_by_its_folder(running.failure, folder)
        return running

    def _launch_and_follow(
        self, folder: WorkingFolder, shared_import: SharedImport, places: list[Place]
    ) -> RunningAttempt | None:
        """Launch the attempt in the opened folder, follow it to its end, and leave none of its processes behind.

        A program may have logged scores that nobody had read when it was stopped. They are recorded here, as it goes on
        from its own files and will not repeat them.
        """
        code = folder.open()
        self._earlier_files.watch(code.holder)
        host = self._hosts.host(self._keep_waiting, code)
        if host is None or not self._keep_waiting() or not self._take_a_shared_gpu(places):
            return None
        code = replace(code, env=code.env | attempt_environment(self._plan.placement))
        if self._earlier_files.kept:
            record_unread_scores(self._plan, self._job(replace(self._plan, code=code), host), self.record, self._emit)
        # The last attempt may have ended between a report and the decision on it.
        decision = self._ask_for_a_decision() if self.record.history else Decision.GO
        plan = replace(self._plan, code=code)
        job = replace(self._job(plan, host), may_leave_a_server=shared_import.may_leave_a_server)
        self._import_seconds_saved = shared_import.seconds_saved
        self._emit(AttemptStarted(self.record.id, job.attempt, Invocation(job).words if code.command else []))
        self._log.begin_attempt(job.attempt)
        attempt = _kind_of_attempt(plan)(host, job, self._log, plan.placement.spawn, folder.scores_come_through)
        try:
            running = RunningAttempt(plan, self.record, attempt, self._uplink, self._emit)
            self.loop = AttemptLoop(running, folder, decision, self._ask_for_a_decision)
            self.loop.run()
        finally:
            survivors = attempt.destroy()
        if code.command and running.outcome == "interrupted" and not self._is_told_to_stop:
            record_unread_scores(plan, job, self.record, self._emit)
        if survivors:
            pids = ", ".join(str(process.pid) for process in survivors)
            self._emit(Warned(self.record.id, "unkillable", f"process {pids} outlived SIGKILL, in the kernel"))
        return running

    def _job(self, plan: Plan, host: Host) -> Job:
        return make_job(plan, self._assignment, host.scratch, self._files, bool(self._earlier_files.kept))

    def _code_server(self) -> CodeServerHandle | None:
        """Return the server that forks attempts from one import, if `import_once` is set and can work here."""
        if not self._plan.placement.import_once or why_no_shared_import(self._plan):
            return None
        host = self._hosts.host(self._keep_waiting, self._plan.code)
        return host.code_server if isinstance(host, Reaper) else None

    def _take_a_shared_gpu(self, places: list[Place]) -> bool:
        """If the trial has only a share of a GPU, wait until the driver gives it a device, and make only that visible.

        Return false if the trial is interrupted first. The wait needs no limit, as the trials before it have deadlines
        of their own.
        """
        placement, alone = self._plan.placement, self.record.has_needed("whole_gpu")
        if not placement.shared_gpus:
            return True
        devices = tuple(place.gpus[0] for place in places)
        while not (device := self._uplink.ask_for_gpu(placement.node, devices, alone)):
            time.sleep(_SECONDS_BETWEEN_ASKS)
            if not self._keep_waiting():
                return False
        gpus.make_visible(device)
        return True

    def _explained_by_its_folder(self, failure: Failure, folder: WorkingFolder) -> Failure:
        """Return the failure with any fix that the working folder knows for it.

        If the failure voids the training, the trial's reports are dropped and its files set aside. If a mount has
        caused it, the next attempt gets a copy of the project.
        """
        explained = replace(failure, finding=folder.explained(failure.finding))
        if failure.finding.voids_the_training:
            self._rewind(0)
        elif folder.would_work_in_a_copy(failure.finding):
            self._needs_a_copy = True
            if not self.record.position:
                self._rewind(0)  # It does everything again, so it must find the project as it was.
        return explained

    # What follows an attempt

    def _record_the_attempts_end(self, running: RunningAttempt) -> None:
        """Record that the attempt has ended, with what it has shown about time and the GPU.

        Only a healthy attempt's times are passed on, since the watchdog learns its limits from them. The import's time
        lets the summary say what `import_once` would save.
        """
        record, is_healthy = self.record, running.has_ended_well and not running.failure
        if running.has_ended_well:
            running.progress.drop_later_reports()
        ended = AttemptEnded(record.id, record.attempts, round(running.clock.now(), 3))
        if is_healthy:
            ended.phases = self._phases_to_learn_from(running)
        imported, obstacle = self.loop.imported, why_no_shared_import(self._plan)
        if imported and not imported.obstacle and not obstacle:
            ended.import_seconds = round(imported.seconds, 3)
        if load := usual_load(running.observer.gpu_loads):
            ended.gpu_load = list(load)
        self._emit(ended)
        self._warn_after_the_attempt(running, is_healthy, obstacle)

    def _warn_after_the_attempt(self, running: RunningAttempt, is_healthy: bool, obstacle: str | None) -> None:
        """Give the warnings that only a whole attempt can show. `obstacle` is why its import could not be shared."""
        if self._plan.placement.import_once and obstacle:
            running.progress.warn_once("import_once", f"each trial imports the code itself, as {obstacle}")
        if self._log.failure:
            running.progress.warn_once("log", f"its log is incomplete: {self._log.failure}")
        if is_healthy and (repeated := find_repeated_download(self._plan.placement.folder, self.record.id)):
            name, size = repeated
            fix = "if it is a download or a cache, list it under `shared`"
            running.progress.warn_once(
                "not_shared", f"each trial makes the same `{name}` of {format_size(size)}; {fix}"
            )

    def _phases_to_learn_from(self, running: RunningAttempt) -> dict[Phase, float]:
        """Return how long the start-up and the work after the loop took, which sets other trials' limits."""
        spans = running.watch.spans
        phases = {phase: round(spans[phase], 3) for phase in _LEARNED_PHASES if phase in spans}
        if "startup" in phases:
            phases["startup"] += self._import_seconds_saved  # The limit must also suit a trial that imports.
        return phases

    def _end_the_trial_unless_it_is_retried(self, running: RunningAttempt) -> bool:
        """Record any failure, end the trial unless it is tried again here, and return whether this supervisor is done.

        Before a retry it waits for any memory that the attempt lacked.
        """
        if running.failure:
            failure = self._blamed(running.failure, running)
            action = self._record_the_incident(failure, running)
            if action == "fail":
                self._end("failed", failure.finding.cause)
                return True
            if failure.finding.need == "healthy_hardware" and self._uplink.can_move:
                self._move()
                return True
            if action in ("retry", "restart") and failure.finding.need != "gpu":
                self._wait_for_memory(failure)
                return False
            if action in ("retry", "restart"):
                self._end("interrupted")  # Only another supervisor can be given a GPU.
                return True
        self._end_by_its_outcome(running)
        return True

    def _blamed(self, failure: Failure, running: RunningAttempt) -> Failure:
        """Return the failure with a `need`, if the trial's neighbours or its hardware may be at fault."""
        is_result_settled = running.has_ended_well and (running.outcome != "completed" or failure.phase != "finishing")
        if not is_result_settled:
            failure = replace(failure, finding=relocation.with_a_hardware_error_from_its_log(failure))
            if failure.finding.cause == "hardware":
                return replace(
                    failure, finding=relocation.after_a_hardware_error(failure.finding, self.record, self._uplink)
                )
        failure = replace(failure, finding=crowding.blame(failure, self._plan, self.record))
        would_fail = self._recovery(failure, running).action() == "fail"
        return replace(failure, finding=relocation.after_another_failure(failure.finding, would_fail, self._uplink))

    def _move(self) -> None:
        """Give the trial back to the driver, to go on at another place."""
        self._end("interrupted")
        self._uplink.give_back()

    def _end_by_its_outcome(self, running: RunningAttempt) -> None:
        """Give the trial its status. One that has ended well but has no score fails, since it could not be ranked."""
        record, outcome = self.record, running.outcome
        if outcome is None or outcome == "interrupted":
            has_paused = record.is_pausing and not (running.failure or self._uplink.interrupt)
            self._end("paused" if has_paused else "interrupted")
            return
        # An Optuna objective may give up before its first report.
        has_pruned_itself = outcome == "pruned" and record.pruned_at is None
        if record.score is not None or record.objective.metric is None or has_pruned_itself:
            self._end(outcome)
            return
        finding = findings.never_scored(record, running.progress.others)
        finding = replace(finding, fix=running.attempt.missing_objective() or finding.fix)
        failure = Failure(finding, record.epochs, record.position, "finishing", self._log.tail())
        self._emit(self._recovery(failure, running).incident("fail"))
        self._end("failed", finding.cause)

    def _record_the_incident(self, failure: Failure, running: RunningAttempt) -> Action:
        """Return what follows from the failure, and rewind the trial if its next attempt needs that."""
        recovery = self._recovery(failure, running)
        action = recovery.action()
        self._emit(recovery.incident(action))
        if action == "keep":
            again = "; retrying the failed trials runs that part again" if failure.phase == "finishing" else ""
            message = f"it was killed after its last {self.record.unit}: {failure.finding.message}{again}"
            self._emit(Warned(self.record.id, "after_last_epoch", message))
        elif action in ("retry", "restart") and recovery.rewinds_to is not None:
            self._rewind(recovery.rewinds_to)
        return action

    def _recovery(self, failure: Failure, running: RunningAttempt) -> Recovery:
        retries_left = self._uplink.retries_left(self.record, self._plan.rules.limits)
        return Recovery(failure, running, retries_left, had_files=bool(self._earlier_files.kept))

    def _wait_for_memory(self, failure: Failure) -> None:
        wait_until(lambda: crowding.has_room(failure.finding) or not self._keep_waiting(), _SECONDS_FOR_MEMORY)

    def _rewind(self, position: Position) -> None:
        """Drop the trial's reports after this position. To start over, it also needs clean folders."""
        if not position:
            self._earlier_files.set_all_aside()
        self._emit(Rewound(self.record.id, position))

    def _end(self, status: Status, cause: Cause | None = None) -> None:
        """Record the trial's end.

        If the user has stopped this one trial, it counts as pruned, so that no resume continues it.
        """
        if status == "interrupted" and self._is_told_to_stop:
            status = "pruned"
        self._emit(TrialEnded(self.record.id, status, cause))
        self._uplink.ask(self.record, self._plan.rules.limits)  # The answer shows that the journal has the event.

    # The driver

    def _emit(self, event: Event) -> None:
        """Apply the event to this supervisor's copy of the record, and send it to the journal.

        A rewind to 0 shows that a program which was left its files has started over all the same. Those that it has not
        used are then set aside, as they belong to the abandoned training.
        """
        self.record.apply(event)
        self._on_event(event)
        self._uplink.send(event)
        if isinstance(event, Rewound) and event.position == 0 and self._earlier_files.kept:
            command = self._given_plan.code.command
            if not (command and command.resume):
                self._earlier_files.set_unused_aside(self.loop.running.attempt.processes())

    def _ask_for_a_decision(self) -> Decision:
        """Return what the trial does next, and note that in the record as the driver's journal does.

        If the uplink lets it go on, `judge` is asked too, once for each new position and each new score.
        """
        record = self.record
        decision = self._uplink.ask(record, self._plan.rules.limits)
        while decision is Decision.GO and record.pruned_at is None and (report := self._take_an_unjudged_report()):
            decision = self._judge(report)
        record.is_pausing = decision is Decision.PAUSE
        if decision is Decision.PRUNE:
            record.pruned_at = record.pruned_at or record.position
        return decision

    def _take_an_unjudged_report(self) -> Reported | None:
        """Return the earliest score that `judge` has not seen, or else the latest report if its position is new.

        There can be two such scores, as none is judged while its epoch is open.
        """
        record = self.record
        scored = [score.position for score in record.scores[-2:] if score.position > self._judged_score_position]
        if scored:
            position = self._judged_score_position = scored[0]
        elif record.position > self._judged_position:
            position = record.position
        else:
            return None
        self._judged_position = max(self._judged_position, position)
        return record.history[position]

    def _keep_waiting(self) -> bool:
        """Show the driver that this supervisor is alive, and return false once it is interrupted."""
        self._uplink.heartbeat()
        return self._uplink.interrupt is None

    @property
    def _is_told_to_stop(self) -> bool:
        return bool(self._uplink.interrupt and self._uplink.interrupt.prunes)


def _was_killed(running: RunningAttempt | None) -> bool:
    """Tell whether the attempt has ended by force.

    It may then have left a lock held that all forks of its import share.
    """
    if running is None:
        return False
    has_hung_or_crashed = running.failure is not None and running.failure.finding.cause in CURABLE
    return has_hung_or_crashed or running.stage is not Stage.EXITED


def _kind_of_attempt(plan: Plan) -> type[Attempt]:
    """Return the class that launches this form of code: a program or a function, in one process or in several ranks."""
    if plan.code.command:
        return RankedProgramAttempt if plan.placement.ranks > 1 else ProgramAttempt
    return RankedAttempt if plan.placement.ranks > 1 else Attempt
