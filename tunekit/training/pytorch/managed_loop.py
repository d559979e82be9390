"""Run a `TorchTrainable`: train it, validate it and report, inside `trial.epochs` or `trial.steps`.

Every batch is weighted by its number of examples. So accumulated batches, and those of several ranks, give the same
gradient and the same metrics as one large batch would.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sized
from functools import partial
from itertools import islice
from numbers import Integral, Real
from typing import Any

import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

from tunekit.basics.errors import TunekitError, suggest
from tunekit.basics.values import flatten
from tunekit.protocol.attempt import Job
from tunekit.training.metrics import split_metrics
from tunekit.training.pytorch.batches import defect_of, on_device
from tunekit.training.pytorch.managed import TorchTrainable
from tunekit.training.pytorch.means import Means
from tunekit.training.pytorch.passes import TrainingPasses
from tunekit.training.pytorch.rank_group import RankGroup
from tunekit.training.pytorch.unread import WatchedConfig, possibly_unread_settings
from tunekit.training.session import Session
from tunekit.training.state.randomness import seed_everything
from tunekit.training.state.sharded import from_every_rank
from tunekit.training.torch_private import is_stateful_loader
from tunekit.training.trial import trial_of

_AUTOCAST_TYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
_VALIDATIONS = 27
"""Under `steps` there are this many by default, so that they fall on the scheduler's default rungs."""


def run(kind: type[TorchTrainable], parameters: Mapping[str, Any], config: dict[str, Any], session: Session) -> None:
    """Make the user's class with this config, check its settings, and train it. `parameters` go to its `setup`."""
    trial = trial_of(session)
    if trial.device.type == "cuda":
        torch.cuda.set_device(trial.device)
    ranks = RankGroup(trial.ranks, trial.device)
    with ranks.joined():
        config = _watched_if_needed(config, kind, session.job)
        user = kind(config, trial)
        user.setup(**parameters)
        if problems := list(_bad_settings(user)):
            raise TunekitError(f"in {kind.__name__}, {'; '.join(problems)}")
        _ManagedLoop(user, session, ranks, config).run()


def _watched_if_needed(config: dict[str, Any], kind: type[TorchTrainable], job: Job) -> dict[str, Any]:
    """Return a config that notices what is read, if the search varies a setting that the class may never read."""
    # A user's own Tuner does not say which values it varies, so all of them count.
    searched = flatten(config) if job.tune_trial else job.suggestions
    suspects = possibly_unread_settings(kind, searched)
    if not suspects:
        return config
    return WatchedConfig(config, suspects)


