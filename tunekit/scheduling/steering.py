"""Check what `tunekit add` and `tunekit set` ask for."""

import random
from collections.abc import Mapping
from typing import Any

from tunekit.spec.errors import refusal, suggest
from tunekit.spec.events import Draws
from tunekit.spec.experiment import Experiment
from tunekit.spec.quantiles import random_draws
from tunekit.spec.settings import Watchdog
from tunekit.spec.validation import validated
from tunekit.store.records import SearchRecord

_BUDGETS = ("trials", "time_budget", "target", "max_failed_trials", "concurrency")
_SETTABLE = (*_BUDGETS, *(f"watchdog.{name}" for name in Watchdog.model_fields))
_TRIES = 2000


def wanted_draws(experiment: Experiment, record: SearchRecord, values: Mapping[str, Any]) -> Draws:
    draws, generator = experiment.draws_of(values), random.Random(0)
    for name in draws if not experiment.space and record.suggested else ():
        if name not in record.suggested:
            raise refusal(f"`{name}` is not a hyperparameter of this search", suggest(name, record.suggested))
    if not any(experiment.allows(random_draws(experiment.search_space, draws, generator)) for _ in range(_TRIES)):
        raise refusal("that config does not meet `require`", "change it")
    return draws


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
    if not (checked.trials or checked.time_budget or experiment.search_space.is_finite):
        raise refusal("the search would have no end", "keep `trials` or `time_budget`")
    return experiment.model_copy(update={key: getattr(checked, key) for key in ("watchdog", *_BUDGETS)})
