"""Keep in one place the private names of torch that an attempt uses. Importing this module does not import torch."""

from collections.abc import Callable
from typing import Any


def unwrapped(value: Any) -> Any:
    """Return the model inside torch.compile or DistributedDataParallel, so that the names of its weights are plain."""
    while type(value).__name__ in ("OptimizedModule", "DistributedDataParallel", "DataParallel"):
        value = value._orig_mod if hasattr(value, "_orig_mod") else value.module
    return value


def finite_check() -> Any:
    """Return GradScaler's kernel `(gradients, found, inverse_scale)`, or `None` if this torch lacks it.

    It checks all gradients for NaN and infinity in one call, which is cheap enough for every step.
    """
    import torch

    return getattr(torch, "_amp_foreach_non_finite_check_and_unscale_", None)


def is_stateful_loader(value: Any) -> bool:
    """Tell whether it is torchdata's StatefulDataLoader. The name is compared, as torchdata may not be installed."""
    return any(base.__name__ == "StatefulDataLoader" for base in type(value).__mro__)


def is_plain_loader(value: Any) -> bool:
    """Tell whether it is a DataLoader without a state. Its place is kept whether or not the loop is given it."""
    return any(base.__name__ == "DataLoader" for base in type(value).__mro__) and not hasattr(value, "state_dict")


def has_waiting_workers(loader: Any) -> bool:
    """Tell whether persistent workers are left from an earlier pass.

    Starting workers takes a random number, so a restart must know this to shuffle in the same way.
    """
    return bool(getattr(loader, "persistent_workers", False) and getattr(loader, "_iterator", None) is not None)


def stop_waiting_workers(loader: Any) -> None:
    """Drop the loader's persistent workers, so that its next pass starts new ones.

    A restart does this before it repeats a saved pass, since starting workers takes a random number.
    """
    if has_waiting_workers(loader):
        loader._iterator = None


def in_each_loader_worker(call: Callable[[], None]) -> None:
    """Have `call` run at the start of each forked DataLoader worker, after torch has set its signal handlers.

    That is how a worker is kept alive through the SIGTERM of a preemption. A `worker_init_fn` would not do, as the
    loaders are the user's own.
    """
    from torch.utils.data._utils import signal_handling

    set_torch_handlers = vars(signal_handling)["_set_worker_signal_handlers"]

    def set_handlers() -> None:
        set_torch_handlers()
        call()

    vars(signal_handling)["_set_worker_signal_handlers"] = set_handlers


def version_of(tensor: Any) -> int:
    """Return a count that each change in place raises. A tensor from `inference_mode` has none, and gives 0."""
    return 0 if tensor.is_inference() else int(tensor._version)
