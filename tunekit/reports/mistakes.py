"""Signs in a trial's reports that its code does not do what its author meant."""

from collections.abc import Iterator, Mapping
from typing import Any

from tunekit.basics.errors import nearest
from tunekit.model.trial_record import TrialRecord
from tunekit.protocol.plan import Rules

_SCORES_OF_A_FLAT_CURVE = 5


def mistakes_in(
    metrics: Mapping[str, float], others: Mapping[str, Any], record: TrialRecord, rules: Rules
) -> Iterator[tuple[str, str]]:
    """Return the kind and the message of each warning, for a report that has just been recorded."""
    metric = rules.objective.metric
    if others and rules.warns_of_text:
        yield "not_a_number", f"only numbers are recorded, so these are left out: {', '.join(list(others)[:5])}"
    if metric and record.epochs == 1 and (misspelt := _misspelling_of(metric, metrics)):
        yield "misspelt", f"it reported `{misspelt}`, but the objective is `{metric}`"
    if _has_proved_flat(record, rules):
        every = "epoch" if rules.axis.unit == "epoch" else "report"
        problem = f"{metric} has been {record.scores[0].value:.6g} in every {every}"
        yield "flat", f"{problem}; check that the optimizer steps, and holds this model's parameters"


def _misspelling_of(metric: str, metrics: Mapping[str, float]) -> str | None:
    """Return a reported name that looks like a typo of the objective, so that the user is warned early.

    Only a name of about the same length counts, since `val_loss` beside `loss` is another metric.
    """
    near = None if metric in metrics else nearest(metric, metrics)
    return near if near and abs(len(near) - len(metric)) <= 1 else None


def _has_proved_flat(record: TrialRecord, rules: Rules) -> bool:
    """Tell whether the score has never changed, which suggests that the model is not being trained.

    The curve is looked at only after a few scores, or at the end of a shorter training.
    """
    scores = record.scores
    is_time = len(scores) == _SCORES_OF_A_FLAT_CURVE or (record.position == rules.axis.end and len(scores) > 2)
    return is_time and all(score.value == scores[0].value for score in scores)
