"""Import the user's training code in an attempt, so that it finds things as it would when run by hand."""

import ast
import gc
import importlib
import importlib.util
import os
import pickle
import re
import sys
from contextlib import suppress
from functools import reduce
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from tunekit.basics.errors import TunekitError, suggest
from tunekit.experiment.optuna_objective import is_objective
from tunekit.experiment.trainable import Reference
from tunekit.integrations.ray.trainables import registered
from tunekit.protocol.attempt import Code
from tunekit.standalone import sandbox
from tunekit.standalone.imports import when_imported

_RELATIVE_IMPORT = re.compile(rb"from[\s\\]*\.")


def load_code(code: Code) -> Any:
    """Return the training function or class: from its pickle, from Tune's registry, or from its module."""
    os.chdir(code.directory)
    sys.path[:0] = [path for path in code.search_path if path not in sys.path]
    sandbox.begin_inside()
    importlib.invalidate_caches()
    if code.pickled is not None:
        sys.argv = list(code.argv) or sys.argv[:1]
        return load_pickled(code.pickled.read_bytes() if isinstance(code.pickled, Path) else code.pickled)
    reference = Reference.parse(code.reference or "")
    if not reference.home:
        return registered(reference.name)
    # Arguments that the module parses at import must not be tunekit's own.
    sys.argv = [reference.home]
    if not reference.is_file:
        return _named_in(importlib.import_module(reference.home), reference)
    if is_objective(code.reference, code.directory):
        when_imported("optuna", _stop_at_optimize)
    return _named_in(_import_file(code.directory / reference.home), reference)


def _named_in(module: ModuleType, reference: Reference) -> Any:
    """Return what the reference names in its module, or refuse with the nearest name that is there."""
    try:
        return reduce(getattr, reference.name.split("."), module)
    except AttributeError:
        known = [name for name, value in vars(module).items() if callable(value) and name[0] != "_"]
        raise TunekitError(f"{reference.home} has no `{reference.name}`; {suggest(reference.name, known)}") from None


def load_pickled(data: bytes) -> Any:
    """Unpickle, and put the functions and classes of the user's script or notebook back into `__main__`.

    The standard `pickle` looks for them there by name, as in `torch.save(model)` or a `multiprocessing.Pool`.
    """
    value = pickle.loads(data)
    if b"__main__" in data:
        for rebuilt in filter(_is_from_main, gc.get_objects()):
            _put_back_into_main(rebuilt)
    return value


def _is_from_main(thing: object) -> bool:
    return issubclass(type(thing), FunctionType | type) and getattr(thing, "__module__", None) == "__main__"


def _put_back_into_main(rebuilt: FunctionType | type) -> None:
    """Make an unpickled function or class of the user's script findable in `__main__`, as it was where it came from."""
    main = sys.modules["__main__"]
    if rebuilt.__qualname__.isidentifier():
        setattr(main, rebuilt.__qualname__, rebuilt)
    if isinstance(rebuilt, FunctionType) and (script := rebuilt.__globals__.get("__file__")):
        # A spawned worker imports the script again, and `__file__` must lead to the trial's own folder.
        main.__file__ = rebuilt.__globals__["__file__"] = sandbox.own_version(script)


def _import_file(path: Path) -> ModuleType:
    """Import a file by its path: as part of its package if it has relative imports, and otherwise by itself."""
    path = path.resolve()
    if depth := _depth_of_relative_imports(path):
        name = _make_its_package_importable(path, depth)
    elif path.stem in sys.modules:
        name = f"{path.stem}_"  # A file such as `code.py` must not replace the loaded module of that name.
    else:
        name = path.stem
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    if spec.parent:
        importlib.import_module(spec.parent)
    if name not in sys.modules:  # Its package may have imported it.
        sys.modules[name] = importlib.util.module_from_spec(spec)
        with suppress(_RunsItsOwnStudy):
            spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


def _depth_of_relative_imports(path: Path) -> int:
    """Return the most dots that any import in the file begins with, or 0 if it has no relative import.

    Such imports work only if the file is imported as part of a package that reaches up so many folders.
    """
    source = path.read_bytes()
    if not _RELATIVE_IMPORT.search(source):
        return 0  # This spares most files the time of parsing.
    return max((node.level for node in ast.walk(ast.parse(source)) if isinstance(node, ast.ImportFrom)), default=0)


def _make_its_package_importable(path: Path, depth: int) -> str:
    """Put the folder above the file's top package on the path, and return the file's dotted name from there."""
    while (path.parents[depth] / "__init__.py").exists():
        depth += 1
    sys.path.append(str(path.parents[depth]))
    return ".".join(path.with_suffix("").parts[-depth - 1 :])


class _RunsItsOwnStudy(BaseException):
    """Ends the import of an Optuna script that has no main guard. Its objective is defined by then."""


def _stop_at_optimize() -> None:
    """Make a `study.optimize` at the top of the script end its import, so that no trial runs a whole study."""

    def optimize(*arguments: object, **keywords: object) -> None:
        if sys._getframe(1).f_code.co_name == "<module>":
            raise _RunsItsOwnStudy
        real(*arguments, **keywords)

    study: Any = sys.modules["optuna"].Study
    real, study.optimize = study.optimize, optimize
