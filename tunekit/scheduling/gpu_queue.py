"""Decide when an attempt that shares a GPU may start, and on which, as Ray's fractions are fixed once it runs."""

from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass, field

from tunekit.scheduling import packing
from tunekit.scheduling.packing import Load
from tunekit.store.live import Vitals

_ATTEMPTS_REMEMBERED = 30
_ANY_NUMBER = 10**6

GpuKey = tuple[str, str]
"""A node, and a device of it."""


@dataclass
class _Gpu:
    running: dict[int, Load] = field(default_factory=dict)
    ended: deque[Load] = field(default_factory=lambda: deque(maxlen=_ATTEMPTS_REMEMBERED))
    memory: int = 0
    alone: list[int] = field(default_factory=list)
    """The trials that are to have it to themselves, in turn."""


class GpuQueue:
    def __init__(self, packs: bool = False) -> None:
        self._packs = packs
        self._gpus: defaultdict[GpuKey, _Gpu] = defaultdict(_Gpu)
        self._waiting: dict[int, list[GpuKey]] = {}

    def request(self, trial: int, keys: list[GpuKey], alone: bool, now: float) -> GpuKey | None:
        """One of `keys`, or `None` if the trial must ask again."""
        gpus = self._gpus
        keys = self._waiting.setdefault(trial, keys)
        if alone:
            key = min(keys, key=lambda key: (len(gpus[key].alone), len(gpus[key].running)))
            self._waiting[trial] = [key]
            if trial not in gpus[key].alone:
                gpus[key].alone.append(trial)
            free = [] if gpus[key].running or gpus[key].alone[0] != trial else [key]
        else:
            earlier = list(self._waiting.values())[: list(self._waiting).index(trial)]
            free = [key for key in keys if self._room(gpus[key]) > sum(key in others for others in earlier)]
        if not free:
            return None
        key = min(free, key=lambda key: len(gpus[key].running))
        del self._waiting[trial]
        gpus[key].running[trial] = Load(now)
        return key

    def observe(self, trial: int, vitals: Vitals, now: float) -> None:
        for gpu in self._gpus.values():
            if load := gpu.running.get(trial):
                gpu.memory, load.memory = vitals.gpu_size or gpu.memory, max(load.memory, vitals.gpu_memory)
                stepping = sum(each is load or each.first_step is not None for each in gpu.running.values())
                load.note_steps(now, vitals.steps, stepping)

    def release(self, trial: int, now: float) -> None:
        self._waiting.pop(trial, None)
        for gpu in self._gpus.values():
            if load := gpu.running.pop(trial, None):
                load.ended = now
                gpu.ended.append(load)
            if trial in gpu.alone:
                gpu.alone.remove(trial)

    def capacity(self, cards: Mapping[str, int]) -> int:
        """How many trials should be under way, on nodes with so many GPUs.

        One that waits on a full node is added, so that it keeps none from a node with room.
        """
        known = {key: gpu for key, gpu in self._gpus.items() if key[0] in cards}
        room = {key: self._room(gpu) for key, gpu in known.items()}
        stuck = sum(not any(map(room.get, keys)) for keys in self._waiting.values())
        unused = sum(cards.values()) - len(known)
        return sum(len(gpu.running) for gpu in known.values()) + sum(room.values()) + unused + stuck

    def _room(self, gpu: _Gpu) -> int:
        if gpu.alone:
            return 0
        return packing.room(list(gpu.running.values()), gpu.ended, gpu.memory) if self._packs else _ANY_NUMBER
