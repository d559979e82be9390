"""A loop that carries `best` in a plain variable, which no checkpoint holds."""

from model import Model

VERSION = 0


def train(config, trial):
    model = Model(config, trial.seed, trial.dir, VERSION, lambda: trial.length)
    best = float("inf")
    for position in trial.epochs(state=model.state):
        loss = model.train(position)
        best = min(best, loss)
        trial.report(loss=loss, cost=model.cost)
        if position == model.stops_at:
            break
    model.finish()
    trial.report(turns=len(model.state["turns"]), best=best)
