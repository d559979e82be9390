"""Say what to try next. Each sentence gives its evidence, and ends with a snippet or command that acts on it.

Each kind of advice is a generator, which yields nothing if the search gives no reason for it.
"""

from collections.abc import Iterator, Sequence
from statistics import median
from typing import Any

from tunekit.analysis import wording
from tunekit.analysis.axes import ParamAxis, hashable
from tunekit.analysis.bounds import UNBOUNDED_KINDS, bounds_to_move
from tunekit.analysis.failures import INFEASIBLE, Region, Side, failing_regions
from tunekit.analysis.import_advice import import_once_advice, is_worth_importing_once
from tunekit.analysis.importances import Importances, importances_of
from tunekit.analysis.noise import noise_of, score_gap
from tunekit.analysis.pack_advice import is_worth_packing, pack_advice
from tunekit.analysis.searched import searched_values
from tunekit.analysis.snippets import range_snippet, setting_snippet, space_snippet
from tunekit.analysis.thinning import thinned
from tunekit.analysis.wording import number
from tunekit.basics.secrets import masked, masked_text
from tunekit.basics.values import label
from tunekit.model.events import Position
from tunekit.model.gpu_load import usual_load
from tunekit.model.search_record import SearchRecord
from tunekit.model.trial_record import TrialRecord
from tunekit.store.view import SearchView

_LEADERS = 3
_SHARE_OF_NO_DIFFERENCE = 0.01
_MOST_IDLE_NAMED = 3
_FEWEST_FOR_A_CORRELATION = 8
_MISLEADING_AGREEMENT = 0.1
_GOOD_AGREEMENT = 0.6
_MOST_POSITIONS_TESTED = 50
_OPERATOR_FOR_OUTSIDE = {Side.EQUAL: "!=", Side.AT_LEAST: "<", Side.AT_MOST: ">"}


def advice_for(view: SearchView) -> list[str]:
    """Return all the advice for a search, with secrets masked."""
    return [masked_text(sentence, view.record.secrets) for sentence in _sentences(view)]


def _sentences(view: SearchView) -> list[str]:
    record = view.record
    has_mutated_configs = any(trial.origin.replaces is not None for trial in record.trials.values())
    if has_mutated_configs:
        # The other advice assumes that a config holds for a whole training, which under PBT it does not.
        return [*_train_longer(record), *_import_once(record), *_pack(record)]
    importances = importances_of(record)
    regions = failing_regions(record)
    return [
        *_widen_ranges(record),
        *_leave_out_regions(record, regions),
        *_give_a_larger_budget(record),
        *_train_longer(record),
        *_prune_later(record),
        *_confirm_a_challenger(view),
        *_confirm_close_leaders(view),
        *_hold_idle_hyperparameters_constant(record, importances, regions),
        *_import_once(record),
        *_pack(record),
    ]


# Widen a range


def _widen_ranges(record: SearchRecord) -> Iterator[str]:
    """Advise a wider range wherever a bound seems to hold the winner back, and can be moved."""
    for bound in bounds_to_move(record):
        axis = bound.axis
        wider = _extended_downwards(axis) if bound.side == "lower" else _extended_upwards(axis)
        if wider and record.best:
            kind = next(iter(record.searched[axis.name]))
            yield (
                f"The winner's {axis.name}, {number(axis.values[record.best.id])}, is close to its {bound.side} bound, "
                f"{number(bound.value)}, and the scores improve towards that. "
                f"Widen it to {range_snippet(record, axis.name, kind, wider)}."
            )


def _extended_upwards(axis: ParamAxis) -> list[float] | None:
    """Return the range with a higher upper bound, or `None` if it ends at 1, which is probably a natural limit."""
    low, high = axis.low, axis.high
    if high == 1 and not axis.log:
        return None
    if not axis.log:
        higher = 2 * high - low
    elif isinstance(low, int):
        higher = 2 * high
    else:
        higher = 10 * high
    if 0.1 < high < 1:  # It is probably a fraction, such as a momentum, so it goes only halfway to 1.
        higher = min(higher, (1 + high) / 2)
    return [low, higher]


