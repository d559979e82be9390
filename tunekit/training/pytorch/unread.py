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
"""The names of hyperparameters that a user may expect the managed loop to apply by itself."""
_LOOKUP = re.compile(r"""(?:\[|get\()\s*['"](\w+)['"]""")
"""This finds the key in `config["key"]` and in `config.get("key")`."""


def possibly_unread_settings(kind: type[TorchTrainable], searched: Iterable[str]) -> set[str]:
    """Return the config's keys for the searched settings that the user's class is not known to read.

    A key that its source looks up by name counts as read, as the code may do so late, or under a condition.
    """
    keys = {name.partition(".")[0] for name in searched if _SETTING.fullmatch(name)}
    if kind.make_optimizer is TorchTrainable.make_optimizer:
        keys -= {"lr", "weight_decay"}
    for base in set(kind.__mro__) - set(TorchTrainable.__mro__):
        with suppress(OSError, TypeError):  # A class may have no source that can be read.
            source = inspect.getsource(inspect.getmodule(base) or base)
            keys -= set(_LOOKUP.findall(source))
    return keys


class WatchedConfig(dict[str, Any]):
    """A config that notices which of the `suspects` among its keys are read."""

    def __init__(self, config: dict[str, Any], suspects: set[str]) -> None:
        super().__init__(config)
        self._unread = suspects & config.keys()

    def refuse_unread(self, owner: str) -> None:
        """Fail if a suspect is still unread, as the search would vary it in vain. `owner` names the user's class."""
        if self._unread:
            names = ", ".join(f"`{name}`" for name in sorted(self._unread))
            fix = "the default optimizer takes only `lr` and `weight_decay`, so use those names in the space"
            problem = f"{owner} never reads {names}; {fix}, or read self.config in make_optimizer() or setup()"
            raise Explanation(UNREAD_HYPERPARAMETER).on(TunekitError(problem))

    def __getitem__(self, key: str) -> Any:
        self._unread.discard(key)
        return super().__getitem__(key)

    def __iter__(self) -> Iterator[str]:
        """Iterate as a dict does. Defining this makes `**config` and `dict(config)` read each value by its key."""
        return super().__iter__()

    def __getattribute__(self, name: str) -> Any:
        """Count every key as read when the code uses a method whose reading is not followed key by key."""
        if name in ("items", "values", "pop", "setdefault"):
            self._unread.clear()
        return super().__getattribute__(name)

    def get(self, key: str, default: Any = None) -> Any:
        """Read through `__getitem__`, which a dict's own `get` would bypass."""
        if key not in self:
            return default
        return self[key]

    def __reduce__(self) -> Any:
        """Be pickled and copied as a plain dict. That counts as reading every key."""
        return dict, (dict(self),)
