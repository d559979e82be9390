"""What the sampler and the scheduler cost the driver per trial as a search grows, and what a resume's replay costs.

Losses are made up, four trials run at a time, and all times are this process's CPU time. A short search and a
long one take turns over their last trials, so that a busy machine slows both alike.
"""

import argparse
import itertools
import random
import time
from pathlib import Path

import numpy as np

from tunekit.experiment.validation import build_experiment
from tunekit.model.events import Reported, TrialEnded
from tunekit.model.trial_record import TrialRecord
from tunekit.sampling.sampler import Sampler
from tunekit.scheduling.pruning import Pruner

TRIALS = 2000
EPOCHS = 50
WORKERS = 4
WINDOW = 50
SPACE = {f"x{axis}": {"uniform": [0, 1]} for axis in range(6)}


def report(trial, noise):
    epoch = trial.epochs + 1
    loss = sum((share - 0.3) ** 2 for share in trial.draws.values()) + 1 / epoch + noise.gauss(0, 0.02)
    trial.apply(Reported(trial.id, 1, epoch, {"loss": loss}))


def search(experiment):
    """Yields each trial as it starts."""
    sampler, pruner, noise = Sampler(experiment), Pruner(experiment), random.Random(0)
    numbers, running = itertools.count(), {}
    for worker in itertools.cycle(range(WORKERS)):
        if worker not in running:
            number = next(numbers)
            draws = sampler.ask(number, running.values())
            running[worker] = TrialRecord(number, experiment.objective, draws, draws)
            yield running[worker]
        trial = running[worker]
        report(trial, noise)
        if pruner.judge(trial) == "stop" or trial.epochs == EPOCHS:
            trial.apply(TrialEnded(trial.id, "completed" if trial.epochs == EPOCHS else "pruned", None))
            sampler.tell(running.pop(worker))
            pruner.finish(trial)


def add_trial(trials, source):
    """Returns the milliseconds that it took."""
    start = time.process_time()
    trials.append(next(source))
    return 1000 * (time.process_time() - start)


def replay_seconds(experiment, trials):
    """Up to the first new config, with every trial made to run in full."""
    noise = random.Random(0)
    for trial in trials:
        while trial.epochs < EPOCHS:
            report(trial, noise)
        trial.apply(TrialEnded(trial.id, "completed", None))
    start = time.process_time()
    sampler, pruner = Sampler(experiment), Pruner(experiment)
    for trial in trials:
        sampler.add(trial.id, trial.draws)
        sampler.tell(trial)
        pruner.finish(trial)
    sampler.ask(len(trials))
    return time.process_time() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("samplers", nargs="*", default=["auto", "tpe"])
    print(f"| Sampler | Per trial at 200 | At {TRIALS:,} | Ratio | Replay of {TRIALS * EPOCHS:,} reports |")
    print("|---|---|---|---|---|")
    for name in parser.parse_args().samplers:
        basics = {"name": "cost", "trainable": "cost:train", "metric": "loss", "mode": "min", "trials": TRIALS}
        experiment = build_experiment(basics | {"epochs": EPOCHS, "space": SPACE, "sampler": name}, Path())
        short, long = search(experiment), search(experiment)
        few, trials = list(itertools.islice(short, 200 - WINDOW)), list(itertools.islice(long, TRIALS - WINDOW))
        early, late = np.mean([(add_trial(few, short), add_trial(trials, long)) for _ in range(WINDOW)], axis=0)
        replay = replay_seconds(experiment, trials)
        print(f"| {name} | {early:.1f} ms | {late:.1f} ms | {late / early:.2f} | {replay:.2f} s |", flush=True)


if __name__ == "__main__":
    main()
