"""Run a Lightning `Trainer` as a trial. Every private name of Lightning's that this takes is used here alone."""

import math
import sys
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tunekit.basics.errors import TunekitError
from tunekit.integrations.framework_loop import FrameworkLoop
from tunekit.integrations.lightning.relaunch import too_few_ranks
from tunekit.training import preemption
from tunekit.training.current import current_session
from tunekit.training.state.framework_weights import LIGHTNING
from tunekit.training.state.loaders import Pass, order_state, set_order_state
from tunekit.training.state.objects import load_objects, states_of
from tunekit.training.state.randomness import random_state, set_random_state
from tunekit.training.state.trainable_parts import TrainableParts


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

    _is_endless = False

    def setup(self, trainer: "Trainer", pl_module: "LightningModule", stage: str) -> None:
        if stage != "fit":
            return
        self._loop = FrameworkLoop(partial(_save, trainer), partial(self._notes, trainer))
        if trainer.world_size > self._loop.ranks:
            raise too_few_ranks(trainer.world_size)
        self._is_endless = trainer.max_epochs == trainer.max_steps == -1
        self._set_length(trainer, 0, 0)
        self._has_the_trials_length = self._loop.axis.unit == "epoch" and trainer.max_epochs == self._loop.axis.end

    def on_load_checkpoint(self, trainer: "Trainer", pl_module: "LightningModule", checkpoint: dict[str, Any]) -> None:
        if self._is_endless and (loops := checkpoint.get("loops")):  # The user's own, on which the trial builds.
            self._set_length(
                trainer, loops["fit_loop"]["epoch_progress"]["current"]["ready"], checkpoint["global_step"]
            )

    def on_fit_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        loop, batches = self._loop, trainer.fit_loop.epoch_loop
        self._is_endless = False
        self._reported: dict[str, Any] = {}
        self._validated: dict[str, Any] = {}
        self._last_logged: object = None
        schedules = [config.scheduler for config in trainer.lr_scheduler_configs]
        if any(getattr(each, name, 0) < 0 for each in schedules for name in ("T_max", "total_iters")):
            fix = "spread it over trainer.estimated_stepping_batches, or give the Trainer that length"
            raise TunekitError(f"a schedule has a negative length, as from a Trainer's limit of -1; {fix}")
        loop.note_settings([*trainer.optimizers, *schedules])
        loop.checkpointer.note_constants(lambda: [pl_module])
        loop.checkpointer.trainable_parts = TrainableParts(lambda: [pl_module, *trainer.optimizers])
        if loop.axis.unit == "step":
            loop.warn_if_shorter("max_steps", trainer.max_steps)
        else:
            loop.warn_if_shorter("max_epochs", trainer.max_epochs)
        loop.begin(partial(self._load, trainer))
        self._total, self._count = loop.checkpointer.restored_notes.get("objective", (0.0, 0))
        """Of the objective's values since its last report, if it is logged on each step."""
        self._stop_if_over(trainer)
        # No hook runs between two steps or two epochs: `on_train_batch_end` comes before validation, and
        # `on_train_epoch_end` before the module's own, before early stopping, and before ReduceLROnPlateau steps.
        trainer.fit_loop.on_advance_end = partial(self._end_epoch, trainer)
        batches.on_advance_end = partial(self._end_batch, trainer)

    def on_train_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        preemption.take_sigterm()  # Lightning's own handler would exit before the checkpoint.
        self._loop.count_from(trainer.global_step)
        self._reported = dict(trainer.callback_metrics)
        self._loop.checkpointer.apply_own_settings()
        if self._loop.resumed_from and self._loop.goes_on:
            self._loop.restore_random_state()
            # Lightning has begun its pass already, before the sampler was told the epoch.
            trainer.fit_loop.epoch_loop.on_run_start = partial(self._restore_data, trainer, _is_mid_epoch(trainer))

    def on_validation_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        self._before_validation = dict(trainer.callback_metrics)

    def on_validation_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._validated = _changed(trainer.callback_metrics, self._before_validation)

    def on_fit_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        del trainer.fit_loop.on_advance_end, trainer.fit_loop.epoch_loop.on_advance_end
        self._loop.end()

    def _set_length(self, trainer: "Trainer", first_epoch: int, first_step: int) -> None:
        """Before `configure_optimizers`, which may spread a schedule over it."""
        if self._is_endless and self._loop.axis.unit == "step":
            trainer.fit_loop.epoch_loop.max_steps = first_step + self._loop.axis.end
        elif self._is_endless:
            trainer.fit_loop.max_epochs = first_epoch + self._loop.axis.end

    def _end_batch(self, trainer: "Trainer", fetcher: object) -> None:
        loop, batches, step = self._loop, trainer.fit_loop.epoch_loop, trainer.global_step
        if loop.is_last(step):
            _stop(trainer)  # Which makes Lightning validate once more.
        logged = self._logged_in_training(trainer)
        if logged is not None and self._takes_the_mean(logged) and logged._forward_cache is not self._last_logged:
            self._last_logged = logged._forward_cache
            self._total, self._count = self._total + float(logged._forward_cache), self._count + 1
        type(batches).on_advance_end(batches, fetcher)
        if batches.done or batches._num_ready_batches_reached():
            return  # The epoch's end follows, at the same step.
        has_stepped, every = not batches._should_accumulate(), trainer.log_every_n_steps
        if loop.axis.unit == "step" and (self._validated or (has_stepped and every and step % every == 0)):
            metrics = self._new_metrics(trainer)
        else:
            metrics, self._validated = self._validated, {}
            self._reported |= metrics
        # A checkpoint holds neither gradients nor Lightning's running means.
        is_averaging = logged is not None and logged.meta.on_epoch and not self._takes_the_mean(logged)
        knows_its_place = all(isinstance(each, Pass) or _is_stateful(loader) for loader, each in _passes(trainer))
        if has_stepped or metrics:
            self._advance(
                trainer, _part_of_epoch(trainer), metrics, has_stepped and knows_its_place and not is_averaging
            )

    def _end_epoch(self, trainer: "Trainer") -> None:
        fit_loop = trainer.fit_loop
        is_cut = (trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step) and not (
            fit_loop.epoch_loop._num_ready_batches_reached()
        )
        part = _part_of_epoch(trainer) if is_cut else 1
        fit_loop._restarting = False  # Or with `max_steps`, the epoch after a resume skips that step.
        type(fit_loop).on_advance_end(fit_loop)
        self._advance(trainer, part, self._new_metrics(trainer), can_restart=True)

    def _advance(self, trainer: "Trainer", part_of_epoch: float, metrics: dict[str, Any], can_restart: bool) -> None:
        stops = trainer.should_stop and trainer.fit_loop._can_stop_early
        self._loop.advance(trainer.global_step, part_of_epoch, metrics, can_restart, stops)
        self._stop_if_over(trainer)

    def _stop_if_over(self, trainer: "Trainer") -> None:
        """A Trainer that ends by itself is left to, as weight averaging adds an epoch for its batch norms."""
        loop = self._loop
        if not loop.goes_on and not (self._has_the_trials_length and loop.position >= loop.axis.end):
            _stop(trainer)

    def _new_metrics(self, trainer: "Trainer") -> dict[str, Any]:
        """Lightning keeps a metric until it is logged again, and an old score must not pass for a new one."""
        before, self._reported = self._reported, dict(trainer.callback_metrics)
        metrics, logged = _changed(self._reported, before), self._logged_in_training(trainer)
        if logged is not None and self._takes_the_mean(logged):
            metrics.pop(objective := str(self._loop.objective), None)
            if self._count:
                metrics[objective] = self._total / self._count
        validated, self._validated, self._total, self._count = self._validated, {}, 0.0, 0
        return metrics | validated

    def _logged_in_training(self, trainer: "Trainer") -> Any:
        """Lightning's record of the objective, if the training logs it."""
        for logged in trainer.fit_loop.epoch_loop._results.values():
            if self._loop.objective in (
                logged.meta.name,
                logged.meta.forked_name(True),
                logged.meta.forked_name(False),
            ):
                return logged
        return None

    def _takes_the_mean(self, logged: Any) -> bool:
        """Whether Lightning's value of the objective would be that of one batch."""
        if logged.meta.on_step and logged.meta.on_epoch and self._loop.objective == logged.meta.name:
            return self._loop.axis.unit == "step"
        return bool(logged.meta.on_step and self._loop.objective == logged.meta.forked_name(True))

    def _notes(self, trainer: "Trainer") -> dict[str, Any]:
        if _is_mid_epoch(trainer):
            data = [each.place() if isinstance(each, Pass) else None for _, each in _passes(trainer)]
        else:
            data = [order_state(loader) for loader in trainer.fit_loop._combined_loader.flattened]
        return {"data": data, "objective": (self._total, self._count)}

    def _load(self, trainer: "Trainer", folder: Path) -> None:
        """What `fit(ckpt_path=...)` has done by now. Lightning goes on to restore the optimizers and the loops."""
        connector = trainer._checkpoint_connector
        connector._loaded_checkpoint = {}
        load_objects(folder, {LIGHTNING: connector._loaded_checkpoint})
        self._loader_states = connector._loaded_checkpoint["loops"]["fit_loop"]["state_dict"].pop("combined_loader", [])
        connector.restore_model()
        connector.restore_datamodule()
        for callback in trainer.checkpoint_callbacks:  # In a logger's next `version_N`, it would forget its best.
            if earlier := connector._loaded_checkpoint.get("callbacks", {}).get(callback.state_key, {}).get("dirpath"):
                callback.dirpath = earlier
        connector.restore_callbacks()

    def _restore_data(self, trainer: "Trainer", is_mid_epoch: bool, fetcher: Any) -> None:
        batches, loaders = trainer.fit_loop.epoch_loop, trainer.fit_loop._combined_loader
        del batches.on_run_start
        saved, now = self._loop.checkpointer.restored_notes.get("data", []), random_state()
        loaders._load_state_dicts(self._loader_states)
        iter(fetcher)  # At an epoch's end, this leaves a stateful loader ready for the next pass.
        if is_mid_epoch:
            ahead = getattr(fetcher, "batches", [])  # Of a stream, Lightning fetches one batch ahead.
            for (loader, each), place in zip(_passes(trainer), saved, strict=False):
                if not _is_stateful(loader):
                    each.go_to(place | {"taken": max(place["taken"] - len(ahead), 0)}, self._loop.allow)
            if ahead and not self._loader_states:
                ahead[0] = next(loaders)
            set_random_state(now)
        else:
            for loader, state in zip(loaders.flattened, saved, strict=False):
                set_order_state(loader, state)
            set_random_state(now)
            iter(fetcher)
        batches.on_run_start(fetcher)


def _changed(metrics: dict[str, Any], before: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in metrics.items() if value is not before.get(name)}


def _passes(trainer: "Trainer") -> list[tuple[Any, Any]]:
    """Each training loader, and its iterator."""
    loaders = trainer.fit_loop._combined_loader
    return list(zip(loaders.flattened, loaders._iterator.iterators, strict=True))


def _is_stateful(loader: object) -> bool:
    return hasattr(loader, "state_dict")


def _is_mid_epoch(trainer: "Trainer") -> bool:
    progress = trainer.fit_loop.epoch_progress.total
    return bool(progress.started > progress.processed)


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
            checkpoint[key] = {name: value for name, value in given.items() if _is_plain(value)}
    if trainer.is_global_zero:
        objects = {LIGHTNING: checkpoint}
        current_session().checkpointer.write(folder, states_of(objects), objects)


def _is_plain(value: object) -> bool:
    try:
        states_of({"value": [value]})
    except TunekitError:
        return False
    return True
