"""A small Gaussian process on NumPy alone. Importing Optuna's or scikit-learn's would delay the first trials."""

import numpy as np

from tunekit.sampling.cube import Array

_STEPS = 8
_NOISE = 0.2
_LENGTH = 0.5
_SPREAD = 1.0


class GaussianProcess:
    """A Matérn 3/2 kernel with a length for each feature. The targets should be about standard normal."""

    def __init__(self, features: Array, targets: Array) -> None:
        self._features, self._targets = features, targets
        # The logarithms of the lengths and of the noise, each with a normal prior.
        prior = np.log([_LENGTH * max(features.shape[1] / 4, 1) ** 0.5] * features.shape[1] + [_NOISE])
        logs, steps, before = prior.copy(), np.full(len(prior), 0.4), np.zeros(len(prior))
        for _ in range(_STEPS):  # Rprop: so few steps get close, whatever the gradient's scale.
            direction = np.sign(self._fit(logs) - (logs - prior) / _SPREAD**2)
            steps[direction * before < 0] /= 2
            logs, before = logs + steps * direction, direction
        self._fit(logs)

    def predict(self, features: Array) -> tuple[Array, Array]:
        """The mean and the standard deviation at each row."""
        distances = _distances(features / self._lengths, self._features / self._lengths)
        kernel = (1 + distances) * np.exp(-distances)
        variance = 1 - ((kernel @ self._precision) * kernel).sum(axis=1)
        return kernel @ self._weights, np.sqrt(np.maximum(variance, 0))

    def _fit(self, logs: Array) -> Array:
        """Take these lengths and noise. Returns the gradient of the log likelihood."""
        self._lengths, noise = np.exp(logs[:-1]), np.exp(logs[-1])
        scaled = self._features / self._lengths
        distances = _distances(scaled, scaled)
        decay = np.exp(-distances)
        self._precision = np.linalg.inv((1 + distances) * decay + noise * np.eye(len(scaled)))
        self._weights = self._precision @ self._targets
        by_kernel = np.outer(self._weights, self._weights) - self._precision
        pairs = 3 * by_kernel * decay
        by_length = pairs.sum(axis=1) @ scaled**2 - (scaled * (pairs @ scaled)).sum(axis=0)
        return np.append(by_length, noise * np.trace(by_kernel) / 2)


def _distances(left: Array, right: Array) -> Array:
    """Times the square root of 3, as the kernel takes them."""
    squares = (left**2).sum(axis=1)[:, None] + (right**2).sum(axis=1) - 2 * left @ right.T
    return np.asarray(np.sqrt(3 * np.maximum(squares, 0)))
