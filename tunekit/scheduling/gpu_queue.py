"""Decide when an attempt that shares a GPU may start, and on which.

Ray cannot do that, since its fractions are fixed once a trial runs. This queue holds an attempt back while its GPUs are
full, or are kept for a trial that has run out of memory beside others and must now run alone.
"""

from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import takewhile

from tunekit.scheduling import packing
from tunekit.scheduling.packing import Load
from tunekit.store.live import Vitals

_ATTEMPTS_REMEMBERED = 30
_UNLIMITED = 10**6

GpuKey = tuple[str, str]
"""A node, and a device of it."""


@dataclass
class _Gpu:
    running: dict[int, Load] = field(default_factory=dict)
    ended: deque[Load] = field(default_factory=lambda: deque(maxlen=_ATTEMPTS_REMEMBERED))
    memory: int = 0
    """Its bytes, less those that other users hold. It is 0 until a trial has measured that."""
    kept_for: list[int] = field(default_factory=list)
    """The trials that are to have it to themselves, in turn."""


class GpuQueue:
    def __init__(self, packs: bool = False) -> None:
        self._packs = packs
        self._gpus: defaultdict[GpuKey, _Gpu] = defaultdict(_Gpu)
        self._waiting: dict[int, list[GpuKey]] = {}
        """The GPUs that each waiting trial could take, in the order in which the trials first asked."""

    def request(self, trial: int, keys: list[GpuKey], alone: bool, now: float) -> GpuKey | None:
        """Give the trial the emptiest of these GPUs that is free for it. With `None`, it waits and must ask again."""
        self._waiting.setdefault(trial, keys)
        free = self._free_to_run_alone(trial) if alone else self._free_to_share(trial)
        if not free:
            return None
        key = min(free, key=lambda key: len(self._gpus[key].running))
        del self._waiting[trial]
        self._gpus[key].running[trial] = Load(began=now)
        return key

    def _free_to_run_alone(self, trial: int) -> list[GpuKey]:
        """Keep the least wanted GPU for the trial, and return it once it is empty and it is this trial's turn."""
        gpus = self._gpus
        key = min(self._waiting[trial], key=lambda key: (len(gpus[key].kept_for), len(gpus[key].running)))
        self._waiting[trial] = [key]  # It stays with this choice when it asks again.
        gpu = gpus[key]
        if trial not in gpu.kept_for:
            gpu.kept_for.append(trial)
        if gpu.running or gpu.kept_for[0] != trial:
            return []
        return [key]

    def _free_to_share(self, trial: int) -> list[GpuKey]:
        """Return those of the trial's GPUs that have room for it, even after all the trials that have waited longer."""
        earlier = list(takewhile(lambda other: other != trial, self._waiting))
        free = []
        for key in self._waiting[trial]:
            ahead = sum(key in self._waiting[other] for other in earlier)
            if self._room(self._gpus[key]) > ahead:
                free.append(key)
        return free

    def observe(self, trial: int, vitals: Vitals, now: float) -> None:
        """Take in a running trial's GPU memory and steps, from which `pack` learns how many trials to run."""
        for gpu in self._gpus.values():
            if load := gpu.running.get(trial):
                gpu.memory = vitals.gpu_size or gpu.memory
                load.memory = max(load.memory, vitals.gpu_memory)
                if vitals.gpu_free is not None:
                    held_by_trials = sum(each.memory for each in gpu.running.values())
                    gpu.memory = min(gpu.memory, max(vitals.gpu_free + held_by_trials, 1))
                stepping = sum(each is load or each.first_step is not None for each in gpu.running.values())
                load.note_steps(now, vitals.steps, stepping)

    def release(self, trial: int, now: float) -> None:
        """Take the trial off its GPU or out of the queue. What it has shown on that GPU is remembered for `pack`."""
        self._waiting.pop(trial, None)
        for gpu in self._gpus.values():
            if load := gpu.running.pop(trial, None):
                load.ended = now
                gpu.ended.append(load)
            if trial in gpu.kept_for:
                gpu.kept_for.remove(trial)

    def capacity(self, cards: Mapping[str, int]) -> int:
        """Return how many trials should be under way at once, given the number of GPUs on each node."""
        known = {(node, device): gpu for (node, device), gpu in self._gpus.items() if node in cards}
        room = {key: self._room(gpu) for key, gpu in known.items()}
        running = sum(len(gpu.running) for gpu in known.values())
        never_used = sum(cards.values()) - len(known)  # Each of these GPUs starts with one trial.
        # A trial that waits on a full node comes on top, so that it keeps none from a node with room.
        stuck = sum(not any(map(room.get, keys)) for keys in self._waiting.values())
        return running + sum(room.values()) + never_used + stuck

    def _room(self, gpu: _Gpu) -> int:
        """Return how many more trials the GPU takes now. Without `pack`, Ray's fractions see to the limit."""
        if gpu.kept_for:
            return 0
        if not self._packs:
            return _UNLIMITED
        return packing.room(list(gpu.running.values()), gpu.ended, gpu.memory)
