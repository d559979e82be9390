"""`scheduler: auto` prunes as early as the search's own curves show to be safe.

At a rung, trials are ranked by their score, and by a forecast from its slope. A trial goes on if it is within a share
of the best. That share halves as the training doubles, and grows with each sign that the scores so far may mislead: the
trial is improving fast, the best trial gained much after this point, or first scores have not predicted later ones.
A trial with one score has no slope, so it also goes on if the slopes of trials that began alike would make it the best.

A trial's *age* is its training in multiples of the grace, and a *gain* is a fall of the loss. A decision depends only
on the trials' scores, so a resume needs no saved state.
"""

import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import combinations, islice
from typing import NamedTuple

from tunekit.experiment.experiment import Experiment
from tunekit.model.curve import Score
from tunekit.model.events import Decision, Position
from tunekit.model.trial_record import TrialRecord

LONG_RUN = 4
"""The age from which a trial shows what its first score was worth."""
PILOT_TRIALS = 5
"""So many first trials make a long run, whatever their scores. One that fails before that is replaced."""
_LONG_RUNS_COMPARED = 24
_PRIOR_PAIRS = 5
"""So many undecided pairs are added to a correlation, so that a few real ones prove little."""
_USUAL_TRIALS = 30
_YOUNG = 3
_ALWAYS_KEPT_WHILE_YOUNG = 4
"""In a small search, a mere share would be too few trials for scores that say so little."""
_POSITIONS_CACHED = 64
_FEW_TRIALS = 20
_MANY_TRIALS = 120


@dataclass(frozen=True)
class Weights:
    """These weigh the terms in the logarithm of the share that goes on. benchmarks/choose_defaults.py tries others."""

    base: float = -0.1
    no_slope_yet: float = -1.3
    slope: float = 3.5
    late_gain: float = 2.2
    agreement: float = -1.3
    trials: float = 0.25
    neighbours: float = 0.7
    """This is no term, but the part of its neighbours' expected gain that a trial without a slope is credited with."""


def leniency(experiment: Experiment) -> float:
    """Return by what factor more trials go on, because the epochs that pruning saves would buy nothing.

    Under `trainings` or `time_budget` they buy further trials. Where `trials` is the limit they only save time, and
    the fewer the trials are, the more likely it is that any one of them is the winner.
    """
    is_short_of_epochs = experiment.trainings and experiment.trainings < (experiment.trials or math.inf) / 2
    if experiment.trials is None or is_short_of_epochs:
        return 1.0
    trials = max(experiment.trials, _FEW_TRIALS)
    return max(_MANY_TRIALS / trials, 1.0) ** 2


class _Neighbour(NamedTuple):
    """This is a rival that went on to train at least twice as long, and so shows what a start like its own led to."""

    loss: float
    gain: float
    """The gain that was expected of it once it had trained twice as long."""


@dataclass
class _Rivals:
    """These are some of the other trials, as they stood at one position. Each list is kept sorted."""

    position: Position
    end: Position
    trials_added: int = 0
    losses: list[float] = field(default_factory=list)
    forecasts: list[float] = field(default_factory=list)
    neighbours: list[_Neighbour] = field(default_factory=list)
    leading_loss: float = math.inf
    """The lowest loss of those that were not pruned. So if a leader fails, another trial can still reach the end."""

    def add(self, trial: TrialRecord) -> None:
        """Enter a trial's loss and forecast at this position. One that had no score by then is left out."""
        self.trials_added += 1
        loss = loss_at(trial, self.position)
        if loss == math.inf:
            return
        last_scored = trial.scores[-1].position
        if last_scored >= self.position:
            forecast = loss - (_expected_gain(trial, self.position, self.end) or 0.0)
        elif trial.objective.rule == "best":
            forecast = loss  # It has not come so far, but its score could only have got better.
        else:  # Its score might have got worse by then, so it is no evidence against a trial that came further.
            forecast = loss = math.inf
        bisect.insort(self.losses, loss)
        bisect.insort(self.forecasts, forecast)
        if last_scored >= 2 * self.position:
            bisect.insort(self.neighbours, _Neighbour(loss, _expected_gain(trial, 2 * self.position, self.end) or 0.0))
        if trial.status != "pruned":
            self.leading_loss = min(self.leading_loss, loss)