class _ManagedLoop:
    def __init__(self, user: TorchTrainable, session: Session, ranks: RankGroup, config: dict[str, Any]) -> None:
        """Build the data, the model, the optimizer and the schedule by the user's methods."""
        trial = trial_of(session)
        self._user, self._ranks, self._config = user, ranks, config
        self._trial, self._job, self._device = trial, session.job, trial.device
        self._train_data = _checked("train_data", user.train_data(), Iterable)
        self._val_data = user.val_data()
        if self._val_data is not None:
            _checked("val_data", self._val_data, Iterable)
        self._model = _checked("make_model", user.make_model(), torch.nn.Module).to(self._device)
        self._parameters = list(self._model.parameters())
        ranks.copy_from_rank_0(self._parameters)
        if trial.rank:
            seed_everything((trial.seed + trial.rank) % 2**32)  # Each rank needs its own dropout masks.
        self._optimizer = _checked("make_optimizer", user.make_optimizer(self._model), torch.optim.Optimizer)
        self._schedule: Any = user.make_schedule(self._optimizer, self._planned_steps())
        self._scaler = torch.amp.GradScaler(self._device.type, enabled=user.precision == "fp16")
        self._guard = trial.guard(self._model, self._optimizer, scaler=self._scaler)
        self._passes = TrainingPasses(self._train_data, trial.allow)
        self._train_loss = Means()
        session.restores_data_order = True

    def run(self) -> None:
        """Train until the trial is over. The objects here are what a checkpoint holds; the loop ignores a `None`."""
        objects = {
            "model": self._model,
            "optimizer": self._optimizer,
            "schedule": self._schedule,
            "scaler": self._scaler if self._scaler.is_enabled() else None,
            "shuffler": self._passes.shuffler,
        }
        if self._job.axis.unit == "epoch":
            self._train_by_epochs(objects)
        else:
            self._train_by_steps(objects)

    def _train_by_epochs(self, objects: dict[str, Any]) -> None:
        """Make one pass over the data in each turn, and report after it."""
        for epoch in self._trial.epochs(**objects):
            rate = self._learning_rate()
            for _ in self._steps_of_a_pass(epoch):
                pass
            self._validate_and_report(rate)

    def _train_by_steps(self, objects: dict[str, Any]) -> None:
        """Make one optimizer step in each turn. A checkpoint can come in mid-pass, so it holds the place there too."""
        loader = self._train_data if is_stateful_loader(self._train_data) else None
        steps = self._endless_steps()
        for step in self._trial.steps(**objects, passes=self._passes, loader=loader, train_loss=self._train_loss):
            rate = self._learning_rate()
            next(steps)
            if self._is_time_to_validate(step):
                self._validate_and_report(rate)

    def _learning_rate(self) -> float:
        return float(self._optimizer.param_groups[0]["lr"])

    def _is_time_to_validate(self, step: int) -> bool:
        """Tell whether a validation follows this step. By default they are spread evenly, and the last step has one."""
        end, every = self._job.axis.end, self._user.validate_every
        if every:
            return step % every == 0 or step == end
        due_by_now = step * _VALIDATIONS // end
        due_before = (step - 1) * _VALIDATIONS // end
        return due_by_now > due_before

    def _validate_and_report(self, rate: float) -> None:
        """Report the training loss since the last report and the validation's metrics. Every rank must call this."""
        metrics = {"lr": rate, **self._train_loss.over_all_ranks()}
        self._train_loss.clear()
        # The checkpoint has rank 0's buffers, such as those of a batch norm, and the score must be the checkpoint's.
        self._ranks.copy_from_rank_0(self._model.buffers())
        metrics |= self._validate()
        self._model.train()
        skipped = sum(from_every_rank(self._guard.tally.skipped_batches or 0))
        if skipped:
            metrics["skipped_batches"] = skipped
        self._trial.report(metrics)
        if isinstance(self._schedule, ReduceLROnPlateau):
            by_preference = [self._job.metric, "val_loss", "train_loss"]
            self._schedule.step(next(metrics[name] for name in by_preference if name in metrics))

    def _planned_steps(self) -> int | None:
        """Return the optimizer steps of the whole trial, for the schedule, or `None` if the data has no length.

        Ranks may have different numbers of batches, and all step until the longest is done.
        """
        if self._job.axis.unit == "step":
            return self._job.axis.end
        lengths = from_every_rank(_length_of(self._train_data))
        if None in lengths:
            return None
        steps_per_epoch = math.ceil(max(lengths) / self._user.accumulate)
        return int(steps_per_epoch * self._job.axis.end)

    def _endless_steps(self) -> Iterator[None]:
        """Yield after each optimizer step, pass after pass. After a restart, the interrupted pass is finished first."""
        if self._passes.number:
            yield from self._steps_of_a_pass(self._passes.number, is_resumed=True)
        while True:
            yield from self._steps_of_a_pass(self._passes.number + 1)

    def _steps_of_a_pass(self, number: int, is_resumed: bool = False) -> Iterator[None]:
        """Train on one pass over the data, and yield after each optimizer step."""
        user = self._user
        user.epoch = number
        self._model.train()
        batches = self._usable_batches(number, is_resumed)
        while True:
            group = [(batch, user.examples_in(batch)) for batch in islice(batches, user.accumulate)]
            own_examples = sum(examples for _, examples in group)
            # A rank that has run out of batches goes on stepping with the others.
            all_batches, all_examples = self._ranks.sum([len(group), own_examples])
            if not all_batches:
                return
            for batch, examples in group:
                if examples:
                    self._accumulate_gradient(batch, examples, share=examples / all_examples)
            if all_examples:
                self._step()
                yield

    def _usable_batches(self, number: int, is_resumed: bool) -> Iterator[Any]:
        """Return the batches of this pass, less those that are `None` or lack a required key."""
        batches = self._passes.batches(number)
        if is_resumed:  # Nothing may be left of the pass, which the guard would take for a fault.
            return (batch for batch in batches if not defect_of(batch, self._user.required_keys))
        return self._guard.batches(batches, self._user.required_keys)

    def _accumulate_gradient(self, batch: Any, examples: int, share: float) -> None:
        """Add this batch's gradient, weighted by its `share` of the step's examples, and record its own loss."""
        weighted_loss = self._guard.backward(partial(self._weighted_loss, share), on_device(batch, self._device))
        self._train_loss.add({"train_loss": weighted_loss.item() / share}, examples)

    def _weighted_loss(self, share: float, batch: Any) -> Any:
        """Return the user's loss times `share`. What is no tensor is returned as it is, for the guard to refuse.

        The gradients of a step's batches then add up to that of one large batch.
        """
        with self._autocast():
            loss = self._user.loss(self._model, batch)
        if not torch.is_tensor(loss):
            return loss
        return loss.float() * share

    def _step(self) -> None:
        """Sum the ranks' gradients, clip them, step the optimizer and the schedule, and clear the gradients."""
        if isinstance(self._config, WatchedConfig):  # By now the code has had every chance to read its settings.
            self._config.refuse_unread(type(self._user).__name__)
        self._ranks.sum_gradients(self._parameters)
        if self._user.clip_norm is not None:
            self._scaler.unscale_(self._optimizer)
            torch.nn.utils.clip_grad_norm_(self._parameters, self._user.clip_norm)
        scale = self._scaler.get_scale()
        self._scaler.step(self._optimizer)
        self._scaler.update()
        for parameter in self._parameters:  # The optimizer may hold only some of them.
            parameter.grad = None
        self._optimizer.zero_grad()
        was_skipped = self._scaler.get_scale() < scale  # The scaler lowers its scale when it skips a step.
        follows_the_steps = self._schedule is not None and not isinstance(self._schedule, ReduceLROnPlateau)
        if follows_the_steps and not was_skipped:
            self._schedule.step()

    def _validate(self) -> dict[str, float]:
        """Return the means of the user's validation metrics over the examples of all ranks."""
        if self._val_data is None:
            return {}
        user = self._user
        means = Means()
        self._model.eval()
        for batch in self._guard.usable_batches(self._val_data, user.required_keys, "validation"):
            with torch.no_grad(), self._autocast():
                values = _checked("validate", user.validate(self._model, on_device(batch, self._device)), Mapping)
            means.add(_as_numbers(values), user.examples_in(batch))
        return means.over_all_ranks()

    def _autocast(self) -> Any:
        """Return the context for a forward call in the user's `precision`. Under `fp32` it does nothing."""
        kind = _AUTOCAST_TYPES[self._user.precision]
        return torch.autocast(self._device.type, kind, enabled=kind is not None)


