"""Who is ranked, in what order, who wins and why. Every view, the advice, the forks and retention read this.

A trial that meets the constraints outranks one that does not. Then the finalists of the standing confirmation come
first, each with its forks, in the order of their means. Then, under any rule but `best`, a completed trial
outranks any other, and a greater length a shorter one. Under `repeats`, one that has had them all comes before that,
and more of them after it. Then the score decides, and last the lower id.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean
from typing import Literal

from tunekit.spec.objective import dominates
from tunekit.store.trial_record import TrialRecord

Role = Literal["winner", "finalist", "repeat", "infeasible", "forbidden", "replaced"]
_MOST_CONTENDERS = 8  # Each keeps its checkpoint.
_AFTER_THE_PLACE = 3  # In a row's `order`.


@dataclass
class Confirmation:
    finalists: list[TrialRecord]
    seeds: list[int]
    length: int
    code: str | None
    started: float
    repeats: dict[tuple[int, int], TrialRecord] = field(default_factory=dict)
    """By lineage and seed. Those of an earlier confirmation count, if they are the same training."""

    def repeats_of(self, finalist: TrialRecord) -> list[TrialRecord]:
        return [repeat for seed in self.seeds if (repeat := self.repeats.get((finalist.lineage, seed)))]

    @property
    def ended(self) -> int:
        return sum(repeat.is_final for finalist in self.finalists for repeat in self.repeats_of(finalist))

    @property
    def size(self) -> int:
        return len(self.finalists) * len(self.seeds)


@dataclass
class Row:
    trial: TrialRecord
    order: tuple[float, ...]
    """Lower comes first. It does not depend on any trial outside a confirmation or this trial's lineage."""
    role: Role | None
    value: float | None
    """Its confirmed mean, or else its score. `None` if that is not final, or would make it beat the winner."""
    rank: int | None = None


