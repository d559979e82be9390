"""Say whether the search has helped: by how much its winner beats the `defaults`, and how sure that is.

The two are compared seed by seed, so that what a seed does to both cancels out. A confirmation's fresh seeds are used
if there are any. Otherwise it is the seeds of `repeats`, or else the one seed on which each has run.
"""

from statistics import fmean
from typing import Any, NamedTuple

from tunekit.analysis.intervals import includes_zero, interval_beside, interval_text
from tunekit.analysis.wording import number, status_word
from tunekit.basics.units import count
from tunekit.model.search_record import SearchRecord
from tunekit.model.trial_record import TrialRecord

_ScoresBySeed = dict[int, float]


class Verdict(NamedTuple):
    trial: TrialRecord
    """The trial of the defaults."""
    score: float | None
    """Their score, or its mean over the seeds of the comparison."""
    gain: float | None = None
    """How much better the winner is. It is unknown unless the defaults have completed."""
    interval: list[float] | None = None
    seeds: int = 1
    is_confirmed: bool = False


def verdict_on_the_defaults(record: SearchRecord) -> Verdict | None:
    """Compare the winner with the defaults, if the search has any."""
    defaults, winner = record.ranked_defaults or record.defaults, record.best
    if defaults is None:
        return None
    if defaults.status != "completed" or defaults.score is None or winner is None or winner.score is None:
        return Verdict(defaults, defaults.score if defaults.status != "failed" else None)
    if not _have_trained_as_long(record, defaults, winner):
        return Verdict(defaults, defaults.score)
    if confirmed := _compare_by_seed(defaults, winner, _confirmed_scores(record)):
        return confirmed._replace(is_confirmed=True)
    if repeated := _compare_by_seed(defaults, winner, _repeated_scores(record)):
        return repeated
    loss = record.objective.loss
    return Verdict(defaults, defaults.score, loss(defaults.score) - loss(winner.score))


def _have_trained_as_long(record: SearchRecord, defaults: TrialRecord, winner: TrialRecord) -> bool:
    """Tell whether the defaults have completed the winner's length. After a raise, they must first train again."""
    of_the_defaults = (trial for trial in record.own_trials if trial.lineage == defaults.lineage)
    return any(trial.status == "completed" and trial.length >= winner.length for trial in of_the_defaults)


def _confirmed_scores(record: SearchRecord) -> dict[int, _ScoresBySeed]:
    """Return each finalist's scores in the latest complete confirmation, by its config's lineage."""
    confirmation = record.standing.confirmation
    if confirmation is None:
        return {}
    return {finalist.lineage: _by_seed(confirmation.repeats_of(finalist)) for finalist in confirmation.finalists}


def _repeated_scores(record: SearchRecord) -> dict[int, _ScoresBySeed]:
    """Return the scores of each config that has had further seeds under `repeats`, by its lineage."""
    worst_first = reversed(record.standing.ranking)  # So the best-ranked trial of a config is the one that is kept.
    return {trial.lineage: _by_seed([trial, *trial.repeats]) for trial in worst_first if trial.repeats}


def _by_seed(trials: list[TrialRecord]) -> _ScoresBySeed:
    completed = (trial for trial in trials if trial.status == "completed")
    return {trial.seed: trial.curve.score for trial in completed if trial.curve.score is not None}


def _compare_by_seed(defaults: TrialRecord, winner: TrialRecord, scores: dict[int, _ScoresBySeed]) -> Verdict | None:
    """Return the verdict over the seeds that both have completed, if there are any."""
    baseline, loss = scores.get(defaults.lineage, {}), defaults.objective.loss
    gains = {
        lineage: [loss(baseline[seed]) - loss(score) for seed, score in by_seed.items() if seed in baseline]
        for lineage, by_seed in scores.items()
    }
    own = gains.get(winner.lineage)
    if not own:
        return None
    score = fmean(value for seed, value in baseline.items() if seed in scores[winner.lineage])
    if winner.lineage == defaults.lineage:
        return Verdict(defaults, score, 0.0, seeds=len(own))
    del gains[defaults.lineage]
    return Verdict(defaults, score, fmean(own), interval_beside(own, list(gains.values())), len(own))


def defaults_json(record: SearchRecord) -> dict[str, Any] | None:
    """Return the verdict as `status --json` and `Result.defaults` give it."""
    verdict = verdict_on_the_defaults(record)
    if verdict is None:
        return None
    return {"trial": verdict.trial.id, "score": verdict.score, "gain": verdict.gain, "interval": verdict.interval}


def defaults_line(record: SearchRecord, how_to_confirm: str) -> str | None:
    """Return the verdict in words, such as "trial 0, loss 0.52; the winner beats them by 0.1 (95%: 0.06 to 0.14)"."""
    verdict = verdict_on_the_defaults(record)
    if verdict is None:
        return None
    trial = verdict.trial
    if verdict.gain is None:
        return f"trial {trial.id}, {status_word(trial)}; there are no two equally long, whole trainings to compare"
    line = f"trial {trial.id}, {record.objective.metric} {number(verdict.score)}; "
    line += _comparison(record, verdict, verdict.gain, how_to_confirm)
    if record.standing.rows[trial.id].role == "infeasible":
        line += "; they break a constraint"
    if not record.experiment.get("space", {}).get("searched") and (sampled := trial.draws.keys() - set(trial.fixed)):
        line += f"; `defaults` lacks {', '.join(sorted(sampled))}, for which a random value was taken"
    return line


def _comparison(record: SearchRecord, verdict: Verdict, gain: float, how_to_confirm: str) -> str:
    """Say who is ahead, and claim no more than the seeds can show."""
    if record.best and record.best.lineage == verdict.trial.lineage:
        if record.standing.confirmed or record.objective.repeats > 1 or record.has_a_population:
            return "they win"
        return f"they win, on a single seed; check that with {how_to_confirm}"
    lead = f"the winner beats them by {number(gain)}" if gain >= 0 else f"the winner is behind them by {number(-gain)}"
    if verdict.interval is None:
        if record.has_a_population:
            return f"{lead}, on a single seed; check that with `tunekit retrain --set seed=1`"
        return f"{lead}, on a single seed; check that with {how_to_confirm}"
    seeds = count(verdict.seeds, "fresh seed" if verdict.is_confirmed else "seed")
    interval = f"95%: {interval_text(verdict.interval)}"
    if includes_zero(verdict.interval):
        return f"they and the winner cannot be told apart on {seeds}: its gain is {number(gain)} ({interval})"
    return f"{lead} ({interval}) over {seeds}"
