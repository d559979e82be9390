"""A search as an Optuna study, for Optuna's own analyses."""

import math
import warnings
from datetime import datetime
from typing import Any

from tunekit.review.axes import ParamAxis, axes_of
from tunekit.store.records import SearchRecord
from tunekit.store.trial_record import TrialRecord

with warnings.catch_warnings():
    # In a notebook, Optuna's progress bar asks for widgets as it is imported.
    warnings.filterwarnings("ignore", "IProgress not found")
    import optuna
    from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
    from optuna.trial import FrozenTrial, TrialState

_STATES = {"completed": TrialState.COMPLETE, "pruned": TrialState.PRUNED, "failed": TrialState.FAIL}


def to_study(record: SearchRecord) -> optuna.Study:
    """Trial numbers are kept. A trial that was cut short counts as pruned."""
    axes = axes_of(record)
    study = _empty(record)
    for number in range(record.next_trial):
        if not (trial := record.trials.get(number)):  # A damaged journal has lost it.
            study.add_trial(optuna.trial.create_trial(state=TrialState.FAIL))
            continue
        state = _STATES.get(trial.status, TrialState.FAIL if trial.score is None else TrialState.PRUNED)
        is_unscored = state == TrialState.COMPLETE and trial.score is None
        frozen = _frozen(trial, axes, TrialState.FAIL if is_unscored else state)
        frozen.intermediate_values = {math.ceil(score.position): score.value for score in trial.scores}
        frozen.user_attrs = {"status": trial.status, "cause": trial.cause} | trial.user_attrs
        frozen.datetime_start = datetime.fromtimestamp(trial.created)
        frozen.datetime_complete = datetime.fromtimestamp(trial.ended or record.updated)
        study.add_trial(frozen)
    return study


def _empty(record: SearchRecord) -> optuna.Study:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        return optuna.create_study(
            study_name=record.name, direction="minimize" if record.objective.mode == "min" else "maximize"
        )
    finally:
        optuna.logging.set_verbosity(verbosity)


def _frozen(trial: TrialRecord, axes: list[ParamAxis], state: TrialState) -> FrozenTrial:
    own = [axis for axis in axes if trial.id in axis.values]
    return optuna.trial.create_trial(
        state=state,
        value=None if state == TrialState.FAIL else trial.score,
        params={axis.name: axis.values[trial.id] for axis in own},
        distributions={axis.name: _distribution(axis) for axis in own},
    )


def _distribution(axis: ParamAxis) -> BaseDistribution:
    if axis.choices:
        return CategoricalDistribution(axis.choices)
    kind: Any = IntDistribution if isinstance(axis.low, int) and isinstance(axis.high, int) else FloatDistribution
    distribution: BaseDistribution = kind(axis.low, axis.high, log=axis.log)
    return distribution
