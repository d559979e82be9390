"""Describe a fault of an attempt: its cause, message, location and fix."""

import re
import signal
from dataclasses import replace
from pathlib import Path

from tunekit.attempts.stacks import Stacks, ThreadStack, frames_in, is_users, traceback_frames
from tunekit.attempts.usage import MemoryUse, Usage
from tunekit.basics.errors import suggest
from tunekit.basics.units import count, format_duration, format_size
from tunekit.basics.values import printable
from tunekit.model.events import Incident, Unit
from tunekit.model.trial_record import TrialRecord
from tunekit.protocol.attempt import Misused, Raised
from tunekit.system.processes import describe_exit
from tunekit.watchdog.diagnoses import DISK_FULL, NATIVE_CRASH, diagnose
from tunekit.watchdog.finding import Finding
from tunekit.watchdog.watch import Reading, Watch
from tunekit.workspace.paths import with_original_paths

_LONGEST_STACK = 30_000
_NATIVE_CRASHES = (-signal.SIGSEGV, -signal.SIGABRT, -signal.SIGBUS, -signal.SIGILL)


def located(finding: Finding, stacks: Stacks) -> Finding:
    """Return the finding with the line at which the attempt is and with its stacks, for the incident to show."""
    message = "; ".join(filter(None, [finding.message, stacks.remark]))
    return replace(finding, message=message, location=stacks.location(), stack=stacks.text()[:_LONGEST_STACK])


def over_limit(reading: Reading, watch: Watch, usage: Usage, now: float, unit: Unit) -> Finding:
    """Describe an attempt that has passed a limit of the watchdog, or is near one."""
    limit = f"limit {format_duration(reading.limit)}"
    if reading.setting:
        limit += f" by {reading.setting}"
    if reading.cause == "timeout":
        message = f"it has run for {format_duration(reading.elapsed)} ({limit})"
        return Finding("timeout", message, f"Raise watchdog.timeout, or lower `{unit}s`.", evidence=_time(reading))
    if pace := _usual_pace(reading, watch, unit):
        limit += f"; {pace}"
    if reading.cause == "stale":
        return _stale(reading, watch, limit, unit)
    return _hung(reading, watch, usage, limit, now)


def _usual_pace(reading: Reading, watch: Watch, unit: Unit) -> str:
    """Say what the limit was learned from, unless that is too short to show.

    It lets the user judge whether the limit was fair.
    """
    if reading.step is not None:
        return f"its steps take about {format_duration(reading.step)}" if reading.step >= 0.01 else "in a step"
    usual = watch.pace.usual
    if usual is None or usual < 0.01 or watch.phase in ("startup", "shutdown"):
        return ""
    if unit == "epoch":
        return f"its epochs take about {format_duration(usual)}"
    return f"it scores about every {format_duration(usual)}"


def _stale(reading: Reading, watch: Watch, limit: str, unit: Unit) -> Finding:
    """Describe an attempt that keeps working but completes no epoch.

    Its work is named, to show that this is no hang.
    """
    work = []
    if watch.steps:
        work.append(count(watch.steps, "optimizer step"))
    if watch.repeats:
        work.append(count(watch.repeats, "repeated report"))
    message = (
        f"no new {unit} for {format_duration(reading.elapsed)} ({limit}), "
        f"despite {' and '.join(work) or 'heartbeats'} since the last report"
    )
    fix = (
        f"Check that the loop reaches its report, and that a reported `{unit}` advances. "
        f"If {unit}s really take this long, raise watchdog.stale."
    )
    return Finding("stale", message, fix, evidence=_time(reading) | {"steps": watch.steps})


def _hung(reading: Reading, watch: Watch, usage: Usage, limit: str, now: float) -> Finding:
    """Describe a silence that has passed its limit, with the CPU and GPU use that tells a deadlock from slow work."""
    silence = format_duration(max(watch.silent_for(now), reading.elapsed))
    state = "stopped by a signal" if usage.stopped else f"{usage.cpu:.0%} CPU"
    if usage.gpu is not None:
        state += f", {usage.gpu:.0%} GPU"
    if watch.phase == "shutdown":
        fix = "Look for a `finally` block, an exit handler or a thread that never ends."
        return Finding("hung", f"it did not exit within {silence} ({limit}), {state}", fix, evidence=_time(reading))
    was_alive_in_the_second_half = now - watch.silence.alive < watch.silent_for(now) / 2
    if was_alive_in_the_second_half:
        state += ", despite signs of life"
    fix = "Look at the stuck line. If it is only slow, "
    fix += 'wrap it in `with trial.allow("20m"):` or call trial.heartbeat() in it'
    fix += f", or raise {reading.setting}." if reading.setting else "."
    return Finding("hung", f"no progress for {silence} ({limit}), {state}", fix, evidence=_time(reading))


def _time(reading: Reading) -> dict[str, float]:
    """Return the times as an incident's evidence.

    The retry of a hung trial gets a wider limit that is based on these.
    """
    step = {} if reading.step is None else {"step": round(reading.step, 4)}
    return {"elapsed": round(reading.elapsed, 2), "limit": round(reading.limit, 2), **step}


