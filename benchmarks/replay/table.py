"""A table of learning curves, offered to a search as a space."""

from dataclasses import dataclass

import numpy as np
import pandas as pd


@dataclass(frozen=True)
class Table:
    name: str
    points: np.ndarray
    """Each row's hyperparameters, on their quantile scales."""
    curves: list[list[float]]
    """Each row's loss by epoch. It turns NaN where the row diverges."""

    @classmethod
    def read(cls, path):
        with np.load(path) as file:
            arrays = dict(file)
        losses = arrays["y"].astype(float) * (1 if arrays["mode"] == "min" else -1)
        losses[~np.isfinite(losses)] = np.nan
        first = int(path.stem.startswith("taskset"))  # Their first column precedes training.
        diverged = arrays.get("diverged", np.zeros(len(losses), bool))
        curves = []
        for row, length, diverges in zip(losses, arrays["length"], diverged, strict=True):
            curve = row[first:length].tolist()
            ends_unmarked = not curve or (diverges and np.isfinite(curve).all())
            curves.append([*curve, np.nan] if ends_unmarked else curve)
        ranks = pd.DataFrame(arrays["hp"]).rank(na_option="top").to_numpy()
        return cls(path.stem, (ranks - 0.5) / len(ranks), curves)

    @property
    def names(self):
        return [f"x{column}" for column in range(self.points.shape[1])]

    @property
    def epochs(self):
        return max(map(len, self.curves))

    @property
    def full_training(self):
        """The mean epochs of a row that does not diverge."""
        return np.mean([len(curve) for curve in self.curves if np.isfinite(curve).all()])

    def rank(self, losses):
        """The share of rows that have a better epoch than each of these losses."""
        bests = np.sort([np.fmin.reduce([*curve, np.inf]) for curve in self.curves])
        return np.searchsorted(bests, losses) / len(bests)


class SeededTable:
    """Real trainings of each config on several seeds. Each value is the mean of a tenth of the training."""

    def __init__(self, path):
        with np.load(path) as file:
            self.name, self.points, self.losses = path.stem, file["points"], -file["returns"].astype(float)
        _, self.seeds, self.epochs = self.losses.shape

    def split(self, search):
        """Return the half of the seeds that this search may use, and each row's true loss: its mean on the others."""
        seen, unseen = np.array_split(np.random.default_rng(search).permutation(self.seeds), 2)
        return seen, self.losses[:, unseen, -1].mean(axis=1)