def _extended_downwards(axis: ParamAxis) -> list[float] | None:
    """Return the range with a smaller lower bound, or `None` at what is probably a natural limit, like a dropout of 0.

    A positive bound never becomes negative, and a positive whole one stays at least 1.
    """
    low, high = axis.low, axis.high
    lower = low / 10 if axis.log else 2 * low - high
    if low > 0 and isinstance(low, int):
        lower = max(int(lower), 1)
    elif low > 0:
        lower = max(lower, 0)
    if low == 0 or lower == low:
        return None
    return [lower, high]


# Leave out a region


def _leave_out_regions(record: SearchRecord, regions: list[Region]) -> Iterator[str]:
    """Advise leaving out the values with which trials fail, or break the constraints."""
    for region in regions:
        inside, failed = region.inside, region.failed
        verb = "broke the constraints" if region.cause == INFEASIBLE else f"failed as `{region.cause}`"
        yield (
            f"{len(inside & failed)} of the {len(inside)} trials with {region.axis.name} {region.where} {verb}, "
            f"against {len(failed - inside)} of the other {region.trials - len(inside)}. "
            f"Leave that out: {_snippet_without(record, region)}."
        )


def _snippet_without(record: SearchRecord, region: Region) -> str:
    """Return the change that keeps trials out of the region: a rule in `require`, fewer choices or a narrower range."""
    axis = region.axis
    is_in_a_condition = any(axis.name in form.get("when", ()) for form in record.searched.values())
    if is_in_a_condition:  # A `when` may name the very value, which must then stay in the space.
        rule = f"{axis.name} {_OPERATOR_FOR_OUTSIDE[region.side]} {region.edge!r}"
        return setting_snippet(record, "require", [*record.experiment["require"], rule])

    form = record.searched.get(axis.name, {"choice": region.values_outside})
    kind = next(iter(form))
    if axis.choices:
        return range_snippet(record, axis.name, kind, _choices_outside(region, form[kind]))
    if kind in UNBOUNDED_KINDS:
        kind = "uniform"
    if region.side is Side.AT_LEAST:
        return range_snippet(record, axis.name, kind, [axis.low, max(region.values_outside)])
    return range_snippet(record, axis.name, kind, [min(region.values_outside), axis.high])


def _choices_outside(region: Region, choices: list[Any]) -> list[Any]:
    """Return the space's choices that trials have run outside the region, in the order and form that the space has."""
    shown = [masked(choice, region.axis.name) for choice in choices]
    kept = [choice for choice in shown if hashable(choice) in region.values_outside]
    return kept or region.values_outside


# Spend more


def _give_a_larger_budget(record: SearchRecord) -> Iterator[str]:
    """Advise twice the budget if it ran out before the winner, a pruned trial, could be trained in full."""
    best, axis = record.best, record.axis
    doubled = {"time_budget": 2 * round(record.spent), "trainings": 2 * (record.experiment.get("trainings") or 0)}
    if best and best.pruned_at and record.reason in doubled:
        spent = "time" if record.reason == "time_budget" else "budget"
        yield (
            f"The best trial was pruned at {axis.name(best.pruned_at)} of {axis.end:,}, and the {spent} is spent. "
            f"Give the search more, with {setting_snippet(record, record.reason, doubled[record.reason])}."
        )


def _train_longer(record: SearchRecord) -> Iterator[str]:
    """Advise twice the length if most of the leaders that ran to the end were still improving there."""
    axis = record.axis
    leaders = record.standing.leaders(_LEADERS)
    leaders = [trial for trial in leaders if trial.position >= axis.end and len(trial.scores) > 2]
    if record.best not in leaders or record.objective.rule == "mean":
        return
    gains = [gain for gain in map(_late_gain, leaders) if gain]
    if 2 * len(gains) <= len(leaders):
        return
    sentence = (
        f"The leaders were still improving at the end: {record.objective.metric} gained about {median(gains):.2g} in "
        f"their last quarter. Train them longer, with {setting_snippet(record, axis.key, 2 * axis.end)}"
    )
    command, placeholder = record.experiment.get("command"), "{" + axis.key + "}"
    if command and placeholder not in label(command):  # Without it, a program would stop at its own length.
        sentence += f", and pass the program {placeholder}"
    yield f"{sentence}."


