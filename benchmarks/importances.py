"""How often an estimator finds the one hyperparameter of 15 that decides, and how much it gives the rest.

Each search is the real default sampler and scheduler, on a known function or on a table with unused columns added.
"""

import argparse
import math
import time
import warnings
from pathlib import Path

import numpy as np
import optuna
from replay.table import Table

from tunekit.analysis.importances import importances_of
from tunekit.experiment.validation import build_experiment
from tunekit.model.events import Reported, SearchStarted, TrialEnded
from tunekit.model.search_record import SearchRecord
from tunekit.scheduling.coordinator import Coordinator
from tunekit.views.study import to_study

NAMES = [f"x{index}" for index in range(15)]


class Journal:
    def __init__(self):
        self.record = SearchRecord()
        self.append = self.record.apply


def search(curve_of, seed, trials, epochs=9, space=None, **settings):
    """The record of a serial search. `curve_of` gives a config's losses."""
    space = space or {name: {"uniform": [0, 1]} for name in NAMES}
    basics = {"name": "x", "trainable": "a.b:c", "metric": "loss", "mode": "min", "epochs": epochs, "trials": trials}
    experiment, journal = build_experiment(basics | {"space": space, "seed": seed} | settings, Path()), Journal()
    journal.append(SearchStarted(experiment.describe()))
    coordinator = Coordinator(experiment, journal)
    while trial := coordinator.next_trial():
        ending = ("completed",)
        for epoch, loss in enumerate(curve_of(trial.config)[:epochs], 1):
            journal.append(Reported(trial.id, 1, epoch, {"loss": loss}))
            if math.isnan(loss) or coordinator.decide(trial) == "stop":
                ending = ("failed", "diverged") if math.isnan(loss) else ("pruned",)
                break
        journal.append(TrialEnded(trial.id, *ending))
        coordinator.returned(trial)
    journal.record.state = "finished"
    return journal.record


def known_functions(random):
    def curve(shape, noise):
        return lambda config: [shape(config["x7"]) + 0.3 / n + random.normal(0, noise) for n in range(1, 10)]

    return {
        "bowl": curve(lambda x: 4 * (x - 0.6) ** 2, 0.01),
        "slope, noisy": curve(lambda x: x, 0.1),
        "cliff": curve(lambda x: math.nan if x > 0.8 else -x, 0.01),
        "pure noise": curve(lambda x: 0, 0.1),
    }


def of_a_table(table):
    """Its own columns come first, and the others are unused."""
    return lambda config: table.curves[((table.points - [config[name] for name in table.names]) ** 2).sum(1).argmin()]


def by_optuna(evaluator):
    def shares(record):
        study = optuna.create_study()
        for trial in to_study(record).trials:
            if trial.value is not None:
                trial.state = optuna.trial.TrialState.COMPLETE
                study.add_trial(trial)
        return optuna.importance.get_param_importances(study, evaluator=evaluator())

    return shares


ESTIMATORS = {
    "tunekit": lambda record: importances_of(record).shares,
    "PED-ANOVA": by_optuna(optuna.importance.PedAnovaImportanceEvaluator),
    "Impurity": by_optuna(optuna.importance.MeanDecreaseImpurityImportanceEvaluator),
}


def row(name, records, used):
    cells = []
    for estimator in ESTIMATORS.values():
        answers = [shares for record in records if (shares := estimator(record))]
        right = sum(next(iter(shares)) in used for shares in answers)
        largest = max((share for shares in answers for key, share in shares.items() if key not in used), default=0)
        cells.append(f"{right} / {len(answers) - right} / {len(records) - len(answers)}; {largest:.0%}")
    print("|", " | ".join([name, *cells]), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path, nargs="*")
    parser.add_argument("--seeds", type=int, default=40)
    options = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    warnings.simplefilter("ignore")
    seeds, random = range(options.seeds), np.random.default_rng(0)
    print("Seeds in which the first is used / is unused / it cannot tell; the largest share of an unused one\n")
    print("| 40 trials |", " | ".join(ESTIMATORS), "|\n|---" + "|---" * len(ESTIMATORS) + "|")
    for name, curve_of in known_functions(random).items():
        row(name, [search(curve_of, seed, 40) for seed in seeds], [] if name == "pure noise" else ["x7"])
    for table in map(Table.read, options.tables):
        row(table.name, [search(of_a_table(table), seed, 40, table.epochs) for seed in seeds], table.names)
    large, began = search(known_functions(random)["bowl"], 0, 2000, sampler="random"), time.process_time()
    importances_of(large)
    print(f"\n2,000 trials take {time.process_time() - began:.1f} s")


if __name__ == "__main__":
    main()
