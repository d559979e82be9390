"""Name a trial's public fields once, so that the JSON, the tables, `TrialResult` and the Optuna study all agree."""

from typing import Any, NamedTuple

from tunekit.model.events import Cause, Position, Status
from tunekit.model.standing import Role, Row


class TrialFields(NamedTuple):
    id: int
    status: Status
    cause: Cause | None
    score: float | None
    epoch: int | None
    epochs: int
    attempts: int
    seconds: float
    position: Position | None
    parent: int | None
    length: int
    rank: int | None
    role: Role | None
    feasible: bool
    partial: bool


def fields_of(row: Row) -> dict[str, Any]:
    """Return the trial's public fields by name. `epoch` and `position` say where it reached its score."""
    trial = row.trial
    fields = TrialFields(
        id=trial.id,
        status=trial.status,
        cause=trial.cause,
        score=trial.score,
        epoch=trial.best_epoch,
        epochs=trial.epochs,
        attempts=trial.attempts,
        seconds=round(trial.seconds, 3),
        position=trial.best_position,
        parent=trial.parent,
        length=trial.length,
        rank=row.rank,
        role=row.role,
        # The role also knows whether the config broke a constraint on another seed.
        feasible=not trial.violation and row.role != "infeasible",
        partial=trial.has_a_partial_score,
    )
    return fields._asdict()
