"""What to try next. Each sentence has its evidence, and the YAML or command that acts on it."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from statistics import median
from typing import Any

from tunekit.review import wording
from tunekit.review.axes import ParamAxis, axes_of
from tunekit.review.columns import range_text
from tunekit.review.importances import Importances, importances_of
from tunekit.review.noise import noise_of
from tunekit.review.view import SearchView
from tunekit.review.wording import number
from tunekit.spec.axis import format_position
from tunekit.spec.values import label
from tunekit.store.records import SearchRecord
from tunekit.store.trial_record import TrialRecord

_LEADERS = 3
_SHARE_THAT_MATTERS, _SHARE_OF_NO_DIFFERENCE = 0.15, 0.01
_NEAR_A_BOUND = 0.15
_UNBOUNDED = {"normal", "scipy"}
_FEWEST_FOR_A_CORRELATION = 8
_CHANCE_OF_A_FALSE_REGION = 0.01


def advice_for(view: SearchView) -> list[str]:
    record = view.record
    if any(trial.replaces is not None for trial in record.trials.values()):
        return list(_still_improving(record))  # The rest is about configs that hold for a whole training.
    axes, found = {axis.name: axis for axis in axes_of(record)}, importances_of(record)
    return [
        *_bounds(record, axes, found),
        *_failing_regions(record, list(axes.values())),
        *_best_was_pruned(view),
        *_still_improving(record),
        *_misleading_start(record),
        *_worth_confirming(view),
        *_idle_hyperparameters(record, found),
    ]


def _bounds(record: SearchRecord, axes: dict[str, ParamAxis], found: Importances) -> Iterator[str]:
    leaders = record.standing.leaders(max(_LEADERS, min(found.trials // 10, 10)))
    for name, share in found.shares.items():
        axis, form = axes[name], record.searched.get(name, {})
        values = [axis.values[trial.id] for trial in leaders if trial.id in axis.values]
        if (
            share < _SHARE_THAT_MATTERS
            or axis.choices
            or form.keys() & _UNBOUNDED
            or not form
            or len(values) < _LEADERS
        ):
            continue
        place = median(map(axis.share, values))
        if min(place, 1 - place) < _NEAR_A_BOUND and (wider := _widened(axis, is_upper=place > 0.5)):
            side, bound = ("upper", axis.high) if place > 0.5 else ("lower", axis.low)
            yield (
                f"The best {len(values)} trials crowd at the {side} bound of {name}, {number(bound)}: their median is "
                f"{number(median(values))}, and it explains {share:.0%} of the scores. "
                f"Widen it to `{name}: {range_text({next(iter(form)): wider})}`."
            )


def _widened(axis: ParamAxis, is_upper: bool) -> list[float] | None:
    """`None` at a bound that is probably the hyperparameter's own, such as a dropout of 0."""
    low, high, is_whole = axis.low, axis.high, isinstance(axis.low, int)
    if is_upper:
        wider = high * (2 if is_whole else 10) if axis.log else 2 * high - low
        return None if high == 1 and not axis.log else [low, min(wider, (1 + high) / 2) if 0.1 < high < 1 else wider]
    lower = low / 10 if axis.log else max(2 * low - high, 0 if low > 0 else -math.inf)
    lower = max(int(lower), 1) if is_whole and low > 0 else lower
    return None if low == 0 or lower == low else [lower, high]


def _idle_hyperparameters(record: SearchRecord, found: Importances) -> Iterator[str]:
    values = wording.searched_values(record, record.best) if record.best else {}
    idle = [name for name, share in found.shares.items() if share < _SHARE_OF_NO_DIFFERENCE and name in values]
    if idle and found.explained >= 0.7 and found.trials >= max(20, 2 * len(found.shares)):
        named = ", ".join(idle[-3:]) + (f" and {len(idle) - 3} more" if idle[3:] else "")
        shown = f"{value:.4g}" if isinstance(value := values[idle[-1]], float) else label(value)
        yield (
            f"{named} made no difference, with under 1% of the scores' variance {'each ' if idle[1:] else ''}over "
            f"{found.trials} trials. The next search can fix {'them' if idle[1:] else 'it'}: `{idle[-1]}: {shown}`."
        )


