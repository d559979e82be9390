"""What to try next. Each sentence has its evidence, and the YAML or command that acts on it."""

import json
import math
import re
import shlex
from collections.abc import Iterator, Sequence
from statistics import median
from typing import Any

from tunekit.analysis import wording
from tunekit.analysis.axes import ParamAxis, axes_of
from tunekit.analysis.failures import Region, failing_regions
from tunekit.analysis.import_advice import import_once_advice, is_worth_importing_once
from tunekit.analysis.importances import Importances, importances_of
from tunekit.analysis.noise import noise_of
from tunekit.analysis.wording import number
from tunekit.basics.secrets import masked, masked_text
from tunekit.basics.values import label
from tunekit.experiment.settings import sections
from tunekit.model.search_record import SearchRecord
from tunekit.model.trial_record import TrialRecord
from tunekit.store.view import SearchView

_LEADERS = 3
_SHARE_THAT_MATTERS, _SHARE_OF_NO_DIFFERENCE = 0.15, 0.01
_NEAR_A_BOUND = 0.15
_UNBOUNDED = {"normal", "scipy"}
_FEWEST_FOR_A_CORRELATION = 8
_OPPOSITES = {"=": "!=", "of at least": "<", "of at most": ">"}


def advice_for(view: SearchView) -> list[str]:
    return [masked_text(sentence, view.record.secrets) for sentence in _sentences(view)]


def _sentences(view: SearchView) -> list[str]:
    record = view.record
    if any(trial.origin.replaces is not None for trial in record.trials.values()):
        return [
            *_still_improving(record),
            *_slow_import(record),
        ]  # The rest is about configs that hold for a whole training.
    axes, found = {axis.name: axis for axis in axes_of(record)}, importances_of(record)
    regions = failing_regions(record)
    return [
        *_bounds(record, axes, found),
        *(_leave_out(record, region) for region in regions),
        *_best_was_pruned(view),
        *_still_improving(record),
        *_misleading_start(record),
        *_worth_confirming(view),
        *_idle_hyperparameters(record, found, regions),
        *_slow_import(record),
    ]


def _slow_import(record: SearchRecord) -> Iterator[str]:
    imports = [trial.attempt_log.import_seconds for trial in record.trials.values() if trial.attempt_log.import_seconds]
    if record.experiment.get("import_once", True) or not imports or not record.spent:
        return
    at_once = max(round(sum(trial.seconds for trial in record.trials.values()) / record.spent), 1)
    saved = sum(imports) / at_once - median(imports)
    if is_worth_importing_once(saved, record.spent):
        yield import_once_advice(_setting(record, "import_once", True), median(imports), saved)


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
                f"Widen it to {_entry(record, name, next(iter(form)), wider)}."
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


def _idle_hyperparameters(record: SearchRecord, found: Importances, regions: list[Region]) -> Iterator[str]:
    """Only where the score is all that counts, and of those that can be constants."""
    is_simple = not (record.objective.constraints or record.objective.tradeoff)
    values = wording.searched_values(record, record.best) if record.best and is_simple else {}
    bound = {other for name, form in record.searched.items() if "when" in form for other in (name, *form["when"])}
    free = values.keys() - bound - {region.axis.name for region in regions}
    idle = [name for name, share in found.shares.items() if share < _SHARE_OF_NO_DIFFERENCE and name in free]
    if idle and found.explained >= 0.7 and found.trials >= max(20, 2 * len(found.shares)):
        named = ", ".join(idle[-3:]) + (f" and {len(idle) - 3} more" if idle[3:] else "")
        yield (
            f"{named} made no difference, with under 1% of the scores' variance {'each ' if idle[1:] else ''}over "
            f"{found.trials} trials. The next search can fix {'them' if idle[1:] else 'it'}: "
            f"{_keyed(record, idle[-1], values[idle[-1]])}."
        )


def _best_was_pruned(view: SearchView) -> Iterator[str]:
    best, axis = view.record.best, view.record.axis
    if best and best.pruned_at and view.record.reason == "time_budget":
        yield (
            f"The best trial was pruned at {axis.name(best.pruned_at)} of {axis.end:,}, and the time is spent. "
            f"Give the search more, with {_setting(view.record, 'time_budget', 2 * round(view.record.spent))}."
        )


def _setting(record: SearchRecord, key: str, value: Any) -> str:
    """As this search was given its settings."""
    if _has_a_file(record):
        return f"`--set {shlex.quote(f'{key}={_written(value, in_yaml=True)}')}`"
    section, _, option = key.partition(".")
    if option:
        given = record.experiment[section].items()
        value = {name: old for name, old in given if old != getattr(sections()[section](), name)} | {option: value}
    return f"`{section}={_written(value, in_yaml=False)}`"


