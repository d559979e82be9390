"""Save and restore the order in which `fit` reads its data, at the end of an epoch.

Keras seeds each shuffle with a count of the passes, which starts anew in each `fit` whatever its first epoch is. So a
checkpoint notes that count, and the generators of a `DataLoader`. Other data hides its place, and cannot be resumed.
"""

import sys
from types import FrameType
from typing import Any

from tunekit.training.keras_private import loader_of
from tunekit.training.state.fingerprints import leaves_of, quick_fingerprint
from tunekit.training.state.loaders import order_state, set_order_state
from tunekit.training.state.randomness import random_state
from tunekit.training.torch_private import is_plain_loader

_OTHER_DATA = "give it arrays, a DataLoader without persistent workers, or a PyDataset that does not change itself"


class DataOrder:
    def __init__(self, validation_data: Any) -> None:
        """Find the training data of the `fit` that is running. Make this in a hook, before the first epoch."""
        iterator = _epoch_iterator()
        self._has_steps_per_epoch = bool(getattr(iterator, "steps_per_epoch", None))
        self._adapter: Any = getattr(iterator, "data_adapter", None)
        self._loaders = [each for each in (loader_of(iterator), validation_data) if is_plain_loader(each)]
        candidates = (getattr(self._adapter, "py_dataset", None), validation_data)
        self._datasets = [each for each in candidates if isinstance(each, sys.modules["keras"].utils.PyDataset)]
        self._as_built = self._fingerprint()
        self._is_of_known_kinds = self._counts_its_passes() and self._begins_anew(validation_data)

    @property
    def obstacle(self) -> tuple[str, str] | None:
        """The problem that keeps a restart from getting the same batches and its fix, or `None` if there is none."""
        if self._has_steps_per_epoch:
            return (
                "with `steps_per_epoch` a pass over the data outlasts an epoch",
                "leave it out, if the data has an end",
            )
        # Starting workers takes a random number, which an unbroken training takes only once.
        keeps_workers = any(loader.persistent_workers for loader in self._loaders)
        if not self._is_of_known_kinds or keeps_workers or self._fingerprint() != self._as_built:
            return "the place of `fit` in its data cannot be restored", _OTHER_DATA
        return None

    def notes(self) -> dict[str, Any]:
        """Return what decides the order of the next epoch besides the global random state, as plain JSON values."""
        generators = [order_state(loader)["own"] for loader in self._loaders]
        return {"passes": getattr(self._adapter, "_epoch", None), "generators": generators}

    def restore(self, notes: dict[str, Any]) -> None:
        """Have the next epoch shuffled as it would have been without the restart."""
        self._adapter._epoch = notes["passes"]
        for loader, generators in zip(self._loaders, notes["generators"], strict=False):
            set_order_state(loader, {"random": random_state(), "own": generators})

    def _counts_its_passes(self) -> bool:
        """Tell whether each epoch is one pass over data of a known length, in an order that the notes decide."""
        kind = type(self._adapter).__name__
        is_known = kind in ("ArrayDataAdapter", "PyDatasetAdapter", "TorchDataLoaderAdapter")
        return is_known and hasattr(self._adapter, "_epoch") and self._adapter.num_batches is not None

    def _begins_anew(self, validation_data: Any) -> bool:
        """Tell whether each validation is known to read its data from the start, which a generator does not."""
        if validation_data is None or isinstance(validation_data, tuple | list):
            return not any(hasattr(part, "__next__") for part in validation_data or ())
        return any(validation_data is each for each in (*self._loaders, *self._datasets))

    def _fingerprint(self) -> list[object]:
        """Return something that changes when a `PyDataset` changes itself, as by shuffling in its `on_epoch_end`."""
        return [quick_fingerprint(leaf) for dataset in self._datasets for leaf in leaves_of(vars(dataset))]


def _epoch_iterator() -> Any:
    """Return the iterator of the `fit` that has called this, or `None`. Keras keeps it only in a local variable."""
    frame: FrameType | None = sys._getframe()
    while frame:
        if frame.f_code.co_name == "fit" and "epoch_iterator" in frame.f_code.co_varnames:
            return frame.f_locals.get("epoch_iterator")
        frame = frame.f_back
    return None
