"""A search as an Optuna study, for Optuna's own analyses."""

import math
import warnings
from datetime import datetime
from typing import Any

from tunekit.analysis import wording
from tunekit.analysis.axes import ParamAxis, axes_of
from tunekit.model.search_record import SearchRecord
from tunekit.model.trial_record import TrialRecord
from tunekit.views.rows import fields_of

with warnings.catch_warnings():
    # In a notebook, Optuna's progress bar asks for widgets as it is imported.
    warnings.filterwarnings("ignore", "IProgress not found")
    import optuna
    from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
    from optuna.trial import FrozenTrial, TrialState


def to_study(record: SearchRecord) -> optuna.Study:
    """Trial numbers are kept, and the best trial is the winner. One that cannot be compared with it is pruned."""
    axes, rows = axes_of(record), record.standing.rows
    study = _empty(record)
    study.set_user_attr("ranked_by", wording.ranked_by(record))
    for number in range(max((trial.id + 1 for trial in record.own_trials), default=0)):
        if not (row := rows.get(number)) or row.role == "repeat":
            study.add_trial(optuna.trial.create_trial(state=TrialState.FAIL, user_attrs={"role": row and row.role}))
            continue
        trial = row.trial
        if row.value is not None and (trial.status == "completed" or row.role in ("winner", "finalist")):
            frozen = _frozen(trial, axes, TrialState.COMPLETE, row.value)
        elif trial.status == "failed" or (trial.score is None and trial.status != "pruned"):
            frozen = _frozen(trial, axes, TrialState.FAIL, None)
        else:
            frozen = _frozen(trial, axes, TrialState.PRUNED, trial.score)
        frozen.intermediate_values = {math.ceil(score.position): score.value for score in trial.scores}
        frozen.user_attrs = fields_of(row) | trial.user_attrs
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


def _frozen(trial: TrialRecord, axes: list[ParamAxis], state: TrialState, value: float | None) -> FrozenTrial:
    own = [axis for axis in axes if trial.id in axis.values]
    return optuna.trial.create_trial(
        state=state,
        value=value,
        params={axis.name: axis.values[trial.id] for axis in own},
        distributions={axis.name: _distribution(axis) for axis in own},
    )


def _distribution(axis: ParamAxis) -> BaseDistribution:
    if axis.choices:
        return CategoricalDistribution(axis.choices)
    kind: Any = IntDistribution if isinstance(axis.low, int) and isinstance(axis.high, int) else FloatDistribution
    distribution: BaseDistribution = kind(axis.low, axis.high, log=axis.log)
    return distribution
