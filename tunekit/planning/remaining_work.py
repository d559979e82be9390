"""Find out whether resuming a search would do anything, so that a finished one need not start Ray."""

from typing import Any

from tunekit.experiment.experiment import Experiment
from tunekit.model.events import ConfirmationStarted, Event, SearchStarted
from tunekit.model.search_record import SearchRecord
from tunekit.store.folder import SearchFolder

_KEYS_THAT_BEAR_ON_THE_STANDING = ("epochs", "steps", "require", "constraints", "tradeoff", "repeats", "defaults")
_OTHER_LIMITS = ("space", "plateau", "trainings", "time_budget")


class _ScratchJournal:
    """Applies events to a record, and writes nothing."""

    def __init__(self, record: SearchRecord) -> None:
        self.record = record
        self.has_begun_a_confirmation = False

    def append(self, event: Event) -> None:
        """Apply a rehearsing coordinator's event to the record, and remember if it begins a confirmation."""
        event.time = self.record.updated
        self.record.apply(event)
        self.has_begun_a_confirmation |= isinstance(event, ConfirmationStarted)


def has_work(experiment: Experiment, described: dict[str, Any], record: SearchRecord, retry_failed: bool) -> bool:
    """Tell whether a resume would train or record anything. If not, the command ends without starting Ray.

    An edit that bears on the standing is work too, as it must be written to the journal.
    """
    if record.state != "finished" or record.code != described["source"]["snapshot"]:
        return True
    if any(record.experiment[key] != described[key] for key in _KEYS_THAT_BEAR_ON_THE_STANDING):
        return True
    return _would_a_coordinator_act(experiment, described, retry_failed)


def _would_a_coordinator_act(experiment: Experiment, described: dict[str, Any], retry_failed: bool) -> bool:
    """Let one rehearse the resume on a copy of the record."""
    from tunekit.scheduling.coordinator import Coordinator  # Its samplers are slow to import.

    journal = _ScratchJournal(SearchFolder(experiment.folder).read())
    reason_before = journal.record.reason
    journal.append(SearchStarted(described))
    coordinator = Coordinator(experiment, journal, retry_failed)
    if coordinator.next_trial() or coordinator.begin_next_phase() or journal.has_begun_a_confirmation:
        return True
    # A larger budget may only show that something else ends the search, which it must then give as its reason.
    return coordinator.ending.reason != reason_before and coordinator.ending.reason in _OTHER_LIMITS
