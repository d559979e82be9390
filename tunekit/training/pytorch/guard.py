"""Stop a training loop at a mistake that would otherwise show much later, or never.

Such mistakes are a gradient that is not finite, a tensor that was overwritten before the backward pass, and an epoch
that trains on nothing.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, TypeVar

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
Purpose = Literal["training", "validation"]

_SMALLEST_SCALE = 2.0**-14
"""A GradScaler halves its scale at each overflow. Below float16's smallest normal number, that is not the cause."""
_TIME_FOR_A_REPLAY = "10m"
_PAST_TENSE = {"training": "trained", "validation": "validated"}


class GuardError(TunekitError):
    """A guard has stopped the trial."""

    def __init__(self, message: str, diagnosis: diagnoses.Diagnosis | None = None, forward_call: str = "") -> None:
        """Attach the diagnosis for the incident. `forward_call` is the traceback of the operation that went wrong."""
        super().__init__(message)
        Explanation(diagnosis, forward_call).on(self)
        if forward_call:
            self.add_note(f"The forward call of that operation:\n{forward_call}")


@dataclass
class Tally:
    """What the guard has counted in one interval: an epoch, or under `steps` the time since the last score."""

    first_scale: float | None
    """The GradScaler's scale when the interval began."""
    steps: int = 0
    checks: int = 0
    checks_under_anomaly_detection: int = 0
    skipped_batches: int | None = None
    """It is `None`, and not reported, until a batch is skipped or keys are required."""


