"""One search over a table. Every epoch takes the same time, so the workers take turns."""

import itertools
import math
from dataclasses import dataclass

import numpy as np

WORKERS = 4


@dataclass
class Run:
    trial: int
    curve: list[float]
    epoch: int = 0


def search(make_arm, table, seed, budget, on_start=lambda trial, row: None, trials=math.inf):
    """The best loss after each of `budget` epochs. A trial gets the unused row that is nearest to its config."""
    arm = make_arm(table, seed)
    used = np.zeros(len(table.curves), bool)
    runs, trials, started = [None] * WORKERS, min(trials, len(used)), 0
    losses = []
    for worker in itertools.cycle(range(WORKERS)):
        if len(losses) == budget or (started == trials and not any(runs)):
            break
        if runs[worker] is None and started < trials:
            trial, started = started, started + 1
            distances = ((table.points - arm.ask(trial)) ** 2).sum(axis=1)
            row = np.where(used, np.inf, distances).argmin()
            used[row], runs[worker] = True, Run(trial, table.curves[row])
            on_start(trial, row)
        if run := runs[worker]:
            loss = run.curve[run.epoch]
            run.epoch += 1
            losses.append(math.inf if math.isnan(loss) else loss)
            if not arm.goes_on(run.trial, run.epoch, loss, is_last=run.epoch == len(run.curve)):
                runs[worker] = None
    return np.minimum.accumulate(losses + [math.inf] * (budget - len(losses)))
