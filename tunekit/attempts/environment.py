"""The environment variables that an attempt starts with."""

import os

from tunekit.protocol.plan import Placement
from tunekit.system import gpus

_LIBRARIES_WITH_THREAD_POOLS = ("OMP", "MKL", "OPENBLAS", "NUMEXPR", "RAYON")
# Without these, JAX and TensorFlow take most of a GPU's memory at their start.
_MEMORY_ON_DEMAND = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}
_DEFAULTS = {
    "PYTHONHASHSEED": "0",  # The order of a set of strings must repeat too.
    "PYTHONUNBUFFERED": "1",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Otherwise a `Trainable` looks up its route to the internet.
    "TOKENIZERS_PARALLELISM": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
}


def trial_environment(threads: int) -> dict[str, str]:
    """Return the variables to set before any library is imported, as most libraries read them only once."""
    thread_counts = {f"{library}_NUM_THREADS": str(threads) for library in _LIBRARIES_WITH_THREAD_POOLS}
    return _unless_the_user_has_set(_DEFAULTS) | thread_counts


def foreground_environment(threads: int) -> dict[str, str]:
    """Return all the variables for training code that runs outside Ray, as a child of this process."""
    variables = {**os.environ, **trial_environment(threads)}
    # `ray.init` leaves its hook for `breakpoint()` to every child, where it fails as that child has no Ray.
    if variables.get("PYTHONBREAKPOINT", "").startswith("ray."):
        del variables["PYTHONBREAKPOINT"]
    return variables


def attempt_environment(placement: Placement) -> dict[str, str]:
    """Return the variables that depend on the trial's share of the GPUs."""
    if placement.gpu:
        variables = trial_environment(placement.threads)
        if placement.shared_gpus:
            variables |= _unless_the_user_has_set(_MEMORY_ON_DEMAND)
        return variables
    if placement.gpu_rule and gpus.count():
        # Ray hides no GPU from a trial that has reserved none, so they are hidden here.
        return dict.fromkeys(gpus.VISIBILITY_VARIABLES, "")
    return {}


def _unless_the_user_has_set(defaults: dict[str, str]) -> dict[str, str]:
    return {name: os.environ.get(name, value) for name, value in defaults.items()}
