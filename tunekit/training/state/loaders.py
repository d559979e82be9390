"""Tell whether a restarted trial will see its data in another order than one that ran straight through."""

import gc
import sys
from collections.abc import Iterable
from typing import Any

from tunekit.training.torch_private import is_stateful_loader

PLAIN_LOADER = "a plain DataLoader starts its pass anew; use torchdata's StatefulDataLoader"
_PERSISTENT_WORKERS = "a DataLoader's persistent workers begin with a new random state; set persistent_workers=False"


def inexactness(objects: Iterable[Any], is_mid_pass: bool) -> str | None:
    """The reason and its fix. `objects` are those that were restored."""
    if not (data := sys.modules.get("torch.utils.data")):
        return None
    loaders = [found for found in gc.get_objects() if issubclass(type(found), data.DataLoader)]
    if any(loader.persistent_workers for loader in loaders):
        return _PERSISTENT_WORKERS
    if is_mid_pass and loaders and not any(map(is_stateful_loader, objects)):
        return f"{PLAIN_LOADER}, and pass it to trial.steps(loader=...)"
    return None
