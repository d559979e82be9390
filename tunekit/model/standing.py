"""Who is ranked, in what order, and who wins. Every view, the advice, the forks and retention read this.

`RankKey` is the manual's "Who wins" as code.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Literal, NamedTuple

from tunekit.model.confirmation import Confirmation
from tunekit.model.objective import dominates
from tunekit.model.origin import Kind
from tunekit.model.trial_record import TrialRecord

Role = Literal["winner", "finalist", "repeat", "infeasible", "forbidden", "replaced"]

_MOST_CONTENDERS = 8
"""They are few, since each keeps its checkpoint."""
_NOT_COMPLETED = 1


class RankKey(NamedTuple):
    """Trials are ranked by these fields in turn, and lower is better."""

    constraint_violation: float
    place_in_confirmation: float
    """That of the finalist with this config. It is infinite for any other config."""
    lacks_repeats: bool
    shortness: int
    """Under `score: best` this is 0. Otherwise a completed trial has minus its length, and so beats any other."""
    missing_repeats: int
    loss: float
    """The score, turned so that lower is better."""
    id: int


@dataclass
class Row:
    trial: TrialRecord
    key: RankKey | None
    """It is `None` for a trial that is not ranked. Only a confirmation and the trial's own forks bear on it."""
    role: Role | None
    value: float | None = None
    """The confirmed mean, or else the final score. It is `None` if it would seem to beat the winner's."""
    rank: int | None = None

    @property
    def order(self) -> tuple[float, ...]:
        """Rows are listed by this: the ranked trials first, then the others, and last the repeats."""
        if self.key is None:
            return 1, self.role == "repeat", self.trial.id
        return 0, *self.key


