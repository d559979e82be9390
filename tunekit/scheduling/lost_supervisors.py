"""Record that a trial has lost its supervisor. That is not its fault, unless it keeps happening at one place."""

from collections import defaultdict

from tunekit.experiment.experiment import Experiment
from tunekit.model.events import Cause, Incident, Position, TrialEnded
from tunekit.model.search_record import Journal
from tunekit.model.trial_record import TrialRecord
from tunekit.scheduling.endings import Ending, incident_ending
from tunekit.watchdog.diagnoses import diagnose

_MOST_LOSSES_AT_ONE_POSITION = 3
_WEIGHT_OF_A_ROUTINE_LOSS = 0.02


class LostSupervisors:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._losses: defaultdict[tuple[int, Position], float] = defaultdict(float)
        """How often each trial has lost its supervisor at each position."""

    def record(
        self, experiment: Experiment, trial: TrialRecord, cause: Cause, message: str, stack: str
    ) -> Ending | None:
        # Workers come and go. One that leaves in good order, or before the attempt began, says little about the trial.
        # Tune may even hand the trial to the idle supervisors of several workers that have left, one after another.
        was_training = trial.status == "running" and not trial.incident_of_the_last_attempt
        is_routine = experiment.ray.workers and cause == "node_lost" and not was_training
        place = trial.id, trial.position
        self._losses[place] += _WEIGHT_OF_A_ROUTINE_LOSS if is_routine else 1
        gives_up = cause == "unschedulable" or self._losses[place] >= _MOST_LOSSES_AT_ONE_POSITION
        if gives_up:
            outcome = "failed"
        elif trial.restart_points:
            outcome = f"requeued from {experiment.axis.name(trial.restart_points[-1].position)}, which uses up no retry"
        else:
            outcome = "requeued to start over, which uses up no retry"
        return record_loss(self._journal, trial, cause, message, gives_up, outcome, stack)


def record_loss(
    journal: Journal, trial: TrialRecord, cause: Cause, message: str, gives_up: bool, outcome: str, stack: str = ""
) -> Ending | None:
    """Write the incident. Return an ending if any other supervisor would fail too, as on a full disk."""
    incident = Incident(
        trial=trial.id,
        attempt=trial.attempts,
        cause=cause,
        epoch=trial.epochs + 1,
        phase="epoch" if trial.epochs else "startup",
        message=message,
        action="fail" if gives_up else "restart",
        outcome=outcome,
        stack=stack,
        signature=cause,
        position=trial.position,
        unit=trial.unit,
    )
    known = diagnose("exception", message)
    if known and known.action == "stop_search":
        incident.action, incident.outcome = "stop_search", "stopping the search"
        incident.fix, incident.ends_search = known.fix, known.ends_search
    journal.append(incident)
    if incident.action == "fail":
        journal.append(TrialEnded(trial.id, "failed", cause))
    return incident_ending(incident)
