"""A project on disk, and its code as a search would hold it."""

import textwrap
import time
from dataclasses import replace

from tunekit.planning import build, snapshot
from tunekit.spec.validation import build_experiment


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(textwrap.dedent(text).lstrip("\n"))
        (root / name).chmod(0o755)


def experiment(root, **keys):
    written = {"name": "exp", "metric": "loss", "mode": "min", "epochs": 1, "trials": 1}
    return build_experiment(written | ({} if "command" in keys else {"trainable": "train.py:train"}) | keys, root)


def held(root, **keys):
    time.sleep(0.02)  # File times are this coarse.
    planned, copy = experiment(root, **keys), root.parents[1] / "snapshot"
    snapshot.write_snapshot(snapshot.read_sources(planned), copy)
    return replace(build.make_plan(planned).code, snapshot=copy)


def contents(folder):
    """Every file's text by its name. Links count as what they point to."""
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}
