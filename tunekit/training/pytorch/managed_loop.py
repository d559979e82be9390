"""The loop that runs a `TorchTrainable`."""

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
from tunekit.training.metrics import split_metrics
from tunekit.training.pytorch.batches import defect_of, moved
from tunekit.training.pytorch.managed import TorchTrainable
from tunekit.training.pytorch.passes import Passes
from tunekit.training.pytorch.rank_group import RankGroup
from tunekit.training.pytorch.unread import WatchedConfig, unnamed_settings
from tunekit.training.session import Session
from tunekit.training.state.randomness import seed_everything
from tunekit.training.state.sharded import from_every_rank
from tunekit.training.torch_private import is_stateful_loader
from tunekit.training.trial import trial_of

_AUTOCAST_TYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
_VALIDATIONS = 27


def run(kind: type[TorchTrainable], parameters: Mapping[str, Any], config: dict[str, Any], session: Session) -> None:
    trial = trial_of(session)
    if trial.device.type == "cuda":
        torch.cuda.set_device(trial.device)
    ranks = RankGroup(trial.ranks, trial.device)
    with ranks.joined():
        suspects = unnamed_settings(kind, flatten(config) if session.job.tune_trial else session.job.suggestions)
        user = kind(watched := WatchedConfig(config, suspects) if suspects else config, trial)
        user.setup(**parameters)
        if problems := list(_bad_settings(user)):
            raise TunekitError(f"in {kind.__name__}, {'; '.join(problems)}")
        _Loop(user, session, ranks, watched).run()


class _Loop:
    def __init__(self, user: TorchTrainable, session: Session, ranks: RankGroup, config: dict[str, Any]) -> None:
        trial, self._job, self._config = trial_of(session), session.job, config
        self._user, self._trial, self._ranks, self._device = user, trial, ranks, trial.device
        self._train_data = _returned("train_data", user.train_data(), Iterable)
        self._val_data = _returned("val_data", user.val_data(), Iterable, optional=True)
        self._model = _returned("make_model", user.make_model(), torch.nn.Module).to(self._device)
        self._parameters = list(self._model.parameters())
        ranks.copy_from_rank_0(self._parameters)
        if trial.rank:
            seed_everything((trial.seed + trial.rank) % 2**32)  # Each rank needs its own dropout masks.
        self._optimizer = _returned("make_optimizer", user.make_optimizer(self._model), torch.optim.Optimizer)
        self._schedule = user.make_schedule(self._optimizer, self._planned_steps())
        self._scaler = torch.amp.GradScaler(self._device.type, enabled=user.precision == "fp16")
        self._guard = trial.guard(self._model, self._optimizer, scaler=self._scaler)
        self._passes, self._means = Passes(self._train_data, trial.allow), _Means()
        session.restores_data_order = True

    def run(self) -> None:
        objects = {
            "model": self._model,
            "optimizer": self._optimizer,
            "schedule": self._schedule,
            "scaler": self._scaler if self._scaler.is_enabled() else None,
            "shuffler": self._passes.shuffler,
        }
        if self._job.axis.unit == "epoch":
            for epoch in self._trial.epochs(**objects):
                rate = self._rate()
                for _ in self._train_a_pass(epoch):
                    pass
                self._report(rate)
            return
        loader = self._train_data if is_stateful_loader(self._train_data) else None
        steps = self._train_for_ever()
        for step in self._trial.steps(**objects, passes=self._passes, loader=loader, train_loss=self._means):
            rate = self._rate()
            next(steps)
            if self._is_time_to_validate(step):
                self._report(rate)

    def _rate(self) -> float:
        return float(self._optimizer.param_groups[0]["lr"])

    def _is_time_to_validate(self, step: int) -> bool:
        end, every = self._job.axis.end, self._user.validate_every
        if every:
            return step % every == 0 or step == end
        return step * _VALIDATIONS // end > (step - 1) * _VALIDATIONS // end

    def _report(self, rate: float) -> None:
        metrics = {"lr": rate, **self._means.over_all_ranks()}
        self._means.load_state_dict({})
        self._ranks.copy_from_rank_0(self._model.buffers())  # The score must be that of the checkpoint.
        metrics |= self._validate()
        self._model.train()
        if any(counts := from_every_rank(self._guard.tally.skipped_batches or 0)):
            metrics["skipped_batches"] = sum(counts)
        self._trial.report(metrics)
        if isinstance(self._schedule, ReduceLROnPlateau):
            names = [self._job.metric, "val_loss", "train_loss"]
            self._schedule.step(next(metrics[name] for name in names if name in metrics))

    def _planned_steps(self) -> int | None:
        if self._job.axis.unit == "step":
            return self._job.axis.end
        try:
            batches = len(self._train_data) if isinstance(self._train_data, Sized) else None
        except TypeError:  # A DataLoader over a stream.
            batches = None
        lengths = from_every_rank(batches)
        if None in lengths:
            return None
        return int(math.ceil(max(lengths) / self._user.accumulate) * self._job.axis.end)

    def _train_for_ever(self) -> Iterator[None]:
        if self._passes.number:
            yield from self._train_a_pass(self._passes.number, is_resumed=True)
        while True:
            yield from self._train_a_pass(self._passes.number + 1)

    def _train_a_pass(self, number: int, is_resumed: bool = False) -> Iterator[None]:
        """Yields after each optimizer step."""
        user, batches = self._user, self._passes.batches(number)
        user.epoch = number
        self._model.train()
        if is_resumed:  # Nothing may be left of it, which the guard would take for a fault.
            batches = (batch for batch in batches if not defect_of(batch, user.required_keys))
        else:
            batches = self._guard.batches(batches, user.required_keys)
        while True:
            group = [(batch, user.examples_in(batch)) for batch in islice(batches, user.accumulate)]
            # A rank that has run out of batches goes on stepping with the others.
            batches_left, total = self._ranks.sum([len(group), sum(examples for _, examples in group)])
            if not batches_left:
                return
            for batch, examples in group:
                if examples:
                    # Weighting by examples gives the gradient of one large batch, even if some are short.
                    share = examples / total
                    loss = self._guard.backward(partial(self._loss, share), moved(batch, self._device))
                    self._means.add({"train_loss": loss.item() / share}, examples)
            if total:
                self._step()
                yield

    def _loss(self, share: float, batch: Any) -> Any:
        with self._autocast():
            loss = self._user.loss(self._model, batch)
        return loss.float() * share if torch.is_tensor(loss) else loss  # The guard refuses anything else.

    def _step(self) -> None:
        if isinstance(self._config, WatchedConfig):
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
        was_skipped = self._scaler.get_scale() < scale
        if self._schedule is not None and not was_skipped and not isinstance(self._schedule, ReduceLROnPlateau):
            self._schedule.step()

    def _validate(self) -> dict[str, float]:
        if self._val_data is None:
            return {}
        user, means = self._user, _Means()
        self._model.eval()
        for batch in self._guard.usable_batches(self._val_data, user.required_keys, "validation"):
            with torch.no_grad(), self._autocast():
                values = _returned("validate", user.validate(self._model, moved(batch, self._device)), Mapping)
            metrics, others = split_metrics(values)
            for name, value in others.items():
                raise TunekitError(f"validate() gave {value} as `{name}`; give one number, the mean over the batch")
            means.add(metrics, user.examples_in(batch))
        return means.over_all_ranks()

    def _autocast(self) -> Any:
        kind = _AUTOCAST_TYPES[self._user.precision]
        return torch.autocast(self._device.type, kind, enabled=kind is not None)


