"""Tell a search's hyperparameters from the constants of its configs.

If no space is recorded, as for a user's own Tuner, every entry of a config counts as a hyperparameter.
"""

from typing import Any

from tunekit.basics.secrets import masked
from tunekit.basics.values import flatten, value_at
from tunekit.model.search_record import SearchRecord
from tunekit.model.trial_record import TrialRecord


def searched_values(record: SearchRecord, trial: TrialRecord) -> dict[str, Any]:
    """Return the trial's hyperparameters by dotted name, without the constants and with secrets masked."""
    if not record.experiment.get("space"):
        return flatten(masked(trial.config))
    return {name: masked(value_at(trial.config, name), name) for name in trial.draws}


def searched_names(record: SearchRecord) -> list[str]:
    """Return the hyperparameters' dotted names. Without a space, they are taken from the first trial's config."""
    if record.experiment.get("space"):
        return list(record.searched)
    trials = record.own_trials
    if not trials:
        return []
    return list(flatten(trials[0].config))
