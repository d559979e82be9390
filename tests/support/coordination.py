"""A coordinator on a journal in memory."""

import copy
import math
import random

from support.serial import experiment
from tunekit.model.events import AttemptStarted, CheckpointSaved, Incident, Reported, SearchStarted, TrialEnded
from tunekit.model.search_record import SearchRecord
from tunekit.scheduling.coordinator import Coordinator

_MOVES_OF_AN_EPOCH = 2
"""Each move takes a second, so this is how long an epoch of a serial search takes."""


class MemoryJournal:
    def __init__(self, events=()):
        self.events, self.record = [], SearchRecord()
        for event in events:
            self.append(copy.copy(event))

    def append(self, event):
        event.time = len(self.events) / 1e6
        self.events.append(event)
        self.record.apply(event)


def experiment_of(space=None, **settings):
    return experiment(space or {"x": {"uniform": [0, 1]}}, **{"sampler": "random"} | settings)


def resume(search, journal, retry_failed=False, only_confirms=None):
    journal.append(SearchStarted(search.describe()))
    return Coordinator(search, journal, retry_failed, only_confirms)


def falling(trial, epoch):
    return {"loss": trial.config["x"] + 1 / epoch}


def simulate(search, journal, seed=0, slots=1, faults=0, retry_failed=False, curve=falling, extendable=None, **how):
    """Plays the supervisors, whose moves are interleaved at random, until the search is over."""
    coordinator, chance = resume(search, journal, retry_failed, **how), random.Random(seed)
    running, seconds = {}, 0.0
    while running or coordinator.has_work or coordinator.begin_next_phase():
        coordinator.advance(seconds := seconds + 1)
        if len(running) < slots and (trial := coordinator.next_trial()):
            assert trial.id not in running
            assert not trial.is_final
            running[trial.id] = _supervise(coordinator, journal, trial, chance, faults, curve, extendable)
        elif running and not next(running[number := chance.choice(list(running))], False):
            del running[number]
    return coordinator


def _supervise(coordinator, journal, trial, chance, faults, curve, extendable):
    """Yields True wherever another supervisor could come in between. Unless `extendable` is `None`, it saves."""
    decision = coordinator.decide(trial)
    journal.append(AttemptStarted(trial.id, trial.attempts + 1))
    if extendable is not None and trial.position > max((each.position for each in trial.checkpoints), default=0):
        journal.append(CheckpointSaved(trial.id, trial.position, f"{trial.id}/again", 1, 0, True, True, extendable))
    while decision == "go" and trial.position < trial.length and not coordinator.early_ending:
        yield True
        metrics = curve(trial, epoch := trial.position + 1)
        if chance.random() < faults / 2 or math.isnan(metrics["loss"]):
            journal.append(Incident(trial.id, trial.attempts, "diverged", epoch, "epoch", "loss is nan"))
            journal.append(TrialEnded(trial.id, "failed", "diverged"))
            return coordinator.returned(trial)
        journal.append(Reported(trial.id, trial.attempts, epoch, metrics, seconds=_MOVES_OF_AN_EPOCH))
        if extendable is not None:
            journal.append(CheckpointSaved(trial.id, epoch, f"{trial.id}/{epoch}", 1, 0, True, True, extendable))
        yield True
        if chance.random() < faults:
            return coordinator.lost(trial, "node_lost", "its supervisor died")
        decision = coordinator.decide(trial)
    yield True
    status = {"go": "interrupted", "stop": "pruned", "pause": "paused"}[decision]
    journal.append(TrialEnded(trial.id, "completed" if trial.position == trial.length else status))
    return coordinator.returned(trial)
