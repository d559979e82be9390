"""Tell a trial that needs too much memory from one whose neighbours left it too little, or that was given no GPU.

Only the first is the config's fault. In the other cases the finding gains a `need`, which the next attempt is given.
"""

import re
from dataclasses import replace
from typing import NamedTuple

from tunekit.basics.units import format_size
from tunekit.model.events import Need
from tunekit.model.trial_record import TrialRecord
from tunekit.protocol.plan import Plan
from tunekit.supervision.attempt_state import Failure
from tunekit.system import gpus, machine
from tunekit.watchdog.diagnoses import GPU_OUT_OF_MEMORY, OUT_OF_SHARED_MEMORY
from tunekit.watchdog.finding import Finding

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
_USABLE_PART_OF_A_SHARE = 0.9
"""The rest goes to the driver's context and to fragments."""
_FIX = "Run fewer trials at a time, reserve more for each under `resources`, or stop what else uses this memory."


class _GpuAccount(NamedTuple):
    """The bytes that torch names when a GPU runs out of memory."""

    wanted: int
    capacity: int
    allocated: int
    reserved: int


def blame(failure: Failure, plan: Plan, trial: TrialRecord) -> Finding:
    """Return the finding, with a `need` if the config is not at fault. Call this once the attempt is gone.

    A trial that failed on a shared GPU is run again alone, unless torch's figures show that it would not fit even then.
    """
    finding = failure.finding
    if finding.cause not in ("oom", "exception", "crashed") or finding.is_over_its_own_limit or finding.ends_search:
        return finding
    if _has_missed_a_gpu(failure, plan, trial):
        return _restarted(finding, "gpu", "earlier trials had used no GPU, so it was given none")
    account = _gpu_account_in(finding.stack)
    could_fit_alone = account is None or account.wanted + account.allocated <= account.capacity
    shares_a_gpu = plan.placement.shared_gpus and not trial.has_needed("whole_gpu")
    if shares_a_gpu and could_fit_alone and _has_lacked_gpu_memory(failure):
        return _restarted(finding, "whole_gpu", "it shared its GPU")
    if finding.cause != "oom":
        return finding
    if account:
        return _blame_for_gpu_memory(finding, account, plan, trial)
    if finding.diagnosis in (GPU_OUT_OF_MEMORY, OUT_OF_SHARED_MEMORY):
        return finding
    return _blame_for_memory(finding, plan)


def has_room(finding: Finding) -> bool:
    """Tell whether the memory that the attempt lacked, if it did, is free now.

    A trial that was crowded out waits for this, as an earlier retry would fail in the same way.
    """
    if finding.need not in ("memory", "gpu_memory"):
        return True
    free = gpus.free_memory() if finding.need == "gpu_memory" else machine.memory().free
    return free is None or free >= finding.evidence["room"]


def _has_missed_a_gpu(failure: Failure, plan: Plan, trial: TrialRecord) -> bool:
    """Tell whether the attempt seems to have failed because it was given no GPU, though the machine has one.

    Under `gpu: auto`, trials get none once earlier ones have proved not to use it, which may be wrong for this config.
    """
    finding, placement = failure.finding, plan.placement
    if placement.gpu_rule != "auto" or placement.gpu or trial.has_needed("gpu") or gpus.count() < placement.ranks:
        return False
    log = failure.log_tail if finding.cause == "crashed" else ""
    return bool(_WANTS_A_GPU.search(f"{finding.message}\n{log}"))


def _has_lacked_gpu_memory(failure: Failure) -> bool:
    """Tell whether the failure may come from a full GPU.

    Many libraries do not say so plainly, so their errors count too.
    """
    finding = failure.finding
    text = "\n".join([finding.message, failure.log_tail, finding.stack])
    return finding.diagnosis == GPU_OUT_OF_MEMORY or bool(_FAILS_WITHOUT_MEMORY.search(text))


def _blame_for_gpu_memory(finding: Finding, account: _GpuAccount, plan: Plan, trial: TrialRecord) -> Finding:
    """Count the attempt as crowded out if, by torch's figures, all that it needed was within its share of the GPU."""
    share = 1 if trial.has_needed("whole_gpu") else min(plan.placement.gpu or 1 / plan.neighbours, 1)
    needed = account.wanted + account.allocated + account.reserved
    if needed < _USABLE_PART_OF_A_SHARE * account.capacity * share:
        return _crowded_out(finding, "gpu_memory", needed)
    return finding


def _blame_for_memory(finding: Finding, plan: Plan) -> Finding:
    """What the attempt needed is not known. So it was crowded out if its share is not free even now that it is gone."""
    share = plan.placement.memory or machine.memory().total // max(plan.neighbours, 2)
    usable = int(_USABLE_PART_OF_A_SHARE * share)
    return _crowded_out(finding, "memory", usable) if machine.memory().free < usable else finding


def _crowded_out(finding: Finding, need: Need, room: int) -> Finding:
    message = f"{finding.message}; other processes left it less than {format_size(room)}, which is within its share"
    evidence = finding.evidence | {"room": room}
    return replace(finding, message=message, fix=_FIX, action="retry", need=need, evidence=evidence)


def _restarted(finding: Finding, need: Need, why: str) -> Finding:
    return replace(finding, message=f"{finding.message}; {why}", fix="", action="restart", need=need)


def _gpu_account_in(stack: str) -> _GpuAccount | None:
    found = _TORCHS_ACCOUNT.search(stack)
    return _GpuAccount(*map(_bytes, found.groups())) if found else None


def _bytes(size: str) -> int:
    number, unit = size.split()
    return int(float(number) * 1024 ** ["bytes", "KiB", "MiB", "GiB"].index(unit))
