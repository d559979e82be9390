"""tunekit as an arm of the replay."""

import math
from pathlib import Path

from tunekit.experiment.validation import build_experiment
from tunekit.model.events import Reported, SearchStarted, TrialEnded
from tunekit.model.search_record import SearchRecord
from tunekit.model.trial_record import TrialRecord
from tunekit.sampling.sampler import Sampler
from tunekit.sampling.warm_start import best_configs, leading_configs
from tunekit.scheduling.pruning import Pruner


class Tunekit:
    """The real sampler and pruner. A NaN ends a trial as diverged, as the watchdog does."""

    def __init__(self, table, seed, sources=(), weights=None, **settings):
        self.names = table.names
        space = {name: {"uniform": [0, 1]} for name in self.names}
        basics = {"name": "replay", "trainable": "replay:train", "metric": "loss", "mode": "min", "time_budget": 1}
        experiment = build_experiment(
            basics | {"epochs": table.epochs, "space": space, "seed": seed} | settings, Path()
        )
        self.objective = experiment.objective
        self.sampler = Sampler(
            experiment, warm_start_configs=best_configs([*map(leading_configs, sources)], experiment)
        )
        self.pruner = Pruner(experiment, weights)
        self.record = SearchRecord()
        self.record.apply(SearchStarted(experiment.describe()))
        self.running = {}

    def ask(self, trial):
        draws = self.sampler.ask(trial, self.running.values())
        self.running[trial] = self.record.trials[trial] = TrialRecord(trial, self.objective, draws, draws)
        return [draws[name] for name in self.names]

    def goes_on(self, trial, epoch, loss, is_last, **metrics):
        record = self.running[trial]
        record.apply(Reported(trial, 1, epoch, {"loss": loss, **metrics}))
        if math.isnan(loss):
            record.apply(TrialEnded(trial, "failed", "diverged"))
        elif self.pruner.judge(record) == "stop":
            record.apply(TrialEnded(trial, "pruned", None))
        elif is_last:
            record.apply(TrialEnded(trial, "completed", None))
        if record.is_final:
            self.sampler.tell(self.running.pop(trial))
            self.pruner.finish(record)
        return not record.is_final
