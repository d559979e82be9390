"""`scheduler: pbt` beside Ray's `PopulationBasedTraining` and the best fixed config, from the same first rates."""

import argparse
import json
import shutil
import sys
from statistics import fmean, geometric_mean

from stage import TUNEKIT, print_head, print_row, staged
from work import populations
from work.populations import EPOCHS, INTERVAL, POPULATION, RATES, first_rates


def fixed(problem, seed):
    def last_loss(lr):
        state = {}
        return [getattr(populations, problem)(state, lr) for _ in range(EPOCHS)][-1]

    return min(map(last_loss, first_rates(seed))), None


def tunekits(problem, seed):
    experiment = {"trainable": "populations.py:train", "metric": "loss", "mode": "min", "score": "last", "seed": seed}
    experiment |= {"epochs": EPOCHS, "scheduler": {"type": "pbt", "population": POPULATION, "interval": INTERVAL}}
    experiment |= {"space": {"lr": {"loguniform": RATES}, "problem": problem}, "mlflow": False}
    with staged(experiment | {"start_with": [{"lr": lr} for lr in first_rates(seed)]}) as stage:
        shutil.copy(populations.__file__, stage.path)
        stage.seconds(*TUNEKIT, "search", "exp.json")
        record = stage.folder.read()
    return record.best.score, record.spent


def rays(problem, seeds):
    with staged({}) as stage:
        stage.seconds(sys.executable, populations.__file__, problem, str(seeds))
        return json.loads((stage.path / "results").read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--problems", nargs="+", default=["quadratic", "digits"])
    options = parser.parse_args()

    print_head("Means over the seeds, without the start of Ray", "Problem", "Arm", "Last loss", "Seconds")
    for problem in options.problems:
        for arm, results in {
            "tunekit": [tunekits(problem, seed) for seed in range(options.seeds)],
            "Ray's PBT": rays(problem, options.seeds),
            "The best fixed rate of the eight": [fixed(problem, seed) for seed in range(options.seeds)],
        }.items():
            losses, seconds = zip(*results, strict=True)
            print_row(problem, arm, f"{geometric_mean(losses):.4g}", f"{fmean(seconds):.1f}" if seconds[0] else "")


if __name__ == "__main__":
    main()
