"""Run a Lightning `Trainer` as a trial. Every private name of Lightning's that this takes is used here alone."""

import math
import sys
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tunekit.spec.errors import TunekitError
from tunekit.training.integrations.framework_loop import FrameworkLoop
from tunekit.training.state.framework_weights import LIGHTNING
from tunekit.training.state.loaders import PLAIN_LOADER
from tunekit.training.state.objects import load_objects, save_objects


def _callback_class() -> type:
    """Lightning ships under two names, and a Trainer takes only callbacks of its own name."""
    names = [name for name in ("lightning.pytorch", "pytorch_lightning") if name in sys.modules]
    try:
        return type("Callback", tuple(import_module(name).Callback for name in names or ["lightning.pytorch"]), {})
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

    def on_fit_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        self._loop = FrameworkLoop(partial(_save, trainer))
        self._reported: dict[str, Any] = {}
        self._needs_a_new_pass = False
        if self._loop.axis.unit == "step":
            self._loop.warn_if_shorter("max_steps", trainer.max_steps)
        else:
            self._loop.warn_if_shorter("max_epochs", trainer.max_epochs)
        self._loop.begin(partial(_load, trainer))
        if not self._loop.goes_on:
            _stop(trainer)
        # No hook runs between two steps or two epochs: `on_train_batch_end` comes before validation, and
        # `on_train_epoch_end` before the module's own, before early stopping, and before ReduceLROnPlateau steps.
        trainer.fit_loop.on_advance_end = partial(self._end_epoch, trainer)
        trainer.fit_loop.epoch_loop.on_advance_end = partial(self._end_batch, trainer)

    def on_train_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        self._loop.count_from(trainer.global_step)
        self._reported = dict(trainer.callback_metrics)
        if not (self._loop.resumed_from and self._loop.goes_on):
            return
        are_stateful = [hasattr(loader, "state_dict") for loader in trainer.fit_loop._combined_loader.flattened]
        if _is_mid_epoch(trainer):
            self._loop.restore_random_state()
            if not all(are_stateful):
                self._loop.notice("inexact_restart", f"after the restart its data differs, as {PLAIN_LOADER}")
        elif any(are_stateful):
            # Restored to the end of a pass, the loader would give Lightning an empty epoch.
            _restore_loaders(trainer)
            self._loop.restore_random_state()
            self._needs_a_new_pass = True

    def on_train_epoch_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        if self._needs_a_new_pass:
            self._needs_a_new_pass = False
            iter(trainer.fit_loop._data_fetcher)

    def on_fit_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        del trainer.fit_loop.on_advance_end, trainer.fit_loop.epoch_loop.on_advance_end
        self._loop.end()

    def _end_batch(self, trainer: "Trainer", fetcher: object) -> None:
        loop, batches, step = self._loop, trainer.fit_loop.epoch_loop, trainer.global_step
        if loop.is_last(step):
            _stop(trainer)  # Which makes Lightning validate once more.
        before = dict(trainer.callback_metrics)
        type(batches).on_advance_end(batches, fetcher)
        if batches.done or batches._num_ready_batches_reached():
            return  # The epoch's end follows, at the same step.
        validated = {name: value for name, value in trainer.callback_metrics.items() if value is not before.get(name)}
        has_stepped = not batches._should_accumulate()
        is_logged = validated or (has_stepped and trainer.log_every_n_steps and step % trainer.log_every_n_steps == 0)
        metrics = self._new_metrics(trainer) if loop.axis.unit == "step" and is_logged else validated
        self._reported |= validated
        if has_stepped or metrics:
            self._advance(trainer, _part_of_epoch(trainer), metrics)

    def _end_epoch(self, trainer: "Trainer") -> None:
        fit_loop = trainer.fit_loop
        is_cut = (trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step) and not (
            fit_loop.epoch_loop._num_ready_batches_reached()
        )
        part = _part_of_epoch(trainer) if is_cut else 1
        fit_loop._restarting = False  # Or with `max_steps`, the epoch after a resume skips that step.
        type(fit_loop).on_advance_end(fit_loop)
        self._advance(trainer, part, self._new_metrics(trainer))

    def _advance(self, trainer: "Trainer", part_of_epoch: float, metrics: dict[str, Any]) -> None:
        self._loop.advance(trainer.global_step, part_of_epoch, metrics)
        if not self._loop.goes_on:
            _stop(trainer)

    def _new_metrics(self, trainer: "Trainer") -> dict[str, Any]:
        """Lightning keeps a metric until it is logged again, and an old score must not pass for a new one."""
        before, self._reported = self._reported, dict(trainer.callback_metrics)
        return {name: value for name, value in self._reported.items() if value is not before.get(name)}


def _is_mid_epoch(trainer: "Trainer") -> bool:
    progress = trainer.fit_loop.epoch_progress.total
    return bool(progress.started > progress.processed)


def _restore_loaders(trainer: "Trainer") -> None:
    """At an epoch's end, Lightning has done so only if it has `max_steps`."""
    fit_loop: Any = trainer.fit_loop
    if states := fit_loop._combined_loader_states_to_load:
        fit_loop._combined_loader._load_state_dicts(states)
        fit_loop._combined_loader_states_to_load = []
        iter(fit_loop._data_fetcher)


def _part_of_epoch(trainer: "Trainer") -> float:
    done, total = trainer.fit_loop.epoch_loop.batch_progress.current.ready, trainer.num_training_batches
    # A stream's length is unknown. This rises towards 1, and is the same in all trials after as many batches.
    return float(done / (total if total < math.inf else done + 1000))


def _stop(trainer: "Trainer") -> None:
    trainer.fit_loop.min_epochs = trainer.fit_loop.epoch_loop.min_steps = None
    trainer.should_stop = True


def _save(trainer: "Trainer", folder: Path) -> None:
    if not _is_mid_epoch(trainer):
        # Reset the batch counter as the next epoch would, or a Trainer with `max_steps` skips that epoch on resume.
        trainer.fit_loop.epoch_loop.batch_progress.reset_on_run()
    checkpoint = trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
    # Resuming needs no hyperparameters, so those that could not be loaded safely are left out.
    for prefix in ("", "datamodule_"):
        checkpoint.pop(f"{prefix}hparams_type", None)
        if given := checkpoint.pop(key := f"{prefix}hyper_parameters", None):
            checkpoint[key] = {name: value for name, value in given.items() if _is_plain(value, folder)}
    save_objects(folder, {LIGHTNING: checkpoint}, write=trainer.is_global_zero)


def _is_plain(value: object, folder: Path) -> bool:
    try:
        save_objects(folder, {"value": [value]}, write=False)
    except TunekitError:
        return False
    return True


def _load(trainer: "Trainer", folder: Path) -> None:
    """What `fit(ckpt_path=...)` has done by now. Lightning goes on to restore the optimizers and the loops."""
    connector = trainer._checkpoint_connector
    connector._loaded_checkpoint = {}
    load_objects(folder, {LIGHTNING: connector._loaded_checkpoint})
    connector.restore_model()
    connector.restore_datamodule()
    connector.restore_callbacks()
