"""A serial search on the real sampler and pruner, without Ray. A trial's loss falls towards its config's `x`."""

from pathlib import Path

from tunekit.experiment.validation import build_experiment
from tunekit.model.events import Reported, TrialEnded
from tunekit.model.trial_record import TrialRecord
from tunekit.sampling.sampler import Sampler
from tunekit.scheduling.pruning import Pruner


def experiment(space, **settings):
    basics = {"name": "n", "trainable": "m:f", "metric": "loss", "mode": "min", "epochs": 1, "trials": 999}
    return build_experiment(basics | {"space": space} | settings, Path())


def run(experiment, count, earlier=(), cause=lambda config: None, prune_all=False):
    sampler, pruner, trials = Sampler(experiment), Pruner(experiment), list(earlier)
    for trial in trials:
        sampler.add(trial.id, trial.draws)
        sampler.tell(trial)
        pruner.finish(trial)
    while len(trials) < count and (draws := sampler.ask(len(trials))) is not None:
        trial = TrialRecord(len(trials), experiment.objective, experiment.search_space.config(draws), draws)
        status = "completed"
        for epoch in range(1, experiment.epochs + 1):
            trial.apply(Reported(trial.id, 1, epoch, {"loss": trial.config.get("x", 0) + 1 / epoch}))
            if pruner.judge(trial) == "stop" or prune_all:
                status = "pruned"
                break
        trial.apply(TrialEnded(trial.id, "failed" if cause(trial.config) else status, cause(trial.config)))
        sampler.tell(trial)
        pruner.finish(trial)
        trials.append(trial)
    return trials
