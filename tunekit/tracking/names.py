"""Names that MLflow accepts."""

import re

_LONGEST = 240


class Names:
    """Maps each name to a legal one that no other name has. The same order of calls gives the same names."""

    def __init__(self) -> None:
        self._given: dict[str, str] = {}
        self._taken: set[str] = set()

    def __getitem__(self, name: str) -> str:
        if name not in self._given:
            candidate = legal = _legal(name)
            suffix = 1
            while candidate in self._taken:
                suffix += 1
                candidate = f"{legal}_{suffix}"
            self._given[name] = candidate
            self._taken.add(candidate)
        return self._given[name]


def _legal(name: str) -> str:
    name = re.sub(r"[^\w.\-/: ]", "_", name.replace("@", "_at_").replace("%", "pct"))
    # Mending a path can lengthen it, and cutting it can spoil its end.
    return _normal_relative_path(_normal_relative_path(name)[:_LONGEST])


def _normal_relative_path(name: str) -> str:
    return "/".join(re.sub(r"^\.\.|^\.$", "_", part) or "_" for part in name.split("/"))
