"""`epochs_to_a_good_model.py` in seconds, on tables that have `elapsed_s`, also when preferring cheap configs.

That arm is told each row's true cost, which no real search knows, and drops the dearer half of its candidates.
"""

from functools import partial
from unittest.mock import patch

import numpy as np
from epochs_to_a_good_model import FULL_TRAININGS, command_line, print_row, quieten, speed_ups, with_interval
from replay.baselines import OptunaWithAsha
from replay.simulation import WORKERS
from replay.table import Table
from replay.tunekit_arm import Tunekit

from tunekit.sampling import auto

POINTS_PER_BUDGET = 500


def nearest_row(table, point, used=False):
    return np.where(used, np.inf, ((table.points - point) ** 2).sum(axis=1)).argmin()


def ranks_in_time(make_arm, table, costs, seed, moments):
    """The rank of the best epoch that has ended by each moment. `costs` are each row's seconds per epoch."""
    arm, used = make_arm(table, seed), np.zeros(len(costs), bool)
    running, times, losses = [], [0.0], [np.inf]
    while times[-1] < moments[-1]:
        while len(running) < WORKERS and not used.all():
            row = nearest_row(table, arm.ask(trial := int(used.sum())), used)
            used[row] = True
            running.append((times[-1] + costs[row], trial, row, 1))
        if not running:
            break
        now, trial, row, epoch = running.pop(running.index(min(running)))
        loss = table.curves[row][epoch - 1]
        times.append(now)
        losses.append(np.fmin(loss, losses[-1]))
        if arm.goes_on(trial, epoch, loss, is_last=epoch == len(table.curves[row])):
            running.append((now + costs[row], trial, row, epoch + 1))
    return table.rank(np.array(losses)[np.searchsorted(times, moments, side="right") - 1])


def preferring_cheap_configs(table, costs):
    def cheaper_half(*arguments, draw=auto._candidates):
        candidates = np.concatenate([draw(*arguments), draw(*arguments)])
        order = np.argsort([costs[nearest_row(table, point)] for point in candidates])
        return candidates[order[: len(order) // 2]]

    return patch.object(auto, "_candidates", cheaper_half)


def seconds_per_epoch(path):
    with np.load(path) as file:
        seconds, epochs = file["elapsed_s"], np.maximum(file["length"], 1)
    costs = np.fmax.reduce(seconds.reshape(len(epochs), -1), axis=1) / epochs
    return np.where(costs > 0, costs, np.nanmedian(costs))


def main():
    options, figures = command_line(__doc__).parse_args(), []
    quieten()
    print_row("Table", "tunekit", "Preferring cheap configs")
    print_row(*["---"] * 3)
    for path in options.folders:
        table, costs = Table.read(path), seconds_per_epoch(path)
        step = FULL_TRAININGS * table.full_training * costs.mean() / WORKERS / POINTS_PER_BUDGET
        moments, seeds = step * np.arange(1, POINTS_PER_BUDGET + 1), range(options.seeds)
        replay = partial(ranks_in_time, table=table, costs=costs, moments=moments)
        reference, own = (np.array([replay(arm, seed=seed) for seed in seeds]) for arm in (OptunaWithAsha, Tunekit))
        with preferring_cheap_configs(table, costs):
            cheap = np.array([replay(Tunekit, seed=seed) for seed in seeds])
        figures.append([speed_ups(arm, reference, np.random.default_rng(0)) for arm in (own, cheap)])
        print_row(table.name, *(with_interval([each]) for each in figures[-1]))
    print_row("Geometric mean", *map(with_interval, zip(*figures, strict=True)))


if __name__ == "__main__":
    main()