def _late_gain(trial: TrialRecord) -> float:
    """Return how much the trial improved in its last quarter, or 0 if that is within its noise or 1% of its gain."""
    losses = [trial.objective.loss(score.value) for score in trial.scores]
    last_quarter = len(losses) * 3 // 4
    late_gain = min(losses[:last_quarter]) - min(losses[last_quarter:])
    whole_gain = losses[0] - min(losses)
    if late_gain > max(0.01 * whole_gain, 2 * noise_of(trial)):
        return late_gain
    return 0.0


# Prune later


def _prune_later(record: SearchRecord) -> Iterator[str]:
    """Advise a longer grace if trials were pruned at a position whose scores did not predict the later ones."""
    ended = [trial for trial in record.standing.ranking if trial.is_final and trial.scores and trial.parent is None]
    if not record.experiment.get("scheduler", {}).get("grace") or len(ended) < _FEWEST_FOR_A_CORRELATION:
        return
    late, survivors = _furthest_trials(ended)
    misleading = _last_misleading_cut(ended, survivors, late)
    if misleading is None:
        return
    grace = _first_reliable_position(survivors, misleading, late)
    yield (
        f"Trials were pruned at {record.axis.name(misleading)}, whose scores did not predict those at "
        f"{record.axis.name(late)}: their ranks correlate {_rank_agreement(survivors, misleading, late):.2f} "
        f"over {len(survivors)} trials. Prune later, with {setting_snippet(record, 'scheduler.grace', grace)}."
    )


def _furthest_trials(trials: list[TrialRecord]) -> tuple[Position, list[TrialRecord]]:
    """Return the latest position that enough trials have reached for a correlation, and those trials."""
    furthest_first = sorted((trial.scores[-1].position for trial in trials), reverse=True)
    late = furthest_first[_FEWEST_FOR_A_CORRELATION - 1]
    return late, [trial for trial in trials if trial.scores[-1].position >= late]


def _last_misleading_cut(trials: list[TrialRecord], survivors: list[TrialRecord], late: Position) -> Position | None:
    """Return the last position where a trial was pruned although the survivors' order there said nothing of `late`."""
    cuts = sorted({trial.pruned_at for trial in trials if trial.pruned_at and trial.pruned_at < late})
    for cut in reversed(thinned(cuts, _MOST_POSITIONS_TESTED)):
        if _rank_agreement(survivors, cut, late) < _MISLEADING_AGREEMENT:
            return cut
    return None


def _first_reliable_position(survivors: list[TrialRecord], after: Position, late: Position) -> Position:
    """Return the first position past `after` whose scores predict those at `late` well, or else `late` itself."""
    between = [score.position for score in survivors[0].scores if after < score.position < late]
    for position in thinned(between, _MOST_POSITIONS_TESTED):
        if _rank_agreement(survivors, position, late) > _GOOD_AGREEMENT:
            return position
    return late


def _rank_agreement(trials: Sequence[TrialRecord], early: Position, late: Position) -> float:
    """Return Spearman's correlation of the trials' scores at two positions."""
    from scipy.stats import spearmanr  # type: ignore[import-untyped]

    early_scores = [_score_on_reaching(trial, early) for trial in trials]
    late_scores = [_score_on_reaching(trial, late) for trial in trials]
    if len(set(late_scores)) == 1:
        return 1.0  # All end alike, so no early order can have misled.
    if len(set(early_scores)) == 1:
        return 0.0
    return float(spearmanr(early_scores, late_scores).statistic)


def _score_on_reaching(trial: TrialRecord, position: Position) -> float:
    """Return the score that the trial had at its first report at or past this position."""
    return next(score.so_far for score in trial.scores if score.position >= position)


