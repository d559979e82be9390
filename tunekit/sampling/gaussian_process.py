"""A small Gaussian process on NumPy alone. Importing Optuna's or scikit-learn's would delay the first trials."""

import numpy as np

from tunekit.sampling.cube import Array

_STEPS = 8
_NOISE = 0.2
_LENGTH = 0.5
_SPREAD = 1.0


class GaussianProcess:
    """A Matérn 3/2 kernel. `scales` are each feature's length, then the noise. Targets are about standard normal."""

    def __init__(self, features: Array, targets: Array, scales: Array) -> None:
        self._lengths, self._noise = scales[:-1], scales[-1]
        self._scaled = features / self._lengths
        kernel, self._decay = _kernel(self._scaled, self._scaled)
        self._precision = np.linalg.inv(kernel + self._noise * np.eye(len(features)))
        self._weights = self._precision @ targets

    def predict(self, features: Array) -> tuple[Array, Array]:
        """The mean and the standard deviation at each row."""
        kernel, _ = _kernel(features / self._lengths, self._scaled)
        variance = 1 - ((kernel @ self._precision) * kernel).sum(axis=1)
        return kernel @ self._weights, np.sqrt(np.maximum(variance, 0))

    def gradient(self) -> Array:
        """Of the log likelihood, by the logarithm of each scale."""
        by_kernel = np.outer(self._weights, self._weights) - self._precision
        pairs, scaled = 3 * by_kernel * self._decay, self._scaled
        by_length = pairs.sum(axis=1) @ scaled**2 - (scaled * (pairs @ scaled)).sum(axis=0)
        return np.append(by_length, self._noise * np.trace(by_kernel) / 2)


def usual_scales(features: int) -> Array:
    return np.array([_LENGTH * max(features / 4, 1) ** 0.5] * features + [_NOISE])


def likely_scales(features: Array, targets: Array) -> Array:
    """The most likely under a log-normal prior, by Rprop, which gets close in a few steps."""
    prior = np.log(usual_scales(features.shape[1]))
    logs, steps, before = prior, np.full(len(prior), 0.4), np.zeros(len(prior))
    for _ in range(_STEPS):
        direction = np.sign(GaussianProcess(features, targets, np.exp(logs)).gradient() - (logs - prior) / _SPREAD**2)
        steps[direction * before < 0] /= 2
        logs, before = logs + steps * direction, direction
    return np.asarray(np.exp(logs))


def _kernel(left: Array, right: Array) -> tuple[Array, Array]:
    """The kernel, and its exponential factor."""
    squares = (left**2).sum(axis=1)[:, None] + (right**2).sum(axis=1) - 2 * left @ right.T
    distances = np.sqrt(3 * np.maximum(squares, 0))
    decay = np.exp(-distances)
    return (1 + distances) * decay, decay
