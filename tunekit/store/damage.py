"""Turn what is left of a damaged journal into events that fit together, and say what is lost.

Each line has a serial number, so any lost or repeated line shows. Format 1 has none, and in its
lines a loss shows only where other lines contradict it.
"""

import hashlib
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from tunekit.spec import events
from tunekit.spec.events import Event, SearchCreated, SearchStarted, TrialCreated, TrialEnded, Warned
from tunekit.spec.objective import Objective
from tunekit.spec.units import count
from tunekit.store.records import JOURNAL_FLAW, JOURNAL_LOSS
from tunekit.store.retention import CAUSES_THAT_START_OVER

_MOST_LISTED = 8
_HARMFUL_TWICE = {SearchCreated, events.Incident, events.CheckpointSaved, events.TrialReopened, events.Reported}
# These take a short cut, so that a healthy journal is read quickly.
_COMMONEST = {events.Reported, events.CheckpointSaved, events.CheckpointRemoved, events.Measured}


def unknown_experiment(name: str) -> dict[str, Any]:
    """Without a metric, no trial has a score."""
    return {"name": name, "metric": None, "mode": "min", "epochs": 1, "mlflow": None, "is_lost": True}


class Repair:
    """Is given a journal's lines in order. `spare_head` reads the copy of its first two."""

    def __init__(self, journal: Path, spare_head: Callable[[], list[Event]]) -> None:
        self.head: list[Event] = []
        """The search's creation and its first start."""
        self.last_damaged_line = 0
        self._journal = journal
        self._spare_head = spare_head
        self._serial = 0
        self._serials: set[int] = set()
        self._previous: Event | None = None
        self._started: SearchStarted | None = None
        self._trials: set[int] = set()
        self._lost_trials: set[int] = set()
        self._ended: dict[int, TrialEnded] = {}
        self._epochs: dict[int, int] = {}
        self._failing: set[int] = set()
        self._begin_findings()

    @property
    def next_serial(self) -> int:
        return max(self._serial, max(self._serials, default=0)) + 1

    @property
    def next_trial(self) -> int:
        return max(self._trials | self._lost_trials, default=-1) + 1

    def _begin_findings(self) -> None:
        self._lines: defaultdict[str, list[int]] = defaultdict(list)
        self._losses: list[str] = []
        self._orphans: dict[int, list[dict[str, float]]] = {}
        """The reports of trials whose `trial_created` line is lost."""

    def note(self, flaw: str, line: int) -> None:
        self._lines[flaw].append(line)
        self.last_damaged_line = line

    def mend(self, found: list[tuple[int, Event]], folders: Iterable[int], lines: int) -> list[Event]:
        """`found` has each event's line, of `lines` so far. `folders` are the trials that have files."""
        mended: list[Event] = []
        if len(self.head) < 2 and (found or "unreadable" in self._lines):
            mended += self._missing_head([event for _, event in found])
        trials, serials = self._trials, self._serials
        for line, event in found:
            serial, kind, trial = event.serial, type(event), getattr(event, "trial", None)
            if kind in _COMMONEST and serial == self._serial + 1 and serial not in serials and trial in trials:
                serials.add(serial)
                self._serial, self._previous = serial, event
                mended.append(event)
                continue
            if serial in serials or (not serial and kind in _HARMFUL_TWICE and event == self._previous):
                self.note("repeated", line)
                continue
            if serial:
                serials.add(serial)
                if serial > self._serial + 1:
                    self.note("gap", line)
            self._serial, self._previous = serial or self._serial + 1, event
            mended += self._fitted(line, event, trial)
        for orphan in set(folders) - trials:
            self._lose(orphan)
        if warning := self._warning():
            self.last_damaged_line = self.last_damaged_line or lines
            mended.append(warning)
            self._begin_findings()
        return mended

    def _missing_head(self, found: list[Event]) -> Iterator[Event]:
        expected = (SearchCreated, SearchStarted)[len(self.head) :]
        kinds = tuple(map(type, found[: len(expected)]))
        is_unbroken = all(event.serial == serial for serial, event in enumerate(found[:2], self._serial + 1))
        if kinds == expected or ((is_unbroken or kinds == expected[:1]) and "unreadable" not in self._lines):
            return
        known = [*self.head, *found[:2], *self._spare_head(), *found]
        time = found[0].time if found else 0.0
        created = next((event for event in known if isinstance(event, SearchCreated)), None)
        started = next((event for event in known if isinstance(event, SearchStarted)), None)
        if created is None:
            self._losses.append("the search's id is lost, so MLflow will get new runs")
            uid = hashlib.sha256(repr(time).encode()).hexdigest()[:32]
            created = SearchCreated(1, uid, time=time)
        if started is None:
            self._losses.append("the experiment is lost, so no trial has a score until the search is run again")
            started = SearchStarted(unknown_experiment(self._journal.parent.name), time=time)
        elif not any(started is event for event in found[:3]):
            started = _substitute(started, time)
        if not self._losses and not set(expected) <= set(map(type, found[:3])):
            self._losses.append("a copy stands in for its first lines")
        for event in (created, started)[len(self.head) :]:
            self.head.append(event)
            yield event
        self._started = started

    def _fitted(self, line: int, event: Event, trial: int | None) -> Iterator[Event]:
        if isinstance(event, SearchCreated | SearchStarted):
            if any(event is known for known in self.head):
                return
            self.head += [event] * (len(self.head) < 2 and type(event) not in map(type, self.head))
            self._started = event if isinstance(event, SearchStarted) else self._started
        elif isinstance(event, TrialCreated):
            if event.trial in self._trials:
                self.note("repeated", line)
                return
            self._trials.add(event.trial)
        elif trial is not None and trial not in self._trials:
            self._lose(trial)
            if isinstance(event, events.Reported):
                self._orphans.setdefault(trial, []).append(event.metrics)
            return
        elif isinstance(event, TrialEnded):
            self._ended[event.trial] = event
        elif isinstance(event, events.TrialReopened):
            self._ended.pop(event.trial, None)
        elif isinstance(event, events.AttemptStarted):
            ended = self._ended.pop(event.trial, None)
            if ended and ended.status == "failed" and not self._is_of_a_tuner:
                self._losses.append(f"the line that reopened trial {trial} is lost")
                yield events.TrialReopened(event.trial, ended.cause in CAUSES_THAT_START_OVER, time=event.time)
        if not event.serial and not self._is_of_a_tuner:
            self._check_unnumbered(event)
        yield event

    @property
    def _is_of_a_tuner(self) -> bool:
        """Tune may run a failed trial again, or begin one at another's epoch."""
        return not self._started or "space" not in self._started.experiment

    def _check_unnumbered(self, event: Event) -> None:
        match event:
            case events.Reported() | events.CheckpointSaved():
                last = self._epochs.get(event.trial, 0)
                if event.epoch > last + isinstance(event, events.Reported):
                    self._losses.append(f"trial {event.trial}'s report of epoch {last + 1} is lost")
                self._epochs[event.trial] = max(last, event.epoch)
            case events.Incident(action="fail"):
                self._failing.add(event.trial)
            case TrialEnded() | events.AttemptStarted():
                self._failing.discard(event.trial)
            case events.SearchEnded(state="finished"):
                self._losses += [f"the line that says that trial {trial} failed is lost" for trial in self._failing]
                self._failing.clear()

    def _lose(self, trial: int) -> None:
        if trial not in self._lost_trials:
            self._lost_trials.add(trial)
            self._orphans[trial] = []

    def _warning(self) -> Warned | None:
        lines = self._lines
        losses = [
            *([f"{_listed('line', lines['unreadable'])} cannot be read"] if "unreadable" in lines else []),
            *([f"something is missing before {_listed('line', lines['gap'])}"] if "gap" in lines else []),
            *self._losses[:_MOST_LISTED],
            *self._orphan_texts(),
        ]
        flaws = [f"{flaw} {_listed('line', lines[flaw])}" for flaw in ("blank", "repeated") if flaw in lines]
        time = self._previous.time if self._previous else 0.0
        if losses:
            message = f"{self._journal.name} is damaged: {'; '.join(losses)}. Results count only what is whole"
            return Warned(None, JOURNAL_LOSS, f"{message}, so the best trial may be another", time=time)
        message = f"{self._journal.name} is damaged, but nothing is lost: skipped {' and '.join(flaws)}"
        return Warned(None, JOURNAL_FLAW, message, time=time) if flaws else None

    def _orphan_texts(self) -> Iterator[str]:
        if not self._orphans:
            return
        yield f"the config of {_listed('trial', sorted(self._orphans))} is lost, which leaves it out"
        experiment = self._started.experiment if self._started else unknown_experiment("")
        objective = Objective(experiment["metric"], experiment["mode"])
        scores = [
            (objective.loss(score), trial, score)
            for trial, reports in self._orphans.items()
            for metrics in reports
            if (score := objective.score(metrics)) is not None
        ]
        if scores:
            _, trial, score = min(scores)
            yield f"trial {trial} had reached {objective.metric} {score:.4g}"


def trial_folders(search_folder: Path) -> list[int]:
    try:
        return [int(name) for name in os.listdir(search_folder / "trials") if name.isdecimal()]
    except (FileNotFoundError, NotADirectoryError):
        return []


def _substitute(other: SearchStarted, time: float) -> SearchStarted:
    """Another start of the search has the same objective, but may have run other code."""
    source = {key: value for key, value in other.experiment.get("source", {}).items() if key != "snapshot"}
    return SearchStarted(other.experiment | ({"source": source} if source else {}), other.versions, time=time)


def _listed(noun: str, numbers: list[int]) -> str:
    more = f" and {count(len(numbers) - _MOST_LISTED, 'other')}" if len(numbers) > _MOST_LISTED else ""
    return f"{noun}{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers[:_MOST_LISTED]))}{more}"
