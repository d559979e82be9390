"""Import the training code once before a search starts, so that a mistake in it costs nothing."""

import os
import sys
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from tunekit.attempts.attempt import Attempt
from tunekit.attempts.launcher import Launcher
from tunekit.attempts.log import TrialLog
from tunekit.attempts.stacks import is_users
from tunekit.basics.errors import refusal
from tunekit.entry.launch import Exited
from tunekit.protocol.attempt import Job, Loaded, Raised
from tunekit.protocol.plan import Plan
from tunekit.supervision import findings
from tunekit.supervision.folder.working_folder import WorkingFolder, temporary_search_folder
from tunekit.system.clock import Deadline
from tunekit.system.processes import describe_exit
from tunekit.workspace.workdir import Workdir

_LONGEST_IMPORT = 600.0


def probe(plan: Plan, configs: bytes, keep_waiting: Callable[[], bool]) -> Loaded | None:
    """Return what the code asks for, or refuse it if its import fails. A hang is left to the trial's watchdog."""
    with ExitStack() as cleanup:
        search_folder = Path(cleanup.enter_context(temporary_search_folder(plan)))
        folder, loaded = WorkingFolder(plan.code, plan.placement, Workdir(search_folder / "trials" / "0")), None
        cleanup.callback(lambda: folder.close(has_ended_well=loaded is not None))
        plan = replace(plan, code=folder.open())
        reaper = cleanup.enter_context(closing(Launcher.of(plan.placement))).host(keep_waiting)
        if reaper is None:
            return None
        job = Job(plan.code, configs, threads=plan.placement.threads, supervisor=os.getpid(), only_load=True)
        attempt = Attempt(reaper, job, TrialLog(None), plan.placement.spawn)
        try:
            return (loaded := _await_load(attempt, plan, folder, keep_waiting))
        finally:
            attempt.destroy()


def _await_load(attempt: Attempt, plan: Plan, folder: WorkingFolder, keep_waiting: Callable[[], bool]) -> Loaded | None:
    """Wait for the import's result, and refuse the code if it raises or dies.

    After an interrupt or a long wait, this returns `None`, since a slow import is no proof of a mistake.
    """
    deadline = Deadline(plan.rules.watchdog.startup or _LONGEST_IMPORT)
    while keep_waiting() and not deadline.passed:
        for message in attempt.poll(0.1):
            if isinstance(message, Loaded):
                return message
            if isinstance(message, Raised):
                _refuse_unless_a_trial_would_work(message, plan, folder)
                return None
            if isinstance(message, Exited):
                problem = f"the process {describe_exit(message.code)} while importing it"
                fix = 'put code that should run only as a script under `if __name__ == "__main__":`'
                raise refusal(f"{problem}\n{attempt.log.tail(10)}".strip(), fix, ("trainable",))
    return None


def _refuse_unless_a_trial_would_work(error: Raised, plan: Plan, folder: WorkingFolder) -> None:
    """Refuse the code for an error at its import, unless only this probe would meet that error.

    A real attempt has a Ray if it needs one, and restarts in a copy if an overlay is in its way.
    """
    finding = folder.explained(findings.raised(error, plan.code.directory))
    if (plan.placement.nested and error.explanation.needs_ray) or folder.would_work_in_a_copy(finding):
        return
    if error.is_refusal:
        raise refusal(finding.message.removeprefix("TunekitError: "), key=("trainable",))
    fix = finding.fix or "correct that line"
    if finding.error_type == "ModuleNotFoundError":
        fix = f"install that package for {sys.executable}, or run the code with its own Python as a `command`"
    where = f" at {finding.location}" if any(map(is_users, error.frames)) else ""
    raise refusal(f"importing it failed{where}: {finding.message}", fix, ("trainable",))