class AutoScheduler:
    """This has the methods of `Scheduler` in schedulers.py."""

    def __init__(self, rungs: Sequence[float], end: Position, weights: Weights, leniency: float) -> None:
        self._leniency = leniency
        self._rungs, self._end, self._weights = rungs, end, weights
        self._rungs_reached: dict[int, int] = {}
        self._seen: set[int] = set()
        self._running: dict[int, TrialRecord] = {}
        self._ended: list[TrialRecord] = []
        """The ended trials that have a score and can win."""
        self._best_ended: TrialRecord | None = None
        self._ended_by_position: dict[Position, _Rivals] = {}
        self._diverged = 0
        self._failed_before_a_long_run = 0
        self._long_runs: dict[int, tuple[TrialRecord, Position]] = {}
        """Each trial that has made a long run, with the position at which it was last judged."""
        self._cached_agreement: float | None = None

    def judge(self, trial: TrialRecord, score: Score) -> Decision | None:
        """Judge the trial at its first score at or past each rung. The first few trials always go on to a long run."""
        self._running[trial.id] = trial
        self._seen.add(trial.id)
        reached = bisect.bisect(self._rungs, score.position)
        if reached == self._rungs_reached.get(trial.id, 0):
            return None
        self._rungs_reached[trial.id] = reached
        age = age_at(trial, score.position, grace=self._rungs[0])
        if age >= LONG_RUN:
            self._long_runs[trial.id] = (trial, score.position)
            self._cached_agreement = None
        if trial.is_final:
            return None  # A resume is showing its old scores.
        if age < LONG_RUN and self._is_a_pilot(trial):
            return Decision.GO
        return Decision.GO if self._is_promising(trial, score.position, age) else Decision.PRUNE

    def finish(self, trial: TrialRecord) -> None:
        """Count an ended trial's failure, or else keep it as a rival of later trials if it can win."""
        self._running.pop(trial.id, None)
        self._seen.add(trial.id)
        if trial.cause == "diverged":
            self._diverged += 1
        if trial.status == "failed" and trial.id not in self._long_runs:
            self._failed_before_a_long_run += 1
        if trial.scores and _can_win(trial):
            self._ended.append(trial)
            self._best_ended = self._best_of_the_ended_and([trial])

    def _is_a_pilot(self, trial: TrialRecord) -> bool:
        """Tell whether this is one of the first trials, which run long to show what a first score is worth.

        Its id alone does not tell, as repeats take ids too. So the earlier trials are counted, as far as is needed.
        """
        pilots = PILOT_TRIALS + self._failed_before_a_long_run
        earlier = (other for other in self._seen if other < trial.id)
        return len(list(islice(earlier, pilots))) < pilots

    def _is_promising(self, trial: TrialRecord, position: Position, age: float) -> bool:
        """Tell whether the trial leads, could overtake the best trial, or ranks within the share that goes on."""
        running = [other for other in self._running.values() if other is not trial and _can_win(other)]
        ended, unfinished = self._ended_rivals_at(position), self._rivals_at(position, running)
        rivals = [ended, unfinished]
        loss, leading_loss = loss_at(trial, position), min(ended.leading_loss, unfinished.leading_loss)
        if loss <= leading_loss:
            return True
        best, gain = self._best_of_the_ended_and(running), _expected_gain(trial, position, self._end)
        if gain is None and self._could_overtake_like_its_neighbours(loss, rivals, best):
            return True
        trials = len(ended.losses) + len(unfinished.losses) + self._diverged + 1
        share = self._leniency * self._share_that_goes_on(
            age,
            trials,
            gain,
            gap_to_the_best=loss - _latest_loss(best),
            late_gain_of_the_best=loss_at(best, position) - _latest_loss(best),
            gap_to_the_leader=loss - leading_loss,
        )
        ahead = _count_ahead(rivals, loss, forecast=loss - (gain or 0.0))
        is_one_of_the_best_few = age < _YOUNG and ahead < _ALWAYS_KEPT_WHILE_YOUNG
        return is_one_of_the_best_few or (ahead + 1 / 3) / trials <= share

    def _share_that_goes_on(
        self,
        age: float,
        trials: int,
        gain: float | None,
        gap_to_the_best: float,
        late_gain_of_the_best: float,
        gap_to_the_leader: float,
    ) -> float:
        """Return the share of the best that a trial must be in. It falls with age, and rises if scores may mislead.

        The best trial is the one with the lowest loss by now. The leader is the one with the lowest at this position.
        """
        weights = self._weights
        log_share = weights.base - math.log(age)
        if gain is None:
            log_share += weights.no_slope_yet
        else:  # Its own slope may close its gap.
            log_share += weights.slope * _balance(gain, gap_to_the_best)
        # If the best trial gained much after this point, a lag here means little.
        log_share += weights.late_gain * _balance(late_gain_of_the_best, gap_to_the_leader)
        # If first scores have predicted later ones, young trials can be pruned more strictly.
        log_share += weights.agreement * self._agreement() / math.sqrt(age)
        log_share += weights.trials * math.log(trials / _USUAL_TRIALS)
        return math.exp(log_share)

    def _could_overtake_like_its_neighbours(self, loss: float, rivals: list[_Rivals], best: TrialRecord) -> bool:
        """Tell whether a trial without a slope would be the best, given most of the gain of those that began alike."""
        gain = _gain_of_the_neighbours(loss, rivals)
        return gain is not None and loss - self._weights.neighbours * gain < _latest_loss(best)

    def _best_of_the_ended_and(self, trials: list[TrialRecord]) -> TrialRecord:
        """Return the trial with the lowest loss by now, among these and all that have ended."""
        if self._best_ended:
            trials = [self._best_ended, *trials]
        return min(trials, key=_latest_loss)

    def _rivals_at(self, position: Position, trials: list[TrialRecord]) -> _Rivals:
        """Return these trials as they stood at the position."""
        rivals = _Rivals(position, self._end)
        for trial in trials:
            rivals.add(trial)
        return rivals

    def _ended_rivals_at(self, position: Position) -> _Rivals:
        """Return the ended trials as they stood at the position.

        They are cached for the positions used last, and only newly ended trials are added. So the cost of a decision
        does not grow with the search.
        """
        cache = self._ended_by_position
        rivals = cache.pop(position, None) or _Rivals(position, self._end)
        for trial in self._ended[rivals.trials_added :]:
            rivals.add(trial)
        cache[position] = rivals
        if len(cache) > _POSITIONS_CACHED:
            least_recently_used = next(iter(cache))
            del cache[least_recently_used]
        return rivals

    def _agreement(self) -> float:
        """Return how well the latest long runs have kept the order of their first scores, from -1 to 1.

        This is Kendall's correlation, drawn towards 0 while there are few runs.
        """
        if self._cached_agreement is None:
            latest = sorted(self._long_runs)[-_LONG_RUNS_COMPARED:]
            kept, swapped = count_pairs([self._long_runs[trial] for trial in latest], grace=self._rungs[0])
            self._cached_agreement = (kept - swapped) / (kept + swapped + _PRIOR_PAIRS)
        return self._cached_agreement