def _best_was_pruned(view: SearchView) -> Iterator[str]:
    best, axis = view.record.best, view.record.axis
    if best and best.pruned_at and view.record.reason == "time_budget":
        yield (
            f"The best trial was pruned at {axis.name(best.pruned_at)} of {axis.end:,}, and the time is spent. "
            f"Give the search more, with {_setting(view.record, 'time_budget', 2 * round(view.record.spent))}."
        )


def _setting(record: SearchRecord, key: str, value: int) -> str:
    """As this search was given its settings."""
    return f"`--set {key}={value}`" if record.experiment.get("source", {}).get("file") else f"`{key}={value}`"


def _still_improving(record: SearchRecord) -> Iterator[str]:
    axis, loss, gains = record.axis, record.objective.loss, []
    leaders = [trial for trial in record.standing.leaders(_LEADERS) if trial.position >= axis.end and trial.scores[2:]]
    for trial in leaders:
        losses = [loss(score.value) for score in trial.scores]
        split = len(losses) * 3 // 4
        gain = min(losses[:split]) - min(losses[split:])
        if gain > max(0.01 * (losses[0] - min(losses)), 2 * noise_of(trial)):
            gains.append(gain)
    command = record.experiment.get("command")
    has_its_own_length = command and f"{{{axis.key}}}" not in label(command)
    if 2 * len(gains) > len(leaders) and record.best in leaders and record.objective.rule != "mean":
        yield (
            f"The leaders were still improving at the end: {record.objective.metric} gained {median(gains):.2g} in the "
            f"last quarter of the training. Train them longer, with {_setting(record, axis.key, 2 * axis.end)}"
            + (f", and pass the program {{{axis.key}}}." if has_its_own_length else ".")
        )


