"""Import the training code once before a search starts, so that a mistake in it costs nothing."""

import os
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from tunekit.spec.errors import refusal
from tunekit.supervision import findings
from tunekit.supervision.mirroring import Mirror
from tunekit.supervision.plan import Plan
from tunekit.supervision.process.attempt import Attempt
from tunekit.supervision.process.launch import Exited
from tunekit.supervision.process.launcher import Launcher
from tunekit.supervision.process.log import TrialLog
from tunekit.supervision.process.stacks import is_users
from tunekit.system.clock import Deadline
from tunekit.system.processes import describe_exit
from tunekit.training import protocol

_LONGEST_IMPORT = 600.0


def probe(plan: Plan, configs: bytes, keep_waiting: Callable[[], bool]) -> protocol.Loaded | None:
    """Raises `InputError` if the import fails. One that hangs is left to the watchdog, which shows where."""
    with ExitStack() as cleanup:
        mirror = Mirror(plan.code, Path(cleanup.enter_context(TemporaryDirectory(prefix="tunekit-")), "trials", "0"))
        plan, loaded = replace(plan, code=mirror.open()), None
        reaper = cleanup.enter_context(closing(Launcher.of(plan.placement))).host(keep_waiting)
        if reaper is None:
            return None
        job = protocol.Job(plan.code, configs, threads=plan.placement.threads, supervisor=os.getpid(), only_load=True)
        attempt = Attempt(reaper, job, TrialLog(None), plan.placement.spawn)
        try:
            return (loaded := _await_load(attempt, plan, keep_waiting))
        finally:
            attempt.destroy()
            mirror.close(is_sound=loaded is not None)


def _await_load(attempt: Attempt, plan: Plan, keep_waiting: Callable[[], bool]) -> protocol.Loaded | None:
    deadline = Deadline(plan.rules.watchdog.startup or _LONGEST_IMPORT)
    while keep_waiting() and not deadline.passed:
        for message in attempt.poll(0.1):
            if isinstance(message, protocol.Loaded):
                return message
            if isinstance(message, protocol.Raised):
                finding = findings.raised(message, plan.code.root)
                if plan.placement.nested and message.explanation.needs_ray:
                    return None  # Only a real attempt has a Ray.
                if message.is_refusal:
                    raise refusal(finding.message.removeprefix("TunekitError: "), key=("trainable",))
                where = f" at {finding.location}" if any(map(is_users, message.frames)) else ""
                is_missing = finding.message.startswith("ModuleNotFoundError")
                fix = "install that package, or correct its name" if is_missing else "correct that line"
                raise refusal(f"importing it failed{where}: {finding.message}", fix, ("trainable",))
            if isinstance(message, Exited):
                problem = f"the process {describe_exit(message.code)} while importing it"
                fix = 'put code that should run only as a script under `if __name__ == "__main__":`'
                raise refusal(f"{problem}\n{attempt.log.tail(10)}".strip(), fix, ("trainable",))
    return None
