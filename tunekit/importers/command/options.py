"""Guess from their names what a program's options are for, and in which ranges the ones that matter are searched."""

import re
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from tunekit.basics.secrets import MASK, masked
from tunekit.importers.command.observation import Option

MOST_SEARCHED = 5
_FEWEST_PRESETS = 5
_EPOCHS = r"((max|num|n|nb|total|train|num_train|training)_?)?epochs?"
_STEPS = r"(max|num|n|total|train|max_train|num_train|training)_?(steps?|iters?|iterations|timesteps|updates)"
_ROUNDS = r"n_estimators|num_boost_rounds?|num_rounds?|n_rounds|rounds|num_trees|n_trees|iterations|iters"
_LEARNING_RATE = r"((base|init(ial)?|peak|max|optim(izer)?|policy|actor|q|critic)_)?(lr|learning_?rate)"
_LEARNING_RATE += r"|lr_base|eta"
_SEED = r"(random_|manual_|rng_)?seed(_everything)?|random_state"
_NEVER_SEARCHED = re.compile(
    r"(^|_)(port|devices?|gpus?|ngpu|cuda|rank|workers?|threads?|jobs|nodes?|world_size|procs?|processes|envs|seed|id"
    r"|dir|path|file|verbose|verbosity|debug|log|logging|print|save|eval|test|val|valid|checkpoint|ckpt|resume|start"
    r"|freq|frequency|interval|every|timeout|classes|epochs?|limit|cache|prefetch|precision|bits|samples"
    r"|input|output|vocab)($|_)"
)


class Range(NamedTuple):
    form: dict[str, Any]
    reason: str


def _rounded(number: float) -> float:
    return float(f"{number:.2g}")


def _times(factor: float, value: float, most: float = float("inf")) -> dict[str, Any]:
    """Return a range around the value. It ends at `most`, unless the value itself is as large."""
    high = min(value * factor, most if value < most else 3 * value)
    return {"loguniform": [_rounded(value / factor), _rounded(high)]}


def _learning_rate(value: float) -> Range | None:
    return Range(_times(10, value, most=1.0), "a learning rate, around its own") if value > 0 else None


def _penalty(value: float) -> Range | None:
    if value > 0:
        return Range(_times(10, value), "a penalty, around its own")
    return Range({"loguniform": [1e-6, 1e-2]}, "a penalty, which the script leaves off")


def _dropout(value: float) -> Range | None:
    high = _rounded(min(max(0.5, value + 0.2), 0.9))
    return Range({"uniform": [0.0, high]}, "a dropout rate") if 0 <= value < 1 else None


def _warm_up(value: float) -> Range | None:
    if isinstance(value, float) and 0 <= value < 1:
        return Range({"uniform": [0.0, _rounded(min(max(0.2, 2 * value), 1))]}, "the share that is a warm-up")
    return Range({"int": [1, 2 * int(value)]}, "a warm-up, up to twice as long") if value >= 1 else None


def _size(value: float) -> Range | None:
    is_a_size = isinstance(value, int) and value > 1
    return Range({"int": [max(int(value) // 2, 2), 2 * int(value)]}, "from half to double") if is_a_size else None


def _share(value: float) -> Range | None:
    return Range({"uniform": [0.5, 1.0]}, "the share that each tree sees") if 0 < value <= 1 else None


WHAT_USUALLY_MATTERS: dict[str, Callable[[float], Range | None]] = {
    _LEARNING_RATE: _learning_rate,
    r"weight_?decay|wd|l2|l2_reg|reg_lambda|lambda_l2": _penalty,
    r"drop|dropout|dropout_(rate|p|prob|ratio)|drop_(rate|prob|out)|hidden_dropout_prob": _dropout,
    r"(lr_|num_)?warm_?up(_(steps|ratio|epochs|iters|proportion|frac))?": _warm_up,
    r"max_depth|num_leaves": _size,
    r"subsample|bagging_fraction|colsample_bytree|feature_fraction": _share,
    r"ent_coef|entropy_coef": lambda value: _penalty(value) if value > 0 else None,
}
WHAT_ELSE_MATTERS: dict[str, Callable[[float], Range | None]] = {r"(train_)?batch_?size": _size}
"""These are searched only in a program that has none of the above, as they also change what a training costs."""


def without_presets(options: list[Option]) -> list[Option]:
    """Leave out sections that are alternatives, such as one for each environment. Nothing says which of them is used.

    Those are recognised by many sections side by side that share their keys.
    """
    sections = [option.name.rpartition(".")[0] for option in options]
    places = [(section.rpartition(".")[0], option.key) for section, option in zip(sections, options, strict=True)]
    sections_with = Counter(places)
    return [option for option, place in zip(options, places, strict=True) if sections_with[place] < _FEWEST_PRESETS]


def ranges_that_matter(options: list[Option]) -> dict[str, Range]:
    """Return a range for each of the few options that usually decide a training, most important first."""
    return ranges_by(WHAT_USUALLY_MATTERS, options) or ranges_by(WHAT_ELSE_MATTERS, options)


def ranges_by(rules: dict[str, Callable[[float], Range | None]], options: list[Option]) -> dict[str, Range]:
    ranges = {}
    for pattern, range_around in rules.items():
        for option in _named(pattern, options):
            if option.number is not None and (found := range_around(option.number)):
                ranges[option.name] = Range({"choice": option.choices}, "its choices") if option.choices else found
    return dict(list(ranges.items())[:MOST_SEARCHED])


def range_to_offer(option: Option) -> dict[str, Any] | None:
    """Return a range for any other option that a user might want to search, or `None` if it is no hyperparameter."""
    value = option.number
    if _NEVER_SEARCHED.search(option.key) or value is None or value <= 0:
        return None
    if masked(option.value, option.key) == MASK:
        return None
    if option.choices:
        return {"choice": option.choices}
    if isinstance(value, int):
        return {"int": [max(value // 2, 1), 2 * value]}
    if 0.8 <= value < 1:  # As for a momentum or a discount, what matters is its distance from 1.
        return {"uniform": [round(max(1 - 3 * (1 - value), 0.5), 6), round(1 - (1 - value) / 3, 6)]}
    return _times(3, value, most=0.95)


def length_options(options: list[Option]) -> list[tuple[str, Option]]:
    """Return the options that may set the training's length, each with `epochs` or `steps`, likeliest first."""
    found = []
    for key, pattern in ("epochs", _EPOCHS), ("steps", _STEPS), ("epochs", _ROUNDS):
        lengths = (option for option in _named(pattern, options) if option.number and option.number >= 1)
        found += [(key, option) for option in sorted(lengths, key=lambda option: -(option.number or 0))]
    return found


def seed_option(options: list[Option]) -> Option | None:
    """Return the option for the training's seed. Of several, that is the least nested."""
    seeds = (option for option in _named(_SEED, options) if option.value is None or type(option.value) is int)
    return min(seeds, key=lambda option: option.name.count("."), default=None)


def _named(pattern: str, options: list[Option]) -> list[Option]:
    return [option for option in options if re.fullmatch(pattern, option.key)]
