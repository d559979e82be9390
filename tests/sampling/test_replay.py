from pathlib import Path

import numpy as np
import pytest

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.fixture
def table(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    from replay.table import Table

    return Table.read(BENCHMARKS / "curves" / "script.npz")


def test_the_cache_gives_a_replay_back_only_for_the_same_table_seed_and_budget(table, tmp_path):
    from replay.baselines import ARMS
    from replay.cache import Cache

    changed = type(table)(table.name, table.points, table.curves[::-1])
    for given, seed, budget in [(table, 0, 50), (table, 0, 50), (changed, 0, 50), (table, 1, 50), (table, 0, 60)]:
        kept = Cache(tmp_path, given).replay("random", seed, budget)
        assert np.array_equal(kept, ARMS["random"](given, seed, budget))
    assert len(list(tmp_path.glob("*/*.npy"))) == 4


def test_a_recorded_table_has_each_completed_or_diverged_trial(table):
    from record_curves import as_arrays

    from support.serial import experiment, run

    search = experiment({"x": {"grid": [3, 2, 1]}}, epochs=2, scheduler="none")
    arrays = as_arrays(search, run(search, 3, cause=lambda config: {1: "crashed", 2: "diverged"}.get(config["x"])))

    assert (arrays["hp"].tolist(), arrays["y"].tolist()) == ([[0], [1]], [[4, 3.5], [3, 2.5]])
    assert arrays["diverged"].tolist() == [False, True]