def age_at(trial: TrialRecord, position: Position, grace: float) -> float:
    """Return the training up to here in multiples of the grace, but no more than the trial's number of scores."""
    return min(position / grace, bisect.bisect(trial.scores, position, key=_position))


class _JudgedRun(NamedTuple):
    trial: TrialRecord
    first: Position
    """The position of its first score at or past the grace."""
    last: Position


def count_pairs(runs: Sequence[tuple[TrialRecord, Position]], grace: float) -> tuple[int, int]:
    """Return how many pairs of trials kept the order of their first judged scores, and how many swapped it.

    Each run is a trial and how far it counts. A pair is compared where both had been judged, and as far as both came.
    `auto` prunes more strictly when the order holds, and the report tells users from the same counts whether it did.
    """
    judged = []
    for trial, last in runs:
        first_judged_score = trial.scores[bisect.bisect_left(trial.scores, grace, key=_position)]
        judged.append(_JudgedRun(trial, first_judged_score.position, last))
    kept = swapped = 0
    for one, other in combinations(judged, 2):
        early, late = max(one.first, other.first), min(one.last, other.last)
        if early < late:
            early_gap = loss_at(one.trial, early) - loss_at(other.trial, early)
            late_gap = loss_at(one.trial, late) - loss_at(other.trial, late)
            kept += early_gap * late_gap > 0
            swapped += early_gap * late_gap < 0
    return kept, swapped


