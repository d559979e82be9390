"""When a search is over, and why."""

import errno
from typing import NamedTuple

from tunekit.basics.units import count, format_duration
from tunekit.experiment.experiment import Experiment
from tunekit.model.events import Incident, State
from tunekit.model.search_record import SearchRecord


class Ending(NamedTuple):
    state: State
    reason: str
    message: str
    seconds_to_save: float = 0.0
    """For running trials that need more than a moment."""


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


def incident_ending(incident: Incident) -> Ending | None:
    """For an incident that any other trial would have too."""
    if incident.ends_search == "misread":
        return Ending("aborted", "misread", f"trial {incident.trial}'s score would be wrong: {incident.message}")
    if incident.ends_search == "no_checkpoint":
        return Ending("aborted", "no_checkpoint", f"PBT needs a checkpoint, and trial {incident.trial} saves none")
    if incident.ends_search == "disk_full":
        return Ending("aborted", "disk_full", f"the disk is full ({incident.message})")
    return incident.ends_search and Ending("aborted", incident.ends_search, incident.message.partition(": ")[2])


def count_ending(experiment: Experiment, record: SearchRecord) -> Ending:
    """For when every trial has ended, and there is no new one."""
    trials = record.trials_used
    statuses = {trial.status for trial in record.own_trials}
    if experiment.interval and "failed" in statuses and "completed" not in statuses:
        return Ending("aborted", "population_died", "every member of the population has failed before its end")
    if experiment.trials and trials >= experiment.trials:
        return Ending("finished", "trials", f"it has run its {count(trials, 'trial')}")
    return Ending("finished", "space", f"every config has been tried, in {count(trials, 'trial')}")


def failure_cap_ending(experiment: Experiment, record: SearchRecord) -> Ending | None:
    most = experiment.max_failed_trials
    if most is None or (failed := sum(trial.is_failure_of_the_code for trial in record.own_trials)) < most:
        return None
    return Ending("aborted", "max_failed_trials", f"{count(failed, 'trial')} failed, and max_failed_trials is {most}")