# Confirm


def _confirm_a_challenger(view: SearchView) -> Iterator[str]:
    """Advise another confirmation if a trial that ran after the last one might beat its winner."""
    if challengers := view.record.standing.challengers:
        command = wording.how_to_confirm(view)
        yield f"Trial {challengers[0].id} has not been confirmed. Try it on fresh seeds, with {command}."


def _confirm_close_leaders(view: SearchView) -> Iterator[str]:
    """Advise a first confirmation if the two best trials are closer than the noise in the leaders' curves."""
    record = view.record
    is_a_users_tuner = "space" not in record.experiment
    if record.confirmations or is_a_users_tuner:
        return
    leaders = [trial for trial in record.standing.leaders(_LEADERS) if trial.status == "completed"]
    if len(leaders) < 2 or leaders[0].repeats:
        return
    first, second = leaders[:2]
    gap = score_gap(first, second)
    noise = median(map(noise_of, leaders))
    if gap < noise:
        comparison = f"differ by {gap:.2g}, less than" if gap else "tie, within"
        yield (
            f"Trials {first.id} and {second.id} {comparison} the noise in their curves, "
            f"{noise:.2g}. Run them on fresh seeds, with {wording.how_to_confirm(view)}."
        )


# Spend less


def _hold_idle_hyperparameters_constant(
    record: SearchRecord, importances: Importances, regions: list[Region]
) -> Iterator[str]:
    """Advise giving the winner's value to the hyperparameters that made no difference to the score."""
    has_other_aims = record.objective.constraints or record.objective.tradeoff  # They might matter for those.
    if not record.best or has_other_aims:
        return
    values = searched_values(record, record.best)
    removable = values.keys() - _names_in_conditions(record) - {region.axis.name for region in regions}
    idle = [name for name, share in importances.shares.items() if share < _SHARE_OF_NO_DIFFERENCE and name in removable]
    if idle:
        idlest = idle[-1]
        yield _idle_sentence(idle, importances.trials, example=space_snippet(record, idlest, values[idlest]))


def _names_in_conditions(record: SearchRecord) -> set[str]:
    """Return the hyperparameters that have a `when` or are named in one. They cannot simply become constants."""
    names: set[str] = set()
    for name, form in record.searched.items():
        if "when" in form:
            names.update([name, *form["when"]])
    return names


def _idle_sentence(idle: list[str], trials: int, example: str) -> str:
    named = ", ".join(idle[-_MOST_IDLE_NAMED:])
    if len(idle) > _MOST_IDLE_NAMED:
        named += f" and {len(idle) - _MOST_IDLE_NAMED} more"
    finding = f"{named} made no difference, with under 1% of the scores' variance"
    if len(idle) == 1:
        return f"{finding} over {trials} trials. The next search can fix it: {example}."
    return f"{finding} each over {trials} trials. The next search can fix them: {example}."


def _import_once(record: SearchRecord) -> Iterator[str]:
    """Advise `import_once` if the trials spent much of the search's time on importing the code."""
    trials = record.trials.values()
    import_times = [trial.attempt_log.import_seconds for trial in trials if trial.attempt_log.import_seconds]
    if record.experiment.get("import_once", True) or not import_times or not record.spent:
        return
    concurrency = max(round(sum(trial.seconds for trial in trials) / record.spent), 1)
    one_import = median(import_times)
    saved = sum(import_times) / concurrency - one_import
    if is_worth_importing_once(saved, record.spent):
        yield import_once_advice(setting_snippet(record, "import_once", True), one_import, saved)


def _pack(record: SearchRecord) -> Iterator[str]:
    """Advise `gpu: pack` if the trials left most of their GPUs idle."""
    load = usual_load([trial.attempt_log.gpu_load for trial in record.trials.values() if trial.attempt_log.gpu_load])
    if load and is_worth_packing(record.experiment, load):
        yield pack_advice(setting_snippet(record, "resources.gpu", "pack"), load)
