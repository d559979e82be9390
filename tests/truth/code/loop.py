from model import Model

VERSION = 0


def train(config, trial):
    model = Model(config, trial.seed, trial.dir, VERSION, lambda: trial.length)
    for position in getattr(trial, model.traits["axis"])(state=model.state):
        trial.report(loss=model.train(position), cost=model.cost)
    model.note("end")
