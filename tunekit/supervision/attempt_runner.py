"""Run one attempt of a trial: open a working folder, launch the process, follow it, and record how it went."""

import time
from dataclasses import replace

from tunekit.attempts.attempt import Attempt
from tunekit.attempts.code_server_handle import CodeServerHandle
from tunekit.attempts.environment import attempt_environment
from tunekit.attempts.launcher import Host, Hosts, Reaper
from tunekit.attempts.log import TrialLog
from tunekit.attempts.ranks import RankedAttempt
from tunekit.basics.units import format_size
from tunekit.model.events import AttemptEnded, AttemptStarted, Decision, Phase, Warned
from tunekit.model.gpu_load import usual_load
from tunekit.model.place import Place
from tunekit.programs.attempt import ProgramAttempt, RankedProgramAttempt
from tunekit.programs.invocation import Invocation, with_config_file
from tunekit.programs.unread_scores import record_unread_scores
from tunekit.protocol.attempt import Job
from tunekit.protocol.plan import Assignment, Plan
from tunekit.supervision.attempt_loop import AttemptLoop
from tunekit.supervision.attempt_state import Failure, Stage
from tunekit.supervision.folder.repeated_downloads import find_repeated_download
from tunekit.supervision.folder.shared_import import SharedImport, why_no_shared_import
from tunekit.supervision.folder.working_folder import WorkingFolder
from tunekit.supervision.jobs import make_job
from tunekit.supervision.running_attempt import RunningAttempt
from tunekit.supervision.supervised_trial import SupervisedTrial
from tunekit.system import gpus
from tunekit.watchdog.diagnoses import CURABLE

_LEARNED_PHASES: tuple[Phase, ...] = ("startup", "finishing")
_SECONDS_BETWEEN_ASKS = 0.2


