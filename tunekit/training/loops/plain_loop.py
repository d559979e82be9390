"""The iterator of `trial.epochs` and `trial.steps`, which saves and restores the objects that it was given."""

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
        self._checkpointer.passes.awaits_the_first_turn = False
        self._checkpointer.loader_generators.find_and_restore()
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
            if not (self._turns_are_steps and self._site):
                self._site = LoopSite(sys._getframe(1))
            try:
                yield done
            except GeneratorExit:
                self._on_iterator_dropped(is_leaving_on_purpose(sys._getframe().f_back))
                raise
            goes_on = self.end_turn(done)

    def _on_iterator_dropped(self, is_on_purpose: bool) -> None:
        """After an exception the turn stays open until the code returns, as the exception may yet fail the trial."""
        self.is_over = True
        if not is_on_purpose:
            return
        try:
            # Another rank may keep its iterator and not get here, so ranks save together only if they must.
            self.leave(can_save=self._job.ranks == 1 or bool(self._checkpointer.collective))
        except BaseException as error:  # noqa: BLE001 - the session raises it
            self.failure_on_leaving = error

    def _is_past_the_loop(self, is_a_score: bool) -> bool:
        if self.is_over:
            return True
        if is_a_score and self._score is None:
            # A turn's first score always counts, since code may take one epoch's batches in several `for` statements.
            return False
        return self._site is not None and self._site.is_left()

    def _position_of(self, report: Report) -> Position | None:
        """A report can name a fractional `epoch` inside the current one."""
        turn, named = self.position, report.metrics.get("epoch", math.nan)
        if turn and not self._turns_are_steps and turn - 1 < named < turn:
            return as_position(named)
        return turn

    def _take_a_score(self, score: float, position: Position) -> None:
        """Take the objects as they are now, since the rest of the turn may change them."""
        has_its_state = self._restartability.holds_the_score(score)
        if position != self.position:
            if has_its_state:
                self._checkpointer.draft(score, only_for_the_score=True)
                self._save_only_the_score()
        elif self._counts_as_the_turns_score:
            self._score = score
            if has_its_state:
                self._checkpointer.draft(score)
            # Under any rule but `best` the last score counts, and a `break` may yet make this one the last.
            if has_its_state and self._job.rule != "best" and not self._checkpointer.has_a_draft:
                self._state_at_the_score = self._restartability.given.quick_fingerprint()

    def _save(self, position: Position, score: float | None) -> None:
        # A restart from a turn that ended in `break` would train on, so it must run that turn again.
        has_left_the_loop = self.position is None
        at_the_score, self._state_at_the_score = self._state_at_the_score, None
        given = self._restartability.given
        if has_left_the_loop and score is not None and at_the_score and at_the_score == given.quick_fingerprint():
            self._checkpointer.draft(score, is_needed=True)
        has_moved = self._restartability.has_moved
        if not has_moved:
            self._checkpointer.drop_draft()
        is_the_result = has_left_the_loop and has_moved and self._job.rule != "best"
        can_restart = has_moved and not has_left_the_loop and self._restartability.is_complete()
        self._checkpointer.save_objects(position, can_restart, is_the_last=is_the_result)

    def _save_only_the_score(self) -> None:
        if not self._restartability.has_moved:
            self._checkpointer.drop_draft()
        self._checkpointer.save_draft()

    def _save_the_final_state(self, score: float) -> None:
        if self._restartability.has_moved:
            self._checkpointer.save_final(score)
