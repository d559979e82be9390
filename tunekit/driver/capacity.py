"""What each trial asks for, and how many may be under way at once."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Sequence

from tunekit.basics.errors import refusal
from tunekit.basics.units import format_amounts
from tunekit.driver.backend import Node
from tunekit.driver.supervisors import Request
from tunekit.model.place import Place
from tunekit.model.trial_record import TrialRecord
from tunekit.protocol.plan import Placement
from tunekit.scheduling.gpu_need import GpuNeed
from tunekit.scheduling.gpu_queue import GpuQueue
from tunekit.system import machine


class Capacity:
    def __init__(
        self, request: Request, placement: Placement, nodes: Callable[[], Sequence[Node]], wanted: int | None
    ) -> None:
        """`request` is the least that a trial asks for, and `wanted` is the experiment's `concurrency`."""
        self.wanted = wanted
        self.queues_for_nodes = False
        """Whether `wanted` trials are started even if they do not fit, as only those make an autoscaler add nodes."""
        self.gpu_need, self.gpu_queue = GpuNeed(), GpuQueue(packs=placement.gpu_rule == "pack")
        self._request, self._nodes, self._gpu_rule = request, nodes, placement.gpu_rule
        self._request_with_gpus = [{**request[0], "GPU": placement.ranks}, *request[1:]]

    @property
    def fit(self) -> int:
        """How many trials the nodes can run at once, if they ask for the least. One is always allowed to wait."""
        return max(_fit(self._request, self._nodes()), 1)

    @property
    def trials(self) -> int:
        """How many trials may be under way at once."""
        if self.wanted and self.queues_for_nodes:
            return self.wanted
        return min(self.wanted, self.fit) if self.wanted else self.fit

    def holds_a_trial(self, node: Node) -> bool:
        """Tell whether the node is large enough for a trial, or for one of its further reservations."""
        return any(machine.fits(bundle, node.resources) for bundle in self._request if bundle)

    def lacks_machines(self, under_way: int, may_have_more: bool) -> bool:
        """Tell whether another machine would get work, when so many trials are under way and no more can start."""
        if under_way > _fit(self._request, self._nodes()):
            return True
        is_at_the_concurrency = self.wanted is not None and under_way >= self.wanted
        return may_have_more and not is_at_the_concurrency

    def request_of(self, trial: TrialRecord) -> Request:
        """Return what to reserve for this trial. Under `gpu: auto`, one that needs no GPU leaves it to others."""
        self.gpu_need.note(trial)
        gets_a_gpu = self._fit_with_gpus > 0 and self.gpu_need.is_needed_by(trial)
        return self._request_with_gpus if gets_a_gpu else self._request

    def has_room_beside(self, requests: Collection[Request], held: Collection[Request] = ()) -> bool:
        """Tell whether another trial could start now, beside those that have made these requests.

        A config is chosen only when it can start, since one that is chosen later has learned from more trials.
        `held` are the reservations that keep trials from bad hardware. They take room, but are no trials.
        """
        if len(requests) >= self.trials:
            return False
        if held and len(requests) + len(held) >= self.fit:
            return False
        if self.queues_for_nodes:
            return True
        if self._gpu_rule == "pack":
            cards = {node.id: int(node.resources.get("GPU", 0)) for node in self._nodes()}
            return len(requests) < max(self.gpu_queue.capacity(cards), 1)
        if fit := self._fit_with_gpus:
            with_gpus = sum(request is self._request_with_gpus for request in (*requests, *held))
            # While the next trial may need no GPU, one more can be started.
            return with_gpus < fit + self.gpu_need.may_go_without
        return True

    def has_a_place_besides(self, places: Collection[Place]) -> bool:
        """Tell whether a trial that has run at one of these places could run at another."""
        return any(self._has_a_place_on(node, besides=places) for node in self._nodes())

    def is_used_up_by(self, node: Node, places: Collection[Place]) -> bool:
        """Tell whether some of these places are on the node, and it has no other."""
        its_own = [place for place in places if place.node == node.id]
        return bool(its_own) and not self._has_a_place_on(node, besides=its_own)

    def _has_a_place_on(self, node: Node, besides: Collection[Place]) -> bool:
        """For a trial with GPUs, each GPU or group of them is a place. For one without, each node is."""
        with_gpus = [place for place in besides if place.gpus]
        request = self._request_with_gpus if with_gpus and self._gpu_rule == "auto" else self._request
        if not machine.fits(request[0], node.resources):
            return False
        if not with_gpus:
            return all(place.node != node.id for place in besides)
        taken = {gpu for place in with_gpus if place.node == node.id for gpu in place.gpus}
        return node.resources.get("GPU", 0) - len(taken) >= math.ceil(request[0].get("GPU", 1))

    def refuse_what_never_fits(self) -> None:
        """Refuse the search if not even one trial fits on the nodes, as Ray would only let it wait."""
        nodes, total = self._nodes(), _total(self._request)
        if _fit(self._request, nodes):
            return
        own, *extra = (format_amounts(bundle) for bundle in self._request if bundle)
        needed = format_amounts(total)
        if extra:
            parts = [own, *(f"{times} x {part}" for part, times in Counter(extra).items())]
            needed += f" ({' + '.join(parts)})"
        most = format_amounts({name: max(node.resources.get(name, 0) for node in nodes) for name in total})
        offered = f"this machine has {most}" if len(nodes) == 1 else f"no node has more than {most}"
        fix = "ask for less, or on a cluster that can grow set `ray.wait`"
        raise refusal(f"one trial needs {needed}, but {offered}", fix, ("resources",))

    @property
    def _fit_with_gpus(self) -> int:
        """Under `gpu: auto`, how many trials can have a GPU at once. Under any other rule, the request is fixed."""
        return _fit(self._request_with_gpus, self._nodes()) if self._gpu_rule == "auto" else 0


def _total(request: Request) -> dict[str, float]:
    """Add up the amounts of each resource over a trial's bundles, or over several nodes."""
    total: dict[str, float] = {}
    for bundle in request:
        for name, amount in bundle.items():
            total[name] = total.get(name, 0) + amount
    return total


def _fit(request: Request, nodes: Sequence[Node]) -> int:
    """Return how many trials with this request the nodes can run at once.

    A trial's largest bundle must fit on one node, and all its bundles into the cluster.
    """
    largest = max(request, key=lambda bundle: (bundle.get("GPU", 0), bundle.get("CPU", 0)))
    by_nodes = sum(machine.fits(largest, node.resources) for node in nodes)
    by_the_cluster = machine.fits(_total(request), _total([node.resources for node in nodes]))
    return min(by_nodes, by_the_cluster)
