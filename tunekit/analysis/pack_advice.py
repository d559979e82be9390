"""Say when `gpu: pack` is worth setting, in the same words before a search and after it."""

from collections.abc import Mapping
from typing import Any

from tunekit.model.gpu_load import GpuLoad


def is_worth_packing(experiment: Mapping[str, Any], load: GpuLoad) -> bool:
    """Tell whether each trial has a whole GPU, leaves room on it, and is not meant to run alone."""
    has_a_gpu_each = experiment.get("resources", {}).get("gpu") in ("auto", 1) and experiment.get("ranks") == 1
    return has_a_gpu_each and experiment.get("concurrency") != 1 and load.leaves_room


def pack_advice(setting: str, load: GpuLoad) -> str:
    """Return the advice. `setting` is what the user would type to turn packing on."""
    return f"A trial uses {load}. Unless trials measure their own speed, let several share one, with {setting}."
