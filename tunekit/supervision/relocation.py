"""Decide whether a failed attempt's trial goes on elsewhere, because its GPU or its machine may be at fault."""

import re
from dataclasses import replace

from tunekit.model.trial_record import TrialRecord
from tunekit.protocol.uplink import Uplink
from tunekit.supervision.attempt_state import Failure
from tunekit.watchdog.diagnoses import BAD_HARDWARE, HARDWARE_ERRORS, is_from_the_environment
from tunekit.watchdog.finding import Finding

_CAUSES_THAT_A_MACHINE_CAN_HAVE = ("exception", "crashed", "hung")
_NAMES_THE_GPU = re.compile(r"cuda|cudnn|cublas|nccl|gpu|nvidia|\bhip\b", re.IGNORECASE)


def with_a_hardware_error_from_its_log(failure: Failure) -> Finding:
    """Return the finding, with the cause `hardware` if the process has died after printing such an error.

    A program, or native code that aborts, raises no exception that tunekit could see.
    """
    finding = failure.finding
    if finding.cause != "crashed":
        return finding
    for line in [*failure.log_tail.splitlines(), finding.message]:
        if re.search(HARDWARE_ERRORS, line):
            said = "" if line == finding.message else f", after: {line.strip()[:300]}"
            return replace(finding, message=finding.message + said).diagnosed(BAD_HARDWARE)
    return finding


def after_a_hardware_error(finding: Finding, trial: TrialRecord, uplink: Uplink) -> Finding:
    """Return the finding with its action: a restart, unless the error follows this trial wherever it runs."""
    if uplink.restarts_after_a_hardware_error(trial):
        return replace(finding, action="restart", need="healthy_hardware")
    fix = "This trial keeps meeting that error. If its code is not the reason, retry the failed trials."
    return replace(finding, action="fail", fix=fix)


def after_another_failure(finding: Finding, would_fail: bool, uplink: Uplink) -> Finding:
    """Return the finding, as a restart if the driver wants the trial tried elsewhere.

    The driver is asked about a trial that would fail, and about one that would wait for others to free a GPU's memory.
    """
    is_suspect = would_fail and finding.cause in _CAUSES_THAT_A_MACHINE_CAN_HAVE and finding.kind != "misused"
    if not is_suspect and finding.need != "gpu_memory":
        return finding
    may_be_the_machines = (
        finding.cause != "exception"
        or is_from_the_environment(finding.message)
        or bool(_NAMES_THE_GPU.search(finding.message))
    )
    # Without a line of the user's code, as for a bare exit status, a bug and a bad machine would look alike.
    signature = finding.signature if finding.location else ""
    if uplink.moves_after_a_failure(may_be_the_machines, signature):
        return replace(finding, action="restart", need="healthy_hardware")
    return finding
