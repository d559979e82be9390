"""Check what `tunekit add` and `tunekit set` ask for."""

import random
from collections.abc import Mapping
from typing import Any

from tunekit.basics.errors import InputError, refusal, suggest
from tunekit.basics.values import flatten
from tunekit.experiment.experiment import Experiment
from tunekit.experiment.settings import Watchdog
from tunekit.experiment.space.quantiles import random_draws
from tunekit.experiment.validation import budget_problems, validated
from tunekit.model.events import Draws
from tunekit.model.search_record import SearchRecord

_BUDGETS = ("trials", "time_budget", "target", "max_failed_trials", "concurrency")
_SETTABLE = (*_BUDGETS, *(f"watchdog.{name}" for name in Watchdog.model_fields))
_TRIES = 2000


def wanted_draws(experiment: Experiment, record: SearchRecord, values: Mapping[str, Any]) -> Draws:
    draws = experiment.draws_of(values)
    for name in flatten(values) if not experiment.space and record.suggested else ():
        if not any(f"{name}.".startswith(f"{known}.") for known in record.suggested):
            raise refusal(f"`{name}` is not a hyperparameter of this search", suggest(name, record.suggested))
    if not can_be_allowed(experiment, draws):
        raise refusal("that config does not meet `require`", "change it")
    return draws


def can_be_allowed(experiment: Experiment, draws: Draws) -> bool:
    """Whether the values that these draws leave open can make a config that meets `require`."""
    generator = random.Random(0)
    return any(experiment.allows(random_draws(experiment.search_space, draws, generator)) for _ in range(_TRIES))


def changed(experiment: Experiment, values: Mapping[str, Any]) -> Experiment:
    """`values` are by dotted key."""
    keys = {"name", "metric", "mode", "watchdog", *_BUDGETS}
    written = experiment.model_dump(include=keys)
    for key, value in values.items():
        if key not in _SETTABLE:
            fix = f"only the budget, `concurrency` and `watchdog` can; {suggest(key, _SETTABLE)}"
            raise refusal(f"`{key}` cannot change while a search runs", fix)
        section, _, name = key.rpartition(".")
        (written[section] if section else written)[name] = value
    checked = validated(written)
    updated = experiment.model_copy(update={key: getattr(checked, key) for key in ("watchdog", *_BUDGETS)})
    as_in_a_file = updated.model_dump(include={*_BUDGETS, "sampler", "require"})
    if problems := list(budget_problems(as_in_a_file, experiment.search_space)):
        raise InputError(*problems)
    return updated
