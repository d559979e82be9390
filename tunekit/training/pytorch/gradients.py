"""Find gradients that are not finite, cheaply enough to do it at every step."""

import math
from collections.abc import Sequence

import torch

from tunekit.training.torch_private import finite_check

_FINITE_CHECK = finite_check()
"""On a small model this kernel costs a fifth of what the norm does."""
_TOTAL_NORM = getattr(torch.nn.utils, "get_total_norm", None)
_ONE = torch.ones((), dtype=torch.float32, device="cpu")


def with_bad_gradients(parameters: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Return the parameters whose gradient holds NaN or infinity. They are checked one by one only in case of doubt."""
    gradients = [gradient for parameter in parameters if (gradient := parameter.grad) is not None]
    if _are_surely_finite(gradients):
        return []
    return [parameter for parameter in parameters if not is_finite(parameter.grad)]


def is_finite(tensor: torch.Tensor | None) -> bool:
    """Tell whether the tensor is free of NaN and infinity. A gradient that is missing counts as finite."""
    return tensor is None or bool(_stored_values(tensor).isfinite().all())


def _are_surely_finite(gradients: list[torch.Tensor]) -> bool:
    """Check all gradients at once, which reads each of them once and waits for the device once.

    A "no" is not proof, as the norm of large, finite gradients can overflow.
    """
    if _FINITE_CHECK and gradients and all(map(_suits_the_kernel, gradients)):
        found_a_bad_one = torch.zeros_like(_ONE)
        _FINITE_CHECK(gradients, found_a_bad_one, _ONE)  # It also unscales the gradients, here by 1.
        return not found_a_bad_one
    if _TOTAL_NORM is None:
        return False
    return math.isfinite(_TOTAL_NORM(map(_stored_values, gradients)))


def _stored_values(tensor: torch.Tensor) -> torch.Tensor:
    """Return a dense tensor of the values, since a sparse one supports neither the norm nor `isfinite`."""
    return tensor.coalesce().values() if tensor.is_sparse else tensor


def _suits_the_kernel(gradient: torch.Tensor) -> bool:
    """Tell whether it is an ordinary float32 gradient on the CPU. Only those are given to GradScaler's kernel."""
    is_dense = type(gradient) is torch.Tensor and not gradient.is_sparse
    return is_dense and gradient.is_cpu and gradient.dtype is torch.float32 and not gradient.requires_grad
