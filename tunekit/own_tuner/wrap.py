"""`tunekit.wrap`: supervised trials inside a user's own Tuner."""

import tempfile
from pathlib import Path
from typing import Any

from tunekit.basics.errors import refusal, suggest
from tunekit.experiment.experiment import Experiment
from tunekit.experiment.validation import build_experiment
from tunekit.integrations.ray.trainables import is_rllib, is_trainable_class, registered
from tunekit.model.objective import Objective
from tunekit.own_tuner.actor import WrappedActor
from tunekit.planning import build
from tunekit.protocol.plan import Plan
from tunekit.store.folder import SearchFolder
from tunekit.supervision.folder.working_folder import with_a_survey

_OF_A_TRIAL = ("steps", "score", "watchdog", "checkpoints", "patience", "seed", "ranks", "isolation", "import_once")
_SETTINGS = (*_OF_A_TRIAL, "workdir", "root", "shared", "ignore", "inputs")


def wrap(
    trainable: Any, *, epochs: int | None = None, metric: str | None = None, mode: str | None = None, **settings: Any
) -> type[WrappedActor]:
    """Return a Tune trainable that ends at `epochs` or `steps`, is watched, and restarts from checkpoints.

    `metric` and `mode` switch on the checks of the objective. `settings` are `steps`, `score`, `watchdog`,
    `checkpoints`, `patience`, `seed`, `ranks`, `isolation`, `import_once`, `workdir`, `root`, `shared`, `ignore` and
    `inputs`, as in an experiment file.
    """
    _refuse_bad_settings(settings, metric)
    trainable = build.resolve_registered(trainable)
    if isinstance(trainable, str) and ":" not in trainable:
        trainable = registered(trainable)
    written = {"name": "wrap", "trainable": trainable, "epochs": epochs, "trials": 1}
    experiment = build_experiment(written | _objective_keys(metric, mode) | settings, Path.cwd())
    is_class = is_trainable_class(trainable)
    request = trainable.default_resource_request if is_class else getattr(trainable, "_resources", None)
    attributes = {
        "plan": _plan_in_a_tuner(experiment, has_an_objective=bool(metric)),
        "seed": experiment.seed,
        "is_class": is_class,
        "request": request and build.pickled(request, "trainable"),
    }
    return type(getattr(trainable, "__name__", "train"), (WrappedActor,), attributes)


def _refuse_bad_settings(settings: dict[str, Any], metric: str | None) -> None:
    """Refuse the keys of an experiment that concern a whole search, as in a Tuner those are Tune's business.

    Misspelt keys are refused too, and so is `patience` without a metric to judge by.
    """
    for key in settings:
        if key not in _SETTINGS:
            raise refusal("is not a setting of wrap", suggest(key, _SETTINGS), (key,))
    if settings.get("patience") and not metric:
        raise refusal("needs an objective", "give `metric` and `mode` too", ("patience",))


def _objective_keys(metric: str | None, mode: str | None) -> dict[str, Any]:
    """Return the experiment's `metric` and `mode`.

    An experiment must have an objective, but a Tuner need not give one. It then gets a placeholder, which the plan
    drops.
    """
    if not metric:
        return {"metric": "-", "mode": "min"}
    return {"metric": metric, "mode": mode} if mode else {"metric": metric}


def _plan_in_a_tuner(experiment: Experiment, has_an_objective: bool) -> Plan:
    """Return the plan by which wrapped trials run. It differs from a search's where Tune has the say.

    Values that are no numbers go on to Tune, so they earn no warning. RLlib starts actors, so it must run as one.
    """
    objective = experiment.objective if has_an_objective else Objective()
    plan = build.make_plan(experiment).with_rules(objective=objective, warns_of_text=False)
    # Tune stages its trials in the temporary folder.
    plan = with_a_survey(plan.with_placement(folder=SearchFolder(Path(tempfile.gettempdir()))))
    checkpoints = plan.rules.checkpoints
    if is_trainable_class(experiment.trainable) and checkpoints and checkpoints.every is None:
        # Tune may ask a class for a checkpoint after any epoch, and takes it for that epoch's.
        plan = plan.with_rules(checkpoints=checkpoints.model_copy(update={"every": 1}))
    return plan.with_placement(nested=plan.placement.nested or is_rllib(experiment.trainable))
