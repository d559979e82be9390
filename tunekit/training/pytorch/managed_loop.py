"""The loop that runs a `TorchTrainable`."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sized
from functools import partial
from itertools import islice
from numbers import Integral, Real
from typing import Any

import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

from tunekit.spec.errors import TunekitError, suggest
from tunekit.training.metrics import split_metrics
from tunekit.training.pytorch.batches import moved
from tunekit.training.pytorch.managed import TorchTrainable
from tunekit.training.pytorch.rank_group import RankGroup
from tunekit.training.session import Session
from tunekit.training.state.randomness import seed_everything
from tunekit.training.state.sharded import from_every_rank
from tunekit.training.trial import trial_of

_AUTOCAST_TYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


def run(kind: type[TorchTrainable], parameters: Mapping[str, Any], config: dict[str, Any], session: Session) -> None:
    trial = trial_of(session)
    if trial.device.type == "cuda":
        torch.cuda.set_device(trial.device)
    ranks = RankGroup(trial.ranks, trial.device)
    with ranks.joined():
        user = kind(config, trial)
        user.setup(**parameters)
        if problems := list(_bad_settings(user)):
            raise TunekitError(f"in {kind.__name__}, {'; '.join(problems)}")
        _Loop(user, session, ranks).run()


class _Loop:
    def __init__(self, user: TorchTrainable, session: Session, ranks: RankGroup) -> None:
        trial, self._job = trial_of(session), session.job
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

    def run(self) -> None:
        for epoch in self._trial.epochs(
            model=self._model,
            optimizer=self._optimizer,
            schedule=self._schedule,
            scaler=self._scaler if self._scaler.is_enabled() else None,
            shuffler=_generator_of(self._train_data),
        ):
            self._user.epoch = epoch
            metrics = {"lr": float(self._optimizer.param_groups[0]["lr"]), **self._train(epoch)}
            self._ranks.copy_from_rank_0(self._model.buffers())  # The score must be that of the checkpoint.
            metrics |= self._validate()
            if any(counts := from_every_rank(self._guard.tally.skipped_batches or 0)):
                metrics["skipped_batches"] = sum(counts)
            self._trial.report(metrics)
            if isinstance(self._schedule, ReduceLROnPlateau):
                names = [self._job.metric, "val_loss", "train_loss"]
                self._schedule.step(next(metrics[name] for name in names if name in metrics))

    def _planned_steps(self) -> int | None:
        try:
            batches = len(self._train_data) if isinstance(self._train_data, Sized) else None
        except TypeError:  # A DataLoader over a stream.
            batches = None
        lengths = from_every_rank(batches)
        if None in lengths:
            return None
        return int(math.ceil(max(lengths) / self._user.accumulate) * self._job.epochs)

    def _train(self, epoch: int) -> dict[str, float]:
        user, means = self._user, _Means()
        for name in ("sampler", "batch_sampler"):
            if set_epoch := getattr(getattr(self._train_data, name, None), "set_epoch", None):
                set_epoch(epoch)
        self._model.train()
        batches = self._guard.batches(self._train_data, user.required_keys)
        while True:
            group = [(batch, user.examples_in(batch)) for batch in islice(batches, user.accumulate)]
            # A rank that has run out of batches goes on stepping with the others.
            batches_left, total = self._ranks.sum([len(group), sum(examples for _, examples in group)])
            if not batches_left:
                return means.over_all_ranks()
            for batch, examples in group:
                if examples:
                    # Weighting by examples gives the gradient of one large batch, even if some are short.
                    share = examples / total
                    loss = self._guard.backward(partial(self._loss, share), moved(batch, self._device))
                    means.add({"train_loss": loss.item() / share}, examples)
            if total:
                self._step()

    def _loss(self, share: float, batch: Any) -> Any:
        with self._autocast():
            loss = self._user.loss(self._model, batch)
        return loss.float() * share if torch.is_tensor(loss) else loss  # The guard refuses anything else.

    def _step(self) -> None:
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
        self._totals: defaultdict[str, float] = defaultdict(float)
        self._examples: defaultdict[str, int] = defaultdict(int)

    def add(self, means: Mapping[str, float], examples: int) -> None:
        for name, mean in means.items() if examples else ():
            self._totals[name] += mean * examples
            self._examples[name] += examples

    def over_all_ranks(self) -> dict[str, float]:
        whole = _Means()
        for part in from_every_rank(self):
            for name, total in part._totals.items():
                whole._totals[name] += total
                whole._examples[name] += part._examples[name]
        return {name: total / whole._examples[name] for name, total in whole._totals.items()}


def _bad_settings(user: TorchTrainable) -> Iterator[str]:
    if user.precision not in _AUTOCAST_TYPES:
        yield f"`precision` is {user.precision!r}: {suggest(str(user.precision), _AUTOCAST_TYPES)}"
    if not (isinstance(user.accumulate, Integral) and user.accumulate >= 1):
        yield f"`accumulate` is {user.accumulate!r}: give a whole number from 1"
    if user.clip_norm is not None and not (isinstance(user.clip_norm, Real) and user.clip_norm > 0):
        yield f"`clip_norm` is {user.clip_norm!r}: give a number above 0, or None"


def _returned(method: str, value: Any, kind: type, optional: bool = False) -> Any:
    if isinstance(value, Iterator):
        raise TunekitError(f"{method}() gave an iterator, which lasts for one epoch; return a DataLoader or a list")
    if not (isinstance(value, kind) or (optional and value is None)):
        raise TunekitError(f"{method}() gave {type(value).__name__}; it must return {kind.__name__}")
    return value


def _generator_of(loader: Any) -> torch.Generator | None:
    generator = getattr(loader, "generator", None)
    return generator if isinstance(generator, torch.Generator) else None
