"""Run a whole search on the real coordinator, one trial at a time, over a table in place of training code."""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tunekit.experiment.validation import build_experiment
from tunekit.model.events import AttemptStarted, Decision, Incident, Reported, SearchStarted, TrialEnded
from tunekit.model.search_record import SearchRecord
from tunekit.scheduling.coordinator import Coordinator


class Journal:
    def __init__(self):
        self.record = SearchRecord()
        self.append = self.record.apply


class Replayed(NamedTuple):
    journal: Journal
    nearest: "NearestRows"
    rows: dict[int, int]
    """The table's row for each config, by the trial that first had it."""

    @property
    def record(self):
        return self.journal.record

    @property
    def winning_row(self):
        return self.rows[self.record.best.lineage]


class NearestRows:
    """Gives each config the nearest row that is unused, while there is one."""

    def __init__(self, points):
        self._points = points
        self._penalties = np.zeros(len(points))

    def take(self, point):
        row = int((((self._points - point) ** 2).sum(axis=1) + self._penalties).argmin())
        self._penalties[row] += self._points.shape[1]
        return row


def search(table, seed, curve_of, earlier=None, **settings):
    """Return the search with these settings. `curve_of(row, trial)` gives the losses of one training.

    With `earlier`, that search is resumed, and so extended.
    """
    space = {f"x{column}": {"uniform": [0, 1]} for column in range(table.points.shape[1])}
    written = {"name": "replay", "trainable": "replay:train", "metric": "loss", "mode": "min", "seed": seed}
    experiment = build_experiment(written | {"epochs": table.epochs, "space": space} | settings, Path())
    journal, nearest, rows = earlier or Replayed(Journal(), NearestRows(table.points), {})
    journal.append(SearchStarted(experiment.describe()))
    coordinator = Coordinator(experiment, journal)
    while True:
        trial = coordinator.next_trial()
        if trial is None and coordinator.begin_next_phase():
            continue
        if trial is None:
            return Replayed(journal, nearest, rows)
        if trial.parent is None:
            rows[trial.id] = nearest.take([trial.config[name] for name in space])
        journal.append(AttemptStarted(trial.id, 1))
        journal.append(_train(trial, curve_of(rows[trial.lineage], trial), journal, coordinator))
        coordinator.returned(trial)


def _train(trial, curve, journal, coordinator):
    """Report a trial's losses until it is pruned or diverges, and return the event that ends it."""
    for epoch, loss in enumerate(curve, 1):
        journal.append(Reported(trial.id, 1, epoch, {"loss": loss}, seconds=1))
        if math.isnan(loss):
            journal.append(Incident(trial.id, 1, "diverged", epoch, "epoch", ""))
            return TrialEnded(trial.id, "failed", "diverged")
        if coordinator.decide(trial) is Decision.PRUNE and epoch < len(curve):
            return TrialEnded(trial.id, "pruned")
    return TrialEnded(trial.id, "completed")
