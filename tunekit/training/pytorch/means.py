"""Average metrics over examples rather than over batches, so that a short batch counts for no more than it holds."""

from collections.abc import Mapping

from tunekit.training.state.sharded import from_every_rank

_Sums = dict[str, tuple[float, int]]
"""For each metric, its total over the examples so far and the number of those."""


class Means:
    """It has a `state_dict`, so that a restart between two reports keeps the losses since the last one."""

    def __init__(self) -> None:
        self._sums: _Sums = {}

    def state_dict(self) -> _Sums:
        return self._sums

    def load_state_dict(self, state: _Sums) -> None:
        self._sums = state

    def clear(self) -> None:
        self._sums = {}

    def add(self, means: Mapping[str, float], examples: int) -> None:
        """Add the means over one batch of this many examples. An empty batch has no meaningful mean, and is ignored."""
        if not examples:
            return
        for name, mean in means.items():
            _add_to(self._sums, name, mean * examples, examples)

    def over_all_ranks(self) -> dict[str, float]:
        """Return each metric's mean over the examples of all ranks. Every rank must call this."""
        sums: _Sums = {}
        for of_one_rank in from_every_rank(self._sums):
            for name, (total, examples) in of_one_rank.items():
                _add_to(sums, name, total, examples)
        return {name: total / examples for name, (total, examples) in sums.items()}


def _add_to(sums: _Sums, name: str, total: float, examples: int) -> None:
    total_so_far, examples_so_far = sums.get(name, (0.0, 0))
    sums[name] = (total_so_far + total, examples_so_far + examples)
