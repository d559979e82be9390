"""Parse the text that names the training code, and check that the code exists without running it."""

import ast
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tunekit.basics.errors import Problem, suggest

_KEY = ("trainable",)
_SIGNS_OF_HIDDEN_NAMES = ("*", "__getattr__", "globals")
"""A module with one of these may have names that its source does not show."""


@dataclass(frozen=True)
class Reference:
    """A reference names training code, as `file.py:name` or `package.module:name`."""

    home: str
    """The file or module. It is empty for a name that Ray has registered, such as `PPO`."""
    name: str

    @classmethod
    def parse(cls, text: str) -> "Reference":
        """Split the text at its last colon, and expand `~` and `$NAME` in the path before it."""
        home, _, name = text.rpartition(":")
        return cls(os.path.expanduser(os.path.expandvars(home.strip())), name.strip())

    @property
    def is_file(self) -> bool:
        return self.home.endswith(".py")


def reference_problems(trainable: object, root: Path) -> Iterator[Problem]:
    """Yield what is wrong with a text like `train.py:train`. Only a file is looked into, and not a module."""
    if not isinstance(trainable, str):
        return
    reference = Reference.parse(trainable)
    # With no colon, `PPO` is a registered name, but `train.py` is a file whose function is missing.
    lacks_a_colon = not reference.home and "." in reference.name
    if lacks_a_colon or not reference.name:
        yield Problem(_KEY, f"{trainable!r} names no function", "write it like train.py:train")
    elif reference.is_file:
        yield from _file_problems(reference, root)


def _file_problems(reference: Reference, root: Path) -> Iterator[Problem]:
    """Yield a problem if the file cannot be read, is not Python, or surely lacks the name."""
    path = root / reference.home
    try:
        module = ast.parse(path.read_bytes())
    except OSError as error:
        yield Problem(_KEY, f"cannot read {path}: {error.strerror}", _fix_for_a_missing_file(path, root))
        return
    except (SyntaxError, ValueError) as error:
        yield Problem(_KEY, f"{reference.home} is not valid Python: {error}", "correct that line")
        return
    top_level_name, _, _ = reference.name.partition(".")
    if not _may_define(module, top_level_name):
        fix = _fix_for_a_missing_name(reference.name, module)
        yield Problem(_KEY, f"{reference.home} has no `{reference.name}`", fix)


def _fix_for_a_missing_file(path: Path, root: Path) -> str:
    """Suggest one of the Python files in the experiment's folder, if it has any."""
    if nearby := sorted(file.name for file in root.glob("*.py")):
        return suggest(path.name, nearby)
    return "paths start at the experiment file's folder"


def _fix_for_a_missing_name(name: str, module: ast.Module) -> str:
    """Suggest one of the module's functions or classes, if it has any."""
    if defined := [node.name for node in module.body if isinstance(node, ast.FunctionDef | ast.ClassDef)]:
        return suggest(name, defined)
    return "define it there"


def _may_define(module: ast.Module, name: str) -> bool:
    """Tell whether the module may have this name. Any mention counts, so that working code is never refused."""
    for node in ast.walk(module):
        # An import has an `asname` or a `name`, a `def` or `class` has a `name`, and a variable has an `id`.
        mentioned = getattr(node, "asname", None) or getattr(node, "name", None) or getattr(node, "id", None)
        if mentioned == name or mentioned in _SIGNS_OF_HIDDEN_NAMES:
            return True
    return False
