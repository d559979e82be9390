"""Keep what fits together of a damaged journal, and say what is lost. Serial numbers show lost and repeated lines."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from tunekit.model.events import ConfirmationStarted, Event, SearchCreated, SearchStarted, TrialCreated, Warned
from tunekit.model.search_record import JOURNAL_FLAW, JOURNAL_LOSS

_MOST_LISTED = 8
_HEAD = SearchCreated, SearchStarted
_UNREADABLE, _GAP, _ORPHAN = (
    "it cannot be read at line {}",
    "something is missing before line {}",
    "it has lost trial {}",
)
_SKIPPED = "it is blank or repeats itself at line {}"
_NO_ID = "the search's id is lost, so MLflow will get new runs"
_NO_EXPERIMENT = "the experiment is lost, so no trial has a score until the search is run again"


class Repair:
    """Is given a journal's lines in order. `spare_head` reads the copy of its first two."""

    def __init__(self, journal: Path, spare_head: Callable[[], list[Event | bytes]]) -> None:
        self.head: list[Event] = []
        """The search's creation and its first start."""
        self.last_damaged_line = self.serial = 0
        self.trials: set[int] = set()
        self.lost_trials: set[int] = set()
        self._journal, self._spare_head = journal, spare_head
        self._times: dict[int, float] = {}
        self._found: defaultdict[str, list[int]] = defaultdict(list)

    def mend(self, events: list[Event | bytes], first_line: int, folders: Iterable[int]) -> list[Event]:
        """`events` has the bytes of a line that cannot be read. `folders` are the trials that have files."""
        mended: list[Event] = []
        for line, event in enumerate(events, first_line):
            if isinstance(event, bytes):
                self._note(_UNREADABLE if event.strip() else _SKIPPED, line)
                continue
            if event.serial > self.serial + 1:
                self._note(_GAP, line)
            elif self._times.get(event.serial) == event.time:
                self._note(_SKIPPED, line)
                continue
            self.serial, self._times[event.serial] = event.serial, event.time
            if len(self.head) < 2:
                mended += self._stand_ins(event, events)
            if getattr(event, "trial", None) in self.trials or self._fits(event):
                mended.append(event)
        mended += self._stand_ins(None, events)
        for trial in folders:
            if trial not in self.trials:
                self._lose(trial)
        if self._found:
            self.last_damaged_line = self.last_damaged_line or first_line + len(events) - 1
            mended.append(self._warning())
        return mended

    def _note(self, flaw: str, line: int) -> None:
        self._found[flaw].append(line)
        self.last_damaged_line = line

    def _stand_ins(self, event: Event | None, events: list[Event | bytes]) -> Iterator[Event]:
        """For those of the first two lines that are lost before this event."""
        time = event.time if event else 0.0
        for kind in _HEAD[len(self.head) :]:
            if isinstance(event, kind):
                self.head.append(event)
            if isinstance(event, kind) or not self._found.keys() - {_SKIPPED}:
                return
            if known := next((other for other in [*self._spare_head(), *events] if isinstance(other, kind)), None):
                self.head.append(replace(known, time=time))
            elif kind is SearchCreated:
                self._found[_NO_ID] = []
                self.head.append(SearchCreated(0, hashlib.sha256(repr(time).encode()).hexdigest()[:32], time=time))
            else:
                self._found[_NO_EXPERIMENT] = []
                unknown = {"metric": None, "mode": "min", "epochs": 1, "mlflow": None, "is_lost": True}
                self.head.append(SearchStarted(unknown | {"name": self._journal.parent.name}, time=time))
            yield self.head[-1]

    def _fits(self, event: Event) -> bool:
        if isinstance(event, ConfirmationStarted):
            event.finalists = [trial for trial in event.finalists if trial in self.trials]
            return bool(event.finalists)
        if isinstance(event, TrialCreated) and (event.parent is None or event.parent in self.trials):
            self.trials.add(event.trial)
        elif (trial := getattr(event, "trial", None)) is not None:
            self._lose(trial)
            return False
        return True

    def _lose(self, trial: int) -> None:
        if trial not in self.lost_trials:
            self.lost_trials.add(trial)
            self._found[_ORPHAN].append(trial)

    def _warning(self) -> Warned:
        found, self._found = self._found, defaultdict(list)
        texts = "; ".join(text.format(_listed(numbers)) for text, numbers in found.items())
        name, time = self._journal.name, self._times.get(self.serial, 0.0)
        if found.keys() == {_SKIPPED}:
            return Warned(None, JOURNAL_FLAW, f"{name} is damaged, but nothing is lost: {texts}", time=time)
        message = f"{name} is damaged: {texts}. Results count only what is whole, so the best trial may be another"
        return Warned(None, JOURNAL_LOSS, message, time=time)


def _listed(numbers: list[int]) -> str:
    return ", ".join(map(str, numbers[:_MOST_LISTED])) + (" and more" if len(numbers) > _MOST_LISTED else "")
