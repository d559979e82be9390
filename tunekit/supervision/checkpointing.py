"""Answer an attempt that asks whether to save. `SavePolicy` knows what is due; this adds what its scores call for."""

import math

from tunekit.model.axis import ends_an_interval
from tunekit.model.events import CheckpointSaved, Position
from tunekit.protocol.attempt import AskToSave, Saved
from tunekit.reports.progress import Progress
from tunekit.supervision.saving import SavePolicy


class Checkpointing:
    def __init__(self, progress: Progress, now: float) -> None:
        self.policy = SavePolicy(progress.rules.checkpoints, progress.rules.axis, now)
        self._progress, self._record = progress, progress.record
        self._save_began = now
        self._saves_final = False
        self._told_to_pause_at: Position = math.inf

    def should_save(self, question: AskToSave, now: float, last_chance: bool, is_saving: bool = False) -> bool:
        """Tell whether the attempt is to save now. With `is_saving`, an earlier save is still under way.

        It always does if the code has written the checkpoint already, if the attempt is about to end (`last_chance`),
        or if its population may fork from here. Otherwise it does when the policy says so, and by default also at the
        trial's score, so that the winner's state is never lost.
        """
        progress = self._progress
        if not (question.possible and progress.has_unchecked_progress and progress.rules.checkpoints):
            return False
        self._save_began = now
        gives_the_score = self._gives_the_score
        if question.only_for_the_score and not gives_the_score:
            return False
        if question.offered or last_chance or self._ends_an_interval or self._is_due(now, is_saving):
            return True
        if not gives_the_score:
            return False
        self._warn_if_saving_is_slow(now)
        return self._is_automatic

    @property
    def outdates_earlier_saves(self) -> bool:
        """Whether a state that is saved now makes one that is not yet written needless.

        It does if it gives the trial's score, which the earlier one then no longer does. But a checkpoint that the user
        has asked for with `every` is always written, and so is one from which a population may fork.
        """
        return self._is_automatic and not self._progress.rules.interval and self._gives_the_score

    def should_save_final(self, now: float) -> bool:
        """Tell whether to save the state behind a score from after the loop.

        If that score is the last report's, so is the state, and it is saved already.
        """
        self.begin_a_late_save(now)
        return self._saves_final

    def is_offered_out_of_turn(self, question: AskToSave, is_finishing: bool) -> bool:
        """Tell whether the code gives a checkpoint outside its epochs, or after its last score. It is always kept."""
        progress = self._progress
        is_out_of_turn = progress.has_an_unplaced_checkpoint or (is_finishing and progress.epoch.has_a_checkpoint)
        can_be_filed = question.possible and progress.position > 0 and not progress.misreading
        return question.offered and is_out_of_turn and can_be_filed

    def begin_a_late_save(self, now: float) -> None:
        """Start the clock of a save out of turn. After a score from after the loop, it holds that score's state."""
        record, position = self._record, self._record.best_position
        self._save_began = now
        self._saves_final = bool(position and record.curve.score != record.score_at(position))

    def saved(self, saved: Saved, path: str, now: float) -> CheckpointSaved:
        """Return the event, which may be recorded only once the checkpoint is sealed.

        It counts as `scored` only if the saved state gave the very score that is recorded at its position. A state from
        after the loop is kept for its score alone, so no restart goes on from it.
        """
        record, position = self._record, self._progress.position
        seconds = now - self._save_began + saved.draft_seconds
        if self._saves_final:
            position = record.best_position or 0
            return CheckpointSaved(
                record.id, position, path, saved.size, round(seconds, 4), scored=True, resumable=False
            )
        # Code that has once gone on from the wrong place would do so again, and could be restarted for ever.
        would_mislead = self._progress.has_an_unplaced_checkpoint or record.has_needed("unbroken_training")
        resumable = saved.resumable and not would_mislead
        self.policy.saved(position if resumable else None, seconds, now)
        self._progress.has_news = True
        scored = saved.score is not None and saved.score == record.score_at(position)
        return CheckpointSaved(
            record.id, position, path, saved.size, round(seconds, 4), scored, resumable, saved.extendable
        )

    def lacks_checkpoints_for_pbt(self) -> bool:
        """Tell whether a member of a population cannot pause. It may take one more interval to reach a checkpoint."""
        progress, interval = self._progress, self._progress.rules.interval
        if not (interval and self._record.is_pausing):
            return False
        self._told_to_pause_at = min(self._told_to_pause_at, progress.position)
        is_overdue = progress.position > max(self.policy.position, self._told_to_pause_at + interval)
        return is_overdue or not progress.can_resume

    def _is_due(self, now: float, is_saving: bool) -> bool:
        """Ask the policy. An automatic save is left out where it would have to wait for the one under way."""
        is_due = self.policy.is_due(self._progress.position, now, self._progress.value is not None)
        return is_due and not (is_saving and self._is_automatic)

    @property
    def _is_automatic(self) -> bool:
        """Whether tunekit chooses when to save, as the user has not set `checkpoints.every`."""
        settings = self._progress.rules.checkpoints
        return settings is not None and settings.every is None

    def _warn_if_saving_is_slow(self, now: float) -> None:
        """Warn if saves take most of the time.

        Each new best is saved whatever that costs, so only the user can change it.
        """
        if self.policy.takes_most_of_the_time(now):
            fix = "evaluate less often, or set `checkpoints.every`"
            self._progress.warn_once("slow_saving", f"saving each new best takes most of its time; {fix}")

    @property
    def _ends_an_interval(self) -> bool:
        """Whether its population selects on this score.

        Then it must be saved, as other members may go on from this checkpoint.
        """
        interval = self._progress.rules.interval
        scores, position = self._record.scores, self._progress.position
        if not (interval and scores and scores[-1].position == position):
            return False
        return ends_an_interval(self._position_of_the_score_before, position, interval)

    @property
    def _position_of_the_score_before(self) -> Position:
        scores = self._record.scores
        return scores[-2].position if len(scores) > 1 else 0

    @property
    def _gives_the_score(self) -> bool:
        """Whether the attempt has a score at this position that is the trial's, unless a later one replaces it.

        Its state is then the one that the user will want to load.
        """
        if self._progress.value is None:
            return False
        record, position, rules = self._record, self._progress.position, self._progress.rules
        if rules.objective.rule == "best" or position != record.best_position:
            return position == record.best_position
        # The last score counts. This is the last if, at the present pace, the next would come after the end.
        return position + (position - self._position_of_the_score_before) > rules.axis.end
