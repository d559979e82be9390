"""Run one batch again under anomaly detection, to find the operation at which its backward pass goes wrong.

Anomaly detection makes each node of the graph remember its forward call. The nodes are checked here rather
than by torch, whose check passes an infinity and gives its finding only as text.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from tunekit.training.pytorch.gradients import is_finite

IN_PLACE = "modified by an inplace operation"
"""torch's error has these words if a tensor that the backward pass needs was overwritten."""


@dataclass(frozen=True)
class Operation:
    name: str
    forward_call: str
    """The traceback of the call that made it in the forward pass, as text."""


class _NotFinite(Exception):
    """This ends the backward pass at the first bad node."""


class RandomState:
    """torch's random state at one moment, so that the replay gets the same dropout masks."""

    def __init__(self) -> None:
        self._cpu = torch.get_rng_state()
        self._cuda = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None

    def rewind(self) -> None:
        """Set torch's generators back to that moment, so that the replay draws the same random numbers."""
        torch.set_rng_state(self._cpu)
        if self._cuda is not None:
            torch.cuda.set_rng_state(self._cuda)


def failing_operation(forward: Callable[[], torch.Tensor]) -> Operation | None:
    """Run `forward` and its backward pass, and return the first operation that goes wrong, or `None`.

    An operation goes wrong if it finds a saved tensor overwritten, or gives a gradient that is not finite.
    """
    entered: list[Any] = []

    def enter(node: Any, incoming: object) -> None:
        """Note that this node is about to run. If the pass fails, the last one noted is to blame."""
        entered.append(node)

    def leave(outgoing: Sequence[torch.Tensor | None], incoming: object) -> None:
        """Stop the pass if the node that has just run gave a gradient that is not finite."""
        if not all(map(is_finite, outgoing)):
            raise _NotFinite

    with torch.autograd.set_detect_anomaly(True, check_nan=False), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Error detected in")  # It repeats what is returned here.
        loss = forward()
        for node in _graph_of(loss):
            node.register_prehook(partial(enter, node))
            node.register_hook(leave)
        try:
            loss.backward()
        except (_NotFinite, RuntimeError) as error:
            if isinstance(error, RuntimeError) and IN_PLACE not in str(error):
                raise
            culprit = entered[-1]
            return Operation(culprit.name(), "".join(culprit.metadata.get("traceback_", ())))
    return None


def _graph_of(loss: torch.Tensor) -> Iterator[Any]:
    """Yield each node of the loss's autograd graph once.

    The nodes of parameters, which have no inputs, are left out. They outlive the graph, and would keep a hook.
    """
    seen = set()
    waiting = [loss.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen and node.next_functions:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
            yield node
