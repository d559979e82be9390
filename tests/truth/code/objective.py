import math

import optuna
from model import Model

import tunekit

VERSION = 0
LOWEST_X = 0


def train(trial):
    own = tunekit.current_trial()
    config = {
        "x": trial.suggest_int("x", LOWEST_X, LOWEST_X + 11),
        "clip": trial.suggest_categorical("clip", [math.inf, 99]),
    }
    model = Model(config, own.seed, own.dir, VERSION, lambda: own.length)
    trial.set_user_attr("cost", model.cost)
    for position in range(1, own.length + 1):
        trial.report(value := model.train(position), position)
        if trial.should_prune():
            raise optuna.TrialPruned
    model.finish()
    return value