def _entry(record: SearchRecord, name: str, kind: str, values: list[Any]) -> str:
    """A hyperparameter with other values, and with its options."""
    form = record.searched.get(name, {})
    options = {"step": form["step"]} if "step" in form else {}
    if name in record.suggested:
        method = "categorical" if kind == "choice" else "int" if kind.endswith("int") else "float"
        words = [_written(each, in_yaml=False) for each in (name, *([values] if kind == "choice" else values))]
        words += [f"{key}={value}" for key, value in (options | ({"log": True} if "log" in kind else {})).items()]
        return f"`trial.suggest_{method}({', '.join(words)})`"
    for other, draws in form.get("when", {}).items():
        wanted = [json.loads(draw) if isinstance(draw, str) and "#" not in draw[-4:] else draw for draw in draws]
        options.setdefault("when", {})[other] = wanted if wanted[1:] else wanted[0]
    return _keyed(record, name, {kind: values} | options)


def _keyed(record: SearchRecord, name: str, value: Any) -> str:
    """An entry of the space, which for a nested one says where it goes."""
    is_nested = "." in name and not any(name in trial.config for trial in record.own_trials)
    if is_nested and _has_a_file(record):
        return _setting(record, f"space.{name}", value)
    if is_nested:
        keys = "".join(f"[{key if key.isdigit() else label(key)}]" for key in name.split("."))
        return f"`space{keys} = {_written(value, in_yaml=False)}`"
    return f"`{_written({name: value}, _has_a_file(record))[1:-1]}`"


def _has_a_file(record: SearchRecord) -> bool:
    return bool(record.experiment.get("source", {}).get("file"))


def _written(value: Any, in_yaml: bool) -> str:
    """Floats get four digits."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_written(k, in_yaml)}: {_written(v, in_yaml)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(_written(item, in_yaml) for item in value)}]"
    if isinstance(value, float):
        return repr(float(f"{value:.4g}"))
    is_plain = in_yaml and re.fullmatch(r"(?!(true|false|null|yes|no|on|off)$)[a-z][\w.]*", str(value), re.IGNORECASE)
    return (
        value
        if isinstance(value, str) and is_plain
        else label(value)
        if in_yaml or isinstance(value, str)
        else repr(value)
    )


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
    """Only if trials were pruned where the scores misled."""
    axis = record.axis
    ended = [trial for trial in record.standing.ranking if trial.is_final and trial.scores and trial.parent is None]
    reached = sorted((trial.scores[-1].position for trial in ended), reverse=True)
    if not record.experiment.get("scheduler", {}).get("grace") or len(reached) < _FEWEST_FOR_A_CORRELATION:
        return
    late = reached[_FEWEST_FOR_A_CORRELATION - 1]
    far = [trial for trial in ended if trial.scores[-1].position >= late]
    cuts = sorted({trial.pruned_at for trial in ended if trial.pruned_at and trial.pruned_at < late})
    if misleading := [at for at in cuts[:: 1 + len(cuts) // 50] if rank_agreement(far, at, late) < 0.1]:
        later = [score.position for score in far[0].scores if misleading[-1] < score.position < late]
        better = next((at for at in later[:: 1 + len(later) // 50] if rank_agreement(far, at, late) > 0.6), late)
        yield (
            f"Trials were pruned at {axis.name(misleading[-1])}, whose scores did not predict those at "
            f"{axis.name(late)}: their ranks correlate {rank_agreement(far, misleading[-1], late):.2f} "
            f"over {len(far)} trials. Prune later, with {_setting(record, 'scheduler.grace', better)}."
        )


def rank_agreement(trials: Sequence[TrialRecord], early: float, late: float) -> float:
    """Spearman's correlation of the trials' scores at two positions. 1 if the later ones are all equal."""

    from scipy.stats import spearmanr  # type: ignore[import-untyped]

    before, after = (
        [next(each.so_far for each in trial.scores if each.position >= position) for trial in trials]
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


def _leave_out(record: SearchRecord, region: Region) -> str:
    axis, inside, failed = region.axis, region.inside, region.failed
    form = record.searched.get(axis.name, {"choice": region.others})
    kind = next(iter(form))
    if any(axis.name in each.get("when", ()) for each in record.searched.values()):  # A condition may name the value.
        rule = f"{axis.name} {_OPPOSITES[region.side]} {region.edge!r}"
        rest = _setting(record, "require", [*record.experiment["require"], rule])
    elif axis.choices:
        shown = (masked(each, axis.name) for each in form[kind])
        kept = [each for each in shown if (label(each) if isinstance(each, list | dict) else each) in region.others]
        rest = _entry(record, axis.name, kind, kept or region.others)
    else:
        ends = [axis.low, max(region.others)] if region.side == "of at least" else [min(region.others), axis.high]
        rest = _entry(record, axis.name, "uniform" if kind in _UNBOUNDED else kind, ends)
    verb = "broke the constraints" if region.cause == "infeasible" else f"failed as `{region.cause}`"
    return (
        f"{len(inside & failed)} of the {len(inside)} trials with {axis.name} {region.where} {verb}, against "
        f"{len(failed - inside)} of the other {region.trials - len(inside)}. Leave that out: {rest}."
    )