def raised(error: Raised, root: Path) -> Finding:
    """Describe an exception, at the user's own line and with the fix if it is a known one."""
    # An error from a DataLoader worker has the worker's traceback inside its message.
    nested = traceback_frames(error.summary)
    frames = traceback_frames(error.explanation.blamed) or [*nested, *error.frames]
    who = "" if error.rank is None else f"rank {error.rank}"
    own = Stacks([ThreadStack(who, "the user's frames", list(filter(is_users, frames)) or frames[:1])], root)
    # A message that begins with a newline leaves only the error's type on the first line.
    first = re.sub(r"^(\S+:)\s+", r"\1 ", error.summary.strip()).splitlines()[0]
    summary = printable(error.summary.strip().splitlines()[-1] if nested else first)[:500]
    stack = printable(f"{own.text()}\n\n{with_original_paths(error.text[-_LONGEST_STACK:])}")
    if error.exit_status is not None:
        message = f"the process exited with status {error.exit_status} ({summary})"
        return Finding("crashed", message, "", own.location(), stack, kind=summary)
    # Numbers in a message, such as shapes, vary with the config.
    finding = Finding("exception", summary, "", own.location(), stack, kind=re.sub(r"[\d.]+(e-?\d+)?", "N", summary))
    finding = replace(finding, error_type=summary.partition(":")[0])
    # The unindented lines are the messages of the whole chain: torch hides a killed worker in a cause.
    messages = "\n".join([error.summary, *re.findall(r"^\S.*", error.text, re.MULTILINE)])
    return finding.diagnosed(error.explanation.diagnosis or diagnose("exception", messages))


def crashed(code: int | None, log_tail: str, root: Path, killed_for_memory: bool, who: str = "the process") -> Finding:
    """Describe a process that died without an exception. After a native crash, faulthandler's stack is in the log."""
    if killed_for_memory:
        return Finding("oom", f"the kernel killed {who} for lack of memory", _MEMORY_FIX)
    message = f"{who} {describe_exit(code)}" + (" before the training code returned" if code == 0 else "")
    finding = Finding("crashed", message, kind=str(code))
    if frames := frames_in(log_tail.partition("Current thread")[2].partition("\n\n")[0]):
        finding = located(finding, Stacks([ThreadStack("", "the thread that crashed", frames)], root))
    return finding.diagnosed(NATIVE_CRASH if code in _NATIVE_CRASHES else None)


def diverged(metric: str | None, value: float) -> Finding:
    """Describe a training whose objective has become NaN or infinite."""
    fix = "A lower learning rate or gradient clipping often helps. If early NaNs are normal, set watchdog.nan_grace."
    return Finding("diverged", f"{metric} is {value}", fix)


def no_room_for_its_folder(record: TrialRecord, error: OSError) -> Incident:
    """Return the incident for a disk that was too full for the attempt even to start."""
    return Incident(
        record.id,
        record.attempts,
        "exception",
        record.epochs,
        "startup",
        f"its working folder could not be written: {error.strerror}",
        "stop_search",
        "stopping the search; the trial can be resumed",
        fix=DISK_FULL.fix,
        ends_search="disk_full",
        position=record.position,
        unit=record.unit,
    )


def never_scored(record: TrialRecord, others: dict[str, object]) -> Finding:
    """Describe a trial that has ended without a score, by what it reported instead."""
    metric = record.objective.metric or ""
    names = list(dict.fromkeys(name for report in record.history.values() for name in report.metrics))
    if [at for at, report in record.history.items() if metric in report.metrics] == [0]:
        return Finding("bad_report", f"it reported `{metric}` only as a baseline", "Report it during the training too.")
    if metric in names:
        return Finding("diverged", f"{metric} was never finite", f"Run more {record.unit}s than watchdog.nan_grace.")
    if metric in others:
        return Finding("bad_report", f"`{metric}` is not a number, but {others[metric]!r}", "Report a single number.")
    if metric in record.summary:
        return Finding("bad_report", f"it reported `{metric}` only after its loop", "Report it inside the loop.")
    if not names:
        when = "each epoch" if record.unit == "epoch" else "after each evaluation"
        return Finding("bad_report", "it ended without any report", f"Call trial.report({metric}=...) {when}.")
    listed = ", ".join(names[:20]) + (f" and {len(names) - 20} more" if len(names) > 20 else "")
    fix = f"Report it, or change `metric`: {suggest(metric, names[:500])}"
    return Finding("bad_report", f"it never reported `{metric}`; it reported {listed}", fix[:500])


_MEMORY_FIX = "Use a smaller batch or model, run fewer trials at a time, or raise watchdog.memory."
_LEAK_FIX = "Look for a list that keeps tensors or batches; store loss.item() rather than the loss."
_WORKER_FIX = (
    "Reading a Python list or dict in a forked loader worker copies its pages (copy-on-write). "
    "Keep a Dataset's rows in NumPy arrays or tensors, or lower num_workers."
)


def out_of_memory(used: MemoryUse, limit: int, rate: float | None, unit: Unit) -> Finding:
    """Describe an attempt at its memory limit. `rate` is its growth, if it leaks.

    The fix depends on where the memory goes: to a leak, to the loader's workers, or to the model itself.
    """
    message = f"it uses {format_size(used.total)} (limit {format_size(limit)})"
    message += f" and grows by {format_size(rate)} per {'epoch' if unit == 'epoch' else 'score'}" if rate else ""
    fix = _LEAK_FIX if rate else _MEMORY_FIX
    if used.in_children > used.total / 2:
        message += f"; {format_size(used.in_children)} is in its worker processes, with shared pages counted once"
        fix = _WORKER_FIX
    return Finding("oom", message, fix, evidence={"limit": limit}, is_over_its_own_limit=True)


def misused(message: Misused) -> Finding:
    """Return the finding for an attempt that cannot be run or read as it is set up."""
    finding = Finding(message.cause, message.message, message.fix, kind="misused")
    if message.stops_the_search:
        return replace(finding, action="stop_search", ends_search="misread", voids_the_training=True)
    return finding
