"""`scheduler: auto`: prune as early as the search's own curves show to be safe.

At a rung, trials are ranked by their score, and by a forecast from its slope. A trial goes on if it is within a share
of the best. That share halves as the training doubles, and grows with each sign that the scores so far may mislead: the
trial is improving fast, the best trial gained much after this point, or first scores have not predicted later ones.
A trial with one score has no slope, so it also goes on if the slopes of trials that began alike would make it the best.

A verdict depends only on the trials' scores, so a resume needs no saved state.
"""

import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import combinations, islice

from tunekit.model.curve import Score
from tunekit.model.events import Decision, Position
from tunekit.model.trial_record import TrialRecord
from tunekit.scheduling.schedulers import Scheduler

LONG_RUN = 4
"""The age from which a trial shows what its first score was worth."""
PILOT_TRIALS = 8
"""So many first trials make a long run, whatever their scores. One that fails before that is replaced."""
_LONG_RUNS_COMPARED = 24
_PRIOR_PAIRS = 5  # So that a few pairs prove little.
_USUAL_TRIALS = 30
_ALWAYS_KEPT_WHILE_YOUNG, _YOUNG = 4, 3  # In a small search, a share is too few for scores that say so little.
_POSITIONS_CACHED = 64


@dataclass(frozen=True)
class Weights:
    """The terms of the share's logarithm. `benchmarks/choose_defaults.py` compares other values."""

    base: float = -0.1
    no_slope_yet: float = -1.3
    slope: float = 3.5
    late_gain: float = 2.2
    agreement: float = -1.3
    trials: float = 0.25
    neighbours: float = 0.7
    """No term, but the part of its neighbours' expected gain that a trial without a slope is credited with."""


@dataclass
class _Rivals:
    """The other trials, as they stood at one position."""

    losses: list[float] = field(default_factory=list)
    """In order, as the forecasts are."""
    forecasts: list[float] = field(default_factory=list)
    next_gains: list[tuple[float, float]] = field(default_factory=list)
    """By their loss here, the gain that was expected of those that trained twice as long."""
    leader: float = math.inf
    """The lowest loss of those that were not pruned. So if a leader fails, another trial can reach the end."""


class Auto(Scheduler):
    def __init__(self, rungs: Sequence[float], end: Position, weights: Weights) -> None:
        self._rungs, self._end, self._weights = rungs, end, weights
        self._passed: dict[int, int] = {}
        self._running: dict[int, TrialRecord] = {}
        self._ended: list[TrialRecord] = []
        self._ended_at: dict[Position, tuple[int, _Rivals]] = {}
        self._best_ended: list[TrialRecord] = []
        self._diverged = self._failed_early = 0
        self._seen: set[int] = set()
        self._long_runs: dict[int, tuple[TrialRecord, Position]] = {}
        self._agreement: float | None = None

    def judge(self, trial: TrialRecord, score: Score) -> Decision | None:
        self._running[trial.id] = trial
        self._seen.add(trial.id)
        reached = bisect.bisect(self._rungs, score.position)
        if reached == self._passed.get(trial.id, 0):
            return None
        self._passed[trial.id] = reached
        if (age := age_at(trial, score.position, self._rungs[0])) >= LONG_RUN:
            self._long_runs[trial.id], self._agreement = (trial, score.position), None
        if trial.is_final:
            return None  # A resume is showing its old scores.
        is_a_pilot = age < LONG_RUN and self._is_one_of_the_first(trial)
        return Decision.GO if is_a_pilot or self._is_promising(trial, score.position, age) else Decision.PRUNE

    def finish(self, trial: TrialRecord) -> None:
        self._running.pop(trial.id, None)
        self._seen.add(trial.id)
        self._diverged += trial.cause == "diverged"
        self._failed_early += trial.status == "failed" and trial.id not in self._long_runs
        if trial.scores and _can_win(trial):
            self._ended.append(trial)
            self._best_ended = [min([*self._best_ended, trial], key=_latest_loss)]

    def _is_one_of_the_first(self, trial: TrialRecord) -> bool:
        """Its id does not tell, as repeats take ids too."""
        pilots = PILOT_TRIALS + self._failed_early
        earlier = (number for number in self._seen if number < trial.id)
        return len(list(islice(earlier, pilots))) < pilots

    def _is_promising(self, trial: TrialRecord, position: Position, age: float) -> bool:
        running = [other for other in self._running.values() if other is not trial and _can_win(other)]
        ended, others = self._ended_as_at(position), self._add(_Rivals(), running, position)
        loss, leader = loss_at(trial, position), min(ended.leader, others.leader)
        if loss <= leader:
            return True
        best = min([*self._best_ended, *running], key=_latest_loss)
        weights, gain = self._weights, self._expected_gain(trial, position)
        if gain is None and loss - weights.neighbours * _gain_of_neighbours(loss, ended, others) < _latest_loss(best):
            return True
        late_gain = loss_at(best, position) - _latest_loss(best)
        count = len(ended.forecasts) + len(others.forecasts) + self._diverged + 1
        log_share = (
            weights.base
            - math.log(age)
            + (weights.no_slope_yet if gain is None else weights.slope * _balance(gain, loss - _latest_loss(best)))
            + weights.late_gain * _balance(late_gain, loss - leader)
            + weights.agreement * self._agreement_so_far() / math.sqrt(age)
            + weights.trials * math.log(count / _USUAL_TRIALS)
        )
        # A forecast can only help a trial: a poor rival's steep start gives a wild one.
        ahead = min(
            sum(bisect.bisect_left(each.losses, loss) for each in (ended, others)),
            sum(bisect.bisect_left(each.forecasts, loss - (gain or 0.0)) for each in (ended, others)),
        )
        is_cheap_to_keep = ahead < _ALWAYS_KEPT_WHILE_YOUNG and age < _YOUNG
        return is_cheap_to_keep or (ahead + 1 / 3) / count <= math.exp(log_share)

    def _ended_as_at(self, position: Position) -> _Rivals:
        """Kept from one verdict to the next, so that its cost does not grow with the search."""
        count, rivals = self._ended_at.pop(position, (0, _Rivals()))
        self._ended_at[position] = len(self._ended), self._add(rivals, self._ended[count:], position)
        if len(self._ended_at) > _POSITIONS_CACHED:
            del self._ended_at[next(iter(self._ended_at))]
        return rivals

    def _add(self, rivals: _Rivals, trials: Sequence[TrialRecord], position: Position) -> _Rivals:
        """One with no score by then is left out."""
        for trial in trials:
            if (loss := loss_at(trial, position)) == math.inf:
                continue
            if trial.scores[-1].position >= position:
                forecast = loss - (self._expected_gain(trial, position) or 0.0)
            elif trial.objective.rule == "best":
                forecast = loss
            else:  # Its score might have got worse by then, so it is no evidence against a trial that came further.
                forecast = loss = math.inf
            if trial.scores[-1].position >= 2 * position:
                bisect.insort(rivals.next_gains, (loss, self._expected_gain(trial, 2 * position) or 0.0))
            if trial.status != "pruned":
                rivals.leader = min(rivals.leader, loss)
            bisect.insort(rivals.losses, loss)
            bisect.insort(rivals.forecasts, forecast)
        return rivals

    def _expected_gain(self, trial: TrialRecord, position: Position) -> float | None:
        """By the end, if each doubling of its training gains what the last one did. `None` without an earlier score."""
        gain = loss_at(trial, position / 2) - loss_at(trial, position)
        return max(gain, 0.0) * math.log2(self._end / position) if math.isfinite(gain) else None

    def _agreement_so_far(self) -> float:
        """Kendall's correlation of first scores with later ones, drawn towards 0 while there are few."""
        if self._agreement is None:
            latest = sorted(self._long_runs)[-_LONG_RUNS_COMPARED:]
            kept, swapped = count_pairs([self._long_runs[number] for number in latest], self._rungs[0])
            self._agreement = (kept - swapped) / (kept + swapped + _PRIOR_PAIRS)
        return self._agreement


