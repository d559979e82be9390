"""What a search still needs: which checkpoints while it runs, and whose files when the user cleans up."""

from collections.abc import Iterator, Mapping

from tunekit.model.events import CheckpointSaved
from tunekit.model.origin import Kind
from tunekit.model.search_record import SearchRecord
from tunekit.model.standing import Standing
from tunekit.model.trial_record import TrialRecord

CAUSES_THAT_START_OVER = ("diverged", "bad_report")
"""A retry after these starts from scratch, as the fault is already in the weights or in the history."""


def surplus(record: SearchRecord, holders: Mapping[int, TrialRecord], keep: int) -> Iterator[CheckpointSaved]:
    """Return the checkpoints of these trials that can go. An ended holder is compared only with the other holders."""
    # Only forks bear on the holders' order besides, so the cost does not grow with the search.
    ended = {trial.id: trial for trial in (*holders.values(), *record.forks) if trial.is_final}
    standing = Standing(ended.values(), record.confirmations)
    leaders = _leaders(standing, keep)
    if keep:
        leaders |= _that_may_be_trained_again(record, standing, keep)
    for trial in holders.values():
        needed = _needed_checkpoints(trial, trial.id in leaders, standing.winner)
        yield from (saved for saved in trial.checkpoints if saved not in needed)


def trials_whose_files_stay(record: SearchRecord, keep: int) -> set[int]:
    """Return the ids of the best trials, and of all that a resume goes on with or may make the winner."""
    standing, trials = record.standing, record.trials.values()
    best_ended = [trial for trial in standing.ranking if trial.is_final][:keep]
    finalists = [trial for confirmation in record.confirmations[-2:] for trial in confirmation.finalists]
    unfinished = [trial for trial in trials if not trial.is_final or (trial.has_completed and trial.can_be_retried)]
    failed = [trial for trial in trials if trial.status == "failed" and better_than_the_winner(trial, record.best)]
    kept = [*best_ended, *finalists, *standing.challengers, *unfinished, *failed]
    parents = {trial.parent for trial in unfinished if trial.parent is not None}
    return _leaders(standing, keep) | {trial.id for trial in kept} | parents


def better_than_the_winner(trial: TrialRecord, winner: TrialRecord | None) -> CheckpointSaved | None:
    """Return a failed trial's best checkpoint, if it scored better than the winner."""
    saved = trial.best_saved_by_value()
    if saved is None or trial.is_repeat:
        return None
    if winner is None or winner.score is None:
        return saved
    score, loss = trial.score_at(saved.position), trial.objective.loss
    assert score is not None
    return saved if loss(score) < loss(winner.score) else None


def _leaders(standing: Standing, keep: int) -> set[int]:
    """Return the best `keep` trials, those on the `tradeoff`'s front, and those that further seeds may lift."""
    contenders = standing.contenders if keep else []
    return {trial.id for trial in (*standing.ranking[:keep], *standing.front, *contenders)}


def _that_may_be_trained_again(record: SearchRecord, standing: Standing, keep: int) -> set[int]:
    """Return the finalists, those who may be in the next confirmation, and the parents of forks."""
    last_finalists = len(record.confirmations[-1].finalists) if record.confirmations else 0
    most = max(keep + (record.defaults is not None), last_finalists)  # The defaults take no other finalist's place.
    # Finalists rank first whatever newer trials score, so `most` more configs are kept beside them.
    best = standing.leaders(len(standing.confirmed) + most) + standing.leaders(most, among=standing.challengers)
    if record.defaults:  # They join every confirmation, and may win it.
        best += [trial for trial in standing.ranking if trial.lineage == record.defaults.id]
    forks = (fork for fork in record.forks if fork.origin.kind in (Kind.CONTINUATION, Kind.CONFIRMATION))
    return {trial.id for trial in best} | {fork.parent for fork in forks if fork.parent is not None}


def _needed_checkpoints(
    trial: TrialRecord, is_a_leader: bool, winner: TrialRecord | None
) -> list[CheckpointSaved | None]:
    best, latest = trial.best_saved() or _last_before_its_score(trial), trial.restart_points[-1:]
    if trial.is_final and trial.cause in CAUSES_THAT_START_OVER:
        return [better_than_the_winner(trial, winner)]
    if not trial.is_final or trial.status == "failed":
        # A running trial keeps a second place to go on from, in case the latest is damaged.
        restart_points = latest if trial.is_final else trial.restart_points[-2:]
        # A restart may go another way from its checkpoint, and then the best one before that counts again.
        earlier_best = [trial.best_saved(until=saved.position) for saved in latest]
        return [best, *restart_points, *earlier_best, *trial.checkpoints[-1:]]
    if is_a_leader:
        if not trial.best_checkpoint:  # Its newest is then the nearest that there is to the score's state.
            return [best, *trial.checkpoints[-1:], *latest]
        # A longer training goes on from a completed trial's latest checkpoint.
        return [best, *latest] if trial.status == "completed" else [best]
    return [*latest] if trial.can_be_retried else []


def _last_before_its_score(trial: TrialRecord) -> CheckpointSaved | None:
    """Where no checkpoint is known to hold a score's state, this one is the most likely to hold the best score's."""
    until = trial.best_position or 0
    return next((saved for saved in reversed(trial.checkpoints) if saved.position <= until), None)
