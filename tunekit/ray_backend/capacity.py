"""What each trial asks Ray for, and how many may be under way at once."""

import time
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

from ray.tune import PlacementGroupFactory

from tunekit.ray_backend import ray_start
from tunekit.scheduling.gpu_need import GpuNeed
from tunekit.scheduling.gpu_queue import GpuQueue
from tunekit.spec.errors import refusal
from tunekit.spec.units import format_amounts
from tunekit.store.trial_record import TrialRecord
from tunekit.supervision.plan import Placement
from tunekit.system import machine
from tunekit.training.integrations.ray_forms import Bundles

_CENSUS_SECONDS = 2.0


class Capacity:
    def __init__(self, bundles: Bundles, placement: Placement, wanted: int | None, has_one_node: bool) -> None:
        self.wanted = wanted
        self.request = PlacementGroupFactory(bundles)
        """The least that a trial asks for."""
        self.queues_for_nodes = False
        """Whether `wanted` trials are started even if they do not fit: only those make an autoscaler add nodes."""
        self.gpu_need, self.gpu_queue = GpuNeed(), GpuQueue(packs=placement.gpu_rule == "pack")
        self._rule = placement.gpu_rule
        self._with_gpus = PlacementGroupFactory([bundles[0] | {"GPU": placement.ranks}, *bundles[1:]])
        self._has_one_node = has_one_node
        self.take_census()

    def take_census(self) -> None:
        self._nodes, self._counted_at = ray_start.living_nodes(), time.monotonic()
        self._fit = _fit(self.request, self._nodes)
        self._fit_with_gpus = _fit(self._with_gpus, self._nodes) if self._rule == "auto" else 0

    @property
    def nodes(self) -> list[dict[str, Any]]:
        if not self._has_one_node and time.monotonic() - self._counted_at >= _CENSUS_SECONDS:
            self.take_census()
        return self._nodes

    @property
    def fit(self) -> int:
        """How many trials the nodes can run at once, if they need no more than `request`."""
        return max(self._fit, 1) if self.nodes else 1

    @property
    def trials(self) -> int:
        return self.wanted if self.wanted and self.queues_for_nodes else min(self.wanted or self.fit, self.fit)

    def request_of(self, trial: TrialRecord) -> PlacementGroupFactory:
        self.gpu_need.note(trial)
        return self._with_gpus if self._fit_with_gpus and self.gpu_need.is_needed_by(trial) else self.request

    def has_room(self, requests: Collection[PlacementGroupFactory]) -> bool:
        """Beside these trials. A config is chosen only when it can start, as later ones are better."""
        if len(requests) >= self.trials:
            return False
        if self._rule == "pack" and not self.queues_for_nodes:
            cards = {node["NodeID"]: int(node["Resources"].get("GPU", 0)) for node in self.nodes}
            return len(requests) < max(self.gpu_queue.capacity(cards), 1)
        if self._fit_with_gpus and not self.queues_for_nodes:
            with_gpus = sum(request is self._with_gpus for request in requests)
            return with_gpus < self._fit_with_gpus + self.gpu_need.may_go_without
        return True

    def refuse_what_never_fits(self) -> None:
        if self._fit:
            return
        request, nodes = self.request, self._nodes
        most = {name: max(node["Resources"].get(name, 0) for node in nodes) for name in request.required_resources}
        main, *extra = (format_amounts(needs) for needs in request.bundles if needs)
        parts = [main, *(f"{times} x {part}" for part, times in Counter(extra).items())]
        needed = format_amounts(request.required_resources) + (f" ({' + '.join(parts)})" if len(parts) > 1 else "")
        offered = f"{'this machine has' if len(nodes) == 1 else 'no node has more than'} {format_amounts(most)}"
        fix = "ask for less, or on a cluster that can grow set `ray.wait`"
        raise refusal(f"one trial needs {needed}, but {offered}", fix, ("resources",))


def _fit(request: PlacementGroupFactory, nodes: list[dict[str, Any]]) -> int:
    offers: list[Mapping[str, float]] = [node["Resources"] for node in nodes]
    largest = max(request.bundles, key=lambda needs: (needs.get("GPU", 0), needs.get("CPU", 0)))
    totals = {name: sum(offer.get(name, 0) for offer in offers) for name in request.required_resources}
    return min(sum(machine.fits(largest, offer) for offer in offers), machine.fits(request.required_resources, totals))
