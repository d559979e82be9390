"""Rebuild an experiment from a search's journal, for `rerun`, `retrain` and `confirm`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tunekit.analysis.wording import is_in_its_folder
from tunekit.basics.errors import refusal, suggest
from tunekit.basics.secrets import from_the_environment
from tunekit.experiment.experiment import Experiment
from tunekit.experiment.reader import assigned
from tunekit.experiment.schema import as_written
from tunekit.experiment.validation import build_experiment, validated
from tunekit.model.trial_record import TrialRecord
from tunekit.scheduling.forks import Fork, confirmation_due, missing_confirmations
from tunekit.store.view import SearchView

_OF_A_TRIAL = ("name", "metric", "mode", "score", "epochs", "steps", "patience", "ranks", "resources", "command")
_OF_ITS_FILES = ("workdir", "root", "shared", "ignore", "inputs", "import_once")
_OF_ITS_SURROUNDINGS = ("isolation", "seed", "watchdog", "checkpoints", "storage", "mlflow", "ray", "concurrency")


def as_recorded(view: SearchView, trainable: Any = None) -> tuple[dict[str, Any], Path]:
    """How its trials run, without its space or its budget; and the folder in which they run."""
    described = view.record.experiment
    source: dict[str, Any] = described.get("source", {})
    if not source or not (trainable or is_in_its_folder(view.record)):
        message = "this search's training code was defined in a notebook or script, and is not in its folder"
        fix = "to confirm it, call `result.confirm(train)`; or move it to a module, and search `train.py:train`"
        raise refusal(message, fix)
    name = described["trainable"]
    trainable = trainable or (":".join(name.rsplit(".", 1)) if source["is_object"] else name)
    written = {
        key: from_the_environment(value)
        for key, value in as_written(described).items()
        if key in _OF_A_TRIAL + _OF_ITS_FILES + _OF_ITS_SURROUNDINGS
    }
    written |= {"trainable": trainable, "trials": 1, "output": str(view.folder.path)}
    if written["shared"] == Experiment.model_fields["shared"].default:
        del written["shared"]  # A path that the experiment names itself may become a link.
    if written.get("resources") == dict.fromkeys(("cpu", "gpu", "memory"), "auto"):
        del written["resources"]  # Then the code may ask for its own.
    return written, (view.folder.path / source["root"]).resolve()


def to_confirm(view: SearchView, top: int, seeds: int, trainable: Any = None) -> Experiment:
    record = view.record
    if not record.best and record.state != "running":
        raise refusal("this search has no trial to confirm", "`tunekit explain` shows why")
    if record.has_a_population:
        raise refusal("PBT finds a schedule, not a config to confirm", "use `tunekit retrain --set seed=1`")
    written, root = as_recorded(view, trainable)
    asked = {key: record.experiment[key] for key in ("constraints", "tradeoff")}
    experiment = validated(written | asked | {"confirm": {"top": top, "seeds": seeds}}, root)
    due = confirmation_due(experiment, record)
    for fork in [Fork(record.trials[number]) for number in due.finalists] if due else missing_confirmations(record):
        _require_an_exact_config(fork.parent if isinstance(fork, Fork) else fork)
    return experiment


def of_one_trial(view: SearchView, trial: TrialRecord, changes: Sequence[str] = (), **keys: Any) -> Experiment:
    """A search of that trial's config or schedule. A `KEY=VALUE` change may name a value without `space.`."""
    _require_an_exact_config(trial)
    written, root = as_recorded(view)
    root, suggested = keys.pop("root", None) or root, view.record.suggested
    names = {"space"} | (trial.config.keys() - Experiment.model_fields.keys())
    own = [each.removeprefix("space.") for each in changes if each.partition("=")[0].split(".")[0] in names]
    schedule = [
        {"position": position, "config": assigned(from_the_environment(each.exact_config), own)}
        for position, each in view.record.ancestry(trial)
    ]
    config: Any = schedule[0]["config"]
    interval = view.record.experiment["scheduler"].get("interval")
    scheduler = {"type": "pbt", "interval": interval, "replay": schedule} if schedule[1:] else "none"
    for name in (each.partition("=")[0].strip() for each in own if suggested):
        if name not in suggested:
            raise refusal(f"`{name}` is not a hyperparameter of this search", suggest(name, suggested))
    written = assigned(written | keys, [each for each in changes if each.removeprefix("space.") not in own])
    values = {"start_with": [config]} if suggested else {"space": {key: {"value": config[key]} for key in config}}
    return build_experiment(written | {"scheduler": scheduler} | values, root)


def _require_an_exact_config(trial: TrialRecord) -> None:
    from_the_environment(trial.config)
    if trial.literal is None:
        message = f"the journal has trial {trial.id}'s config only as JSON, which cannot hold all of its values"
        fix = "run the search itself again, with `confirm: true`, or with that config as its space and another output"
        raise refusal(message, fix)
