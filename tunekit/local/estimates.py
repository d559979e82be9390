"""Estimate from one short trial what a search will take: its trials, training, time and disk."""

import bisect
import math
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise

from tunekit.basics.units import count, format_size
from tunekit.experiment.experiment import MOST_TRIALS_COUNTED, Experiment
from tunekit.integrations.ray.trainables import Bundles
from tunekit.local.dry_run import Timing
from tunekit.protocol.plan import Plan
from tunekit.scheduling.auto import LONG_RUN, PILOT_TRIALS, leniency
from tunekit.system import machine

_SHARE_AFTER_ONE_SCORE = 0.3
_CONFIGS_REPEATED = 3
_KEPT_WHILE_RUNNING = 3  # A trial's best checkpoint, and its last two.


@dataclass(frozen=True)
class Forecast:
    trials: int
    length: int
    """The epochs or steps of all trials together."""
    seconds: float
    seconds_unpruned: float


def needs(bundles: Bundles) -> dict[str, float]:
    """Add up one trial's bundles by resource, so that `check` can tell how many trials fit on this machine."""
    total: Counter[str] = Counter()
    for bundle in bundles:
        total.update(bundle)
    return dict(total)


def gpu_plan(plan: Plan, cards: int, held: int | None, by_cpus: int) -> tuple[int, str]:
    """Return how many trials run at once here, and why. `held` is the first trial's GPU memory, if known."""
    placement = plan.placement
    if placement.gpu_rule == "hide" or cards < placement.ranks:
        return by_cpus, f"trials will not see the {count(cards, 'GPU')} here"
    holds = f"trial 0 held {format_size(held)}; " if held else ""
    at_once = min(cards // placement.ranks, by_cpus)
    if placement.gpu_rule == "pack":
        return at_once, f"{holds}each GPU takes more trials while that is quicker, which the estimate leaves out"
    if held == 0:
        return by_cpus, "trial 0 used none, so after the first scores trials will reserve none and see none"
    threads = plan.on_a_node({"CPU": machine.cpus(), "GPU": cards}, has_gpu=True).placement.threads
    return at_once, f"{holds}each trial gets its own, with {count(threads, 'thread')}, so {at_once} will run at once"


def mean_length(experiment: Experiment, trials: int | None, interval: float = 1) -> float:
    """Return the mean epochs or steps of a trial, if scores come at this interval.

    ASHA lets a rung's first trial through, and then at most one in `reduction`. What `auto` does depends on the
    curves, so its figure can be off by half or double. Other schedulers are taken to prune none.
    """
    last = experiment.axis.end
    judged = sorted({at for rung in experiment.rungs or [] if (at := math.ceil(rung / interval) * interval) < last})
    total = reaching = float(trials or MOST_TRIALS_COUNTED)
    length = 0.0
    for start, end in pairwise([0, *judged, last]):
        length += reaching * (end - start)
        if experiment.scheduler.type == "auto":
            age = end / judged[0] if judged else 1
            sure = min(PILOT_TRIALS if age < LONG_RUN else 2, total)
            share = math.sqrt(leniency(experiment)) * _SHARE_AFTER_ONE_SCORE / math.sqrt(age)
            reaching = sure + (total - sure) * min(share, 1)
        else:
            reaching = 1 + (reaching - 1) / experiment.scheduler.reduction
    return length / total


def _trials_paid_for(experiment: Experiment, trainings: int, interval: float) -> int:
    """Return how many trials, pruned as usual, add up to so many full trainings."""

    def trainings_of(trials: int) -> float:
        return trials * mean_length(experiment, trials, interval) / experiment.axis.end

    return max(bisect.bisect(range(1, MOST_TRIALS_COUNTED), trainings + 1e-9, key=trainings_of), 1)


def forecast(experiment: Experiment, timing: Timing, saving: float, concurrency: int) -> Forecast:
    """Estimate the search's length and time. `saving` is the seconds that one checkpoint takes."""
    trials, budget = experiment.planned_trials, experiment.time_budget or math.inf
    every = experiment.checkpoints and experiment.checkpoints.every
    between_saves = every if isinstance(every, int) else timing.interval
    seconds_per_unit, overhead = timing.unit + saving / between_saves, timing.overhead or 0.0
    mean = mean_length(experiment, trials, timing.interval)
    usual_trial = overhead + seconds_per_unit * mean
    full_trial = overhead + seconds_per_unit * experiment.axis.end
    started = math.ceil(min(trials or MOST_TRIALS_COUNTED, budget * concurrency / max(usual_trial, 0.01)))
    repeats = min(started, _CONFIGS_REPEATED) * (experiment.repeats - 1)
    if experiment.trainings:
        repeats = min(repeats, experiment.trainings // 2)
        started = min(started, _trials_paid_for(experiment, experiment.trainings - repeats, timing.interval))
        mean = mean_length(experiment, started, timing.interval)
        usual_trial = overhead + seconds_per_unit * mean
    rounds, rounds_of_repeats = max(started / concurrency, 1), repeats / concurrency
    # However many are pruned, the search lasts as long as one full trial.
    pruned = max(rounds * usual_trial, full_trial) + rounds_of_repeats * full_trial
    unpruned = math.ceil(rounds + rounds_of_repeats) * full_trial
    return Forecast(
        trials=started,
        length=round(started * mean) + repeats * experiment.axis.end,
        seconds=min(pruned + timing.loading, budget),
        seconds_unpruned=min(unpruned + timing.loading, budget),
    )


def checkpoint_bytes(experiment: Experiment, size: int, trials: int, concurrency: int) -> int:
    """Return the most disk space that a search's checkpoints of this size take at once, which is while trials run."""
    running = trials if experiment.interval else min(concurrency, trials)
    ended = min(experiment.checkpoints.keep if experiment.checkpoints else 0, trials - running)
    return size * (ended + running * min(_KEPT_WHILE_RUNNING, experiment.axis.end))
