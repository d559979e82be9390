from model import Model

VERSION = 0


def train(config, trial):
    model = Model(config, trial.seed, trial.dir, VERSION, lambda: trial.length)
    if "baseline" in model.habits:
        trial.report(loss=model.unbeatable, step=0)
    for position in range(1, trial.length + 1):
        count = model.count(position)
        loss = model.train(position)
        if "several reports" in model.habits:
            trial.report(cost=model.cost, **(count if config["x"] % 2 else {}))
            trial.report(loss=loss, **count)
        else:
            trial.report(loss=loss, cost=model.cost, **count)
        if position == model.stops_at:
            break
    model.finish()