class _Means:
    """Means over examples, so that a short batch counts for no more than it holds."""

    def __init__(self) -> None:
        self._sums: dict[str, tuple[float, int]] = {}
        """The total of each metric, and its examples."""

    def state_dict(self) -> dict[str, tuple[float, int]]:
        return self._sums

    def load_state_dict(self, state: dict[str, tuple[float, int]]) -> None:
        self._sums = state

    def add(self, means: Mapping[str, float], examples: int) -> None:
        for name, mean in means.items() if examples else ():
            self._add(name, mean * examples, examples)

    def over_all_ranks(self) -> dict[str, float]:
        whole = _Means()
        for part in from_every_rank(self._sums):
            for name, (total, examples) in part.items():
                whole._add(name, total, examples)
        return {name: total / examples for name, (total, examples) in whole._sums.items()}

    def _add(self, name: str, total: float, examples: int) -> None:
        before = self._sums.get(name, (0.0, 0))
        self._sums[name] = (before[0] + total, before[1] + examples)


def _bad_settings(user: TorchTrainable) -> Iterator[str]:
    if user.precision not in _AUTOCAST_TYPES:
        yield f"`precision` is {user.precision!r}: {suggest(str(user.precision), _AUTOCAST_TYPES)}"
    if not (isinstance(user.accumulate, Integral) and user.accumulate >= 1):
        yield f"`accumulate` is {user.accumulate!r}: give a whole number from 1"
    if user.validate_every is not None and not (isinstance(user.validate_every, Integral) and user.validate_every >= 1):
        yield f"`validate_every` is {user.validate_every!r}: give a whole number from 1, or None"
    if user.clip_norm is not None and not (isinstance(user.clip_norm, Real) and user.clip_norm > 0):
        yield f"`clip_norm` is {user.clip_norm!r}: give a number above 0, or None"


def _returned(method: str, value: Any, kind: type, optional: bool = False) -> Any:
    if isinstance(value, Iterator):
        raise TunekitError(f"{method}() gave an iterator, which lasts for one epoch; return a DataLoader or a list")
    if not (isinstance(value, kind) or (optional and value is None)):
        raise TunekitError(f"{method}() gave {type(value).__name__}; it must return {kind.__name__}")
    return value
