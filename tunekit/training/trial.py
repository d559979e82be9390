"""`Trial` is what training code sees of its trial. It checks the code's calls, and hands them to the session."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tunekit.basics.errors import TunekitError
from tunekit.protocol.attempt import Explanation
from tunekit.training.loops.plain_loop import PlainLoop
from tunekit.training.pytorch.devices import device_of
from tunekit.training.session import Session
from tunekit.training.state.objects import check_objects
from tunekit.training.torch_private import is_plain_loader
from tunekit.watchdog.diagnoses import NO_CHECKPOINT_FOR_PBT

if TYPE_CHECKING:
    import torch

    from tunekit.training.pytorch.guard import Guard


class Trial:
    """The `trial` that a training function is given."""

    def __init__(self, session: Session) -> None:
        self.id = session.job.trial
        self.seed = session.job.seed
        self.repeat = session.job.repeat
        self.attempt = session.job.attempt
        self.rank = session.rank
        self.ranks = session.job.ranks
        self._session = session

    @property
    def length(self) -> int:
        """The epochs or steps that this trial is to train, for schedules and Trainers."""
        # Code that knows its length may train differently under another, so a longer training cannot go on from it.
        self._session.checkpointer.depends_on_length = True
        return self._session.job.axis.end

    @property
    def dir(self) -> Path:
        """A folder for this trial's own files, kept over all its attempts."""
        return self._session.dir

    @property
    def device(self) -> "torch.device":
        """The GPU that was reserved for this trial, or else the CPU."""
        device: torch.device = device_of(self._session.job, self.rank)
        return device

    def epochs(self, **objects: Any) -> Iterator[int]:
        """Restore `objects` if the trial has a checkpoint, then yield the epochs still to run, from 1.

        A checkpoint has the objects as they were at the report of the score, and for a restart as they were
        when the loop came round. Pruning ends the loop normally, and `break` completes the trial.
        """
        return self._loop("epochs", objects)

    def steps(self, **objects: Any) -> Iterator[int]:
        """Do as `epochs` does, for a search by steps. A step that reports and saves nothing waits for nothing."""
        return self._loop("steps", objects)

    def _loop(self, key: str, objects: Mapping[str, Any]) -> Iterator[int]:
        """Begin the trial's loop, and return its iterator. `key` is "epochs" or "steps"."""
        self._refuse_a_wrong_loop(key)
        # A DataLoader has no state to save. Its place is kept in another way, whether or not it is given.
        objects = {name: value for name, value in objects.items() if not (value is None or is_plain_loader(value))}
        if self._session.job.is_in_a_population and not objects:
            raise Explanation(NO_CHECKPOINT_FOR_PBT).on(TunekitError(f"trial.{key}() is given nothing to save"))
        check_objects(objects)
        self._session.checkpointer.track(objects)
        loop = PlainLoop(self._session.reporter, self._session.restores_data_order)
        self._session.begin_loop(loop)
        return loop.turns()

    def _refuse_a_wrong_loop(self, key: str) -> None:
        """Fail for a second loop, and for one that counts in another unit than the search does.

        A trial has one line of positions, on which its reports and checkpoints lie.
        """
        if self._session.loop:
            raise TunekitError(f"trial.{key}() can be called once per trial; put all phases into one loop")
        counted = self._session.job.axis.key
        if key != counted:
            fix = f"loop over trial.{counted}(), or write `{key}` for `{counted}` in the experiment"
            raise TunekitError(f"the code calls trial.{key}(), but the search counts {counted}; {fix}")

    def report(self, metrics: Mapping[str, Any] | None = None, /, **named: Any) -> None:
        """Record metrics: a baseline before the loop, this turn's in it, and summaries after it."""
        if not isinstance(metrics, Mapping | None):
            raise TunekitError("trial.report() needs names for its values, like trial.report(val_loss=0.1)")
        self._session.report({**(metrics or {}), **named})

    def guard(
        self,
        model: "torch.nn.Module",
        *optimizers: "torch.optim.Optimizer",
        scaler: "torch.amp.GradScaler | None" = None,
    ) -> "Guard":
        """Fail before a step with a gradient that is not finite, and at the report of an epoch without a step."""
        from tunekit.training.pytorch.guard import Guard

        if self._session.reporter.guard is not None:
            raise TunekitError(
                "trial.guard() can be called once per trial; call it before the loop, with all optimizers, "
                "and with several models in a torch.nn.ModuleDict"
            )
        guard = Guard(self._session, model, optimizers, scaler)
        self._session.reporter.guard = guard
        return guard

    def heartbeat(self) -> None:
        """Show progress in work that makes no optimizer step and no forward call."""
        self._session.link.heartbeats.heartbeat()

    def allow(self, duration: str | float) -> AbstractContextManager[None]:
        """Declare a quiet stretch, such as a download, that may last this long."""
        return self._session.allow(duration)


trial_of = cache(Trial)
"""A session has one `Trial`, wherever the code asks for it."""