def _length_of(data: Iterable[Any]) -> int | None:
    """Return the number of batches, or `None` if it is unknown."""
    if not isinstance(data, Sized):
        return None
    try:
        return len(data)
    except TypeError:  # A DataLoader over a stream has `__len__`, but that fails.
        return None


def _as_numbers(values: Mapping[str, Any]) -> dict[str, float]:
    """Return what `validate` gave as numbers. Fail for any other value, as it could not be averaged."""
    metrics, others = split_metrics(values)
    if others:
        name, value = next(iter(others.items()))
        raise TunekitError(f"validate() gave {value} as `{name}`; give one number, the mean over the batch")
    return metrics


def _bad_settings(user: TorchTrainable) -> Iterator[str]:
    """Yield the problem and its fix for each setting of the user's class that has no valid value."""
    if user.precision not in _AUTOCAST_TYPES:
        yield f"`precision` is {user.precision!r}: {suggest(str(user.precision), _AUTOCAST_TYPES)}"
    if not _is_a_count(user.accumulate):
        yield f"`accumulate` is {user.accumulate!r}: give a whole number from 1"
    if user.validate_every is not None and not _is_a_count(user.validate_every):
        yield f"`validate_every` is {user.validate_every!r}: give a whole number from 1, or None"
    if user.clip_norm is not None and not (isinstance(user.clip_norm, Real) and user.clip_norm > 0):
        yield f"`clip_norm` is {user.clip_norm!r}: give a number above 0, or None"


def _is_a_count(value: Any) -> bool:
    return isinstance(value, Integral) and int(value) >= 1


def _checked(method: str, value: Any, kind: type) -> Any:
    """Return what the user's `method` has returned, or fail if that is not of this kind or is a one-time iterator."""
    if isinstance(value, Iterator):
        raise TunekitError(f"{method}() gave an iterator, which lasts for one epoch; return a DataLoader or a list")
    if not isinstance(value, kind):
        raise TunekitError(f"{method}() gave {type(value).__name__}; it must return {kind.__name__}")
    return value
