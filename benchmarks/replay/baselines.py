"""What tunekit is compared with. Each arm gives a trial's config, and says after each epoch whether it goes on."""

from functools import partial
from types import SimpleNamespace

import numpy as np
from ray import tune
from ray.tune.schedulers import ASHAScheduler, FIFOScheduler
from ray.tune.search.optuna import OptunaSearch

from replay.simulation import search


class RandomSearch:
    def __init__(self, table, seed):
        self.names = table.names
        self.random = np.random.default_rng(seed)
        self.scheduler = FIFOScheduler()

    def ask(self, trial):
        self.scheduler.on_trial_add(None, SimpleNamespace(trial_id=trial))
        return self.suggest(trial)

    def suggest(self, trial):
        return self.random.random(len(self.names))

    def goes_on(self, trial, epoch, loss, is_last):
        result = {"training_iteration": epoch, "loss": loss}
        decision = self.scheduler.on_trial_result(None, SimpleNamespace(trial_id=trial), result)
        return decision == "CONTINUE" and not is_last


class RandomWithAsha(RandomSearch):
    def __init__(self, table, seed):
        super().__init__(table, seed)
        self.scheduler = ASHAScheduler(metric="loss", mode="min", max_t=table.epochs)


class OptunaWithAsha(RandomWithAsha):
    def __init__(self, table, seed):
        super().__init__(table, seed)
        space = {name: tune.uniform(0, 1) for name in self.names}
        self.searcher = OptunaSearch(space, metric="loss", mode="min", seed=seed)

    def suggest(self, trial):
        config = self.searcher.suggest(str(trial))
        return [config[name] for name in self.names]

    def goes_on(self, trial, epoch, loss, is_last):
        result = {"training_iteration": epoch, "loss": loss}
        if goes_on := super().goes_on(trial, epoch, loss, is_last):
            self.searcher.on_trial_result(str(trial), result)
        else:
            self.searcher.on_trial_complete(str(trial), result)
        return goes_on


def best_after_one_epoch(table, seed, budget):
    """Rounds of ten full trainings: seven go on the first epochs of random configs, and three on the best of those."""
    rows, losses = np.random.default_rng(seed).permutation(len(table.curves)), []
    screened = round(7 * table.full_training)
    for start in range(0, len(rows), screened):
        curves = [np.nan_to_num(table.curves[row], nan=np.inf) for row in rows[start : start + screened]]
        losses += [curve[0] for curve in curves]
        for curve in sorted(curves, key=lambda curve: curve[0])[:3]:
            losses += list(curve[1:])
    return np.minimum.accumulate((losses + [np.inf] * budget)[:budget])


REFERENCE = "OptunaSearch + ASHA"
ARMS = {
    "random": partial(search, RandomSearch),
    "random + ASHA": partial(search, RandomWithAsha),
    "best after one epoch": best_after_one_epoch,
    REFERENCE: partial(search, OptunaWithAsha),
}
