"""Find gradients that are not finite, cheaply enough to do it at every step."""

import math
from collections.abc import Sequence

import torch

from tunekit.training.torch_private import finite_check

_FINITE_CHECK = finite_check()  # On a small model it costs a fifth of what the norm does.
_TOTAL_NORM = getattr(torch.nn.utils, "get_total_norm", None)
_ONE = torch.ones((), dtype=torch.float32, device="cpu")


def with_bad_gradients(parameters: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """While all is well, this reads each gradient once, and waits for the device once."""
    gradients = [gradient for parameter in parameters if (gradient := parameter.grad) is not None]
    if _FINITE_CHECK and gradients and all(map(_is_plain, gradients)):
        _FINITE_CHECK(gradients, found := torch.zeros_like(_ONE), _ONE)
        if not found:
            return []
    elif _TOTAL_NORM and math.isfinite(_TOTAL_NORM(map(_dense, gradients))):
        return []
    # The norm of large, finite gradients can overflow, so it is not proof.
    return [parameter for parameter in parameters if not is_finite(parameter.grad)]


def is_finite(tensor: torch.Tensor | None) -> bool:
    return tensor is None or bool(_dense(tensor).isfinite().all())


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.coalesce().values() if tensor.is_sparse else tensor


def _is_plain(gradient: torch.Tensor) -> bool:
    is_dense = type(gradient) is torch.Tensor and not gradient.is_sparse
    return is_dense and gradient.is_cpu and gradient.dtype is torch.float32 and not gradient.requires_grad