class Standing:
    def __init__(self, trials: Iterable[TrialRecord], confirmations: Sequence[Confirmation]) -> None:
        trials = list(trials)
        self.confirmation = next((each for each in reversed(confirmations) if each.ended == each.size), None)
        """The latest that is complete."""
        self.confirmed = _confirmed(self.confirmation) if self.confirmation else []
        """Each finalist with its scores on the fresh seeds, best first."""
        self._places = {finalist.lineage: place for place, (finalist, _) in enumerate(self.confirmed)}
        self._means = {finalist.id: fmean(scores) for finalist, scores in self.confirmed if scores}
        forks = [trial for trial in trials if trial.parent is not None]
        self._continued = {
            f.parent for f in forks if f.confirms is None and f.replaces is None and f.status in ("completed", "failed")
        }
        self._broken = {
            fork.lineage: fork.violation
            for fork in forks
            if fork.confirms is not None and fork.status == "completed" and fork.violation
        }
        self.rows = {row.trial.id: row for row in sorted(map(self._row, trials), key=lambda row: row.order)}
        """By id, best first. Unranked trials come last."""
        ranked = [row for row in self.rows.values() if not row.order[0]]
        self.ranking = [row.trial for row in ranked]
        self.eligible = [row.trial for row in ranked if not row.order[1]]
        """The ranked trials that are known to meet the constraints."""
        self.winner = next(iter(self.eligible), None)
        for rank, row in enumerate(ranked, 1):
            row.rank = rank
        if self.winner:
            self._mark_the_winner(*ranked)

    def leaders(self, most: int, among: Iterable[TrialRecord] | None = None) -> list[TrialRecord]:
        """The best eligible trial of each of the best configs."""
        best: dict[int, TrialRecord] = {}
        for trial in self.eligible if among is None else among:
            best.setdefault(trial.lineage, trial)
        return list(best.values())[:most]

    @cached_property
    def contenders(self) -> list[TrialRecord]:
        """Under `repeats`, those that may get further seeds: the leader, and the best few on the first seed."""
        completed = [trial for trial in self.eligible if trial.status == "completed" and trial.objective.repeats > 1]
        longest = max((trial.length for trial in completed), default=0)
        completed = [trial for trial in completed if trial.length == longest or trial.objective.rule == "best"]
        by_first_seed = sorted(completed, key=lambda trial: (trial.objective.loss(trial.own_score or 0.0), trial.id))
        few = {trial.id for trial in (*completed[:1], *by_first_seed[:_MOST_CONTENDERS])}
        return [trial for trial in completed if trial.id in few]

    @cached_property
    def challengers(self) -> list[TrialRecord]:
        """Trials that have run since the confirmation, and might beat its winner, in the order of their own scores."""
        if not (self.confirmation and self.winner):
            return []
        loss, since = self.winner.objective.loss, self.confirmation.started
        scores = [self.winner.score, *(fmean(scores) for _, scores in self.confirmed[:1] if scores)]
        bar = max(loss(score) for score in scores if score is not None)
        newer = (trial for trial in self.eligible if (trial.last_report or 0) > since)
        others = (trial for trial in newer if trial.lineage != self.winner.lineage)
        better = (trial for trial in others if trial.final_score is not None and loss(trial.final_score) < bar)
        return sorted(better, key=lambda trial: self.rows[trial.id].order[_AFTER_THE_PLACE:])

    @cached_property
    def front(self) -> list[TrialRecord]:
        """The trials that no other beats on the objective and on every `tradeoff` metric, best score first."""
        points = [
            ([trial.objective.loss(trial.final_score), *others], trial)
            for trial in self.eligible
            if trial.objective.tradeoff and trial.final_score is not None and (others := trial.other_losses) is not None
        ]
        front: list[tuple[list[float], TrialRecord]] = []
        for losses, trial in sorted(points, key=lambda point: point[0]):
            if not any(dominates(better, losses) for better, _ in front):
                front.append((losses, trial))
        return [trial for _, trial in front]

    def _row(self, trial: TrialRecord) -> Row:
        role = self._role(trial)
        if role in ("repeat", "forbidden", "replaced") or trial.status == "failed" or trial.score is None:
            return Row(trial, (1, role == "repeat", trial.id), role, None)
        violation = trial.violation or self._broken.get(trial.lineage, 0.0)
        length = 0 if trial.objective.rule == "best" else -trial.length if trial.has_completed else 1
        place, loss = self._places.get(trial.lineage, math.inf), trial.objective.loss(trial.score)
        value = None if violation else self._means.get(trial.id, trial.final_score)
        wanted = trial.objective.repeats
        lacking = max(wanted - len(trial.repeat_scores) * trial.has_completed, 0) if wanted > 1 else 0
        return Row(trial, (0, violation, place, bool(lacking), length, lacking, loss, trial.id), role, value)

    def _role(self, trial: TrialRecord) -> Role | None:
        if trial.confirms is not None:
            return "repeat"
        if trial.is_forbidden:
            return "forbidden"
        if trial.status == "pruned" and trial.id in self._continued:
            return "replaced"
        if trial.is_infeasible or trial.lineage in self._broken:
            return "infeasible"
        return "finalist" if any(trial is finalist for finalist, _ in self.confirmed) else None

    def _mark_the_winner(self, first: Row, *others: Row) -> None:
        """Other tools sort by one number, so no other row keeps one that is better."""
        first.role, loss = "winner", first.trial.objective.loss
        first.value = first.trial.score if first.value is None else first.value
        assert first.value is not None
        for row in others:
            if row.value is not None and (loss(row.value), row.trial.id) < (loss(first.value), first.trial.id):
                row.value = None


def _confirmed(confirmation: Confirmation) -> list[tuple[TrialRecord, list[float]]]:
    """A finalist with a repeat that did not complete comes last."""
    entries = [
        (finalist, [each.score for each in repeats if each.status == "completed" and each.score is not None])
        for finalist in confirmation.finalists
        for repeats in [confirmation.repeats_of(finalist)]
    ]
    return sorted(entries, key=lambda entry: (-len(entry[1]), entry[0].objective.loss(sum(entry[1]))))
