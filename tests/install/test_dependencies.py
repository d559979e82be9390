import ast
import re
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]

DISTRIBUTIONS = {
    "hydra": "hydra-core",
    "inotify_simple": "inotify-simple",
    "ml_dtypes": "ml-dtypes",
    "pynvml": "nvidia-ml-py",
    "ruamel": "ruamel.yaml",
    "pydantic_core": "pydantic",
    "sklearn": "scikit-learn",
}
ONLY_INSIDE = {"IPython"}  # Imported only by a search that IPython itself is running.


def imported_modules():
    for file in (ROOT / "tunekit").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module


def test_every_package_that_tunekit_imports_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [line for extra, lines in project["optional-dependencies"].items() if extra != "dev" for line in lines]
    declared = {re.match(r"[\w.-]+", line)[0] for line in project["dependencies"] + extras}
    imported = {name.partition(".")[0] for name in imported_modules()} - sys.stdlib_module_names - {"tunekit"}

    assert {"ray", "torch"} <= imported
    assert {DISTRIBUTIONS.get(name, name) for name in imported - ONLY_INSIDE} - declared == set()
