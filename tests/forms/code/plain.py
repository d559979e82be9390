import random

from visits import visit


def loop(config, trial):
    state = {"loss": 0.0}
    for epoch in trial.epochs(state=state):
        visit(config, epoch)
        state["loss"] -= random.random()
        trial.report(state)


def generator(config, trial):
    state = {"loss": 0.0}
    for epoch in trial.epochs(state=state):
        visit(config, epoch)
        state["loss"] -= random.random()
        yield state
