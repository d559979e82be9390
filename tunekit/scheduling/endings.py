"""When a search is over, and why."""

import errno
from collections import Counter
from typing import NamedTuple

from tunekit.spec.events import Incident, State
from tunekit.spec.experiment import Experiment
from tunekit.spec.units import count, format_duration
from tunekit.store.records import SearchRecord, TrialRecord

SAME_FAILURES = 5


class Ending(NamedTuple):
    state: State
    reason: str
    message: str


def budget_ending(experiment: Experiment, best: float | None, spent: float) -> Ending | None:
    """The endings that cut running trials short."""
    if experiment.objective.reaches(best, experiment.target):
        return Ending("finished", "target", f"a trial reached the target of {experiment.target:g}")
    if experiment.time_budget and spent >= experiment.time_budget:
        return Ending("finished", "time_budget", f"its {format_duration(experiment.time_budget)} are used up")
    return None


def disk_ending(failure: OSError | None) -> Ending | None:
    """For an error in writing the journal."""
    if failure is None:
        return None
    reason = "disk_full" if failure.errno in (errno.ENOSPC, errno.EDQUOT) else "disk_error"
    return Ending("aborted", reason, f"cannot write to the search folder: {failure.strerror}")


def storage_ending(incident: Incident) -> Ending | None:
    """For an incident that any other trial would have too."""
    if incident.ends_search == "disk_full":
        return Ending("aborted", "disk_full", f"the disk is full ({incident.message})")
    return incident.ends_search and Ending("aborted", incident.ends_search, incident.message.partition(": ")[2])


def count_ending(experiment: Experiment, record: SearchRecord) -> Ending:
    """For when every trial has ended, and there is no new one."""
    trials = len(record.trials)
    if experiment.trials and trials >= experiment.trials:
        return Ending("finished", "trials", f"it has run its {count(trials, 'trial')}")
    return Ending("finished", "space", f"every config has been tried, in {count(trials, 'trial')}")


class FailureCount:
    """Aborts a search that can only go on failing."""

    def __init__(self, most_failures: int | None, record: SearchRecord) -> None:
        self._most = most_failures
        self._failed = sum(map(_counts, record.trials.values()))
        self._succeeded = any(trial.status in ("completed", "pruned") for trial in record.trials.values())
        # Only failures since this start count as alike: the code may have been fixed in between.
        self._alike: Counter[str] = Counter()

    def over_the_cap(self) -> Ending | None:
        if self._most is None or self._failed < self._most:
            return None
        message = f"{count(self._failed, 'trial')} failed, and max_failed_trials is {self._most}"
        return Ending("aborted", "max_failed_trials", message)

    def add(self, trial: TrialRecord) -> Ending | None:
        self._succeeded |= trial.status in ("completed", "pruned")
        if not _counts(trial):
            return None
        self._failed += 1
        incident = trial.incidents[-1]
        self._alike[incident.signature] += 1
        if not self._succeeded and self._alike[incident.signature] >= SAME_FAILURES:
            where = f", at {incident.location}" if incident.location else ""
            message = f"{SAME_FAILURES} trials failed alike and none succeeded: {incident.message}{where}"
            return Ending("aborted", "same_failure", message)
        return self.over_the_cap()


def _counts(trial: TrialRecord) -> bool:
    """Divergence and running out of memory say something about a config, not about the code."""
    return trial.status == "failed" and trial.cause not in ("diverged", "oom")
