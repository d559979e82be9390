"""Tell a trial that needs too much memory from one whose neighbours left it too little, or that was given no GPU."""

import re
from dataclasses import replace

from tunekit.spec.units import format_size
from tunekit.store.trial_record import TrialRecord
from tunekit.supervision.attempt_state import Failure
from tunekit.supervision.findings import Finding
from tunekit.supervision.plan import Plan
from tunekit.system import gpus, machine
from tunekit.watchdog.diagnoses import GPU_OUT_OF_MEMORY, OUT_OF_SHARED_MEMORY

_SIZE = r"([\d.]+ (?:[KMG]iB|bytes))"
_TORCHS_ACCOUNT = re.compile(
    rf"Tried to allocate {_SIZE}.*total capacity of {_SIZE}.*?{_SIZE} is allocated by PyTorch.*?and {_SIZE} is reserved"
)
# Libraries that find too little memory for their start or their workspace say only this.
_FAILS_WITHOUT_MEMORY = re.compile(
    r"(CUDNN|CUBLAS|CUSOLVER)_STATUS_|CUFFT_|cuDNN algorithm|unable to find an engine|DNN library|RESOURCE_EXHAUSTED"
    r"|backend 'cuda'|cudaErrorMemoryAllocation|out.of.memory",
    re.IGNORECASE,
)
_WANTS_A_GPU = re.compile(r"cuda|gpu|nvidia", re.IGNORECASE)
_USABLE = 0.9  # Of a share. The rest goes to the driver's context and to fragments.
_FIX = "Run fewer trials at a time, reserve more for each under `resources`, or stop what else uses this memory."


def blame(failure: Failure, plan: Plan, trial: TrialRecord) -> Finding:
    """For an attempt that is gone. If its config may not be at fault, its evidence gains what the next one needs."""
    finding, placement, text = failure.finding, plan.placement, f"{failure.finding.message}\n{failure.log_tail}"
    if finding.cause not in ("oom", "exception", "crashed") or "limit" in finding.evidence or finding.ends_search:
        return finding
    may_have_one = placement.gpu_rule == "auto" and not trial.has_missed_a_gpu and gpus.count() >= placement.ranks
    if (
        may_have_one
        and not placement.gpu
        and _WANTS_A_GPU.search(text if finding.cause == "crashed" else finding.message)
    ):
        return _restarted(finding, "needs_gpu", "earlier trials had used no GPU, so it was given none")
    account = _TORCHS_ACCOUNT.search(finding.stack)
    wanted, total, allocated, reserved = map(_bytes, account.groups()) if account else (0, 0, 0, 0)
    is_short = finding.fix == GPU_OUT_OF_MEMORY.fix or _FAILS_WITHOUT_MEMORY.search(text + finding.stack)
    if placement.shared_gpus and is_short and not trial.needs_a_whole_gpu and wanted + allocated <= total:
        return _restarted(finding, "needs_whole_gpu", "it shared its GPU")
    if finding.cause != "oom":
        return finding
    if account:
        room, on_gpu = wanted + allocated + reserved, True
        is_crowded_out = room < _USABLE * total * (
            1 if trial.needs_a_whole_gpu else min(placement.gpu or 1 / plan.neighbours, 1)
        )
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


def _restarted(finding: Finding, need: str, why: str) -> Finding:
    evidence = finding.evidence | {need: 1}
    return replace(finding, message=f"{finding.message}; {why}", fix="", action="restart", evidence=evidence)


def has_room(evidence: dict[str, float]) -> bool:
    free = gpus.free_memory() if evidence["room_on_gpu"] else machine.memory().free
    return free is None or free >= evidence["room"]


def _bytes(size: str) -> int:
    number, unit = size.split()
    return int(float(number) * 1024 ** ["bytes", "KiB", "MiB", "GiB"].index(unit))
