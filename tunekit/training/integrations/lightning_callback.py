"""Run a Lightning `Trainer` as a trial. Every private name of Lightning's that this takes is used here alone."""

import sys
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tunekit.spec.errors import TunekitError
from tunekit.training.integrations.framework_loop import FrameworkLoop
from tunekit.training.state.framework_weights import LIGHTNING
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
    """Reports what each epoch logs, checkpoints, resumes, and ends `fit` when the trial is over.

    `Trainer(callbacks=[tunekit.LightningCallback()])` is all that it takes.
    """

    def on_fit_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        self._loop = FrameworkLoop(partial(_save, trainer))
        self._reported: dict[str, Any] = {}
        self._validated: tuple[Any, int] = (None, 0)
        self._loop.warn_if_shorter("max_epochs", trainer.max_epochs)
        if not self._loop.begin(partial(_load, trainer)):
            _stop(trainer)

        # No hook runs between two epochs: `on_train_epoch_end` comes before the module's own, before early
        # stopping, and before ReduceLROnPlateau steps.
        def end_epoch() -> None:
            trainer.fit_loop._restarting = False  # Or with `max_steps`, the epoch after a resume skips that step.
            type(trainer.fit_loop).on_advance_end(trainer.fit_loop)
            metrics = self._new_metrics(trainer)
            score, step = self._validated
            is_old = metrics.get(self._loop.objective or "") is score and step != trainer.global_step
            if not self._loop.end_epoch(metrics, trained_since_score=is_old):
                _stop(trainer)

        trainer.fit_loop.on_advance_end = end_epoch

    def on_validation_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        """With `val_check_interval`, an epoch may train on after its last validation."""
        if trainer.state.fn == "fit":
            self._validated = (trainer.callback_metrics.get(self._loop.objective), trainer.global_step)

    def on_fit_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        del trainer.fit_loop.on_advance_end
        self._loop.end()

    def _new_metrics(self, trainer: "Trainer") -> dict[str, Any]:
        """Lightning keeps a metric until it is logged again, and an old score must not pass for this epoch's."""
        before, self._reported = self._reported, dict(trainer.callback_metrics)
        return {name: value for name, value in self._reported.items() if value is not before.get(name)}


def _stop(trainer: "Trainer") -> None:
    trainer.fit_loop.min_epochs = trainer.fit_loop.epoch_loop.min_steps = None
    trainer.should_stop = True


def _save(trainer: "Trainer", folder: Path) -> None:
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
