"""A trial's fields, as the JSON, the tables, `TrialResult`, Optuna and MLflow all give them."""

from typing import Any

from tunekit.model.standing import Row

FIELDS = {
    "id": "id",
    "status": "status",
    "cause": "cause",
    "score": "score",
    "epoch": "best_epoch",
    "epochs": "epochs",
    "attempts": "attempts",
    "seconds": "seconds",
    "position": "best_position",
    "parent": "parent",
    "length": "length",
}
"""By its public name, each attribute of the record."""


def fields_of(row: Row) -> dict[str, Any]:
    fields = {name: getattr(row.trial, attribute) for name, attribute in FIELDS.items()}
    is_feasible = not row.trial.violation and row.role != "infeasible"
    return fields | {
        "seconds": round(row.trial.seconds, 3),
        "rank": row.rank,
        "role": row.role,
        "feasible": is_feasible,
    }
