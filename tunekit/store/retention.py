"""Which checkpoints a search still needs."""

from collections.abc import Iterable, Iterator

from tunekit.spec.events import CheckpointSaved
from tunekit.store.trial_record import TrialRecord, front_of

# A retry after these starts over, as the fault is already in the weights or the history.
CAUSES_THAT_START_OVER = ("diverged", "bad_report")


def surplus(trials: Iterable[TrialRecord], keep: int) -> Iterator[CheckpointSaved]:
    """The checkpoints that can go. `trials` must include every trial that has one."""
    holders = [trial for trial in trials if trial.checkpoints]
    ended = (trial for trial in holders if trial.status in ("completed", "pruned") and trial.confirms is None)
    leaders = {trial.id for trial in sorted(ended, key=lambda trial: trial.rank_key)[:keep]}
    leaders |= {trial.id for trial in front_of(trial for trial in holders if trial.is_final)}
    for trial in holders:
        if not trial.is_final:
            needed = [trial.best_saved, *trial.restart_points[-2:]]
        elif trial.status == "failed":
            # `--retry-failed` goes on from the last, and may end with the best still unbeaten.
            needed = [] if trial.cause in CAUSES_THAT_START_OVER else [trial.best_saved, *trial.restart_points[-1:]]
        else:
            needed = [trial.best_saved or trial.checkpoints[-1]] if trial.id in leaders else []
            # A longer search goes on from a leader's last.
            needed += trial.restart_points[-1:] * (
                trial.can_be_retried or (trial.id in leaders and trial.status == "completed")
            )
        yield from (saved for saved in trial.checkpoints if saved not in needed)
