"""Keep the baselines' replays, each under a digest of all that it depends on, so that none can be stale."""

import hashlib
from importlib.metadata import version
from pathlib import Path

import numpy as np

from replay import baselines, simulation


class Cache:
    def __init__(self, folder, table, arms=baselines):
        """`arms` is the module that has them."""
        sources = [Path(module.__file__).read_bytes() for module in (arms, simulation)]
        libraries = getattr(arms, "LIBRARIES", ("numpy", "optuna", "ray"))
        contents = [table.points.tolist(), table.curves, table.names, table.epochs, table.full_training]
        digest = hashlib.sha256(repr([sources, list(map(version, libraries)), contents]).encode()).hexdigest()
        self._folder = folder / f"{table.name}-{digest[:16]}"
        self._folder.mkdir(parents=True, exist_ok=True)
        self._table, self._arms = table, arms.ARMS

    def replay(self, arm, seed, budget):
        path = self._folder / f"{arm}-{seed}-{budget}.npy"
        if not path.exists():
            unfinished = path.with_suffix(".part.npy")
            np.save(unfinished, self._arms[arm](self._table, seed, budget))
            unfinished.replace(path)
        return np.load(path)
