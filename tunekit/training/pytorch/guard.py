"""Stop a training loop at a mistake that would otherwise show much later, or never."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch

from tunekit.basics.errors import TunekitError
from tunekit.protocol.attempt import Explanation
from tunekit.training.pytorch import replay
from tunekit.training.pytorch.batches import copied_to_cpu, defect_of, tensors_in
from tunekit.training.pytorch.gradients import is_finite, with_bad_gradients
from tunekit.training.session import Session
from tunekit.training.torch_private import unwrapped
from tunekit.watchdog import diagnoses

Batch = TypeVar("Batch")

# A GradScaler halves its scale at each overflow. Below float16's smallest normal number, overflow cannot be the cause.
_SMALLEST_SCALE = 2.0**-14
_TIME_FOR_A_REPLAY = "10m"


class GuardError(TunekitError):
    """A guard has stopped the trial."""

    def __init__(self, message: str, diagnosis: diagnoses.Diagnosis | None = None, forward_call: str = "") -> None:
        super().__init__(message)
        Explanation(diagnosis, forward_call).on(self)
        if forward_call:
            self.add_note(f"The forward call of that operation:\n{forward_call}")


@dataclass
class Tally:
    """What the guard has counted in one epoch, or under `steps` since the last score."""

    first_scale: float | None
    steps: int = 0
    checks: int = 0
    checks_under_anomaly_detection: int = 0
    skipped_batches: int | None = None


class Guard:
    """What `trial.guard` returns. The optimizers' steps are checked even if neither method is used."""

    def __init__(self, session: Session, model: torch.nn.Module, optimizers: Sequence[Any], scaler: Any) -> None:
        are_optimizers = all(isinstance(optimizer, torch.optim.Optimizer) for optimizer in optimizers)
        if not (isinstance(model, torch.nn.Module) and optimizers and are_optimizers):
            given = ", ".join(type(value).__name__ for value in (model, *optimizers))
            raise TunekitError(f"trial.guard() got ({given}); call it like trial.guard(model, optimizer)")
        self._session = session
        self._model = unwrapped(model)
        self._parameters = list(model.parameters())
        self._scaler = scaler if scaler is not None and scaler.is_enabled() else None
        self._is_checked = False
        self.begin_interval()
        for optimizer in optimizers:
            optimizer.register_step_pre_hook(self._before_step)

    def batches(self, loader: Iterable[Batch], required_keys: Sequence[str] = ()) -> Iterator[Batch]:
        """The loader's batches, less those that are `None` or lack a key. Fails if that leaves none."""
        if isinstance(required_keys, str):
            raise TunekitError(f"required_keys is a list of names; write [{required_keys!r}]")
        return self.usable_batches(loader, required_keys, "training")

    def backward(self, loss_of: Callable[[Batch], torch.Tensor], batch: Batch) -> torch.Tensor:
        """Run `loss_of(batch).backward()`, through the scaler if there is one, and return the loss.

        If that fails or spoils a gradient, the batch is saved, and replayed to find the operation.
        """
        random_state = replay.RandomState()
        loss = loss_of(batch)
        if not (torch.is_tensor(loss) and loss.numel() == 1 and loss.requires_grad):
            raise TunekitError(f"the loss is {_kind_of(loss)}; return a one-element tensor that has a gradient")
        try:
            (self._scaler.scale(loss) if self._scaler else loss).backward()
        except RuntimeError as error:
            if replay.IN_PLACE not in str(error):
                raise
            seen = f"{self._now}, a tensor that the backward pass needs was {replay.IN_PLACE}"
            raise self._investigated(seen, diagnoses.OVERWRITTEN_TENSOR, loss_of, batch, random_state) from error
        # Checked now, since clipping spreads one NaN to every parameter, and accumulation hides the batch.
        self._is_checked = True
        if (bad := self._check(self._parameters)) and not self._may_be_overflow():
            if not is_finite(loss):
                inputs = "" if all(map(is_finite, tensors_in(batch))) else ", and its batch holds NaN or infinity"
                diagnosis = diagnoses.BAD_BATCH if inputs else diagnoses.BAD_LOSS
                raise GuardError(f"{self._now}, the loss is {loss.item()}{inputs}; {self._save(batch)}", diagnosis)
            seen = f"{self._now}, the loss is finite but {self._describe(bad)}"
            raise self._investigated(seen, diagnoses.BAD_GRADIENT, loss_of, batch, random_state)
        return loss.detach()

    # The rest is for the session and the managed loop.

    def begin_interval(self) -> None:
        self.tally = Tally(self._scale())

    def before_report(self, must_have_trained: bool) -> dict[str, float]:
        """Returns the guard's own metrics."""
        tally = self.tally
        if must_have_trained and not (tally.steps or tally.checks) and self._scale() == tally.first_scale:
            raise GuardError(
                "the epoch trained on nothing: it made no optimizer step before its report", diagnoses.EMPTY_EPOCH
            )
        if tally.checks == tally.checks_under_anomaly_detection > 0:
            self._session.link.notice(
                "anomaly_detection",
                "anomaly detection has been on for a whole epoch, which slows every step; remove "
                "set_detect_anomaly or detect_anomaly, as the guard switches it on for a batch that fails",
            )
        return {} if tally.skipped_batches is None else {"skipped_batches": tally.skipped_batches}

    def usable_batches(self, loader: Iterable[Batch], required_keys: Sequence[str], purpose: str) -> Iterator[Batch]:
        defect, used, skipped = None, 0, 0
        for batch in loader:
            tally = self.tally  # A pass can outlast an interval.
            if required_keys:
                tally.skipped_batches = tally.skipped_batches or 0
            if found := defect_of(batch, required_keys):
                defect, skipped = defect or found, skipped + 1
                tally.skipped_batches = (tally.skipped_batches or 0) + 1
            else:
                used += 1
                yield batch
        skips = f"{skipped} of {used + skipped} {purpose} batches were skipped, of which the first {defect}"
        if not used:
            verb = "trained" if purpose == "training" else "validated"
            if skipped:
                raise GuardError(f"the epoch {verb} on nothing: {skips}", diagnoses.ALL_BATCHES_SKIPPED)
            raise GuardError(f"the epoch {verb} on nothing: the loader gave no batch", diagnoses.EMPTY_EPOCH)
        if skipped:
            self._session.link.notice(f"skipped_{purpose}", f"{skips}; check the Dataset and its collate_fn")

    def _before_step(self, optimizer: Any, arguments: object, keywords: object) -> None:
        # A GradScaler does not call a step that it skips, except on a fused optimizer, which gets `found_inf`.
        if not self._is_checked and getattr(optimizer, "found_inf", None) is None:
            parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
            if bad := self._check(parameters):
                hint = "with guard.backward(loss_of, batch), the batch would be saved and the operation named"
                raise GuardError(f"{self._now}, {self._describe(bad)}; {hint}", diagnoses.BAD_GRADIENT)
        self._is_checked = False
        self.tally.steps += 1

    def _check(self, parameters: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        self.tally.checks += 1
        self.tally.checks_under_anomaly_detection += torch.is_anomaly_enabled()
        return with_bad_gradients(parameters)

    def _scale(self) -> float | None:
        return self._scaler.get_scale() if self._scaler else None

    def _may_be_overflow(self) -> bool:
        """Whether the scaler may have caused the bad gradient. It then skips the step by itself."""
        return (self._scale() or 0) >= _SMALLEST_SCALE

    @property
    def _now(self) -> str:
        loop = self._session.loop
        if self._session.job.axis.unit == "step" and loop and loop.position:
            return f"at step {loop.position:,}"
        return f"at step {self.tally.steps + 1} of the epoch"

    def _describe(self, bad: Sequence[torch.Tensor]) -> str:
        names = (f"`{name}`" for name, parameter in self._model.named_parameters() if parameter is bad[0])
        others = f" (and {len(bad) - 1} more)" if len(bad) > 1 else ""
        return f"the gradient of {next(names, 'a parameter outside the model')}{others} is not finite"

    def _investigated(
        self,
        seen: str,
        diagnosis: diagnoses.Diagnosis,
        loss_of: Callable[[Any], Any],
        batch: Any,
        random_state: replay.RandomState,
    ) -> GuardError:
        with self._session.allow(_TIME_FOR_A_REPLAY):
            saved = self._save(batch)
            random_state.rewind()
            try:
                operation = replay.failing_operation(partial(loss_of, batch))
            except Exception as error:  # noqa: BLE001 - it is reported, but must not replace the original fault
                return GuardError(f"{seen}; {saved}; its replay raised {error!r}", diagnosis)
        if operation is None:
            return GuardError(f"{seen}; it did not happen again in a replay; {saved}", diagnosis)
        return GuardError(f"{seen}; a replay traces it to {operation.name}; {saved}", diagnosis, operation.forward_call)

    def _save(self, batch: Any) -> str:
        session = self._session
        try:
            path = session.dir / (f"bad-batch-rank{session.rank}.pt" if session.job.ranks > 1 else "bad-batch.pt")
            torch.save({"batch": copied_to_cpu(batch), "model": self._model.state_dict()}, path)
        except Exception as error:  # noqa: BLE001 - as above; a batch can hold anything
            return f"the batch could not be saved ({error!r})"
        return f"the batch and the weights are in {path}"


def _kind_of(loss: Any) -> str:
    if not torch.is_tensor(loss):
        return f"a {type(loss).__name__}"
    return "detached from the model" if loss.numel() == 1 else f"a tensor of shape {tuple(loss.shape)}"
