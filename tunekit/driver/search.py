"""Run one start or resume of a search. Whatever can refuse it does so before the journal is opened."""

import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tunekit.driver.backend import Backend
from tunekit.driver.capacity import Capacity
from tunekit.driver.loop import SearchLoop
from tunekit.driver.messages import StartSearch
from tunekit.driver.storage_mark import marked
from tunekit.experiment.experiment import Experiment
from tunekit.model.events import Warned
from tunekit.planning import build
from tunekit.scheduling.coordinator import Coordinator
from tunekit.scheduling.endings import Ending
from tunekit.store.recorder import Recorder
from tunekit.store.remote import Place, place
from tunekit.store.storage import home_in_storage

MakeBackend = Callable[[Experiment, list[Any], Place | None], Backend]
"""It gets the experiment, the user's Tune callbacks, and a file in `storage` that every node must be able to see."""


def run_search(order: StartSearch, make_backend: MakeBackend, check_in: Callable[[], Ending | None]) -> None:
    """Put a search's parts together in the driver, and run it to its end.

    The storage, the nodes and the resources are tried first, so that a refused search leaves nothing in the journal.
    """
    sys.path[:0] = [path for path in order.plan.code.sys_path if path not in sys.path]
    experiment, callbacks = pickle.loads(order.pickled)
    with marked(storage_of(order) if experiment.checkpoints else None) as mark:
        backend = make_backend(experiment, callbacks, mark)
        capacity = _capacity(order, experiment, backend)
        folder = order.plan.placement.folder
        recorder = Recorder.start_search(folder, experiment.checkpoints, order.described, build.versions())
        for warning in order.warnings:
            recorder.append(Warned(None, warning, warning))
        if (experiment.concurrency or 0) > capacity.trials and not order.plan.placement.takes_workers:
            message = f"concurrency is {experiment.concurrency}, but the resources allow {capacity.trials}"
            recorder.append(Warned(None, "concurrency", f"{message}; lower resources.cpu to run more"))
        room = sys.maxsize if backend.has_other_nodes else capacity.fit  # A cluster's nodes each say what they hold.
        plan = order.plan.with_placement(room=room, storage=home_in_storage(recorder.record))
        coordinator = Coordinator(experiment, recorder, order.retry_failed, order.only_confirms)
        SearchLoop(coordinator, recorder, plan, backend, capacity, check_in).run()


def storage_of(order: StartSearch) -> Place | None:
    return place(order.described["storage"], Path()) if order.described["storage"] else None


def _capacity(order: StartSearch, experiment: Experiment, backend: Backend) -> Capacity:
    """Return how many trials can run at once. Refuse a trial that no node can hold, unless more nodes may come."""
    placement = order.plan.placement
    capacity = Capacity(order.bundles, placement, backend.nodes, experiment.concurrency)
    if placement.takes_workers:
        return capacity
    capacity.queues_for_nodes = backend.has_other_nodes and bool(experiment.ray.wait)
    if not capacity.queues_for_nodes:
        capacity.refuse_what_never_fits()
    return capacity
