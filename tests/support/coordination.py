"""A coordinator on a journal in memory."""

import copy

from support.serial import experiment
from tunekit.scheduling.coordinator import Coordinator
from tunekit.spec.events import SearchStarted
from tunekit.store.records import SearchRecord


class MemoryJournal:
    def __init__(self, events=()):
        self.events, self.record = [], SearchRecord()
        for event in events:
            self.append(copy.copy(event))

    def append(self, event):
        self.events.append(event)
        self.record.apply(event)


def experiment_of(space=None, **settings):
    return experiment(space or {"x": {"uniform": [0, 1]}}, **{"sampler": "random"} | settings)


def resume(search, journal, retry_failed=False):
    journal.append(SearchStarted(search.describe()))
    return Coordinator(search, journal, retry_failed)
