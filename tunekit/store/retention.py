"""Which checkpoints a search still needs."""

from collections.abc import Iterator, Mapping

from tunekit.spec.events import CheckpointSaved
from tunekit.store.records import SearchRecord
from tunekit.store.standing import Standing
from tunekit.store.trial_record import TrialRecord

# A retry after these starts over, as the fault is already in the weights or the history.
CAUSES_THAT_START_OVER = ("diverged", "bad_report")


def surplus(record: SearchRecord, holders: Mapping[int, TrialRecord], keep: int) -> Iterator[CheckpointSaved]:
    """The checkpoints that can go. `holders` must include every trial that has one."""
    # Only these bear on the holders' order, so the cost does not grow with the search.
    ended = {trial.id: trial for trial in (*holders.values(), *record.forks) if trial.is_final}
    standing = Standing(ended.values(), record.confirmations)
    leaders = {trial.id for trial in (*standing.ranking[:keep], *standing.front)}
    if keep:
        # Finalists rank first whatever newer trials score, and those may win the next confirmation.
        most = max([keep, *(len(each.finalists) for each in record.confirmations[-1:])])
        leaders |= {trial.id for trial in standing.leaders(len(standing.confirmed) + most)}
        leaders |= {trial.id for trial in standing.leaders(most, among=standing.challengers)}
        leaders |= {trial.id for trial in standing.contenders}
        again = (fork for fork in record.forks if fork.replaces is None and not fork.is_raced)
        leaders |= {fork.parent for fork in again if fork.parent is not None}
    for trial in holders.values():
        needed = _needed(trial, trial.id in leaders, standing.winner)
        yield from (saved for saved in trial.checkpoints if saved not in needed)


def better_than_the_winner(trial: TrialRecord, winner: TrialRecord | None) -> CheckpointSaved | None:
    """A failed trial's best checkpoint, if it scored better."""
    if not (saved := trial.best_saved(by_value=True)) or trial.confirms is not None:
        return None
    score, loss = trial.score_at(saved.position), trial.objective.loss
    assert score is not None
    return saved if winner is None or winner.score is None or loss(score) < loss(winner.score) else None


def _needed(trial: TrialRecord, is_a_leader: bool, winner: TrialRecord | None) -> list[CheckpointSaved | None]:
    best, last = trial.best_saved(), trial.restart_points[-1:]
    if trial.cause in CAUSES_THAT_START_OVER and trial.is_final:
        return [better_than_the_winner(trial, winner)]
    if not trial.is_final or trial.status == "failed":
        # A restart may go another way from its checkpoint, and then the best before that counts again.
        points = last if trial.is_final else trial.restart_points[-2:]
        return [best, *points, *(trial.best_saved(until=saved.position) for saved in last)]
    if is_a_leader:  # A longer training goes on from its last.
        return [best or next(reversed(trial.checkpoints), None), *(last if trial.status == "completed" else [])]
    return [*last] if trial.can_be_retried else []
