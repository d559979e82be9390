"""A user subclasses `TorchTrainable` to get the managed loop. The loop is in `managed_loop`, which imports torch."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from tunekit.training.trial import Trial

if TYPE_CHECKING:
    import torch


class TorchTrainable(ABC):
    """Define `make_model`, `train_data` and `loss`, and give the class wherever training code is asked for.

    The settings can be class attributes, or be taken from `self.config` in `setup`.
    """

    precision: Literal["fp32", "bf16", "fp16"] = "fp32"
    """`bf16` and `fp16` run under autocast, and `fp16` with a GradScaler."""
    clip_norm: float | None = None
    """The largest norm of all gradients together."""
    accumulate: int = 1
    """The number of batches in one optimizer step."""
    required_keys: Sequence[str] = ()
    """A batch that lacks one of these keys is skipped, and counted."""
    validate_every: int | None = None
    """Under `steps`, the steps between validations. By default there are 27 in all, which fall on the default rungs."""

    def __init__(self, config: dict[str, Any], trial: Trial) -> None:
        self.config = config
        self.trial = trial
        self.epoch = 0
        """The pass over the data that is running, from 1."""

    def setup(self) -> None:  # noqa: B027 - optional
        """Prepare the other methods. Every attempt calls this first, with any keywords of `tune.with_parameters`."""

    @abstractmethod
    def make_model(self) -> "torch.nn.Module":
        """Return the model. The loop moves it to the trial's device, and checkpoints it as `model`."""

    @abstractmethod
    def train_data(self) -> Iterable[Any]:
        """Return batches that can be gone through once per epoch, such as a DataLoader."""

    @abstractmethod
    def loss(self, model: Any, batch: Any) -> "torch.Tensor":
        """Return the mean loss of a batch, which is already on the device."""

    def val_data(self) -> Iterable[Any] | None:
        """Return the batches to validate on, as `train_data` does. By default there is no validation."""
        return None

    def validate(self, model: Any, batch: Any) -> Mapping[str, Any]:
        """Return metrics that are means over this batch. Their means over all examples are reported by these names."""
        return {"val_loss": self.loss(model, batch)}

    def make_optimizer(self, model: Any) -> "torch.optim.Optimizer":
        """Return the optimizer. The default is AdamW, with the config's `lr` and `weight_decay` if it has them."""
        import torch

        options = {name: self.config[name] for name in ("lr", "weight_decay") if name in self.config}
        return torch.optim.AdamW(model.parameters(), **options)

    def make_schedule(self, optimizer: Any, steps: int | None) -> "torch.optim.lr_scheduler.LRScheduler | None":
        """Return a learning-rate schedule, which advances with each optimizer step. By default there is none.

        `steps` is the number of those in the whole trial, or `None` if the data has no length. A ReduceLROnPlateau
        instead gets the objective after each validation.
        """
        return None

    def examples_in(self, batch: Any) -> int:
        """Return the batch's weight in a step and in a mean: by default the length of its first tensor, or else 1."""
        from tunekit.training.pytorch.batches import tensors_in

        return next((len(tensor) for tensor in tensors_in(batch) if tensor.dim()), 1)
