"""Load a model from a checkpoint that has a framework's format, without importing the framework."""

from pathlib import Path
from typing import Any

from tunekit.basics.errors import TunekitError
from tunekit.training.state.objects import load_objects

LIGHTNING = "lightning"
"""The name under which a checkpoint holds Lightning's own."""


def load_framework_weights(folder: Path, model: Any) -> bool:
    """Load the weights from a checkpoint of Lightning's or Hugging Face's, and return whether it was one.

    This lets the user restore the winner's `model` in the same way, whichever loop has trained it.
    """
    if (folder / "model.pt").exists():  # A plain loop has saved the model.
        return False
    if (folder / f"{LIGHTNING}.pt").exists():
        checkpoint: dict[str, Any] = {}
        load_objects(folder, {LIGHTNING: checkpoint})
        model.load_state_dict(checkpoint["state_dict"])
        return True
    if (folder / "model.safetensors").exists():
        _load_safetensors(folder / "model.safetensors", model)
        return True
    if (folder / "trainer_state.json").exists():
        raise TunekitError(f"the checkpoint holds an adapter or shards; load it with from_pretrained('{folder}')")
    return False


def _load_safetensors(file: Path, model: Any) -> None:
    """Load the weights. A pretrained model's tied weights are saved only once, and take safetensors' own loader."""
    from safetensors.torch import load_file, load_model

    weights = load_file(file)
    if weights.keys() == model.state_dict().keys():
        model.load_state_dict(weights)
    else:
        load_model(model, file)
