"""Say under which name the winner's checkpoint is among the parent run's artifacts, to upload it and to link to it."""

from tunekit.model.events import CheckpointSaved
from tunekit.model.search_record import SearchRecord

CHECKPOINT_PREFIX = "checkpoint-trial-"
_LARGEST_CHECKPOINT = 100_000_000


def artifact_name(record: SearchRecord, saved: CheckpointSaved) -> str | None:
    """Return the name of its folder, or `None` if it is too large to upload."""
    if saved.size > _LARGEST_CHECKPOINT:
        return None
    return f"{CHECKPOINT_PREFIX}{saved.trial}-{record.axis.unit}-{saved.position}"
