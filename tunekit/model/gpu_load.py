"""Tell from how much of its GPU a training uses whether several could share one, under `gpu: pack`."""

from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

_FEWEST_READINGS = 2
_MOST_TIME_THAT_LEAVES_ROOM = 0.5
_MOST_MEMORY_THAT_LEAVES_ROOM = 0.4


class GpuLoad(NamedTuple):
    """Both are shares, from 0 to 1."""

    time: float
    memory: float

    @property
    def leaves_room(self) -> bool:
        """Whether a second training would find the GPU mostly idle, and fit into its memory."""
        return self.time < _MOST_TIME_THAT_LEAVES_ROOM and self.memory < _MOST_MEMORY_THAT_LEAVES_ROOM

    def __str__(self) -> str:
        return f"{self.time:.0%} of a GPU's time and {self.memory:.0%} of its memory"


def usual_load(loads: Sequence[GpuLoad]) -> GpuLoad | None:
    """Sum up several readings, or several trials, by the median time and the most memory. One alone says too little."""
    if len(loads) < _FEWEST_READINGS:
        return None
    return GpuLoad(round(median(load.time for load in loads), 2), round(max(load.memory for load in loads), 2))
