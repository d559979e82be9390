"""How training code is named, and what can be said of it without running it."""

import ast
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tunekit.basics.errors import Problem, suggest


@dataclass(frozen=True)
class Reference:
    """`file.py:name` or `package.module:name`."""

    home: str
    name: str

    @classmethod
    def parse(cls, text: str) -> "Reference":
        home, _, name = text.rpartition(":")
        return cls(os.path.expanduser(os.path.expandvars(home.strip())), name.strip())

    @property
    def is_file(self) -> bool:
        return self.home.endswith(".py")


def check_reference(trainable: object, root: Path) -> Iterator[Problem]:
    if not isinstance(trainable, str):
        return
    key = ("trainable",)
    reference = Reference.parse(trainable)
    is_registered_name = not reference.home and "." not in reference.name
    if not (reference.home or is_registered_name) or not reference.name:
        yield Problem(key, f"{trainable!r} names no function", "write it like train.py:train")
    elif reference.is_file:
        path = root / reference.home
        try:
            module = ast.parse(path.read_bytes())
        except OSError as error:
            nearby = sorted(file.name for file in root.glob("*.py"))
            fix = suggest(path.name, nearby) if nearby else "paths start at the experiment file's folder"
            yield Problem(key, f"cannot read {path}: {error.strerror}", fix)
        except (SyntaxError, ValueError) as error:
            yield Problem(key, f"{reference.home} is not valid Python: {error}", "correct that line")
        else:
            if not _may_define(module, reference.name.split(".")[0]):
                defined = [node.name for node in module.body if isinstance(node, ast.FunctionDef | ast.ClassDef)]
                fix = suggest(reference.name, defined) if defined else "define it there"
                yield Problem(key, f"{reference.home} has no `{reference.name}`", fix)


def _may_define(module: ast.Module, name: str) -> bool:
    for node in ast.walk(module):
        bound = getattr(node, "asname", None) or getattr(node, "name", None) or getattr(node, "id", None)
        if bound in (name, "*", "__getattr__", "globals"):
            return True
    return False
