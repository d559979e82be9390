"""A search's own part of `storage`, laid out like its search folder."""

import re
from collections.abc import Collection
from pathlib import Path

from tunekit.model.search_record import SearchRecord
from tunekit.store.remote import Place, Remote, place


def home_in_storage(record: SearchRecord) -> Place | None:
    """The search's id in its name keeps two searches apart, and a fresh start from the old one."""
    if not (storage := record.experiment.get("storage")):
        return None
    return place(storage, Path()) / f"{re.sub(r'[^A-Za-z0-9_.-]', '_', record.name)}-{record.uid[:8]}"


def checkpoints_in(home: Place, trial: int) -> Place:
    return home / "trials" / str(trial) / "checkpoints"


def sweep_remote(home: Remote, kept: Collection[str]) -> None:
    """Delete the checkpoints, with or without their commit marker, whose paths below `home` are not `kept`."""
    for folder in {"/".join(file.parts[:4]) for file in home.files() if file.parts[2:3] == ("checkpoints",)}:
        if folder not in kept:
            (home / folder).remove_checkpoint()


def listed_checkpoints(record: SearchRecord) -> set[str]:
    return {below_home(saved.path) for trial in record.trials.values() for saved in trial.checkpoints}


def below_home(checkpoint: str) -> str:
    """As `trials/<id>/checkpoints/<name>`, however the way to its home is spelt."""
    path = checkpoint.partition("?")[0] if "://" in checkpoint else checkpoint
    return "/".join(path.split("/")[-4:])
