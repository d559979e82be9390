"""Keep what fits together of a damaged journal, and say what is lost. Serial numbers show lost and repeated lines."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from enum import Enum
from pathlib import Path

from tunekit.model.events import ConfirmationStarted, Event, SearchCreated, SearchStarted, TrialCreated, Warned
from tunekit.model.search_record import JOURNAL_FLAW, JOURNAL_LOSS

_MOST_LISTED = 8
_HEAD = SearchCreated, SearchStarted


class _Damage(Enum):
    """The kinds of damage. Each value is its text in the warning, with room for the lines or trials concerned."""

    UNREADABLE = "it cannot be read at line {}"
    GAP = "something is missing before line {}"
    LOST_TRIAL = "it has lost trial {}"
    SKIPPED = "it is blank or repeats itself at line {}"
    """This is the only kind by which nothing is lost."""
    NO_ID = "the search's id is lost, so MLflow will get new runs"
    NO_EXPERIMENT = "the experiment is lost, so no trial has a score until the search is run again"


class Repair:
    """Takes a journal's lines in order, and gives back events from which a search's record can be built."""

    def __init__(self, journal: Path, spare_head: Callable[[], list[Event | bytes]]) -> None:
        """Begin at the journal's start. `spare_head` reads the spare copy of its first two lines."""
        self.head: list[Event] = []
        """The search's creation and its first start."""
        self.last_damaged_line = 0
        self.serial = 0
        """The serial number of the latest event."""
        self.trials: set[int] = set()
        self.lost_trials: set[int] = set()
        self._journal = journal
        self._spare_head = spare_head
        self._times: dict[int, float] = {}
        """The time of each serial number's event, by which a repeated line is known."""
        self._found: defaultdict[_Damage, list[int]] = defaultdict(list)
        """The damage that no warning has named yet, with the lines or trials concerned."""

    def mend(self, events: list[Event | bytes], first_line: int, folders: Iterable[int]) -> list[Event]:
        """Return those of the events that fit together, followed by a warning if there was any damage.

        `events` has the bytes of each line that cannot be read. `folders` are the trials that have files.
        """
        mended: list[Event] = []
        for line, event in enumerate(events, first_line):
            if isinstance(event, bytes):
                self._note(_Damage.UNREADABLE if event.strip() else _Damage.SKIPPED, line)
                continue
            if event.serial > self.serial + 1:
                self._note(_Damage.GAP, line)
            elif self._times.get(event.serial) == event.time:
                self._note(_Damage.SKIPPED, line)
                continue
            self.serial = event.serial
            self._times[event.serial] = event.time
            if len(self.head) < len(_HEAD):
                mended += self._complete_the_head(event, events)
            is_of_a_known_trial = getattr(event, "trial", None) in self.trials
            if is_of_a_known_trial or self._admit(event):
                mended.append(event)
        mended += self._complete_the_head(None, events)
        self._lose_unknown_trials(folders)
        if self._found:
            self.last_damaged_line = self.last_damaged_line or first_line + len(events) - 1
            mended.append(self._take_warning())
        return mended

    def _note(self, damage: _Damage, line: int) -> None:
        self._found[damage].append(line)
        self.last_damaged_line = line

    @property
    def _has_found_a_loss(self) -> bool:
        return any(damage is not _Damage.SKIPPED for damage in self._found)

    def _complete_the_head(self, event: Event | None, events: list[Event | bytes]) -> list[Event]:
        """Add the event to `head` if it belongs there, and return stand-ins for the head's lines that are lost.

        `event` is the one that comes next, or `None` at the end of `events`. No other event can be understood without
        the search's creation and its experiment.
        """
        time = event.time if event else 0.0
        stand_ins = []
        for kind in _HEAD[len(self.head) :]:
            if isinstance(event, kind):
                self.head.append(event)
                break
            if not self._has_found_a_loss:
                break
            stand_in = self._stand_in(kind, events, time)
            self.head.append(stand_in)
            stand_ins.append(stand_in)
        return stand_ins

    def _stand_in(self, kind: type[Event], events: list[Event | bytes], time: float) -> Event:
        """Return an event to replace a lost line of the head: its spare copy, a later one of its kind, or a dummy."""
        for other in [*self._spare_head(), *events]:
            if isinstance(other, kind):
                return replace(other, time=time)
        if kind is SearchCreated:
            self._found[_Damage.NO_ID] = []
            # The id is made from the time, so that every reader arrives at the same one.
            return SearchCreated(0, hashlib.sha256(repr(time).encode()).hexdigest()[:32], time=time)
        self._found[_Damage.NO_EXPERIMENT] = []
        unknown = {"metric": None, "mode": "min", "epochs": 1, "mlflow": None, "is_lost": True}
        return SearchStarted(unknown | {"name": self._journal.parent.name}, time=time)

    def _admit(self, event: Event) -> bool:
        """Tell whether to keep an event that is not of a known trial, and note which trial it creates or shows lost.

        A trial is lost if the line that created it is, or if its parent is. A confirmation loses such finalists.
        """
        if isinstance(event, ConfirmationStarted):
            event.finalists = [trial for trial in event.finalists if trial in self.trials]
            return bool(event.finalists)
        if isinstance(event, TrialCreated) and (event.parent is None or event.parent in self.trials):
            self.trials.add(event.trial)
            return True
        trial = getattr(event, "trial", None)
        if trial is None:
            return True  # It is about the search as a whole.
        self._lose_unknown_trials([trial])
        return False

    def _lose_unknown_trials(self, trials: Iterable[int]) -> None:
        """Count as lost, once, each of these trials whose creation is not among the events that were kept."""
        for trial in trials:
            if trial not in self.trials and trial not in self.lost_trials:
                self.lost_trials.add(trial)
                self._found[_Damage.LOST_TRIAL].append(trial)

    def _take_warning(self) -> Warned:
        """Return one warning about all the damage that has been found since the last."""
        is_a_loss = self._has_found_a_loss
        texts = "; ".join(damage.value.format(_listed(numbers)) for damage, numbers in self._found.items())
        self._found.clear()
        name = self._journal.name
        time = self._times.get(self.serial, 0.0)
        if not is_a_loss:
            return Warned(None, JOURNAL_FLAW, f"{name} is damaged, but nothing is lost: {texts}", time=time)
        message = f"{name} is damaged: {texts}. Results count only what is whole, so the best trial may be another"
        return Warned(None, JOURNAL_LOSS, message, time=time)


def _listed(numbers: list[int]) -> str:
    """Join the first few numbers, so that the warning stays short however much is damaged."""
    text = ", ".join(map(str, numbers[:_MOST_LISTED]))
    if len(numbers) > _MOST_LISTED:
        text += " and more"
    return text
