"""Lay out a list of trials, for the terminal, the notebook and the report alike.

Besides the score, a list has a column for whatever else explains its order or where a trial comes from.
"""

from collections.abc import Sequence
from typing import NamedTuple

from tunekit.analysis import wording
from tunekit.model.axis import format_position
from tunekit.model.search_record import SearchRecord
from tunekit.model.trial_record import TrialRecord


class Column(NamedTuple):
    heading: str
    texts: list[str]
    """One for each trial."""
    is_decisive: bool = False
    """Whether it has the number by which the first trials are ordered."""


def columns_for(record: SearchRecord, trials: Sequence[TrialRecord]) -> list[Column]:
    """Return the columns that stand between a trial's id and its status."""
    columns = []
    means = record.standing.confirmed_means
    if means:
        texts = [wording.number(means.get(trial.id)) for trial in trials]
        columns.append(Column("confirmed mean", texts, is_decisive=True))
    scores = [wording.score_text(trial) for trial in trials]
    columns.append(Column(record.objective.metric or "score", scores, is_decisive=not means))
    for name in wording.other_metrics(record):
        columns.append(Column(name, [wording.number(trial.metric(name)) for trial in trials]))
    columns.append(Column(record.axis.key, [format_position(trial.position) for trial in trials]))
    if any(trial.parent is not None for trial in trials):
        columns.append(Column("parent", [wording.parent_text(record, trial) for trial in trials]))
    return columns
