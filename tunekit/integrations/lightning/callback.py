"""Follow a Lightning `Trainer` with a callback, which gives each of its steps and epochs to the trial's loop."""

import sys
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tunekit.basics.errors import TunekitError
from tunekit.integrations.framework_loop import FrameworkLoop
from tunekit.integrations.lightning import checkpoints, data_order
from tunekit.integrations.lightning.logged_metrics import LoggedMetrics, logged_since
from tunekit.integrations.lightning.relaunch import too_few_ranks
from tunekit.training import preemption
from tunekit.training.state.trainable_parts import TrainableParts


def _callback_class() -> type:
    """Return a base class that is a `Callback` of each Lightning package that the code has imported.

    Lightning ships under two names, and a Trainer takes only callbacks of its own name.
    """
    imported = [name for name in ("lightning.pytorch", "pytorch_lightning") if name in sys.modules]
    packages = imported or ["lightning.pytorch"]
    try:
        return type("Callback", tuple(import_module(name).Callback for name in packages), {})
    except ImportError as error:
        raise TunekitError(f"LightningCallback needs Lightning ({error}); install 'lightning>=2.5.3'") from error


if TYPE_CHECKING:
    from lightning.pytorch import Callback, LightningModule, Trainer
else:
    Callback = _callback_class()


