"""Turn a search into an Optuna study, for Optuna's own analyses.

Trials keep their numbers, and the study's best trial is the search's winner.
"""

import math
import warnings
from datetime import datetime

from tunekit.analysis import wording
from tunekit.analysis.axes import ParamAxis, axes_of
from tunekit.model.search_record import SearchRecord
from tunekit.model.standing import Row
from tunekit.views.rows import fields_of

with warnings.catch_warnings():
    # In a notebook, Optuna's progress bar asks for widgets as it is imported.
    warnings.filterwarnings("ignore", "IProgress not found")
    import optuna
    from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
    from optuna.study import StudyDirection
    from optuna.trial import FrozenTrial, TrialState


def to_study(record: SearchRecord) -> optuna.Study:
    """Return the search as a study in memory.

    Optuna numbers trials as they are added. So a failed trial holds the place of each repeat, and of each lost trial.
    """
    axes, rows = axes_of(record, has_all_defaults=True), record.standing.rows
    study = _empty_study(record)
    study.set_user_attr("ranked_by", wording.ranked_by(record))
    last_id = max((trial.id for trial in record.own_trials), default=-1)
    for number in range(last_id + 1):
        if number not in rows:
            study.add_trial(_placeholder(role=None))
        elif rows[number].role == "repeat":
            study.add_trial(_placeholder(role="repeat"))
        else:
            study.add_trial(_frozen_trial(record, rows[number], axes))
    return study


def _empty_study(record: SearchRecord) -> optuna.Study:
    """Create a study without the line that Optuna logs for that, and leave its verbosity as it was."""
    direction = StudyDirection.MINIMIZE if record.objective.mode == "min" else StudyDirection.MAXIMIZE
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        return optuna.create_study(study_name=record.name, direction=direction)
    finally:
        optuna.logging.set_verbosity(verbosity)


def _placeholder(role: str | None) -> FrozenTrial:
    return optuna.trial.create_trial(state=TrialState.FAIL, user_attrs={"role": role})


def _frozen_trial(record: SearchRecord, row: Row, axes: list[ParamAxis]) -> FrozenTrial:
    """Return one trial as Optuna holds it, with tunekit's own fields among its user attributes."""
    trial = row.trial
    state, value = _state_and_value(row)
    used_axes = [axis for axis in axes if trial.id in axis.values]
    frozen = optuna.trial.create_trial(
        state=state,
        value=value,
        params={axis.name: axis.values[trial.id] for axis in used_axes},
        distributions={axis.name: _distribution(axis) for axis in used_axes},
    )
    frozen.intermediate_values = {math.ceil(score.position): score.value for score in trial.scores}
    frozen.user_attrs = fields_of(row) | trial.user_attrs
    frozen.datetime_start = datetime.fromtimestamp(trial.created)
    frozen.datetime_complete = datetime.fromtimestamp(trial.ended or record.updated)
    return frozen


def _state_and_value(row: Row) -> tuple[TrialState, float | None]:
    """Return the trial's state and value in the study.

    Optuna takes the best of the complete trials. So one that cannot be compared with the winner counts as pruned.
    """
    trial = row.trial
    is_comparable = trial.status == "completed" or row.role in ("winner", "finalist")
    if is_comparable and row.value is not None:
        return TrialState.COMPLETE, row.value
    if trial.status == "failed" or (trial.score is None and trial.status != "pruned"):
        return TrialState.FAIL, None
    return TrialState.PRUNED, trial.score


def _distribution(axis: ParamAxis) -> BaseDistribution:
    """Return a hyperparameter's range or choices in Optuna's form, without which it takes no trial's value."""
    if axis.choices:
        return CategoricalDistribution(axis.choices)
    if isinstance(axis.low, int) and isinstance(axis.high, int):
        return IntDistribution(axis.low, axis.high, log=axis.log)
    return FloatDistribution(axis.low, axis.high, log=axis.log)
