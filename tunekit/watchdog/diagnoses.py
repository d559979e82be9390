"""Failures that can be recognised by their text. To add one, add a row."""

import re
from dataclasses import dataclass

from tunekit.spec.events import Action, Cause

CURABLE: tuple[Cause, ...] = ("hung", "stale", "crashed")


@dataclass(frozen=True)
class Diagnosis:
    applies_to: tuple[Cause, ...]
    pattern: str
    """Searched in the exception's text, or for other causes in the message, the stacks and the log's tail."""
    fix: str
    cause: Cause | None = None
    action: Action | None = None


# The first match wins.
DIAGNOSES = [
    Diagnosis(
        ("exception",),
        r"DataLoader worker.*Bus error|unable to (write to|allocate|open) .*(shared memory|</torch_)",
        "A DataLoader worker ran out of shared memory. Enlarge /dev/shm (in Docker, --shm-size), "
        "or lower num_workers, prefetch_factor or the batch size.",
        cause="oom",
    ),
    Diagnosis(
        ("exception",),
        r"No space left on device|Disk quota exceeded",
        "The disk is full. Make room, then run the same command to resume.",
        action="stop_search",
    ),
    Diagnosis(
        ("exception",),
        r"\bMemoryError\b|DefaultCPUAllocator: (can't allocate|not enough) memory",
        "An allocation failed. Use a smaller batch or model, or run fewer trials at a time.",
        cause="oom",
    ),
    Diagnosis(
        ("exception",),
        r"\b(Connection(Reset|Refused|Aborted)?Error|BrokenPipeError|TimeoutError|(Read|Connect)Timeout)\b"
        r"|Stale file handle|Input/output error|Temporary failure in name resolution|Address already in use",
        "This looks transient. If it keeps happening, check the network or storage that the trial uses.",
        action="retry",
    ),
    Diagnosis(
        ("hung",),
        r"stopped by a signal",
        "Something sent it SIGSTOP or SIGTSTP, or a debugger holds it.",
    ),
    Diagnosis(
        ("hung",),
        r"in _try_get_data",
        "The trial waits for a DataLoader worker. Look at that worker's line, and try num_workers=0.",
    ),
    Diagnosis(
        ("crashed",),
        r"SIGSEGV|SIGABRT|SIGBUS|SIGILL",
        "Native code crashed. The log's tail has the Python stack at that moment.",
    ),
]


def diagnose(cause: Cause, text: str) -> Diagnosis | None:
    matches = (row for row in DIAGNOSES if cause in row.applies_to and re.search(row.pattern, text))
    return next(matches, None)
