"""Notice two configs that give exactly the same curve, which suggests that the code ignores a hyperparameter."""

from tunekit.model.events import Warned
from tunekit.model.trial_record import TrialRecord

_FEWEST_DISTINCT_VALUES = 3
"""Curves with fewer can agree by chance, as accuracies do."""


class Twins:
    def __init__(self) -> None:
        self._first_with_each_curve: dict[tuple[float, ...], TrialRecord] = {}

    def warning_for(self, trial: TrialRecord) -> Warned | None:
        """Call this for each trial that ends."""
        curve = tuple(score.value for score in trial.scores)
        if len(set(curve)) < _FEWEST_DISTINCT_VALUES:
            return None
        twin = self._first_with_each_curve.setdefault(curve, trial)
        differing = [name for name in twin.draws | trial.draws if twin.draws.get(name) != trial.draws.get(name)]
        if not differing:
            return None
        message = f"its curve is exactly that of trial {twin.id}, although {', '.join(differing)} differs"
        return Warned(trial.id, "same_curve", f"{message}; check that the config reaches the model")
