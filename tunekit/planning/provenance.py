"""Where a search's code came from, and what has changed since its earlier trials ran."""

import ast
import hashlib
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tunekit.planning.closures import fingerprint
from tunekit.spec.experiment import Experiment
from tunekit.spec.secrets import masked
from tunekit.spec.trainable import Reference
from tunekit.spec.units import count
from tunekit.spec.values import label, printable
from tunekit.store.records import SearchRecord


def source(experiment: Experiment) -> dict[str, Any]:
    file = experiment.file
    return {
        "root": printable(os.path.relpath(experiment.root.resolve(), experiment.folder)),
        "file": file and printable(file.name),
        "text": file and file.text,
        "git": _commit(experiment.root),
        "is_object": callable(experiment.trainable),
        "code": _code_digest(experiment),
    }


def code_has_changed(record: SearchRecord, described: dict[str, Any]) -> bool:
    before = record.experiment.get("source", {}).get("code")
    return bool(before and record.trials) and before != described["source"]["code"]


def changes(record: SearchRecord, described: dict[str, Any]) -> Iterator[str]:
    """The edits that a resume goes on under, but not without a word."""
    edits = ["the training code has changed"] * code_has_changed(record, described)
    before = record.experiment.get("space", {}).get("searched", {})
    for name, form in described["space"]["searched"].items():
        if before.get(name, form) != form:
            edits.append(f"`{name}` was {label(masked(before[name], name))} and is now {label(masked(form, name))}")
    for edit in edits if record.trials else []:
        yield f"{edit}, and {count(len(record.trials), 'trial')} began before that; --fresh (fresh=True) starts anew"


def _code_digest(experiment: Experiment) -> str | None:
    if callable(experiment.trainable):
        return fingerprint(experiment.trainable)
    words = experiment.command.run if experiment.command else [Reference.parse(experiment.trainable).home]
    file = next((experiment.root / word for word in words if word.endswith(".py")), None)
    try:
        return hashlib.sha256(ast.dump(ast.parse(file.read_bytes())).encode()).hexdigest()[:16] if file else None
    except (OSError, SyntaxError, ValueError):
        return None  # Running it says what is wrong.


def _commit(root: Path) -> str | None:
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        return subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=5).stdout.strip() or None
    except (OSError, subprocess.TimeoutExpired):
        return None  # There is no git, or it is too slow to wait for.
