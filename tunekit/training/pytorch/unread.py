"""Refuse a search over a setting of the managed loop's that never reaches it, such as `learning_rate`."""

import inspect
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from tunekit.basics.errors import TunekitError
from tunekit.protocol.attempt import Explanation
from tunekit.training.pytorch.managed import TorchTrainable
from tunekit.watchdog.diagnoses import UNREAD_HYPERPARAMETER

_SETTING = re.compile(
    r"(.*[._])?(lr|learning_?rate|wd|weight_?decay)|(.*\.)?(adam_)?(beta[s12]|eps|epsilon|momentum|optimizer)"
    r"|accumulate|clip_norm|precision",
    re.IGNORECASE,
)


def unnamed_settings(kind: type[TorchTrainable], searched: Iterable[str]) -> set[str]:
    """Their keys in the config. Code that looks one up by name may do so late, or under a condition."""
    keys = {name.partition(".")[0] for name in searched if _SETTING.fullmatch(name)}
    if kind.make_optimizer is TorchTrainable.make_optimizer:
        keys -= {"lr", "weight_decay"}
    for base in set(kind.__mro__) - set(TorchTrainable.__mro__):
        with suppress(OSError, TypeError):
            source = inspect.getsource(inspect.getmodule(base) or base)
            keys -= set(re.findall(r"""(?:\[|get\()\s*['"](\w+)['"]""", source))
    return keys


class WatchedConfig(dict[str, Any]):
    def __init__(self, config: dict[str, Any], suspects: set[str]) -> None:
        super().__init__(config)
        self._unread = suspects & config.keys()

    def refuse_unread(self, owner: str) -> None:
        if self._unread:
            names = ", ".join(f"`{name}`" for name in sorted(self._unread))
            fix = "the default optimizer takes only `lr` and `weight_decay`, so use those names in the space"
            problem = f"{owner} never reads {names}; {fix}, or read self.config in make_optimizer() or setup()"
            raise Explanation(UNREAD_HYPERPARAMETER).on(TunekitError(problem))

    def __getitem__(self, key: str) -> Any:
        self._unread.discard(key)
        return super().__getitem__(key)

    def __iter__(self) -> Iterator[str]:
        """Defining it makes `**config` and `dict(config)` read each value by its key."""
        return super().__iter__()

    def __getattribute__(self, name: str) -> Any:
        if name in ("items", "values", "pop", "setdefault"):
            self._unread.clear()
        return super().__getattribute__(name)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def __reduce__(self) -> Any:
        return dict, (dict(self),)
