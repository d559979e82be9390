"""Save and restore where a Lightning Trainer is in its training data.

Lightning itself restores only a loader that has a `state_dict`. For any other, a checkpoint in mid-epoch notes the
place of the pass, and one at an epoch's end notes the random state from which the next pass is shuffled.
"""

import math
from typing import TYPE_CHECKING, Any

from tunekit.training.state.loaders import Allow, Pass, order_state, set_order_state
from tunekit.training.state.randomness import random_state, set_random_state

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_NOMINAL_BATCHES_OF_A_STREAM = 1000


def is_mid_epoch(trainer: "Trainer") -> bool:
    progress = trainer.fit_loop.epoch_progress.total
    return bool(progress.started > progress.processed)


def part_of_epoch(trainer: "Trainer") -> float:
    """Return the share of this epoch's batches that is done, which places a report that comes in mid-epoch."""
    done, total = trainer.fit_loop.epoch_loop.batch_progress.current.ready, trainer.num_training_batches
    if total < math.inf:
        return float(done / total)
    # A stream's length is unknown. This rises towards 1, and is the same in all trials after as many batches.
    return float(done / (done + _NOMINAL_BATCHES_OF_A_STREAM))


def can_be_restored(trainer: "Trainer") -> bool:
    """Tell whether the place in every training loader is known, either to tunekit or to the loader itself."""
    return all(isinstance(batches, Pass) or _is_stateful(loader) for loader, batches in _iterators(trainer))


def notes_for_a_restart(trainer: "Trainer") -> list[Any]:
    """Return, for each training loader, the place of its pass, or at an epoch's end the state that will shuffle it."""
    if is_mid_epoch(trainer):
        return [batches.place() if isinstance(batches, Pass) else None for _, batches in _iterators(trainer)]
    return [order_state(loader) for loader in trainer.fit_loop._combined_loader.flattened]


def resume_in_mid_epoch(
    trainer: "Trainer", fetcher: Any, places: list[Any], loader_states: list[Any], allow: Allow
) -> None:
    """Begin each loader's pass anew, and bring it to its saved place. The global random state is left as it is.

    `places` come from `notes_for_a_restart`, and `loader_states` from the loaders that have a `state_dict`.
    """
    loaders = trainer.fit_loop._combined_loader
    now = random_state()
    loaders._load_state_dicts(loader_states)
    iter(fetcher)
    # Of a stream, Lightning fetches one batch ahead. The saved place counts that one, so it is fetched again.
    fetched_ahead = getattr(fetcher, "batches", [])
    for (loader, batches), place in zip(_iterators(trainer), places, strict=False):
        if not _is_stateful(loader):
            batches.go_to(place | {"taken": max(place["taken"] - len(fetched_ahead), 0)}, allow)
    if fetched_ahead and not loader_states:
        fetched_ahead[0] = next(loaders)
    set_random_state(now)


def resume_at_a_new_epoch(trainer: "Trainer", fetcher: Any, order_states: list[Any], loader_states: list[Any]) -> None:
    """Begin the next pass over each loader, shuffled as it would have been without the restart.

    `order_states` come from `notes_for_a_restart`, and `loader_states` from the loaders that have a `state_dict`.
    """
    loaders = trainer.fit_loop._combined_loader
    now = random_state()
    loaders._load_state_dicts(loader_states)
    iter(fetcher)  # This leaves a stateful loader, which was restored to the end of a pass, ready for the next.
    for loader, state in zip(loaders.flattened, order_states, strict=False):
        set_order_state(loader, state)
    set_random_state(now)
    iter(fetcher)


def _iterators(trainer: "Trainer") -> list[tuple[Any, Any]]:
    """Return each training loader with its current iterator."""
    loaders = trainer.fit_loop._combined_loader
    return list(zip(loaders.flattened, loaders._iterator.iterators, strict=True))


def _is_stateful(loader: object) -> bool:
    return hasattr(loader, "state_dict")
