"""`tunekit.wrap`: supervised trials inside a user's own Tuner."""

import tempfile
from pathlib import Path
from typing import Any

from tunekit.basics.errors import refusal, suggest
from tunekit.experiment.validation import build_experiment
from tunekit.integrations.ray.trainables import is_rllib, is_trainable_class, registered
from tunekit.model.objective import Objective
from tunekit.own_tuner.actor import WrappedActor
from tunekit.planning import build
from tunekit.store.folder import SearchFolder
from tunekit.supervision.folder.working_folder import with_a_survey

_OF_A_TRIAL = ("steps", "score", "watchdog", "checkpoints", "patience", "seed", "ranks", "isolation", "import_once")
_SETTINGS = (*_OF_A_TRIAL, "workdir", "root", "shared", "ignore", "inputs")


def wrap(
    trainable: Any, *, epochs: int | None = None, metric: str | None = None, mode: str | None = None, **settings: Any
) -> type[WrappedActor]:
    """Training code as a Tune trainable that ends at `epochs` or `steps`, is watched, and restarts from checkpoints.

    `metric` and `mode` switch on the checks of the objective. `settings` are `steps`, `score`, `watchdog`,
    `checkpoints`, `patience`, `seed`, `ranks`, `isolation`, `import_once`, `workdir`, `root`, `shared`, `ignore` and
    `inputs`, as in an experiment file.
    """
    if unknown := [key for key in settings if key not in _SETTINGS]:
        raise refusal("is not a setting of wrap", suggest(unknown[0], _SETTINGS), (unknown[0],))
    if settings.get("patience") and not metric:
        raise refusal("needs an objective", "give `metric` and `mode` too", ("patience",))
    trainable = build.resolve_registered(trainable)
    if isinstance(trainable, str) and ":" not in trainable:
        trainable = registered(trainable)
    objective = {"metric": metric} | ({"mode": mode} if mode else {}) if metric else {"metric": "-", "mode": "min"}
    written = {"name": "wrap", "trainable": trainable, "epochs": epochs, "trials": 1, **objective, **settings}
    experiment = build_experiment(written, Path.cwd())
    plan = build.make_plan(experiment).with_rules(
        objective=experiment.objective if metric else Objective(),
        warns_of_text=False,
    )
    # Tune stages its trials in the temporary folder.
    plan = with_a_survey(plan.with_placement(folder=SearchFolder(Path(tempfile.gettempdir()))))
    is_class = is_trainable_class(trainable)
    if is_class and plan.rules.checkpoints and plan.rules.checkpoints.every is None:
        # Tune may ask a class for a checkpoint after any epoch, and takes it for that epoch's.
        plan = plan.with_rules(checkpoints=plan.rules.checkpoints.model_copy(update={"every": 1}))
    request = trainable.default_resource_request if is_class else getattr(trainable, "_resources", None)
    attributes = {
        "plan": plan.with_placement(nested=plan.placement.nested or is_rllib(trainable)),
        "seed": experiment.seed,
        "is_class": is_class,
        "request": request and build.pickled(request, "trainable"),
    }
    return type(getattr(trainable, "__name__", "train"), (WrappedActor,), attributes)
