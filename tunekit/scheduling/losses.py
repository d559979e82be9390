"""Record that a trial has lost its supervisor, in a search or in a user's own Tuner."""

from tunekit.scheduling.endings import Ending, storage_ending
from tunekit.spec.events import Cause, Incident, TrialEnded
from tunekit.store.records import Journal
from tunekit.store.trial_record import TrialRecord
from tunekit.watchdog.diagnoses import diagnose


def record_loss(
    journal: Journal, trial: TrialRecord, cause: Cause, message: str, gives_up: bool, outcome: str, stack: str = ""
) -> Ending | None:
    """Returns an ending if the supervisor failed for a full disk, as any other would."""
    incident = Incident(trial.id, trial.attempts, cause, trial.epochs + 1, "epoch", message, stack=stack)
    incident.position, incident.unit = trial.position, trial.unit
    incident.phase, incident.signature = "epoch" if trial.epochs else "startup", cause
    incident.action, incident.outcome = "fail" if gives_up else "restart", outcome
    if (known := diagnose("exception", message)) and known.action == "stop_search":
        incident.action, incident.outcome = "stop_search", "stopping the search"
        incident.fix, incident.ends_search = known.fix, known.ends_search
    journal.append(incident)
    if incident.action == "fail":
        journal.append(TrialEnded(trial.id, "failed", cause))
    return storage_ending(incident)
