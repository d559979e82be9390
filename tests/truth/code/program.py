import json
import math
import os
import sys

from model import Model

VERSION = 0

own, folder, seed, length, place, *flags = [word for word in sys.argv[1:] if word != "--resume"]
values = dict(flag.lstrip("-").split("=") for flag in flags)
config = {"x": int(values["x"]), "clip": float(values["clip"])}
model = Model(config, int(seed), own, VERSION, lambda: int(length))
unit, saved = model.traits["axis"][:-1], f"{folder}/model.json"
if place == "wandb":
    import wandb

    run = wandb.init()


def report(position, value):
    if place == "output":
        print(f"{unit} {position}: loss={value} cost={model.cost}", flush=True)
    elif place == "wandb":
        run.log({unit: position, "loss": value, "cost": model.cost})
    else:
        with open(f"{folder}/metrics.jsonl", "a") as file:
            file.write(json.dumps({unit: position, "loss": value, "cost": model.cost}) + "\n")


if "--resume" in sys.argv or (model.traits["resumes"] == "by itself" and os.path.exists(saved)):
    with open(saved) as file:
        model.state = json.load(file)
    model.note("resumed")
    report(len(model.state["turns"]), model.state["turns"][-1]["value"])
for position in range(len(model.state["turns"]) + 1, min(int(length), model.stops_at or math.inf) + 1):
    if math.isnan(value := model.train(position)):
        report(position, value)
        sys.exit()
    with open(f"{saved}.new", "w") as file:
        json.dump(model.state, file)
    os.replace(f"{saved}.new", saved)
    report(position, value)
model.finish()
