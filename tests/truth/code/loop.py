from model import Model

VERSION = 0


def train(config, trial):
    model = Model(config, trial.seed, trial.dir, VERSION, lambda: trial.length)
    if "baseline" in model.habits:
        trial.report(loss=model.unbeatable)
    for position in trial.epochs(state=model.state):
        if "several reports" in model.habits:
            trial.report(cost=model.cost)
        trial.report(loss=model.train(position), cost=model.cost)
        if position == model.stops_at:
            break
    model.finish()
    trial.report(turns=len(model.state["turns"]))
