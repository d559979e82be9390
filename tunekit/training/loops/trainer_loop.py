"""Follow the loop of a framework, such as Lightning, which saves and loads checkpoints in its own format."""

from tunekit.model.events import Position
from tunekit.training.checkpointer import Writer
from tunekit.training.loops.given_loop import GivenLoop
from tunekit.training.loops.reporter import Reporter


class TrainerLoop(GivenLoop):
    """After `enter`, the framework's callback sets `position` and calls `end_turn` at each step."""

    def __init__(self, reporter: Reporter, write: Writer) -> None:
        super().__init__(reporter, turns_are_steps=True)
        self._write = write

    def enter(self, load: Writer) -> tuple[Position, bool]:
        """Let `load` restore the trial's checkpoint. Return the restored position, and whether to train on."""
        self.position = restored = self._restore(load)
        return restored, self._ask_to_go_on()

    def _save(self, position: Position, score: float | None) -> None:
        self._checkpointer.save_with(self._write, score, at=position)

    def _save_only_the_score(self) -> None:
        """Do nothing. A framework reports at the end of a turn, so no state was taken before that."""