class AttemptRunner:
    def __init__(self, trial: SupervisedTrial, assignment: Assignment, hosts: Hosts) -> None:
        placement, number = trial.plan.placement, trial.record.id
        self.log = TrialLog(placement.folder.log(number), placement.echo)
        self._trial, self._record, self._assignment, self._hosts = trial, trial.record, assignment, hosts
        self._files = placement.folder.lend_files(number) if placement.lends_files else placement.folder.files(number)
        self._workdir = placement.folder.workdir(number)
        self._needs_a_copy = False
        """Whether an attempt has failed at something that only an overlay refuses."""
        self._import_seconds_saved = 0.0
        """What `import_once` has spared the latest attempt."""

    def run(self, places: list[Place]) -> RunningAttempt | None:
        """Run the next attempt to its end. Return `None` if the trial is interrupted before it starts."""
        plan, workdir, running = self._trial.plan, self._workdir, None
        workdir.take_files_out()
        self._trial.earlier_files.keep_or_set_aside(plan.code)
        shared_import = SharedImport(plan, workdir, self._code_server())
        with with_config_file(plan.code, self._assignment.config, self._record, workdir.trial_folder) as code:
            folder = WorkingFolder(code, plan.placement, workdir, shared_import.sandbox, self._needs_a_copy)
            try:
                running = self._launch_and_follow(folder, shared_import, places)
                if running and (question := folder.question()):
                    running.disqualify(question)
            finally:
                has_ended_well = running is not None and running.has_ended_well
                folder.close(has_ended_well)
                self._trial.earlier_files.stop_watching()
                has_failed = running is not None and running.failure is not None
                shared_import.release(_was_killed(running), may_go_on=has_failed or not has_ended_well)
        if running is None:
            return None
        if running.failure:
            running.failure = self._explained_by_its_folder(running.failure, folder)
        self._record_the_attempts_end(running)
        return running

    def _launch_and_follow(
        self, folder: WorkingFolder, shared_import: SharedImport, places: list[Place]
    ) -> RunningAttempt | None:
        """Launch the attempt in the opened folder, follow it to its end, and leave none of its processes behind.

        A program may have logged scores that nobody had read when it was stopped. They are recorded here, as it goes on
        from its own files and will not repeat them.
        """
        trial, code = self._trial, folder.open()
        trial.earlier_files.watch(code.holder)
        host = self._hosts.host(trial.keep_waiting, code)
        if host is None or not trial.keep_waiting() or not self._take_a_shared_gpu(places):
            return None
        code = replace(code, env=code.env | attempt_environment(trial.plan.placement))
        if trial.earlier_files.kept:
            record_unread_scores(trial.plan, self._job(replace(trial.plan, code=code), host), self._record, trial.emit)
        # The last attempt may have ended between a report and the decision on it.
        decision = trial.ask_for_a_decision() if self._record.history else Decision.GO
        plan = replace(trial.plan, code=code)
        job = replace(self._job(plan, host), may_leave_a_server=shared_import.may_leave_a_server)
        self._import_seconds_saved = shared_import.seconds_saved
        trial.emit(AttemptStarted(self._record.id, job.attempt, Invocation(job).words if code.command else []))
        self.log.begin_attempt(job.attempt)
        attempt = _kind_of_attempt(plan)(host, job, self.log, plan.placement.spawn, folder.scores_come_through)
        try:
            running = RunningAttempt(plan, self._record, attempt, trial.uplink, trial.emit)
            trial.loop = AttemptLoop(running, folder, decision, trial.ask_for_a_decision)
            trial.loop.run()
        finally:
            survivors = attempt.destroy()
        if code.command and running.outcome == "interrupted" and not trial.is_told_to_stop:
            record_unread_scores(plan, job, self._record, trial.emit)
        if survivors:
            pids = ", ".join(str(process.pid) for process in survivors)
            trial.emit(Warned(self._record.id, "unkillable", f"process {pids} outlived SIGKILL, in the kernel"))
        return running

    def _job(self, plan: Plan, host: Host) -> Job:
        return make_job(plan, self._assignment, host.scratch, self._files, bool(self._trial.earlier_files.kept))

    def _code_server(self) -> CodeServerHandle | None:
        """Return the server that forks attempts from one import, if `import_once` is set and can work here."""
        if not self._trial.plan.placement.import_once or why_no_shared_import(self._trial.plan):
            return None
        host = self._hosts.host(self._trial.keep_waiting, self._trial.plan.code)
        return host.code_server if isinstance(host, Reaper) else None

    def _take_a_shared_gpu(self, places: list[Place]) -> bool:
        """If the trial has only a share of a GPU, wait until the driver gives it a device, and make only that visible.

        Return false if the trial is interrupted first. The wait needs no limit, as the trials before it have deadlines
        of their own.
        """
        placement, alone = self._trial.plan.placement, self._record.has_needed("whole_gpu")
        if not placement.shared_gpus:
            return True
        devices = tuple(place.gpus[0] for place in places)
        while not (device := self._trial.uplink.ask_for_gpu(placement.node, devices, alone)):
            time.sleep(_SECONDS_BETWEEN_ASKS)
            if not self._trial.keep_waiting():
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
            self._trial.rewind(0)
        elif folder.would_work_in_a_copy(failure.finding):
            self._needs_a_copy = True
            if not self._record.position:
                self._trial.rewind(0)  # It does everything again, so it must find the project as it was.
        return explained

    def _record_the_attempts_end(self, running: RunningAttempt) -> None:
        """Record that the attempt has ended, with what it has shown about time and the GPU.

        Only a healthy attempt's times are passed on, since the watchdog learns its limits from them. The import's time
        lets the summary say what `import_once` would save.
        """
        record, is_healthy = self._record, running.has_ended_well and not running.failure
        if running.has_ended_well:
            running.progress.drop_later_reports()
        ended = AttemptEnded(record.id, record.attempts, round(running.clock.now(), 3))
        if is_healthy:
            ended.phases = self._phases_to_learn_from(running)
        imported, obstacle = self._trial.loop.imported, why_no_shared_import(self._trial.plan)
        if imported and not imported.obstacle and not obstacle:
            ended.import_seconds = round(imported.seconds, 3)
        if load := usual_load(running.observer.gpu_loads):
            ended.gpu_load = list(load)
        self._trial.emit(ended)
        self._warn_after_the_attempt(running, is_healthy, obstacle)

    def _warn_after_the_attempt(self, running: RunningAttempt, is_healthy: bool, obstacle: str | None) -> None:
        """Give the warnings that only a whole attempt can show. `obstacle` is why its import could not be shared."""
        if self._trial.plan.placement.import_once and obstacle:
            running.progress.warn_once("import_once", f"each trial imports the code itself, as {obstacle}")
        if self.log.failure:
            running.progress.warn_once("log", f"its log is incomplete: {self.log.failure}")
        if is_healthy and (repeated := find_repeated_download(self._trial.plan.placement.folder, self._record.id)):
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
