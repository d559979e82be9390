"""Hyperparameter search on Ray Tune that always ends, says why, and loses nothing."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tunekit.system.version import VERSION

__version__ = VERSION

if TYPE_CHECKING:
    from tunekit.api import RunningSearch as RunningSearch
    from tunekit.api import load as load
    from tunekit.api import search as search
    from tunekit.api import start as start
    from tunekit.own_tuner.monitor import Monitor as Monitor
    from tunekit.own_tuner.wrap import wrap as wrap
    from tunekit.review.result import Result as Result
    from tunekit.review.result import TrialResult as TrialResult
    from tunekit.spec.errors import InputError as InputError
    from tunekit.spec.errors import TunekitError as TunekitError
    from tunekit.training.current import current_trial as current_trial
    from tunekit.training.integrations.huggingface_callback import HuggingFaceCallback as HuggingFaceCallback
    from tunekit.training.integrations.lightning_callback import LightningCallback as LightningCallback
    from tunekit.training.pytorch.managed import TorchTrainable as TorchTrainable
    from tunekit.training.trial import Trial as Trial

# Names load on first use, so that `import tunekit` costs a trial or the command nothing.
_HOMES = {
    "HuggingFaceCallback": "training.integrations.huggingface_callback",
    "InputError": "spec.errors",
    "LightningCallback": "training.integrations.lightning_callback",
    "Monitor": "own_tuner.monitor",
    "Result": "review.result",
    "RunningSearch": "api",
    "TorchTrainable": "training.pytorch.managed",
    "Trial": "training.trial",
    "TrialResult": "review.result",
    "TunekitError": "spec.errors",
    "current_trial": "training.current",
    "load": "api",
    "search": "api",
    "start": "api",
    "wrap": "own_tuner.wrap",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tunekit' has no attribute {name!r}")
    return getattr(import_module(f"tunekit.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
