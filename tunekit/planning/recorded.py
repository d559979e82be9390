"""Rebuild an experiment from a search's journal, for `rerun`, `retrain` and `confirm`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tunekit.review.view import SearchView
from tunekit.spec.errors import refusal
from tunekit.spec.experiment import Experiment
from tunekit.spec.reader import assigned
from tunekit.spec.schema import as_written
from tunekit.spec.validation import build_experiment
from tunekit.store.trial_record import TrialRecord

_OF_A_TRIAL = ("name", "metric", "mode", "score", "epochs", "steps", "patience", "ranks", "resources", "command")
_OF_ITS_SURROUNDINGS = ("isolation", "seed", "watchdog", "checkpoints", "storage", "mlflow", "ray", "concurrency")


def as_recorded(view: SearchView) -> tuple[dict[str, Any], Path]:
    """How its trials run, without its space or its budget; and the folder in which they run."""
    described = view.record.experiment
    source: dict[str, Any] = described.get("source", {})
    trainable = described.get("trainable")
    if source.get("is_object") and trainable and not trainable.startswith(("__main__.", "functools.")):
        trainable = ":".join(trainable.rsplit(".", 1))
    elif source.get("is_object") or not source:
        message = "this search's training code was defined in a notebook or script, and is not in its folder"
        raise refusal(message, "move it to a module, and search `trainable: train.py:train`")
    written = {key: value for key, value in as_written(described).items() if key in _OF_A_TRIAL + _OF_ITS_SURROUNDINGS}
    written |= {"trainable": trainable, "trials": 1, "output": str(view.folder.path)}
    if written.get("resources") == {"cpu": 1, "gpu": 0, "memory": "auto"}:
        del written["resources"]  # Then the code may ask for its own.
    return written, (view.folder.path / source["root"]).resolve()


def of_one_trial(view: SearchView, trial: TrialRecord, changes: Sequence[str] = (), **keys: Any) -> Experiment:
    """A search of that trial's config. A `KEY=VALUE` change may name one of its values without `space.`."""
    written, root = as_recorded(view)
    root = keys.pop("root", None) or root
    is_optunas = bool(view.record.suggested)
    home = "start_with" if is_optunas else "space"
    names = {"space"} | (trial.config.keys() - Experiment.model_fields.keys())
    own = [each.removeprefix("space.") for each in changes if each.partition("=")[0].split(".")[0] in names]
    config = assigned(trial.config, own)
    written = assigned(written | keys, [each for each in changes if each.removeprefix("space.") not in own])
    values = [config] if is_optunas else {name: {"value": value} for name, value in config.items()}
    return build_experiment(written | {"scheduler": "none", home: values}, root)
