"""Check what `tunekit add` and `tunekit set` ask of a search, by the same rules as an experiment file."""

import random
from collections.abc import Collection, Mapping
from typing import Any

from tunekit.basics.errors import InputError, refusal, suggest
from tunekit.basics.values import flatten, is_within
from tunekit.experiment.experiment import Experiment
from tunekit.experiment.settings import Watchdog
from tunekit.experiment.validation import budget_problems, can_meet_the_rules, validated
from tunekit.model.events import Draws
from tunekit.model.search_record import SearchRecord

_BUDGETS = ("trainings", "trials", "time_budget", "target", "plateau", "max_failed_trials", "concurrency")
_SETTABLE = (*_BUDGETS, *(f"watchdog.{name}" for name in Watchdog.model_fields))


def wanted_draws(experiment: Experiment, record: SearchRecord, values: Mapping[str, Any]) -> Draws:
    """Return the draws for a config that is added by hand, or refuse it if the search could not run it."""
    draws = experiment.draws_of(values)
    if not experiment.space and record.suggested:  # An Optuna objective's names are known only from its trials.
        _refuse_unknown_names(values, record.suggested)
    if not can_be_allowed(experiment, draws):
        raise refusal("that config does not meet `require`", "change it")
    return draws


def _refuse_unknown_names(values: Mapping[str, Any], known: Collection[str]) -> None:
    """Refuse a value that is neither a known hyperparameter nor a part of one, since it would be ignored."""
    for name in flatten(values):
        if not any(is_within(name, each) for each in known):
            raise refusal(f"`{name}` is not a hyperparameter of this search", suggest(name, known))


def can_be_allowed(experiment: Experiment, draws: Draws) -> bool:
    """Tell whether the values that these draws leave open can make a config that meets `require`."""
    return can_meet_the_rules(experiment, draws, random.Random(0))


def changed(experiment: Experiment, values: Mapping[str, Any]) -> Experiment:
    """Return a copy of the experiment with these settings, by their dotted keys, or refuse them.

    Only the budget, `concurrency` and the watchdog can change while a search runs.
    """
    # Only the settable keys are validated again, with the three that every experiment needs.
    written = experiment.model_dump(include={"name", "metric", "mode", "watchdog", *_BUDGETS})
    for key, value in values.items():
        if key not in _SETTABLE:
            fix = f"only the budget, `concurrency` and `watchdog` can; {suggest(key, _SETTABLE)}"
            raise refusal(f"`{key}` cannot change while a search runs", fix)
        if key in _BUDGETS:
            written[key] = value
        else:
            written["watchdog"][key.removeprefix("watchdog.")] = value
    checked = validated(written)
    updated = experiment.model_copy(update={key: getattr(checked, key) for key in ("watchdog", *_BUDGETS)})
    as_in_a_file = updated.model_dump(include={*_BUDGETS, "sampler", "require", "repeats", "defaults"})
    if problems := list(budget_problems(as_in_a_file, experiment.search_space)):
        raise InputError(*problems)
    return updated


def why_it_cannot_be_stopped(record: SearchRecord, number: int) -> str:
    """Describe a trial that is not open. One that has not ended is of another phase, or is excluded by `require`."""
    trial = record.trials.get(number)
    if trial is None:
        return f"there is no trial {number}"
    if trial.is_final:
        return f"trial {number} has ended, as {trial.status}"
    return f"trial {number} is not due to run now"
