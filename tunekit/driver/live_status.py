"""Keep the search folder's file of what is true right now, for `tunekit status` and the displays."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from tunekit.driver.backend import Node
from tunekit.store.folder import SearchFolder
from tunekit.store.live import LIVE, Demand, Live, Machine, Vitals
from tunekit.system.clock import Deadline

_SECONDS_BETWEEN_WRITES = 0.5


class LiveStatus:
    def __init__(self, folder: SearchFolder) -> None:
        self._file = folder.live
        self._next_write = Deadline(0.0)

    def update(
        self, vitals: dict[int, Vitals], nodes: Sequence[Node] = (), demand: Callable[[], Demand] = Demand
    ) -> None:
        """Write the running trials' vitals. The loop calls this in every turn, so most calls are skipped."""
        if not self._next_write.passed:
            return
        self._next_write = Deadline(_SECONDS_BETWEEN_WRITES)
        with suppress(OSError):  # The file is only a hint, and the journal's writer reports a full disk.
            LIVE.write(self._file, Live(time.time(), vitals, [_machine(node, vitals) for node in nodes], demand()))

    def remove(self) -> None:
        self._file.unlink(missing_ok=True)


def _machine(node: Node, vitals: Mapping[int, Vitals]) -> Machine:
    trials = [trial for trial, each in vitals.items() if each.node == node.id]
    cpus, gpus = node.resources.get("CPU", 0), node.resources.get("GPU", 0)
    return Machine(node.name, node.address, cpus, gpus, trials, node.launch)
