"""This is a small Gaussian process on NumPy alone. Importing Optuna's or scikit-learn's would delay the first trials.

Its hyperparameters are one array of *scales*: a length scale for each feature, and last the variance of the noise.
"""

import numpy as np

from tunekit.sampling.cube import Array

_USUAL_LENGTH = 0.7
_USUAL_NOISE = 0.3
_DEVIATION_OF_THE_PRIOR = 1.0
"""How far the logarithm of a scale is expected to be from that of its usual value."""
_FITTING_STEPS = 8
_FIRST_STEP_SIZE = 0.4


class GaussianProcess:
    def __init__(self, features: Array, targets: Array, scales: Array) -> None:
        """Condition a process with a Matérn 3/2 kernel on the targets, which should be about standard normal."""
        self._lengths, self._noise = scales[:-1], scales[-1]
        self._scaled = features / self._lengths
        distances = _distances(self._scaled, self._scaled)
        self._decay = np.exp(-distances)
        kernel = (1 + distances) * self._decay
        self._precision = np.linalg.inv(kernel + self._noise * np.eye(len(features)))
        self._weights = self._precision @ targets

    def predict(self, features: Array) -> tuple[Array, Array]:
        """Return the predicted mean and standard deviation for each row of features."""
        distances = _distances(features / self._lengths, self._scaled)
        kernel = (1 + distances) * np.exp(-distances)
        variance = 1 - ((kernel @ self._precision) * kernel).sum(axis=1)
        return kernel @ self._weights, np.sqrt(np.maximum(variance, 0))

    def gradient(self) -> Array:
        """Return the gradient of the targets' log likelihood by the logarithm of each scale, for fitting them."""
        by_kernel_entry = np.outer(self._weights, self._weights) - self._precision  # This is twice their gradient.
        by_pair, scaled = 3 * by_kernel_entry * self._decay, self._scaled
        # For each feature, this is half the sum of `by_pair` times the pair's squared difference, multiplied out.
        by_length = by_pair.sum(axis=1) @ scaled**2 - (scaled * (by_pair @ scaled)).sum(axis=0)
        by_noise = self._noise * np.trace(by_kernel_entry) / 2
        return np.append(by_length, by_noise)


def usual_scales(features: int) -> Array:
    """Return the scales to assume before any fit. Lengths grow with the number of features, as distances do."""
    length = _USUAL_LENGTH * max(features / 4, 1) ** 0.5
    return np.array([length] * features + [_USUAL_NOISE])


def likely_scales(features: Array, targets: Array) -> Array:
    """Return the scales that best explain the targets, under a log-normal prior around the usual ones.

    The fit is by Rprop, which gets close in a few steps. It follows only the sign of the gradient, and halves a scale's
    step whenever that sign flips.
    """
    prior = np.log(usual_scales(features.shape[1]))
    log_scales = prior
    step_sizes = np.full(len(prior), _FIRST_STEP_SIZE)
    last_direction = np.zeros(len(prior))
    for _ in range(_FITTING_STEPS):
        by_the_data = GaussianProcess(features, targets, np.exp(log_scales)).gradient()
        direction = np.sign(by_the_data - (log_scales - prior) / _DEVIATION_OF_THE_PRIOR**2)
        step_sizes[direction * last_direction < 0] /= 2
        log_scales = log_scales + step_sizes * direction
        last_direction = direction
    return np.asarray(np.exp(log_scales))


def _distances(left: Array, right: Array) -> Array:
    """Return the distance from each row of `left` to each of `right`, times the root of 3, as the kernel takes it."""
    squares = (left**2).sum(axis=1)[:, None] + (right**2).sum(axis=1) - 2 * left @ right.T
    return np.asarray(np.sqrt(3 * np.maximum(squares, 0)))  # Rounding can make a square slightly negative.
