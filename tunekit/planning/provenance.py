"""Where a search's code came from, and what has changed since its earlier trials ran."""

import ast
import hashlib
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tunekit.basics import spelling
from tunekit.basics.errors import refusal
from tunekit.basics.secrets import MASK, masked
from tunekit.basics.units import count
from tunekit.basics.values import label, printable
from tunekit.experiment.experiment import Experiment
from tunekit.experiment.trainable import Reference
from tunekit.model.search_record import SearchRecord
from tunekit.planning.closures import fingerprint
from tunekit.store.folder import SearchFolder
from tunekit.workspace.leftovers import no_longer_seen
from tunekit.workspace.project import Project
from tunekit.workspace.sources import Sources, digest, listed, named_files


def source(experiment: Experiment, sources: Sources) -> dict[str, Any]:
    """Return what the journal records of the experiment's file and code.

    A resume compares this with the present code, to notice an edit that would make the scores incomparable.
    """
    file, code = experiment.file, _code_digest(experiment)
    return {
        "root": printable(os.path.relpath(experiment.directory.resolve(), experiment.folder)),
        "file": file and printable(file.name),
        "text": file and without_the_webhook(file.text, experiment),
        "git": _commit(experiment.directory),
        "is_object": callable(experiment.trainable),
        "code": code,
        **_code_of(experiment, sources, code),
    }


def without_the_webhook(text: str, experiment: Experiment) -> str:
    """Mask the webhook's URL in the experiment's text, since whoever knows it can post to it."""
    return text.replace(experiment.notify.url, MASK) if experiment.notify and experiment.notify.url else text


def _code_of(experiment: Experiment, sources: Sources, named_digest: str | None) -> dict[str, Any]:
    """Return the digest of each source file, by its path from the experiment's folder, and one of all the code."""
    root, is_object = experiment.directory.resolve(), callable(experiment.trainable)
    # The script that calls `tunekit.search` holds the experiment too, and is edited to extend the search.
    script = Path(getattr(sys.modules["__main__"], "__file__", None) or "").resolve()
    counts_script = not is_object and script in named_files(experiment)
    files = {
        printable(os.path.relpath(path, root)): digest(path, data)
        for path, data in sorted(sources.items())
        if counts_script or path != script
    }
    whole = label([files, is_object and named_digest])
    return {"files": files, "snapshot": hashlib.sha256(whole.encode()).hexdigest()[:12]}


def code_edits(record: SearchRecord, described: dict[str, Any], experiment: Experiment) -> str:
    """Return in words what differs from the code of the latest start, or an empty text if nothing does.

    Without trials there is no score that an edit could spoil.
    """
    before, now = record.experiment.get("source"), described["source"]
    if not (record.trials and before):
        return ""
    if files := _that_trials_have_used(_edited_files(before, now, experiment), record, experiment):
        return listed(files)
    if not before["code"] or before["code"] == now["code"]:
        return ""
    return "the function, or data that it refers to" if before["is_object"] else "the named file"


def _edited_files(before: dict[str, Any], now: dict[str, Any], experiment: Experiment) -> list[str]:
    """Return the recorded files whose content has changed since the earlier start.

    A new file is no edit, as it matters only once another imports it. Of deleted files, only modules count.
    """
    edited = []
    for name, old in before.get("files", {}).items():
        new = now["files"].get(name) or digest(experiment.directory.resolve() / name)
        if new != old and (new or name.endswith(".py")):
            edited.append(name)
    return edited


def _that_trials_have_used(files: list[str], record: SearchRecord, experiment: Experiment) -> list[str]:
    """Keep the edited files that can have affected a score: code, and whatever a trial has read.

    Scripts often write their settings beside a model, and such a file must not stand in the way of a resume.
    """
    if not files:
        return []
    folder, directory = SearchFolder(experiment.folder), experiment.directory.resolve()
    used = {os.path.relpath(path, directory) for path in named_files(experiment)}
    for number, trial in record.trials.items():
        if trial.scores:
            read = folder.workdir(number).notes().read
            if read is None:  # Its reads were not watched, so it may have used any.
                return files
            used.update(map(printable, read))
    return [name for name in files if name in used or name.endswith((".py", ".sh"))]


def refuse_to_hide_what_was_read(record: SearchRecord, project: Project, folder: SearchFolder) -> None:
    """Refuse a resume whose new `ignore` hides a file that an ended trial has read.

    Its score may come from an earlier run's file, and cannot be ranked with those of trials that lack the file.
    """
    if tuple(record.experiment["ignore"]) == project.ignore:
        return
    for trial in record.trials.values():
        if trial.is_final and trial.scores and (names := no_longer_seen(project, folder.workdir(trial.id))):
            message = f"now hides {listed(names)}, which trial {trial.id} has read on its way to its score"
            fix = f"start anew with {spelling.option('fresh')}, which keeps the old folder"
            raise refusal(message, fix, ("ignore",))


def range_edits(record: SearchRecord, described: dict[str, Any]) -> Iterator[str]:
    """Return a warning for each hyperparameter whose range or choices have changed since trials ran."""
    before = record.experiment["space"]["searched"] if record.trials else {}
    for name, form in described["space"]["searched"].items():
        if before.get(name, form) != form:
            edit = f"`{name}` was {label(masked(before[name], name))} and is now {label(masked(form, name))}"
            earlier = count(len(record.trials), "trial")
            yield f"{edit}, and {earlier} began before that; {spelling.option('fresh')} starts anew"


def _code_digest(experiment: Experiment) -> str | None:
    """Return a digest of the training function or of the file that is named. Comments and layout do not change it."""
    if callable(experiment.trainable):
        return fingerprint(experiment.trainable)
    words = experiment.command.run if experiment.command else [Reference.parse(experiment.trainable).home]
    file = next((experiment.directory / word for word in words if word.endswith(".py")), None)
    if file is None:
        return None
    try:
        return hashlib.sha256(ast.dump(ast.parse(file.read_bytes())).encode()).hexdigest()[:16]
    except (OSError, SyntaxError, ValueError):
        return None  # Running it says what is wrong.


def _commit(root: Path) -> str | None:
    """Return the project's commit. `git describe --dirty` would do too, but it rewrites the user's index."""

    def git(*words: str) -> str:
        command = ["git", "--no-optional-locks", *words]
        return subprocess.run(command, cwd=root, capture_output=True, errors="replace", timeout=5).stdout.strip()

    try:
        commit = git("rev-parse", "--verify", "--quiet", "HEAD")
        is_dirty = commit and git("status", "--porcelain", "--untracked-files=no")
    except (OSError, subprocess.TimeoutExpired):
        return None  # There is no git, or it is too slow to wait for.
    return f"{commit}-dirty" if is_dirty else commit or None