class Guard:
    """What `trial.guard` returns. The optimizers' steps are checked even if neither method is used."""

    def __init__(self, session: Session, model: torch.nn.Module, optimizers: Sequence[Any], scaler: Any) -> None:
        """Check the arguments, and hook into each optimizer to check the gradients before its steps."""
        are_optimizers = all(isinstance(optimizer, torch.optim.Optimizer) for optimizer in optimizers)
        if not (isinstance(model, torch.nn.Module) and optimizers and are_optimizers):
            given = ", ".join(type(value).__name__ for value in (model, *optimizers))
            raise TunekitError(f"trial.guard() got ({given}); call it like trial.guard(model, optimizer)")
        self._session = session
        self._model = unwrapped(model)
        self._parameters = list(model.parameters())
        self._scaler = scaler if scaler is not None and scaler.is_enabled() else None
        self._is_checked = False
        """Whether `backward` has checked the gradients since the last step, so that the step need not."""
        self.begin_interval()
        for optimizer in optimizers:
            optimizer.register_step_pre_hook(self._before_step)

    def batches(self, loader: Iterable[Batch], required_keys: Sequence[str] = ()) -> Iterator[Batch]:
        """Yield the loader's batches, less those that are `None` or lack a key. Fail if that leaves none."""
        if isinstance(required_keys, str):
            raise TunekitError(f"required_keys is a list of names; write [{required_keys!r}]")
        return self.usable_batches(loader, required_keys, "training")

    def backward(self, loss_of: Callable[[Batch], torch.Tensor], batch: Batch) -> torch.Tensor:
        """Run `loss_of(batch).backward()`, through the scaler if there is one, and return the loss.

        If that fails or spoils a gradient, the batch is saved, and replayed to find the operation.
        """
        random_state = replay.RandomState()
        loss = loss_of(batch)
        _check_the_loss(loss)
        try:
            scaled = self._scaler.scale(loss) if self._scaler else loss
            scaled.backward()
        except RuntimeError as error:
            if replay.IN_PLACE not in str(error):
                raise
            seen = f"{self._at_this_step}, a tensor that the backward pass needs was {replay.IN_PLACE}"
            raise self._replayed_error(seen, diagnoses.OVERWRITTEN_TENSOR, loss_of, batch, random_state) from error
        # The check comes now, since clipping spreads one NaN to every parameter, and accumulation hides the batch.
        self._is_checked = True
        bad = self._check(self._parameters)
        if bad and not self._may_be_overflow():
            if not is_finite(loss):
                raise self._bad_loss_error(loss, batch)
            seen = f"{self._at_this_step}, the loss is finite but {self._describe(bad)}"
            raise self._replayed_error(seen, diagnoses.BAD_GRADIENT, loss_of, batch, random_state)
        return loss.detach()

    # The rest is for the session and the managed loop.

    def begin_interval(self) -> None:
        """Start counting anew, after an epoch or a score."""
        self.tally = Tally(self._scale())

    def before_report(self, must_have_trained: bool) -> dict[str, float]:
        """Check the interval that this report is about, and return the guard's own metrics to add to the report."""
        tally = self.tally
        if must_have_trained and not self._has_trained():
            raise GuardError(
                "the epoch trained on nothing: it made no optimizer step before its report", diagnoses.EMPTY_EPOCH
            )
        if tally.checks and tally.checks_under_anomaly_detection == tally.checks:
            self._session.link.notice(
                "anomaly_detection",
                "anomaly detection has been on for a whole epoch, which slows every step; remove "
                "set_detect_anomaly or detect_anomaly, as the guard switches it on for a batch that fails",
            )
        if tally.skipped_batches is None:
            return {}
        return {"skipped_batches": tally.skipped_batches}

    def usable_batches(
        self, loader: Iterable[Batch], required_keys: Sequence[str], purpose: Purpose
    ) -> Iterator[Batch]:
        """Yield the batches that have no defect, and count the others. Warn of those, or fail if none was usable."""
        first_defect = None
        used = skipped = 0
        for batch in loader:
            tally = self.tally  # It is looked up for each batch, as a pass can outlast an interval.
            if required_keys and tally.skipped_batches is None:
                tally.skipped_batches = 0
            if defect := defect_of(batch, required_keys):
                first_defect = first_defect or defect
                skipped += 1
                tally.skipped_batches = (tally.skipped_batches or 0) + 1
            else:
                used += 1
                yield batch
        self._judge_the_pass(purpose, used, skipped, first_defect)

    def _judge_the_pass(self, purpose: Purpose, used: int, skipped: int, first_defect: str | None) -> None:
        """Fail if a pass over a loader gave no usable batch, and warn if it gave some that were skipped."""
        skips = f"{skipped} of {used + skipped} {purpose} batches were skipped, of which the first {first_defect}"
        on_nothing = f"the epoch {_PAST_TENSE[purpose]} on nothing"
        if not used and not skipped:
            raise GuardError(f"{on_nothing}: the loader gave no batch", diagnoses.EMPTY_EPOCH)
        if not used:
            raise GuardError(f"{on_nothing}: {skips}", diagnoses.ALL_BATCHES_SKIPPED)
        if skipped:
            self._session.link.notice(f"skipped_{purpose}", f"{skips}; check the Dataset and its collate_fn")

    def _has_trained(self) -> bool:
        """Tell whether this interval has tried to train. A step that the GradScaler skips shows only in its scale."""
        return bool(self.tally.steps or self.tally.checks) or self._scale() != self.tally.first_scale

    def _before_step(self, optimizer: Any, arguments: object, keywords: object) -> None:
        """Count an optimizer's step, and fail before it if a gradient is bad. torch calls this hook."""
        # A GradScaler does not call a step that it skips, except on a fused optimizer, which gets `found_inf`.
        is_left_to_the_scaler = getattr(optimizer, "found_inf", None) is not None
        if not self._is_checked and not is_left_to_the_scaler:
            parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
            if bad := self._check(parameters):
                hint = "with guard.backward(loss_of, batch), the batch would be saved and the operation named"
                raise GuardError(f"{self._at_this_step}, {self._describe(bad)}; {hint}", diagnoses.BAD_GRADIENT)
        self._is_checked = False
        self.tally.steps += 1

    def _check(self, parameters: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Return the parameters whose gradient is not finite, and count this check in the tally.

        The tally later shows whether the epoch has trained at all, and whether anomaly detection was left on.
        """
        self.tally.checks += 1
        if torch.is_anomaly_enabled():
            self.tally.checks_under_anomaly_detection += 1
        return with_bad_gradients(parameters)

    def _scale(self) -> float | None:
        return self._scaler.get_scale() if self._scaler else None

    def _may_be_overflow(self) -> bool:
        """Tell whether the scaler may have caused the bad gradient. It then skips the step by itself."""
        scale = self._scale()
        return scale is not None and scale >= _SMALLEST_SCALE

    @property
    def _at_this_step(self) -> str:
        """The words that begin a message: the step of the whole trial under `steps`, and else that of the epoch."""
        loop = self._session.loop
        if self._session.job.axis.unit == "step" and loop and loop.position:
            return f"at step {loop.position:,}"
        return f"at step {self.tally.steps + 1} of the epoch"

    def _describe(self, bad: Sequence[torch.Tensor]) -> str:
        """Return words for a message that name the first parameter with a bad gradient, and count the others."""
        names = (f"`{name}`" for name, parameter in self._model.named_parameters() if parameter is bad[0])
        which = next(names, "a parameter outside the model")
        if len(bad) > 1:
            which += f" (and {len(bad) - 1} more)"
        return f"the gradient of {which} is not finite"

    def _bad_loss_error(self, loss: torch.Tensor, batch: Any) -> GuardError:
        """Save the batch, and return the error for a loss that is not finite. It says if the batch is to blame."""
        seen = f"{self._at_this_step}, the loss is {loss.item()}"
        diagnosis = diagnoses.BAD_LOSS
        if not all(map(is_finite, tensors_in(batch))):
            seen += ", and its batch holds NaN or infinity"
            diagnosis = diagnoses.BAD_BATCH
        return GuardError(f"{seen}; {self._save_the_batch(batch)}", diagnosis)

    def _replayed_error(
        self,
        seen: str,
        diagnosis: diagnoses.Diagnosis,
        loss_of: Callable[[Any], Any],
        batch: Any,
        random_state: replay.RandomState,
    ) -> GuardError:
        """Save the batch and run it again. Return an error that says what was `seen`, and which operation did it."""
        with self._session.allow(_TIME_FOR_A_REPLAY):
            saved = self._save_the_batch(batch)
            random_state.rewind()
            try:
                operation = replay.failing_operation(partial(loss_of, batch))
            except Exception as error:  # noqa: BLE001 - it is reported, but must not replace the original fault
                return GuardError(f"{seen}; {saved}; its replay raised {error!r}", diagnosis)
        if operation is None:
            return GuardError(f"{seen}; it did not happen again in a replay; {saved}", diagnosis)
        return GuardError(f"{seen}; a replay traces it to {operation.name}; {saved}", diagnosis, operation.forward_call)

    def _save_the_batch(self, batch: Any) -> str:
        """Save the batch and the weights for the user to debug with. Return words that say where, or why not."""
        session = self._session
        name = f"bad-batch-rank{session.rank}.pt" if session.job.ranks > 1 else "bad-batch.pt"
        try:
            path = session.dir / name
            torch.save({"batch": copied_to_cpu(batch), "model": self._model.state_dict()}, path)
        except Exception as error:  # noqa: BLE001 - a batch can hold anything, and this must not replace the fault
            return f"the batch could not be saved ({error!r})"
        return f"the batch and the weights are in {path}"


def _check_the_loss(loss: Any) -> None:
    """Fail with a clear message if the user's function has returned something that `backward` cannot start from."""
    if not torch.is_tensor(loss):
        found = f"a {type(loss).__name__}"
    elif loss.numel() != 1:
        found = f"a tensor of shape {tuple(loss.shape)}"
    elif not loss.requires_grad:
        found = "detached from the model"
    else:
        return
    raise TunekitError(f"the loss is {found}; return a one-element tensor that has a gradient")
