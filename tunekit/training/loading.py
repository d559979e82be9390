"""Import the user's training code."""

import importlib
import importlib.util
import os
import pickle
import sys
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

from tunekit.spec.errors import TunekitError, suggest
from tunekit.spec.trainable import Reference
from tunekit.training import snapshot_hook
from tunekit.training.integrations.ray_forms import registered
from tunekit.training.protocol import Code


def load_code(code: Code) -> Any:
    os.chdir(code.root)
    if code.snapshot:
        snapshot_hook.install(str(code.snapshot))
        snapshot_hook.pass_on(str(code.snapshot))
    sys.path[:0] = [path for path in code.search_path if path not in sys.path]
    importlib.invalidate_caches()
    if code.pickled is not None:
        return pickle.loads(code.pickled.read_bytes() if isinstance(code.pickled, Path) else code.pickled)
    reference = Reference.parse(code.reference or "")
    if not reference.home:
        return registered(reference.name)
    # Arguments that the module parses at import must not be tunekit's own.
    sys.argv = [reference.home]
    module = _import_file(code.root / reference.home) if reference.is_file else importlib.import_module(reference.home)
    try:
        return reduce(getattr, reference.name.split("."), module)
    except AttributeError:
        known = [name for name, value in vars(module).items() if callable(value) and name[0] != "_"]
        raise TunekitError(f"{reference.home} has no `{reference.name}`; {suggest(reference.name, known)}") from None


def _import_file(path: Path) -> ModuleType:
    path = path.resolve()
    # A file named like a module that is already loaded, such as `code.py`, must not replace it.
    name = f"{path.stem}_" if path.stem in sys.modules else path.stem
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
