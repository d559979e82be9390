"""Find out whether a hyperparameter, such as `num_epochs`, sets how long each trial trains.

A shorter schedule gains sooner, so its curve is no measure for a longer one's, and the scheduler must not see it. Names
are no guide. A whole-number hyperparameter is taken for the length if trials end at its value, and none trains beyond.
"""

from tunekit.basics.values import value_at
from tunekit.model.trial_record import TrialRecord


class SweptLengths:
    def __init__(self, end: int) -> None:
        self._end = end
        self._ruled_out: set[str] = set()
        """The hyperparameters beyond whose value some trial has trained."""
        self._supported: set[str] | None = None
        """The hyperparameters at whose value some trial has completed. It is `None` until any trial has completed."""

    def learn(self, trial: TrialRecord) -> bool:
        """Take in how far the trial has come. Return whether earlier trials may have turned out to be short by that."""
        lengths = self._possible_lengths(trial)
        between_scores = trial.position / max(len(trial.scores), 1)
        # A training may overshoot its length by one score, but one that has come to the search's end had no other.
        leeway = between_scores if trial.position < self._end else 0
        self._ruled_out.update(name for name, length in lengths.items() if trial.position > length + leeway)
        if trial.status != "completed":
            return False
        reached = {name for name, length in lengths.items() if trial.position + between_scores > min(length, self._end)}
        if self._supported is None:
            self._supported = reached
            return False  # Until now every possible length has counted, so no trial is newly short.
        is_news = not reached <= self._supported
        self._supported |= reached
        return is_news

    def is_short(self, trial: TrialRecord) -> bool:
        """Tell whether the trial's own length seems less than the search's.

        Until a trial has completed, every possible length is taken for a real one.
        """
        names = {name for name, length in self._possible_lengths(trial).items() if length < self._end}
        if self._supported is not None:
            names &= self._supported
        return bool(names)

    def _possible_lengths(self, trial: TrialRecord) -> dict[str, int]:
        """Return the trial's searched values that could be its length: positive integers not yet ruled out."""
        lengths = {}
        for name, draw in trial.draws.items():
            if type(draw) is float or name in self._ruled_out:
                continue
            value = value_at(trial.config, name)  # The draw of a choice is only a label.
            if type(value) is int and value > 0:
                lengths[name] = value
        return lengths
