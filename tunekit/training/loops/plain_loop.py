"""Provide the iterator of `trial.epochs` and `trial.steps`, which saves and restores the objects that it was given."""

import math
import sys
from collections.abc import Iterator

from tunekit.model.axis import as_position
from tunekit.model.events import Position
from tunekit.protocol.attempt import Report
from tunekit.training.bytecode.loop_site import LoopSite, is_leaving_on_purpose
from tunekit.training.loops.given_loop import GivenLoop
from tunekit.training.loops.reporter import Reporter
from tunekit.training.loops.restartability import Restartability


class PlainLoop(GivenLoop):
    def __init__(self, reporter: Reporter, restores_data_order: bool) -> None:
        """With `restores_data_order`, the caller keeps the place of its own loaders."""
        super().__init__(reporter, turns_are_steps=reporter.link.job.axis.unit == "step")
        self.failure_on_leaving: BaseException | None = None
        """Python would only print an error that comes while it drops an iterator, so the session raises it later."""
        self._restores_data_order = restores_data_order
        self._restartability = Restartability(self._link, self._checkpointer)
        self._site: LoopSite | None = None
        self._state_at_the_score: list[object] | None = None
        """The fingerprint of the objects at this turn's score, if that was not worth a save."""

    def turns(self) -> Iterator[int]:
        """Restore the objects now, and return the epochs or steps that are still to run."""
        self._checkpointer.passes.awaits_the_first_turn = True
        return self._turns_after(int(self._restore(None)))

    def _turns_after(self, done: int) -> Iterator[int]:
        """Yield each turn after `done` until the supervisor ends the loop. Frame 1 is the code that iterates."""
        self._checkpointer.passes.awaits_the_first_turn = False
        self._checkpointer.restart_state.loader_generators.find_and_restore()
        self._restartability.enter(LoopSite(sys._getframe(1)))
        self.position = done
        goes_on = self._ask_to_go_on()
        if done and not goes_on and self._restartability.needs_a_turn:
            # The supervisor answers this error with a restart from an earlier checkpoint.
            raise UnboundLocalError("the code after the loop needs a variable of the loop's last turn")
        while goes_on:
            self.position = done = done + 1
            if not self._restores_data_order:
                self._checkpointer.passes.turn = done
            # Under `steps` the site is found only once, so that a step stays cheap.
            if self._site is None or not self._turns_are_steps:
                self._site = LoopSite(sys._getframe(1))
            try:
                yield done
            except GeneratorExit:
                self._on_iterator_dropped(is_leaving_on_purpose(sys._getframe().f_back))
                raise
            goes_on = self.end_turn(done)

    def _on_iterator_dropped(self, is_on_purpose: bool) -> None:
        """Leave the loop if the code has done so by `break` or `return`.

        After an exception the turn stays open until the code returns, as the exception may yet fail the trial.
        """
        self.is_over = True
        if not is_on_purpose:
            return
        try:
            # Another rank may keep its iterator and not get here, so ranks save together only if they must.
            self.leave(can_save=self._job.ranks == 1 or bool(self._checkpointer.collective))
        except BaseException as error:  # noqa: BLE001 - the session raises it
            self.failure_on_leaving = error

    def _is_past_the_loop(self, is_a_score: bool) -> bool:
        """Tell whether a report that comes now is a summary, and so belongs to no turn.

        It is once the code has left its `for` statement, even if it still holds the iterator.
        """
        if self.is_over:
            return True
        if is_a_score and self._score is None:
            # A turn's first score always counts, since code may take one epoch's batches in several `for` statements.
            return False
        return self._site is not None and self._site.is_left()

    def _position_of(self, report: Report) -> Position | None:
        """Return the position at which to record the report: the current turn, or a fractional `epoch` inside that."""
        turn, named = self.position, report.metrics.get("epoch", math.nan)
        if turn and not self._turns_are_steps and turn - 1 < named < turn:
            return as_position(named)
        return turn

    def _take_a_score(self, score: float, position: Position) -> None:
        """Remember the turn's score for its checkpoint, and draft the objects now, as the turn may yet change them.

        A score in mid-turn is saved at once, in a checkpoint from which no restart can go on.
        """
        has_its_state = self._restartability.holds_the_score(score)
        is_in_mid_turn = position != self.position
        if is_in_mid_turn:
            if has_its_state:
                self._checkpointer.draft(score, only_for_the_score=True)
                self._save_only_the_score()
        elif self._counts_as_the_turns_score:
            self._score = score
            if has_its_state:
                self._draft_or_take_a_fingerprint(score)

    def _draft_or_take_a_fingerprint(self, score: float) -> None:
        """Draft the state of the turn's score if a save is due.

        Under any rule but `best` the last score counts, and a `break` may yet make this one the last. So without a
        draft, a fingerprint is kept, which shows then whether the objects are still this score's.
        """
        self._checkpointer.draft(score)
        if self._job.rule != "best" and not self._checkpointer.has_a_draft:
            self._state_at_the_score = self._restartability.given.quick_fingerprint()

    def _save(self, position: Position, score: float | None) -> None:
        """Save the objects at a turn's end if the supervisor wants it, and say if a restart could go on from them."""
        has_left_the_loop = self.position is None
        at_the_score, self._state_at_the_score = self._state_at_the_score, None
        if has_left_the_loop and score is not None and self._is_unchanged_since(at_the_score):
            self._checkpointer.draft(score, is_needed=True)
        has_moved = self._restartability.has_moved
        if not has_moved:
            self._checkpointer.drop_draft()
        is_the_result = has_left_the_loop and has_moved and self._job.rule != "best"
        # A restart from a turn that ended in `break` would train on, so it must run that turn again.
        can_restart = has_moved and not has_left_the_loop and self._restartability.is_complete()
        self._checkpointer.save_objects(position, can_restart, is_the_last=is_the_result)

    def _is_unchanged_since(self, fingerprint: list[object] | None) -> bool:
        """Tell whether the objects still have this fingerprint. Without one, they are taken to have changed."""
        return bool(fingerprint) and fingerprint == self._restartability.given.quick_fingerprint()

    def _save_only_the_score(self) -> None:
        """Save the draft, which has the state behind this turn's score, as a checkpoint that no restart can use.

        Objects that have never changed cannot have given the score, and are not saved.
        """
        if not self._restartability.has_moved:
            self._checkpointer.drop_draft()
        self._checkpointer.save_draft()

    def _save_the_final_state(self, score: float) -> None:
        """Save the state behind a score from after the loop, unless the objects have never changed."""
        if self._restartability.has_moved:
            self._checkpointer.save_final(score)
