"""Tell a trial that needs too much memory from one whose neighbours left it too little."""

import re
from dataclasses import replace

from tunekit.spec.units import format_size
from tunekit.supervision.findings import Finding
from tunekit.supervision.plan import Plan
from tunekit.system import gpus, machine
from tunekit.watchdog.diagnoses import GPU_OUT_OF_MEMORY, OUT_OF_SHARED_MEMORY

_SIZE = r"([\d.]+ (?:[KMG]iB|bytes))"
_TORCHS_ACCOUNT = re.compile(
    rf"Tried to allocate {_SIZE}.*total capacity of {_SIZE}.*?{_SIZE} is allocated by PyTorch.*?and {_SIZE} is reserved"
)
_USABLE = 0.9  # Of a share. The rest goes to the driver's context and to fragments.
_FIX = "Run fewer trials at a time, reserve more for each under `resources`, or stop what else uses this memory."


def blame(finding: Finding, plan: Plan) -> Finding:
    """For an attempt that is gone. If others are at fault, its evidence gains the `room` to wait for."""
    if finding.cause != "oom" or "limit" in finding.evidence:
        return finding
    if account := _TORCHS_ACCOUNT.search(finding.stack):
        wanted, total, allocated, reserved = map(_bytes, account.groups())
        room, on_gpu = wanted + allocated + reserved, True
        is_crowded_out = room < _USABLE * total * min(plan.placement.gpu or 1 / plan.neighbours, 1)
    elif finding.fix in (GPU_OUT_OF_MEMORY.fix, OUT_OF_SHARED_MEMORY.fix):
        return finding
    else:
        share = plan.placement.memory or machine.memory().total // max(plan.neighbours, 2)
        room, on_gpu = int(_USABLE * share), False
        is_crowded_out = machine.memory().free < room
    if not is_crowded_out:
        return finding
    message = f"{finding.message}; other processes left it less than {format_size(room)}, which is within its share"
    evidence = finding.evidence | {"room": room, "room_on_gpu": on_gpu}
    return replace(finding, message=message, fix=_FIX, action="retry", evidence=evidence)


def has_room(evidence: dict[str, float]) -> bool:
    free = gpus.free_memory() if evidence["room_on_gpu"] else machine.memory().free
    return free is None or free >= evidence["room"]


def _bytes(size: str) -> int:
    number, unit = size.split()
    return int(float(number) * 1024 ** ["bytes", "KiB", "MiB", "GiB"].index(unit))
