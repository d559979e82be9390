"""What a user writes to get the managed loop. The loop itself is in `managed_loop`, which imports torch."""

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
    """The last two run under autocast, and `fp16` with a GradScaler."""
    clip_norm: float | None = None
    """The largest norm of all gradients together."""
    accumulate: int = 1
    """Batches per optimizer step."""
    required_keys: Sequence[str] = ()
    """A batch that lacks one is skipped, and counted."""
    validate_every: int | None = None
    """Under `steps`, the steps between validations. Default: 27 in all, which fall on the default rungs."""

    def __init__(self, config: dict[str, Any], trial: Trial) -> None:
        self.config = config
        self.trial = trial
        self.epoch = 0
        """The pass over the data that is running, from 1."""

    def setup(self) -> None:  # noqa: B027 - optional
        """Called first, in every attempt, and with the keywords of `tune.with_parameters` if there are any."""

    @abstractmethod
    def make_model(self) -> "torch.nn.Module":
        """The loop moves it to the trial's device, and checkpoints it as `model`."""

    @abstractmethod
    def train_data(self) -> Iterable[Any]:
        """Batches that can be gone through once per epoch, such as a DataLoader."""

    @abstractmethod
    def loss(self, model: Any, batch: Any) -> "torch.Tensor":
        """The mean loss of a batch, which is already on the device."""

    def val_data(self) -> Iterable[Any] | None:
        """Like `train_data`. Without it there is no validation."""
        return None

    def validate(self, model: Any, batch: Any) -> Mapping[str, Any]:
        """Metrics that are means over this batch. Their means over all examples are reported by these names."""
        return {"val_loss": self.loss(model, batch)}

    def make_optimizer(self, model: Any) -> "torch.optim.Optimizer":
        """AdamW, with `lr` and `weight_decay` from the config where it has them."""
        import torch

        options = {name: self.config[name] for name in ("lr", "weight_decay") if name in self.config}
        return torch.optim.AdamW(model.parameters(), **options)

    def make_schedule(self, optimizer: Any, steps: int | None) -> "torch.optim.lr_scheduler.LRScheduler | None":
        """A schedule that advances with each of the trial's `steps`, which is `None` if the data has no length.

        A ReduceLROnPlateau instead gets the objective after each validation.
        """
        return None

    def examples_in(self, batch: Any) -> int:
        """The batch's weight in a step and in a mean: by default the length of its first tensor, or else 1."""
        from tunekit.training.pytorch.batches import tensors_in

        return next((len(tensor) for tensor in tensors_in(batch) if tensor.dim()), 1)
