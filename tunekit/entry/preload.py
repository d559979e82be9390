"""Which libraries a fork server should import before it forks.

Only libraries that are known to start no threads and touch no GPU on import. The user's own modules are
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
    """Found by reading the user's files, without running them."""
    reference = Reference.parse(text)
    if not reference.home:
        return []
    file = root / reference.home if reference.is_file else _local_file(reference.home, [root])
    found: list[str] = []
    try:
        for name in _imports(file, [file.parent, root], set()) if file else []:
            found.append(name)
    except _SetsEnvironment:
        pass  # A library imported after that point must see the variable.
    return _safe_subset(found)


def uses_ray(text: str, root: Path) -> bool:
    """Whether the named code shows signs of starting Ray actors or tasks, or of reading Ray's objects."""
    reference = Reference.parse(text)
    file = root / reference.home if reference.is_file else _local_file(reference.home, [root])
    if not reference.home or not file or not file.exists():
        return not reference.home
    # What is under `__main__` is the old script's own Tuner.
    source = re.split(r"\nif __name__ ==", file.read_text(errors="replace"))[0]
    return bool(re.search(r"\bray\.(remote|get|put|data|rllib)\b", source))


def for_this_process() -> list[str]:
    """For pickled code, which probably needs what its author has imported."""
    names = [name for name in list(sys.modules) if name.count(".") <= 1 and "._" not in name]
    return _safe_subset(names)


def load(name: str) -> None:
    """In the fork server."""
    found = pkgutil.resolve_name(name)
    if name == "sklearn.utils":
        found.check_consistent_length([0])  # The first check of any data reads every installed package's metadata.
    if name == "torch._dynamo":
        atexit.unregister(found.utils.dump_compile_times)  # At each exit it would search for a package, to log a table.


def _safe_subset(names: list[str]) -> list[str]:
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
    pass


def _imports(file: Path, roots: list[Path], seen: set[Path]) -> Iterator[str]:
    seen.add(file)
    try:
        statements = ast.parse(file.read_bytes()).body
    except (OSError, SyntaxError, ValueError):
        return  # The trial's own import reports it.
    for statement in statements:
        if not isinstance(statement, ast.FunctionDef | ast.ClassDef) and _sets_environment(statement):
            raise _SetsEnvironment
        for node in ast.walk(statement):
            if isinstance(node, ast.Import):
                names, places = [alias.name for alias in node.names], roots
            elif isinstance(node, ast.ImportFrom):
                names = [".".join(filter(None, [node.module, alias.name])) for alias in node.names]
                names = [node.module, *names] if node.module else names
                places = list(file.parents[node.level - 1 : node.level]) if node.level else roots
            else:
                continue
            for name in names:
                local = _local_file(name, places)
                if local is None and places is roots:
                    yield name
                elif local and local not in seen and len(seen) < _MOST_FILES:
                    yield from _imports(local, roots, seen)


def _sets_environment(statement: ast.stmt) -> bool:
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
    relative = module.replace(".", "/")
    candidates = (root / name for root in roots for name in (f"{relative}.py", f"{relative}/__init__.py"))
    return next((path for path in candidates if path.is_file()), None)