class LightningCallback(Callback):
    """Reports what the module logs, checkpoints, resumes, and ends `fit` when the trial is over.

    `Trainer(callbacks=[tunekit.LightningCallback()])` is all that it takes.
    """

    _may_set_the_length = False
    """Whether the user has given the Trainer no end, and `fit` has not yet started."""

    # Lightning's hooks, in the order in which it calls them

    def setup(self, trainer: "Trainer", pl_module: "LightningModule", stage: str) -> None:
        """Join the trial when `fit` is called, and give the search's length to a Trainer that has no end."""
        if stage != "fit":
            return
        self._loop = FrameworkLoop(partial(checkpoints.save, trainer), partial(self._notes, trainer))
        if trainer.world_size > self._loop.ranks:
            raise too_few_ranks(trainer.world_size)
        self._may_set_the_length = trainer.max_epochs == trainer.max_steps == -1
        if self._may_set_the_length:
            self._set_length(trainer, first_epoch=0, first_step=0)
        self._has_the_trials_length = self._loop.axis.unit == "epoch" and trainer.max_epochs == self._loop.axis.end

    def on_load_checkpoint(self, trainer: "Trainer", pl_module: "LightningModule", checkpoint: dict[str, Any]) -> None:
        """Count the trial's length from the user's own `ckpt_path`, on which the trial builds."""
        if self._may_set_the_length and checkpoint.get("loops"):
            epochs_done = checkpoint["loops"]["fit_loop"]["epoch_progress"]["current"]["ready"]
            self._set_length(trainer, first_epoch=epochs_done, first_step=checkpoint["global_step"])

    def on_fit_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        """Restore the trial's checkpoint as `fit` begins, and hook into the ends of steps and epochs to report there.

        What this config has built is recorded first, so that a fork keeps its own hyperparameters.
        """
        loop = self._loop
        self._may_set_the_length = False
        self._metrics = LoggedMetrics(trainer, loop)
        self._note_what_was_built(trainer, pl_module)
        if loop.axis.unit == "step":
            loop.warn_if_shorter("max_steps", trainer.max_steps)
        else:
            loop.warn_if_shorter("max_epochs", trainer.max_epochs)
        loop.begin(partial(self._load, trainer))
        total, batches = loop.restart_state.restored_notes.get("objective", (0.0, 0))
        self._metrics.total_of_the_objective, self._metrics.batches_in_the_total = total, batches
        self._stop_if_over(trainer)
        # No hook runs between two steps or two epochs: `on_train_batch_end` comes before validation, and
        # `on_train_epoch_end` before the module's own, before early stopping, and before ReduceLROnPlateau steps.
        trainer.fit_loop.on_advance_end = partial(self._end_epoch, trainer)
        trainer.fit_loop.epoch_loop.on_advance_end = partial(self._end_batch, trainer)

    def on_train_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        """Restore what must wait for Lightning's optimizers and loops: a fork's own settings, and the random state.

        The place in the data follows as the first epoch starts. tunekit's handler of SIGTERM is also put back.
        """
        loop = self._loop
        preemption.take_sigterm()  # Lightning's own handler would exit before the checkpoint.
        loop.count_from(trainer.global_step)
        self._metrics.ignore_what_is_logged()
        loop.restart_state.finish_restoring()
        if loop.resumed_from and loop.goes_on:
            loop.restore_random_state()
            # Lightning has begun its pass already, before the sampler was told the epoch. So it is begun again later.
            was_mid_epoch = data_order.is_mid_epoch(trainer)
            trainer.fit_loop.epoch_loop.on_run_start = partial(self._restore_data, trainer, was_mid_epoch)

    def on_validation_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        """Note what is logged so far, to tell afterwards what the validation has added."""
        self._before_validation = dict(trainer.callback_metrics)

    def on_validation_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        """Keep the validation's metrics for the next report, unless it was a sanity check or outside `fit`."""
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._metrics.validated = logged_since(self._before_validation, trainer.callback_metrics)

    def on_fit_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        """Leave the trial's loop, so that what is reported from here on is a summary.

        The hooks that `on_fit_start` has put into Lightning's loops act on that loop, and so are removed with it.
        """
        del trainer.fit_loop.on_advance_end, trainer.fit_loop.epoch_loop.on_advance_end
        self._loop.end()

    # Starting and resuming

    def _set_length(self, trainer: "Trainer", first_epoch: int, first_step: int) -> None:
        """Give the Trainer the trial's length. This must precede `configure_optimizers`, whose schedule may use it."""
        axis = self._loop.axis
        if axis.unit == "step":
            trainer.fit_loop.epoch_loop.max_steps = first_step + axis.end
        else:
            trainer.fit_loop.max_epochs = first_epoch + axis.end

    def _note_what_was_built(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        """Note the module, the optimizers and the schedules before a restore, so that a fork keeps its own values."""
        schedules = [config.scheduler for config in trainer.lr_scheduler_configs]
        _refuse_negative_lengths(schedules)
        self._loop.note_settings([*trainer.optimizers, *schedules])
        self._loop.restart_state.note_constants(lambda: [pl_module])
        self._loop.restart_state.trainable_parts = TrainableParts(lambda: [pl_module, *trainer.optimizers])

    def _notes(self, trainer: "Trainer") -> dict[str, Any]:
        """Return what a restart needs that Lightning's checkpoint lacks: the data's order and the objective's mean."""
        return {
            "data": data_order.notes_for_a_restart(trainer),
            "objective": (self._metrics.total_of_the_objective, self._metrics.batches_in_the_total),
        }

    def _load(self, trainer: "Trainer", folder: Path) -> None:
        """Load the trial's checkpoint, and keep the loaders' states for `_restore_data`."""
        self._loader_states = checkpoints.load(trainer, folder)

    def _restore_data(self, trainer: "Trainer", was_mid_epoch: bool, fetcher: Any) -> None:
        """Stand in once for the start of an epoch: bring the data to the checkpoint's place, and then start it."""
        epoch_loop = trainer.fit_loop.epoch_loop
        del epoch_loop.on_run_start
        notes = self._loop.restart_state.restored_notes.get("data", [])
        if was_mid_epoch:
            data_order.resume_in_mid_epoch(trainer, fetcher, notes, self._loader_states, self._loop.allow)
        else:
            data_order.resume_at_a_new_epoch(trainer, fetcher, notes, self._loader_states)
        epoch_loop.on_run_start(fetcher)

    # Following the training

    def _end_batch(self, trainer: "Trainer", fetcher: object) -> None:
        """Wrap Lightning's end of a batch, where it validates if that is due, and then give the step to the loop."""
        epoch_loop = trainer.fit_loop.epoch_loop
        if self._loop.is_last(trainer.global_step):
            _stop(trainer)  # This makes Lightning validate once more.
        self._metrics.note_a_training_batch()
        type(epoch_loop).on_advance_end(epoch_loop, fetcher)
        if epoch_loop.done or epoch_loop._num_ready_batches_reached():
            return  # `_end_epoch` follows, at the same step.
        has_stepped = not epoch_loop._should_accumulate()
        metrics = self._metrics_in_mid_epoch(trainer, has_stepped)
        if has_stepped or metrics:
            # A checkpoint holds neither accumulated gradients nor Lightning's running means.
            loses_nothing = has_stepped and not self._metrics.is_lightning_averaging
            can_restart = loses_nothing and data_order.can_be_restored(trainer)
            self._advance(trainer, data_order.part_of_epoch(trainer), metrics, can_restart)

    def _metrics_in_mid_epoch(self, trainer: "Trainer", has_stepped: bool) -> dict[str, Any]:
        """Return the metrics to report after a batch.

        Under `steps`, all that is logged is reported after each validation and at Lightning's interval for logging.
        Under `epochs` only a validation is, and the training's metrics wait for the epoch's end.
        """
        every = trainer.log_every_n_steps
        is_time_to_log = has_stepped and every and trainer.global_step % every == 0
        if self._loop.axis.unit == "step" and (self._metrics.validated or is_time_to_log):
            return self._metrics.take_all()
        return self._metrics.take_validated()

    def _end_epoch(self, trainer: "Trainer") -> None:
        """Wrap Lightning's end of an epoch, and then report all that is logged. A cut epoch counts only in part."""
        fit_loop = trainer.fit_loop
        is_ending = trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step
        is_cut_short = is_ending and not fit_loop.epoch_loop._num_ready_batches_reached()
        part_of_epoch = data_order.part_of_epoch(trainer) if is_cut_short else 1
        # With `max_steps` and this flag still set, the epoch after a resume would not step a ReduceLROnPlateau.
        fit_loop._restarting = False
        type(fit_loop).on_advance_end(fit_loop)
        self._advance(trainer, part_of_epoch, self._metrics.take_all(), can_restart=True)

    def _advance(self, trainer: "Trainer", part_of_epoch: float, metrics: dict[str, Any], can_restart: bool) -> None:
        """Give the Trainer's progress to the trial's loop, and stop the Trainer if the trial is over."""
        stops_early = trainer.should_stop and trainer.fit_loop._can_stop_early
        self._loop.advance(trainer.global_step, part_of_epoch, metrics, can_restart, stops_early)
        self._stop_if_over(trainer)

    def _stop_if_over(self, trainer: "Trainer") -> None:
        """Stop the Trainer if the trial is over.

        A Trainer that has reached its own end is left to finish, as weight averaging adds an epoch for its batch norms.
        """
        loop = self._loop
        ends_by_itself = self._has_the_trials_length and loop.position >= loop.axis.end
        if not loop.goes_on and not ends_by_itself:
            _stop(trainer)


def _refuse_negative_lengths(schedules: list[Any]) -> None:
    """Fail for a schedule that was spread over `max_epochs` or `max_steps` while that was -1, which means no limit.

    It would raise no error by itself, and the trial would train with a wrong learning rate.
    """
    for schedule in schedules:
        if getattr(schedule, "T_max", 0) < 0 or getattr(schedule, "total_iters", 0) < 0:
            fix = "spread it over trainer.estimated_stepping_batches, or give the Trainer that length"
            raise TunekitError(f"a schedule has a negative length, as from a Trainer's limit of -1; {fix}")


def _stop(trainer: "Trainer") -> None:
    """Make the Trainer stop. It would ignore `should_stop` until it has reached `min_epochs` and `min_steps`."""
    trainer.fit_loop.min_epochs = None
    trainer.fit_loop.epoch_loop.min_steps = None
    trainer.should_stop = True
