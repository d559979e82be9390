"""Each function here checks one reason for a search to end, and puts it into words. `None` means that it goes on."""

import errno
from collections.abc import Sequence
from typing import NamedTuple

from tunekit.basics.units import count, format_duration
from tunekit.experiment.experiment import Experiment
from tunekit.model.events import Incident, State
from tunekit.model.place import Place
from tunekit.model.search_record import SearchRecord


class Ending(NamedTuple):
    state: State
    reason: str
    """A fixed word for programs to read, such as `time_budget`."""
    message: str
    seconds_to_save: float = 0.0
    """How long running trials may take to save, if they get more than a moment."""


def cutting_short(experiment: Experiment, best: float | None, spent: float) -> Ending | None:
    """Return the ending that cuts running trials short: if the best score is at the target, or the time is over."""
    if experiment.objective.reaches(best, experiment.target):
        return Ending("finished", "target", f"a trial reached the target of {experiment.target:g}")
    if experiment.time_budget and spent >= experiment.time_budget:
        return Ending("finished", "time_budget", f"its {format_duration(experiment.time_budget)} are used up")
    return None


def disk_ending(failure: OSError | None) -> Ending | None:
    """Return the ending for an error in writing the journal, if there was one. Nothing more could be recorded."""
    if failure is None:
        return None
    reason = "disk_full" if failure.errno in (errno.ENOSPC, errno.EDQUOT) else "disk_error"
    return Ending("aborted", reason, f"cannot write to the search folder: {failure.strerror}")


def hardware_ending(set_aside: Sequence[Place]) -> Ending:
    """Return the ending of a search that has trials to run, and nowhere to run them."""
    places = " and ".join(map(str, set_aside))
    fix = "repair or replace that hardware, or leave a GPU out of CUDA_VISIBLE_DEVICES, and resume"
    return Ending("aborted", "hardware", f"no room for a trial is left without {places}; {fix}")


def incident_ending(incident: Incident) -> Ending | None:
    """Return the ending if this is an incident that any other trial would have too."""
    if not incident.ends_search:
        return None
    match incident.ends_search:
        case "misread":
            message = f"trial {incident.trial}'s score would be wrong: {incident.message}"
        case "no_checkpoint":
            message = f"PBT needs a checkpoint, and trial {incident.trial} saves none to go on from"
        case "disk_full":
            message = f"the disk is full ({incident.message})"
        case _:  # The storage has failed, and the exception's own text says how. The name of its class is left out.
            _, _, message = incident.message.partition(": ")
    return Ending("aborted", incident.ends_search, message)


def natural_ending(experiment: Experiment, record: SearchRecord, spent_budget: str | None) -> Ending:
    """Return the ending of a search in which every trial has ended, and there is no new one to start.

    `spent_budget` is the key of the budget that pays for no further config, if there is one.
    """
    trials = record.trials_used
    statuses = {trial.status for trial in record.own_trials}
    if experiment.scheduler.type == "pbt" and "failed" in statuses and "completed" not in statuses:
        return Ending("aborted", "population_died", "every member of the population has failed before its end")
    if experiment.trials and trials >= experiment.trials:
        return Ending("finished", "trials", f"it has run its {count(trials, 'trial')}")
    if is_on_a_plateau(experiment, record):
        return Ending(
            "finished", "plateau", f"the last {count(_trials_since_a_gain(record), 'trial')} found nothing better"
        )
    if spent_budget == "trainings":
        budget = count(experiment.trainings or 0, "training")
        return Ending("finished", "trainings", f"it has spent its {budget}, on {count(trials, 'trial')}")
    if spent_budget == "time_budget":
        budget = format_duration(experiment.time_budget or 0)
        return Ending("finished", "time_budget", f"its {budget} leave no time for another training")
    return Ending("finished", "space", f"every config has been tried, in {count(trials, 'trial')}")


def is_on_a_plateau(experiment: Experiment, record: SearchRecord) -> bool:
    """Tell whether `plateau` new configs have ended since the best trial began."""
    return experiment.plateau is not None and _trials_since_a_gain(record) >= experiment.plateau


def _trials_since_a_gain(record: SearchRecord) -> int:
    """Count the ended new configs after the winner. A newer trial that might beat a confirmed winner is a gain too."""
    standing = record.standing
    leader = next(iter(standing.challengers), standing.winner)
    if leader is None:
        return 0
    return sum(trial.id > leader.id and trial.is_final and trial.parent is None for trial in record.trials.values())


def failure_cap_ending(experiment: Experiment, record: SearchRecord) -> Ending | None:
    """Return the ending if `max_failed_trials` is reached. Trials that diverged or ran out of memory do not count."""
    most = experiment.max_failed_trials
    if most is None:
        return None
    failed = sum(trial.is_failure_of_the_code for trial in record.own_trials)
    if failed < most:
        return None
    return Ending("aborted", "max_failed_trials", f"{count(failed, 'trial')} failed, and max_failed_trials is {most}")