class Standing:
    def __init__(self, trials: Iterable[TrialRecord], confirmations: Sequence[Confirmation]) -> None:
        trials = list(trials)
        self.confirmation = next((each for each in reversed(confirmations) if each.is_complete), None)
        """The latest that is complete."""
        self.confirmed = self.confirmation.results() if self.confirmation else []
        self._places = {finalist.lineage: place for place, (finalist, _) in enumerate(self.confirmed)}
        self.confirmed_means = {finalist.id: fmean(scores) for finalist, scores in self.confirmed if scores}
        """Each finalist's mean on the fresh seeds, by its id."""
        self._continued = _continued_trials(trials)
        self._violations_on_other_seeds = _violations_on_other_seeds(trials)

        rows = sorted(map(self._row, trials), key=lambda row: row.order)
        ranked = [row for row in rows if row.key]
        for rank, row in enumerate(ranked, 1):
            row.rank = rank
        self.rows = {row.trial.id: row for row in rows}
        """The rows of all trials by id, best first."""
        self.ranking = [row.trial for row in ranked]
        self.eligible = [row.trial for row in ranked if row.key and not row.key.constraint_violation]
        """The ranked trials that are known to meet the constraints."""
        self.winner = next(iter(self.eligible), None)
        if self.winner:
            _mark_the_winner(ranked[0], ranked[1:])

    def leaders(self, most: int, among: Iterable[TrialRecord] | None = None) -> list[TrialRecord]:
        """Return the best eligible trial of each of the `most` best configs."""
        best_by_config: dict[int, TrialRecord] = {}
        for trial in self.eligible if among is None else among:
            best_by_config.setdefault(trial.lineage, trial)
        return list(best_by_config.values())[:most]

    @cached_property
    def contenders(self) -> list[TrialRecord]:
        """Under `repeats`, the trials that may get further seeds: the leader, and the best few on the first seed."""
        completed = [trial for trial in self.eligible if trial.status == "completed" and trial.objective.repeats > 1]
        longest = max((trial.length for trial in completed), default=0)
        completed = [trial for trial in completed if trial.length == longest or trial.objective.rule == "best"]
        by_first_seed = sorted(completed, key=lambda trial: (trial.objective.loss(trial.curve.score or 0.0), trial.id))
        chosen = {trial.id for trial in (*completed[:1], *by_first_seed[:_MOST_CONTENDERS])}
        return [trial for trial in completed if trial.id in chosen]

    @cached_property
    def challengers(self) -> list[TrialRecord]:
        """The trials that have run since the confirmation and might beat its winner, best first by their own scores."""
        confirmation, winner = self.confirmation, self.winner
        if confirmation is None or winner is None or winner.score is None:
            return []
        loss = winner.objective.loss
        # The bar is the worse of the winner's two estimates, so that no trial is overlooked.
        bar = loss(winner.score)
        if self.confirmed and self.confirmed[0].scores:
            bar = max(bar, loss(fmean(self.confirmed[0].scores)))

        def is_a_challenger(trial: TrialRecord) -> bool:
            is_newer = (trial.attempt_log.last_report or 0) > confirmation.started
            is_better = trial.final_score is not None and loss(trial.final_score) < bar
            return is_newer and is_better and trial.lineage != winner.lineage

        return sorted(filter(is_a_challenger, self.eligible), key=self._key_without_the_confirmation)

    @cached_property
    def front(self) -> list[TrialRecord]:
        """The trials that no other beats on the objective and on every `tradeoff` metric, best score first."""
        points = []
        for trial in self.eligible:
            if trial.objective.tradeoff and trial.final_score is not None and trial.other_losses is not None:
                points.append(([trial.objective.loss(trial.final_score), *trial.other_losses], trial))
        front: list[tuple[list[float], TrialRecord]] = []
        for losses, trial in sorted(points, key=lambda point: point[0]):
            if not any(dominates(better, losses) for better, _ in front):
                front.append((losses, trial))
        return [trial for _, trial in front]

    def _row(self, trial: TrialRecord) -> Row:
        role = self._role(trial)
        if role in ("repeat", "forbidden", "replaced") or trial.status == "failed" or trial.score is None:
            return Row(trial, None, role)
        key = self._key(trial)
        value = None if key.constraint_violation else self.confirmed_means.get(trial.id, trial.final_score)
        return Row(trial, key, role, value)

    def _key(self, trial: TrialRecord) -> RankKey:
        assert trial.score is not None
        missing_repeats = _missing_repeats(trial)
        return RankKey(
            constraint_violation=trial.violation or self._violations_on_other_seeds.get(trial.lineage, 0.0),
            place_in_confirmation=self._places.get(trial.lineage, math.inf),
            lacks_repeats=missing_repeats > 0,
            shortness=_shortness(trial),
            missing_repeats=missing_repeats,
            loss=trial.objective.loss(trial.score),
            id=trial.id,
        )

    def _key_without_the_confirmation(self, trial: TrialRecord) -> RankKey:
        return self._key(trial)._replace(place_in_confirmation=math.inf)

    def _role(self, trial: TrialRecord) -> Role | None:
        if trial.is_repeat:
            return "repeat"
        if trial.is_forbidden:
            return "forbidden"
        if trial.status == "pruned" and trial.id in self._continued:
            return "replaced"
        if trial.is_infeasible or trial.lineage in self._violations_on_other_seeds:
            return "infeasible"
        if any(trial is finalist for finalist, _ in self.confirmed):
            return "finalist"
        return None


def _continued_trials(trials: list[TrialRecord]) -> set[int | None]:
    """Return the ids of the trials whose config a fork has trained to its end, or until it failed."""
    continuations = (trial for trial in trials if trial.origin.kind is Kind.CONTINUATION)
    return {fork.parent for fork in continuations if fork.status in ("completed", "failed")}


def _violations_on_other_seeds(trials: list[TrialRecord]) -> dict[int, float]:
    """Return them by lineage. A config must meet the constraints on every seed."""
    repeats = (trial for trial in trials if trial.is_repeat and trial.status == "completed")
    return {repeat.lineage: repeat.violation for repeat in repeats if repeat.violation}


def _shortness(trial: TrialRecord) -> int:
    if trial.objective.rule == "best":
        return 0
    return -trial.length if trial.has_completed else _NOT_COMPLETED


def _missing_repeats(trial: TrialRecord) -> int:
    wanted = trial.objective.repeats
    if wanted == 1:
        return 0
    completed = len(trial.repeat_scores) if trial.has_completed else 0
    return max(wanted - completed, 0)


def _mark_the_winner(winner: Row, others: list[Row]) -> None:
    """Other tools sort by one number. So no other row keeps a value that would put it before the winner."""
    winner.role = "winner"
    if winner.value is None:
        winner.value = winner.trial.score
    assert winner.value is not None
    loss = winner.trial.objective.loss
    for row in others:
        if row.value is not None and (loss(row.value), row.trial.id) < (loss(winner.value), winner.trial.id):
            row.value = None