def _misleading_start(record: SearchRecord) -> Iterator[str]:
    scheduler, axis = record.experiment.get("scheduler", {}), record.axis
    ended = [trial for trial in record.standing.ranking if trial.is_final and trial.scores and trial.parent is None]
    reached = sorted((trial.scores[-1].position for trial in ended), reverse=True)
    if not (grace := scheduler.get("grace")) or len(reached) < _FEWEST_FOR_A_CORRELATION:
        return
    late = reached[_FEWEST_FOR_A_CORRELATION - 1]
    far = [trial for trial in ended if trial.scores[-1].position >= late]
    positions = [score.position for score in far[0].scores if grace <= score.position < late]
    if positions and (early := rank_agreement(far, positions[0], late)) < 0.1:
        better = next(
            (at for at in positions[:: 1 + len(positions) // 50] if rank_agreement(far, at, late) > 0.6), late
        )
        kind = f"type: {scheduler['type']}, " if scheduler["type"] in ("asha", "median") else ""
        yield (
            f"Scores at {axis.name(positions[0])} did not predict those at {axis.name(late)}: their ranks correlate "
            f"{early:.2f} over {len(far)} trials. Prune later, with "
            f"`scheduler: {{{kind}grace: {format_position(better).replace(',', '')}}}`."
        )


def rank_agreement(trials: Sequence[TrialRecord], early: float, late: float) -> float:
    """Spearman's correlation of the trials' scores at two positions. 1 if the later ones are all equal."""

    from scipy.stats import spearmanr  # type: ignore[import-untyped]

    before, after = (
        [next(each.standing for each in trial.scores if each.position >= position) for trial in trials]
        for position in (early, late)
    )
    return 1.0 if len(set(after)) == 1 else 0.0 if len(set(before)) == 1 else float(spearmanr(before, after)[0])


def _worth_confirming(view: SearchView) -> Iterator[str]:
    standing = view.record.standing
    is_a_command = wording.is_in_its_folder(view.record) and all(each.literal is not None for each in standing.eligible)
    confirm = f"`tunekit confirm {wording.shown_path(view.folder.path)}`" if is_a_command else "`result.confirm()`"
    if standing.challengers:
        yield f"Trial {standing.challengers[0].id} has not been confirmed. Try it on fresh seeds, with {confirm}."
    leaders = [trial for trial in standing.leaders(_LEADERS) if trial.status == "completed"]
    if len(leaders) < 2 or view.record.confirmations or leaders[0].repeats or "space" not in view.record.experiment:
        return
    gap, noise = abs((leaders[0].score or 0.0) - (leaders[1].score or 0.0)), median(map(noise_of, leaders))
    if gap < noise:
        how = f"differ by {gap:.2g}, less than" if gap else "tie, within"
        yield (
            f"Trials {leaders[0].id} and {leaders[1].id} {how} the noise in their curves, "
            f"{noise:.2g}. Run them on fresh seeds, with {confirm}."
        )


def _failing_regions(record: SearchRecord, axes: list[ParamAxis]) -> Iterator[str]:
    ended = [trial for trial in record.trials.values() if trial.is_final and trial.parent is None]
    by_cause = defaultdict(set)
    for trial in ended:
        by_cause[trial.cause].add(trial.id)
    for cause, failed in by_cause.items():
        if cause is None or len(failed) < _LEADERS:
            continue
        regions = [region for axis in axes for region in _regions(axis, ended, failed, record)]
        chances = [_chance(len(ended), len(failed), len(ids), len(ids & failed)) for ids, _, _ in regions]
        if not regions:
            continue
        chance, (inside, where, rest) = min(zip(chances, regions, strict=True), key=lambda pair: pair[0])
        if chance * len(axes) < _CHANCE_OF_A_FALSE_REGION:
            yield (
                f"{len(inside & failed)} of the {len(inside)} trials with {where} failed as `{cause}`, against "
                f"{len(failed - inside)} of the other {len(ended) - len(inside)}. Leave that out: `{rest}`."
            )


def _regions(
    axis: ParamAxis, ended: list[TrialRecord], failed: set[int], record: SearchRecord
) -> Iterator[tuple[set[int], str, str]]:
    """Trials, the region that they are in, and the range without it."""
    values = {trial.id: axis.values[trial.id] for trial in ended if trial.id in axis.values}
    kind = next(iter(record.searched.get(axis.name, {"choice": []})))
    edges = list(dict.fromkeys(value for trial, value in values.items() if trial in failed))
    edges = sorted(edges)[:: 1 + len(edges) // 20] if axis.is_numeric else edges
    for edge in edges:
        for words, is_inside in _sides(axis, edge):
            inside = {trial for trial, value in values.items() if is_inside(value)}
            if outside := [value for value in dict.fromkeys(values.values()) if not is_inside(value)]:
                if not axis.choices:
                    outside = [axis.low, max(outside)] if words == "of at least" else [min(outside), axis.high]
                left = range_text({"uniform" if kind in _UNBOUNDED else kind: outside})
                yield inside, f"{axis.name} {words} {number(edge)}", f"{axis.name}: {left}"


def _sides(axis: ParamAxis, edge: Any) -> list[tuple[str, Callable[[Any], bool]]]:
    if not axis.is_numeric:
        return [("=", lambda value: value == edge)]
    return [("of at least", lambda value: value >= edge), ("of at most", lambda value: value <= edge)]


def _chance(trials: int, failed: int, inside: int, failed_inside: int) -> float:
    """Of so many failures or more in the region, if they were spread at random: Fisher's exact test."""
    from scipy.stats import hypergeom

    return float(hypergeom.sf(failed_inside - 1, trials, failed, inside))
