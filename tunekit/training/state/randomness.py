"""Seed, save and restore the global random generators of whichever libraries are in use."""

import random
import sys
from typing import Any

from tunekit.standalone.imports import when_imported
from tunekit.training.keras_private import global_seed_generator


def seed_everything(seed: int) -> None:
    """Seed Python's generator now, and NumPy's and torch's as soon as those libraries are imported."""
    random.seed(seed)
    when_imported("numpy.random", lambda: sys.modules["numpy.random"].seed(seed))
    when_imported("torch", lambda: _seed_torch(seed))


def _seed_torch(seed: int) -> None:
    """Seed torch with tracebacks switched off. It would format the whole stack for each kind of unused device."""
    limit = getattr(sys, "tracebacklimit", None)
    sys.tracebacklimit = 0
    try:
        sys.modules["torch"].manual_seed(seed)
    finally:
        del sys.tracebacklimit
        if limit is not None:
            sys.tracebacklimit = limit


def random_state() -> dict[str, Any]:
    """Return the state of the global generators of the libraries that are imported, as plain JSON values."""
    state: dict[str, Any] = {"python": random.getstate()}
    if numpy_random := sys.modules.get("numpy.random"):
        name, keys, *rest = numpy_random.get_state()
        state["numpy"] = [name, keys.tolist(), *rest]
    if torch := sys.modules.get("torch"):
        state["torch"] = as_text(torch.get_rng_state())
        if torch.cuda.is_initialized():
            state["cuda"] = as_text(torch.cuda.get_rng_state())
    if keras_generator := global_seed_generator():
        state["keras"] = keras_generator.state.numpy().tolist()
    return state


def set_random_state(state: dict[str, Any]) -> None:
    """Restore what `random_state` has returned. NumPy and torch are imported if the code has not yet done so."""
    # This comes first, as making the generator draws from Python's.
    if "keras" in state and (keras_generator := global_seed_generator(create=True)):
        keras_generator.state.assign(state["keras"])
    version, keys, gauss = state["python"]
    random.setstate((version, tuple(keys), gauss))
    if "numpy" in state:
        import numpy.random

        numpy.random.set_state(tuple(state["numpy"]))
    if "torch" in state:
        import torch

        torch.set_rng_state(as_torch_state(state["torch"]))
        if "cuda" in state and torch.cuda.is_available():
            torch.cuda.set_rng_state(as_torch_state(state["cuda"]))


def as_text(torch_state: Any) -> str:
    """Return the state of a torch generator as hexadecimal text, which JSON can hold."""
    return str(torch_state.numpy().tobytes().hex())


def as_torch_state(text: str) -> Any:
    """Return the state of a torch generator from the text that `as_text` has made of it."""
    torch = sys.modules["torch"]
    return torch.frombuffer(bytearray.fromhex(text), dtype=torch.uint8)
