"""A confirmation trains the best configs of a search, its finalists, again on the same fresh seeds."""

from dataclasses import dataclass, field
from typing import NamedTuple

from tunekit.model.trial_record import TrialRecord


class Confirmed(NamedTuple):
    finalist: TrialRecord
    scores: list[float]
    """Its scores on the fresh seeds on which it completed."""


@dataclass
class Confirmation:
    finalists: list[TrialRecord]
    seeds: list[int]
    length: int
    code: str | None
    started: float
    repeats: dict[tuple[int, int], TrialRecord] = field(default_factory=dict)
    """By lineage and seed. Those of an earlier confirmation count too, if they are the same training."""

    @property
    def size(self) -> int:
        return len(self.finalists) * len(self.seeds)

    @property
    def ended(self) -> int:
        """How many of its trainings have ended."""
        return sum(repeat.is_final for finalist in self.finalists for repeat in self.repeats_of(finalist))

    @property
    def is_complete(self) -> bool:
        return self.ended == self.size

    def repeats_of(self, finalist: TrialRecord) -> list[TrialRecord]:
        keys = ((finalist.lineage, seed) for seed in self.seeds)
        return [self.repeats[key] for key in keys if key in self.repeats]

    def results(self) -> list[Confirmed]:
        """Return the finalists by their means, best first. One that failed on a seed comes after those that did not."""

        def failures_then_loss(result: Confirmed) -> tuple[int, float]:
            return len(self.seeds) - len(result.scores), result.finalist.objective.loss(sum(result.scores))

        return sorted(map(self._result_of, self.finalists), key=failures_then_loss)

    def _result_of(self, finalist: TrialRecord) -> Confirmed:
        completed = (repeat for repeat in self.repeats_of(finalist) if repeat.status == "completed")
        return Confirmed(finalist, [repeat.score for repeat in completed if repeat.score is not None])