def loss_at(trial: TrialRecord, position: Position) -> float:
    """Return the score that the trial had by this position, as a loss. That is infinite if it had none yet."""
    count = bisect.bisect(trial.scores, position, key=_position)
    if count == 0:
        return math.inf
    return trial.objective.loss(trial.scores[count - 1].so_far)


def _latest_loss(trial: TrialRecord) -> float:
    return loss_at(trial, math.inf)


def _expected_gain(trial: TrialRecord, position: Position, end: Position) -> float | None:
    """Forecast the gain from here to the end, if each doubling of the training gains what the last one did.

    Return `None` if the trial had no score at half this position, and so has no slope.
    """
    last_gain = loss_at(trial, position / 2) - loss_at(trial, position)
    if not math.isfinite(last_gain):
        return None
    doublings_left = math.log2(end / position)
    return max(last_gain, 0.0) * doublings_left


def _count_ahead(rivals: list[_Rivals], loss: float, forecast: float) -> int:
    """Return how many rivals are ahead of a trial, by loss or by forecast, whichever gives fewer.

    A forecast can so only help the trial. That matters since a poor rival's steep start gives a wild one.
    """
    by_loss = sum(bisect.bisect_left(group.losses, loss) for group in rivals)
    by_forecast = sum(bisect.bisect_left(group.forecasts, forecast) for group in rivals)
    return min(by_loss, by_forecast)


def _gain_of_the_neighbours(loss: float, rivals: list[_Rivals]) -> float | None:
    """Interpolate between the gains of the rivals just ahead of this loss and just behind.

    Return `None` if there is no rival on one of the two sides.
    """
    nearest_ahead: list[_Neighbour] = []
    nearest_behind: list[_Neighbour] = []
    for group in rivals:
        index = bisect.bisect(group.neighbours, loss, key=lambda neighbour: neighbour.loss)
        if index > 0:
            nearest_ahead.append(group.neighbours[index - 1])
        if index < len(group.neighbours):
            nearest_behind.append(group.neighbours[index])
    if not nearest_ahead or not nearest_behind:
        return None
    ahead, behind = max(nearest_ahead), min(nearest_behind)
    return ahead.gain + (behind.gain - ahead.gain) * (loss - ahead.loss) / (behind.loss - ahead.loss)


def _balance(gain: float, gap: float) -> float:
    """Weigh a gain against the gap that it has to close: -0.5 if it is nothing, 0 if it is equal, 0.5 if far larger."""
    if gap <= 0 or gain == math.inf:
        return 0.5
    gain = max(gain, 0.0)
    return gain / (gain + gap) - 0.5


def _can_win(trial: TrialRecord) -> bool:
    """Tell whether the trial has not failed and is known to meet the constraints. Only such a one may set the bar."""
    return trial.status != "failed" and not trial.violation


def _position(score: Score) -> Position:
    return score.position
