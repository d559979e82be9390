"""Rebuild an experiment from a search's journal, for `rerun`, `retrain` and `confirm`."""

from collections.abc import Collection, Sequence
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
    """Return the keys that say how the search's trials run, but not its space or budget, and its project folder."""
    described = view.record.experiment
    source: dict[str, Any] = described.get("source", {})
    if not source or not (trainable or is_in_its_folder(view.record)):
        message = "this search's training code was defined in a notebook or script, and is not in its folder"
        fix = "to confirm it, call `result.confirm(train)`; or move it to a module, and search `train.py:train`"
        raise refusal(message, fix)
    if not trainable:
        trainable = described["trainable"]
        if source["is_object"]:  # A function was recorded as `module.name`.
            trainable = ":".join(trainable.rsplit(".", 1))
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
    """Return the experiment that confirms the search's best configs, or refuse if they cannot be run again."""
    record = view.record
    if not record.best and record.state != "running":
        raise refusal("this search has no trial to confirm", "`tunekit explain` shows why")
    if record.has_a_population:
        raise refusal("PBT finds a schedule, not a config to confirm", "use `tunekit retrain --set seed=1`")
    written, root = as_recorded(view, trainable)
    asked = {key: record.experiment[key] for key in ("constraints", "tradeoff")}
    experiment = validated(written | asked | {"confirm": {"top": top, "seeds": seeds}}, root)
    # Only the trials that will really run again must have a config that can be rebuilt.
    if due := confirmation_due(experiment, record):
        to_run = [record.trials[number] for number in due.finalists]
    else:
        to_run = [each.parent if isinstance(each, Fork) else each for each in missing_confirmations(record)]
    for trial in to_run:
        _require_an_exact_config(trial)
    return experiment


def of_one_trial(view: SearchView, trial: TrialRecord, changes: Sequence[str] = (), **keys: Any) -> Experiment:
    """Return an experiment that trains only this trial's config, or under PBT its schedule of configs.

    `changes` are as for `--set`, and may name a hyperparameter without `space.`. `keys` replace the search's own.
    """
    _require_an_exact_config(trial)
    written, recorded_root = as_recorded(view)
    root = keys.pop("root", None) or recorded_root
    of_the_config, of_the_experiment = _split_changes(changes, trial)
    schedule = [
        {"position": position, "config": assigned(from_the_environment(each.exact_config), of_the_config)}
        for position, each in view.record.ancestry(trial)
    ]
    config: Any = schedule[0]["config"]
    if suggested := view.record.suggested:
        _refuse_unknown_names(of_the_config, suggested)
    written = assigned(written | keys, of_the_experiment)
    written["scheduler"] = "none"
    if len(schedule) > 1:
        interval = view.record.experiment["scheduler"].get("interval")
        written["scheduler"] = {"type": "pbt", "interval": interval, "replay": schedule}
    if suggested:  # An Optuna objective has no `space`.
        written["start_with"] = [config]
    else:
        written["space"] = {key: {"value": value} for key, value in config.items()}
    return build_experiment(written, root)


def _split_changes(changes: Sequence[str], trial: TrialRecord) -> tuple[list[str], list[str]]:
    """Return the changes of hyperparameters, and the others. A name that is also a key of experiments means the key."""
    config_names = {"space"} | (trial.config.keys() - Experiment.model_fields.keys())
    of_the_config, others = [], []
    for change in changes:
        if change.partition("=")[0].split(".")[0] in config_names:
            of_the_config.append(change.removeprefix("space."))
        else:
            others.append(change)
    return of_the_config, others


def _refuse_unknown_names(changes: list[str], known: Collection[str]) -> None:
    """Refuse a change of a name that an Optuna objective never asks for, as it would silently have no effect."""
    for change in changes:
        name = change.partition("=")[0].strip()
        if name not in known:
            raise refusal(f"`{name}` is not a hyperparameter of this search", suggest(name, known))


def _require_an_exact_config(trial: TrialRecord) -> None:
    """Refuse a trial whose config cannot be rebuilt from the journal, as it would be trained with other values."""
    from_the_environment(trial.config)  # This refuses a secret whose variable is not set.
    # There is no literal if the config holds an object, which the journal has only as text.
    if trial.literal is None:
        message = f"the journal has trial {trial.id}'s config only as JSON, which cannot hold all of its values"
        fix = "run the search itself again, with `confirm: true`, or with that config as its space and another output"
        raise refusal(message, fix)