def age_at(trial: TrialRecord, position: Position, grace: float) -> float:
    """Its training in multiples of the grace, but no more than its number of scores."""
    return min(position / grace, bisect.bisect(trial.scores, position, key=_position))


def count_pairs(runs: Sequence[tuple[TrialRecord, Position]], grace: float) -> tuple[int, int]:
    """How many pairs kept the order of their first judged scores, and how many swapped, as far as both have come."""
    starts = [trial.scores[bisect.bisect_left(trial.scores, grace, key=_position)].position for trial, _ in runs]
    kept = swapped = 0
    for ((one, end), start), ((other, other_end), other_start) in combinations(zip(runs, starts, strict=True), 2):
        early, late = max(start, other_start), min(end, other_end)
        if early < late:
            product = (loss_at(one, early) - loss_at(other, early)) * (loss_at(one, late) - loss_at(other, late))
            kept, swapped = kept + (product > 0), swapped + (product < 0)
    return kept, swapped


def _gain_of_neighbours(loss: float, *groups: _Rivals) -> float:
    """Interpolated between the rivals just ahead and just behind. Without both, there is nothing to go by."""
    places = [(each.next_gains, bisect.bisect(each.next_gains, (loss, math.inf))) for each in groups]
    ahead = max((gains[at - 1] for gains, at in places if at), default=None)
    behind = min((gains[at] for gains, at in places if at < len(gains)), default=None)
    if not (ahead and behind):
        return -math.inf
    return ahead[1] + (behind[1] - ahead[1]) * (loss - ahead[0]) / (behind[0] - ahead[0])


def _balance(gain: float, gap: float) -> float:
    """From -0.5, if the gain is nothing beside the gap that it has to close, to 0.5."""
    if gap <= 0 or gain == math.inf:
        return 0.5
    return max(gain, 0.0) / (max(gain, 0.0) + gap) - 0.5


def _can_win(trial: TrialRecord) -> bool:
    """Any other must not set the bar, not even one whose constrained metric is still to come."""
    return trial.status != "failed" and not trial.violation


def loss_at(trial: TrialRecord, position: Position) -> float:
    """Its score by then, as a loss. Infinite if it had none."""
    count = bisect.bisect(trial.scores, position, key=_position)
    return trial.objective.loss(trial.scores[count - 1].so_far) if count else math.inf


def _latest_loss(trial: TrialRecord) -> float:
    return loss_at(trial, math.inf)


def _position(score: Score) -> Position:
    return score.position
