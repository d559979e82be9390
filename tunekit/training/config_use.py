"""Notice a searched hyperparameter that the training code never reads, or asks for by a wrong name."""

import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

from tunekit.spec.errors import suggest
from tunekit.system.imports import when_imported
from tunekit.training.protocol import Explanation
from tunekit.watchdog.diagnoses import Diagnosis


class WatchedConfig(dict[Any, Any]):
    """A dict that remembers which keys were read. Any use of it as a whole counts for all of them."""

    def __init__(self, config: dict[Any, Any]) -> None:
        super().__init__({key: WatchedConfig(value) if type(value) is dict else value for key, value in config.items()})
        self._read: set[Any] = set()
        self._read_all = False

    def __getitem__(self, key: Any) -> Any:
        self._read.add(key)
        try:
            return super().__getitem__(key)
        except KeyError as error:
            fix = f"This trial's config has no `{key}`: {suggest(str(key), map(str, dict.keys(self)))}"[:500]
            Explanation(Diagnosis(fix)).on(error).add_note(fix)
            raise

    def __reduce_ex__(self, protocol: Any) -> Any:
        # The one dict type that `torch.load(weights_only=True)` rebuilds from a reduction.
        return OrderedDict, (), None, None, iter(self.items())

    def __deepcopy__(self, memo: dict[int, Any]) -> dict[Any, Any]:
        from copy import deepcopy

        return deepcopy(dict(self.items()), memo)

    def unread(self, prefix: str = "") -> Iterator[str]:
        """Dotted names; that of a mapping stands for all below it."""
        for key, value in () if self._read_all else dict.items(self):
            if key not in self._read:
                yield f"{prefix}{key}"
            elif isinstance(value, WatchedConfig):
                yield from value.unread(f"{prefix}{key}.")


def _noting(name: str, whole: bool) -> Callable[..., Any]:
    def method(self: WatchedConfig, *arguments: Any) -> Any:
        if whole:
            self._read_all = True
        else:
            self._read.add(arguments[0])
        return getattr(dict, name)(self, *arguments)

    return method


for _name in ("get", "pop", "setdefault"):
    setattr(WatchedConfig, _name, _noting(_name, whole=False))
for _name in ("__iter__", "items", "keys", "values", "copy", "__or__", "__ror__"):
    setattr(WatchedConfig, _name, _noting(_name, whole=True))


def watched(config: dict[str, Any]) -> dict[str, Any]:
    if "omegaconf" in sys.modules:
        return config  # It takes only exact dicts.

    def teach_yaml() -> None:
        yaml: Any = sys.modules["yaml"]
        for dumper in (yaml.Dumper, yaml.SafeDumper):
            dumper.add_representer(WatchedConfig, dumper.represent_dict)

    when_imported("yaml", teach_yaml)
    return WatchedConfig(config)
