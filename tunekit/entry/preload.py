"""Choose the libraries that a fork server imports before it forks.

It takes only those that are known to start no threads and touch no GPU on import. The user's own modules are
always imported after the fork.
"""

import ast
import atexit
import pkgutil
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from tunekit.experiment.trainable import Reference

_USE_TORCH = {"torch", "lightning", "pytorch_lightning", "transformers"}
_SAFE = {"numpy", "optuna", "pandas", "scipy", "sklearn", "torchvision", *_USE_TORCH}
_MOST_FILES = 200


def for_reference(text: str, root: Path) -> list[str]:
    """Return the safe libraries that the named code imports. Its files are read, and not run."""
    reference = Reference.parse(text)
    file = _file_of(reference, root)
    if file is None:
        return []
    found: list[str] = []
    try:
        for name in _imported_libraries(file, [file.parent, root], set()):
            found.append(name)
    except _SetsEnvironment:
        pass  # A library imported after that point must see the variable.
    return _safe_subset(found)


def uses_ray(text: str, root: Path) -> bool:
    """Tell whether the named code shows signs of starting Ray actors or tasks, or of reading Ray's objects.

    Such code must run as a Ray actor and not as a fork, which is decided before it is ever imported.
    """
    reference = Reference.parse(text)
    if not reference.home:
        return True  # It is a name in Tune's registry, such as an algorithm of RLlib.
    file = _file_of(reference, root)
    if file is None or not file.exists():
        return False
    # What is under `__main__` is the old script's own Tuner.
    source = re.split(r"\nif __name__ ==", file.read_text(errors="replace"))[0]
    return bool(re.search(r"\bray\.(remote|get|put|data|rllib)\b", source))


def for_this_process() -> list[str]:
    """Return the safe libraries that are loaded here. Pickled code probably needs what its author has imported."""
    names = [name for name in list(sys.modules) if name.count(".") <= 1 and "._" not in name]
    return _safe_subset(names)


def load(name: str) -> None:
    """Import a library in the fork server, and do once what each attempt would otherwise do with it."""
    found = pkgutil.resolve_name(name)
    if name == "sklearn.utils":
        found.check_consistent_length([0])  # The first check of any data reads every installed package's metadata.
    if name == "torch._dynamo":
        atexit.unregister(found.utils.dump_compile_times)  # At each exit it would search for a package, to log a table.


def _file_of(reference: Reference, root: Path) -> Path | None:
    """Return the user's file that holds the code, if the reference names one."""
    if not reference.home:
        return None
    return root / reference.home if reference.is_file else _local_file(reference.home, [root])


def _safe_subset(names: list[str]) -> list[str]:
    """Keep the safe libraries, and add the modules that those import late, on their first use."""
    safe = [name for name in names if name.split(".")[0] in _SAFE]
    if any(name.split(".")[0] in _USE_TORCH for name in safe):
        # The first optimizer imports the second, which takes over a second, and the first `torch.save` the third.
        safe += ["torch", "torch._dynamo", "torch.utils.serialization"]
    if any(name.split(".")[0] == "sklearn" for name in safe):
        safe.append("sklearn.utils")
    if any(name.startswith("ray.tune") for name in names):
        safe += ["ray.tune", "ray.dag.compiled_dag_node"]  # Ray imports the second at every exit.
    return list(dict.fromkeys(safe))


class _SetsEnvironment(Exception):
    """Ends the reading at a statement that sets an environment variable."""


def _imported_libraries(file: Path, roots: list[Path], seen: set[Path]) -> Iterator[str]:
    """Yield the libraries that a file imports, in their order, and follow its imports of the user's other files."""
    seen.add(file)
    for node in _import_statements(file):
        level = node.level if isinstance(node, ast.ImportFrom) else 0
        folders = list(file.parents[level - 1 : level]) if level else roots
        for name in _possible_modules(node):
            local = _local_file(name, folders)
            if local is None and not level:
                yield name
            elif local and local not in seen and len(seen) < _MOST_FILES:
                yield from _imported_libraries(local, roots, seen)


def _import_statements(file: Path) -> Iterator[ast.Import | ast.ImportFrom]:
    """Yield a file's imports, at any depth. Raises `_SetsEnvironment` where its top level sets a variable."""
    try:
        statements = ast.parse(file.read_bytes()).body
    except (OSError, SyntaxError, ValueError):
        return  # The trial's own import reports it.
    for statement in statements:
        if not isinstance(statement, ast.FunctionDef | ast.ClassDef) and _sets_environment(statement):
            raise _SetsEnvironment
        yield from (node for node in ast.walk(statement) if isinstance(node, ast.Import | ast.ImportFrom))


def _possible_modules(node: ast.Import | ast.ImportFrom) -> list[str]:
    """Return the modules that an import may load. In `from a import b`, that is `a`, and perhaps `a.b`."""
    names = [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom) and node.module:
        return [node.module, *(f"{node.module}.{name}" for name in names)]
    return names


def _sets_environment(statement: ast.stmt) -> bool:
    """Tell whether the statement sets an environment variable, such as `CUDA_VISIBLE_DEVICES`.

    A library may read that variable as it is imported, so none that comes after the statement may be preloaded.
    """
    for node in ast.walk(statement):
        if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
            if ast.unparse(node.value).endswith("environ"):
                return True
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(
            ("environ.setdefault", "environ.update", "putenv", "load_dotenv")
        ):
            return True
    return False


def _local_file(module: str, roots: list[Path]) -> Path | None:
    """Return the file of a module or a package that lies in one of these folders, and so is the user's own."""
    relative = module.replace(".", "/")
    candidates = (root / name for root in roots for name in (f"{relative}.py", f"{relative}/__init__.py"))
    return next((path for path in candidates if path.is_file()), None)
