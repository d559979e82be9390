"""Find gradients that are not finite, at a cost that every step can bear."""

import math
from collections.abc import Sequence

import torch


def with_bad_gradients(parameters: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """While all is well, this reads each gradient once, and waits for the device once."""
    gradients = [_dense(gradient) for parameter in parameters if (gradient := parameter.grad) is not None]
    if math.isfinite(torch.nn.utils.get_total_norm(gradients)):
        return []
    # The norm of large, finite gradients can overflow, so it is not proof.
    return [parameter for parameter in parameters if not is_finite(parameter.grad)]


def is_finite(tensor: torch.Tensor | None) -> bool:
    return tensor is None or bool(_dense(tensor).isfinite().all())


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.coalesce().values() if tensor.is_sparse else tensor
