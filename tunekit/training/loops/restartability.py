"""Decide for each checkpoint of a plain loop whether a restart could go on from it, and say once why not."""

from tunekit.model.events import UnsavedStateFound
from tunekit.training.bytecode.loop_site import LoopSite
from tunekit.training.checkpointer import Checkpointer
from tunekit.training.link import Link
from tunekit.training.state.completeness import GivenNodes, GivenState, OtherState
from tunekit.training.state.keras_objects import KerasLayout


class Restartability:
    def __init__(self, link: Link, checkpointer: Checkpointer) -> None:
        """Fingerprint the objects as built, to see later whether they have moved. Make this before a restore."""
        self._link = link
        self._objects = checkpointer.objects
        self._passes = checkpointer.passes
        self._trainable_parts = checkpointer.restart_state.trainable_parts
        self._loaders = checkpointer.restart_state.loader_generators
        self.given = GivenState(self._objects)
        self._nodes = GivenNodes(self._objects)
        self._keras_layout = KerasLayout(self._objects)
        self._others: OtherState | None = None
        self._site: LoopSite | None = None
        self._first_score: float | None = None
        self._loop = f"trial.{link.job.axis.key}"

    def enter(self, site: LoopSite) -> None:
        """Begin to watch the other variables of the function that runs the loop, when it asks for its first turn.

        tunekit's managed loop gives all its state, and needs no watching.
        """
        frame = site.frame()
        if frame and not frame.f_globals.get("__name__", "").startswith("tunekit."):
            self._site = site
            self._others = OtherState(frame, self._objects, self._loaders.generators, self._link.job.axis.unit)

    @property
    def needs_a_turn(self) -> bool:
        """Whether the code after the loop reads a variable that only a turn gives its value.

        A restart with no turn left would then run that code without the value.
        """
        return bool(self._others and self._others.needed_afterwards)

    @property
    def has_moved(self) -> bool:
        """Whether the given objects are what the training changes: they have changed, and none was replaced."""
        return self.given.has_moved and not self._replaced()

    def holds_the_score(self, score: float) -> bool:
        """Tell whether the objects can be the state that gave this score.

        Code may report before it trains. So at the first score they can, if `has_moved` holds at the end of that turn.
        """
        is_the_first = self._first_score is None
        if is_the_first:
            self._first_score = score
        if replaced := self._replaced():
            fix = f"change it in place, or keep it in a dict, as in {self._loop}(state=state)"
            fix += f' and state["{replaced[0]}"] = ...'
            self._warn(f"`{replaced[0]}` is bound anew in the loop, so no checkpoint holds it", fix)
        elif not self._objects:
            self._warn(f"{self._loop}() is given nothing to save", "give it the model and the optimizer, or a dict")
        elif not self.given.has_moved and score != self._first_score:
            names = _listed(list(self._objects))
            self._warn(f"{names} has not changed, though the score has", "give the loop what the training changes")
        return bool(self._objects) and not replaced and (is_the_first or self.given.has_moved)

    def is_complete(self) -> bool:
        """Tell whether a restart from the objects, which have moved, would repeat an unbroken training."""
        if self._trainable_parts.has_gained_groups:
            warn_of_new_groups(self._link)
            return False
        if obstacle := self._passes.obstacle or self._keras_layout.obstacle or self._nodes.obstacle:
            self._warn(*obstacle)
            return False
        unsaved = self._unsaved()
        if unsaved:
            fix = f"give {self._loop}(...) each such object, and keep plain values in a dict that you give it too"
            self._warn(f"the loop changes {_listed(unsaved)}, which it was not given", fix)
        return not unsaved

    def _unsaved(self) -> list[str]:
        """Return the variables that the loop has changed, and that no checkpoint holds."""
        frame = self._site and self._site.frame()
        if not (self._others and frame):
            return []
        return self._others.unsaved(frame)

    def _replaced(self) -> list[str]:
        """Return the variables that held a given object when the loop began, and that now hold another.

        Checkpoints would go on saving the old object, which the training no longer uses.
        """
        frame = self._site and self._site.frame()
        if not (self._others and frame):
            return []
        return self._others.replaced(frame)

    def _warn(self, problem: str, fix: str) -> None:
        warn_of_starting_over(self._link, problem, fix)


def warn_of_starting_over(link: Link, problem: str, fix: str) -> None:
    """Warn that a restart would start over. That is no loss without checkpoints, or with only one turn."""
    if link.job.checkpoints and link.job.axis.end > 1:
        _report_unsaved_state(link, f"a restart would start over, as {problem}; {fix}")


def warn_of_new_groups(link: Link) -> None:
    """Warn that an optimizer has gained a parameter group, which a restart could not build again."""
    problem = "a restart would go back to before its optimizer gained a parameter group"
    _report_unsaved_state(link, f"{problem}; build all groups at the start, and freeze those that wait")


def _report_unsaved_state(link: Link, warning: str) -> None:
    """Send the attempt's first such warning, and have the journal record that the trial has unsaved state."""
    if link.notice("unsaved_state", warning):
        link.tell(UnsavedStateFound(link.job.trial))


def _listed(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)
