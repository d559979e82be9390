"""Seed, save and restore the global random generators of whichever libraries are in use."""

import random
import sys
from typing import Any

from tunekit.standalone.imports import when_imported


def seed_everything(seed: int) -> None:
    random.seed(seed)
    when_imported("numpy.random", lambda: sys.modules["numpy.random"].seed(seed))
    when_imported("torch", lambda: _seed_torch(seed))


def _seed_torch(seed: int) -> None:
    # torch formats the whole stack for each kind of device that is not in use yet.
    limit, sys.tracebacklimit = getattr(sys, "tracebacklimit", None), 0
    try:
        sys.modules["torch"].manual_seed(seed)
    finally:
        del sys.tracebacklimit
        if limit is not None:
            sys.tracebacklimit = limit


def random_state() -> dict[str, Any]:
    """As plain JSON values."""
    state: dict[str, Any] = {"python": random.getstate()}
    if numpy_random := sys.modules.get("numpy.random"):
        name, keys, *rest = numpy_random.get_state()
        state["numpy"] = [name, keys.tolist(), *rest]
    if torch := sys.modules.get("torch"):
        state["torch"] = as_text(torch.get_rng_state())
        if torch.cuda.is_initialized():
            state["cuda"] = as_text(torch.cuda.get_rng_state())
    return state


def set_random_state(state: dict[str, Any]) -> None:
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
    return str(torch_state.numpy().tobytes().hex())


def as_torch_state(text: str) -> Any:
    return sys.modules["torch"].frombuffer(bytearray.fromhex(text), dtype=sys.modules["torch"].uint8)
