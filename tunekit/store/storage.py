"""Find a search's *home*: its own part of `storage`, which is laid out like its search folder."""

import re
from collections.abc import Collection
from pathlib import Path

from tunekit.model.search_record import SearchRecord
from tunekit.store.remote import Place, Remote, place


def home_in_storage(record: SearchRecord) -> Place | None:
    """Return the search's own folder in `storage`, or `None` if the experiment sets no storage.

    The search's id in its name keeps two searches apart, and a fresh start from the old one.
    """
    storage = record.experiment.get("storage")
    if not storage:
        return None
    safe_name = re.sub(r"[^A-Za-z0-9_.-]", "_", record.name)
    return place(storage, Path()) / f"{safe_name}-{record.uid[:8]}"


def checkpoints_in(home: Place, trial: int) -> Place:
    return home / "trials" / str(trial) / "checkpoints"


def sweep_remote(home: Remote, kept: Collection[str]) -> None:
    """Delete the checkpoints, with or without their commit marker, whose paths below `home` are not `kept`.

    An upload or a deletion that was cut short leaves such folders behind.
    """
    # A checkpoint's files lie in `trials/<id>/checkpoints/<name>`.
    folders = {"/".join(file.parts[:4]) for file in home.files() if file.parts[2:3] == ("checkpoints",)}
    for folder in folders:
        if folder not in kept:
            (home / folder).remove_checkpoint()


def listed_checkpoints(record: SearchRecord) -> set[str]:
    """Return every checkpoint that a trial still has according to the journal, in the form of `below_home`.

    Any other checkpoint on the disk is a leftover that may be deleted.
    """
    listed: set[str] = set()
    for trial in record.trials.values():
        listed.update(below_home(saved.path) for saved in trial.checkpoints)
    return listed


def below_home(checkpoint: str) -> str:
    """Return the checkpoint's path as `trials/<id>/checkpoints/<name>`, which is the same wherever its home lies."""
    if "://" in checkpoint:
        checkpoint, _, _options = checkpoint.partition("?")
    return "/".join(checkpoint.split("/")[-4:])
