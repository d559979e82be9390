"""Keep in one place the private names of Keras that checkpoints use. Importing this module does not import Keras."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any


def global_seed_generator(create: bool = False) -> Any:
    """Return the generator from which `keras.random` draws without a seed, or `None` if there is none yet.

    Keras makes it at the first such draw. With `create` it is made now, provided that Keras is imported.
    """
    module = sys.modules.get("keras.src.random.seed_generator")
    if module is None:
        return None
    if create:
        return module.global_seed_generator()
    return module.global_state.get_global_attribute("global_seed_generator")


def learning_rates_of(optimizer: Any) -> list[Any]:
    """Return the variable or the schedule that gives the learning rate, for each optimizer that this one wraps."""
    if hasattr(optimizer, "inner_optimizer"):
        return learning_rates_of(optimizer.inner_optimizer)
    if hasattr(optimizer, "optimizers"):
        return [rate for inner in optimizer.optimizers for rate in learning_rates_of(inner)]
    return [optimizer._learning_rate]


def has_built_its_loss(model: Any) -> bool:
    """Tell whether the model has built its compiled loss and metrics, which it does when it is first given data."""
    return bool(getattr(getattr(model, "_compile_loss", None), "built", False))


def surround_the_next_build(model: Any, surround: Callable[[Any], AbstractContextManager[None]]) -> None:
    """Have the model build its loss and metrics inside `surround`, which gets the `DataLoader` in use or `None`."""
    name = "_maybe_symbolic_build" if sys.modules["keras"].backend.backend() == "jax" else "_symbolic_build"

    def build(iterator: Any = None, data_batch: Any = None) -> None:
        """Stand in once for Keras's method."""
        del vars(model)[name]
        with surround(loader_of(iterator)):
            getattr(model, name)(iterator=iterator, data_batch=data_batch)

    vars(model)[name] = build


def loader_of(epoch_iterator: Any) -> Any:
    """Return the torch `DataLoader` that Keras's iterator over an epoch reads, or `None` for any other data."""
    return getattr(getattr(epoch_iterator, "data_adapter", None), "_dataloader", None)
