"""Load a model from a checkpoint that has a framework's format, without importing the framework."""

from pathlib import Path
from typing import Any

from tunekit.basics.errors import TunekitError
from tunekit.training.state.objects import load_objects

LIGHTNING = "lightning"


def load_framework_weights(folder: Path, model: Any) -> bool:
    """False if this is no checkpoint of Lightning's or Hugging Face's."""
    if (folder / "model.pt").exists():
        return False
    if (folder / f"{LIGHTNING}.pt").exists():
        checkpoint: dict[str, Any] = {}
        load_objects(folder, {LIGHTNING: checkpoint})
        model.load_state_dict(checkpoint["state_dict"])
    elif (folder / "model.safetensors").exists():
        from safetensors.torch import load_file, load_model

        if (weights := load_file(folder / "model.safetensors")).keys() == model.state_dict().keys():
            model.load_state_dict(weights)
        else:
            load_model(model, folder / "model.safetensors")  # A pretrained model's tied weights are saved once.
    elif (folder / "trainer_state.json").exists():
        raise TunekitError(f"the checkpoint holds an adapter or shards; load it with from_pretrained('{folder}')")
    else:
        return False
    return True
