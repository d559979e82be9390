"""What a search will take: its trials, epochs, time and disk."""

import math
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise

from tunekit.local.dry_run import Timing
from tunekit.spec.experiment import MOST_TRIALS_COUNTED, Experiment
from tunekit.training.integrations.ray_forms import Bundles

_KEPT_WHILE_RUNNING = 3  # A trial's best checkpoint, and its last two.


@dataclass(frozen=True)
class Forecast:
    trials: int
    epochs: int
    seconds: float
    seconds_unpruned: float


def needs(bundles: Bundles) -> dict[str, float]:
    total: Counter[str] = Counter()
    for bundle in bundles:
        total.update(bundle)
    return dict(total)


def mean_epochs(experiment: Experiment, trials: int | None) -> float:
    """Per trial. ASHA lets a rung's first trial through, and then at most one in `reduction`; others prune none."""
    reaching, epochs = float(trials or MOST_TRIALS_COUNTED), 0.0
    for start, end in pairwise([0, *map(math.ceil, experiment.rungs or []), experiment.epochs]):
        epochs += reaching * (end - start)
        reaching = 1 + (reaching - 1) / experiment.scheduler.reduction
    return epochs / (trials or MOST_TRIALS_COUNTED)


def forecast(experiment: Experiment, timing: Timing, saving: float, concurrency: int) -> Forecast:
    """`saving` is the seconds that one checkpoint takes."""
    trials, budget = experiment.planned_trials, experiment.time_budget or math.inf
    every = experiment.checkpoints and experiment.checkpoints.every
    epoch = timing.epoch + saving / (every if isinstance(every, int) else 1)
    epochs = mean_epochs(experiment, trials)
    usual, longest = ((timing.overhead or 0.0) + epoch * length for length in (epochs, experiment.epochs))
    started = math.ceil(min(trials or math.inf, budget * concurrency / max(usual, 0.01)))
    rounds = max(started / concurrency, 1)
    seconds = min(max(rounds * usual, longest), budget)
    return Forecast(started, round(started * epochs), seconds, min(math.ceil(rounds) * longest, budget))


def checkpoint_bytes(experiment: Experiment, size: int, trials: int, concurrency: int) -> int:
    """At the peak, while trials run."""
    running = min(concurrency, trials)
    ended = min(experiment.checkpoints.keep if experiment.checkpoints else 0, trials - running)
    return size * (ended + running * min(_KEPT_WHILE_RUNNING, experiment.epochs))
