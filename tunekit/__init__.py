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
    from tunekit.basics.errors import InputError as InputError
    from tunekit.basics.errors import TunekitError as TunekitError
    from tunekit.integrations.huggingface import HuggingFaceCallback as HuggingFaceCallback
    from tunekit.integrations.keras.callback import KerasCallback as KerasCallback
    from tunekit.integrations.lightning.callback import LightningCallback as LightningCallback
    from tunekit.own_tuner.monitor import Monitor as Monitor
    from tunekit.own_tuner.wrap import wrap as wrap
    from tunekit.training.current import current_trial as current_trial
    from tunekit.training.pytorch.managed import TorchTrainable as TorchTrainable
    from tunekit.training.trial import Trial as Trial
    from tunekit.views.result import Result as Result
    from tunekit.views.result import TrialResult as TrialResult

# Names load on first use, so that `import tunekit` costs a trial or the command nothing.
_HOMES = {
    "HuggingFaceCallback": "integrations.huggingface",
    "InputError": "basics.errors",
    "KerasCallback": "integrations.keras.callback",
    "LightningCallback": "integrations.lightning.callback",
    "Monitor": "own_tuner.monitor",
    "Result": "views.result",
    "RunningSearch": "api",
    "TorchTrainable": "training.pytorch.managed",
    "Trial": "training.trial",
    "TrialResult": "views.result",
    "TunekitError": "basics.errors",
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
