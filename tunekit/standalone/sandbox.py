"""Make a Python process of a trial import the user's modules from its sandbox, and not from the project.

PYTHONPATH and editable installs name the project by its absolute path, and would give code that has been edited since
the search's start.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False  # Importing `typing` would slow the start of every Python program.
if TYPE_CHECKING:
    from typing import SupportsIndex

IMPORTS, START_IN = "TUNEKIT_IMPORTS", "TUNEKIT_START_IN"
"""The variables with further folders to import from, and with the folder to which a Ray worker must go."""
_SANDBOX = "TUNEKIT_SANDBOX"


def begin_inside() -> None:
    """Put the sandbox's version of each folder in `sys.path` before that folder.

    A trial's Ray worker, which starts elsewhere, also goes to the trial's working folder.
    """
    if _SANDBOX in os.environ:
        further_folders = filter(None, os.environ.get(IMPORTS, "").split(os.pathsep))
        folders = []
        for folder in [*sys.path, *further_folders]:
            folders += [own_version(folder), folder]
        sys.path[:] = dict.fromkeys(folders)
    if START_IN in os.environ:
        os.chdir(os.environ.pop(START_IN))
        sys.path = _PathOfARayWorker(sys.path)


class _PathOfARayWorker(list):  # type: ignore[type-arg]
    """A `sys.path` that takes the sandbox's version of any folder that is inserted.

    At its first task, a Ray worker puts the folder in which the search was started before all others.
    """

    def insert(self, index: SupportsIndex, folder: str) -> None:
        super().insert(index, own_version(folder))


def own_version(path: str) -> str:
    """Return the path in the sandbox, if that has it. Installed libraries stay where they are.

    The trial must import the code as it was at the search's start, which only its sandbox has.
    """
    is_a_library = "-packages" in path or path.startswith(os.path.dirname(os.__file__))
    if _SANDBOX not in os.environ or is_a_library or not os.path.isabs(path):
        return path
    inside = os.environ[_SANDBOX] + os.path.realpath(path)
    return inside if os.path.exists(inside) else path
