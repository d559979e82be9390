"""Shapes of code that was not written for tunekit."""

import pytest

from support.bench import losses

SPAWNS = """
import multiprocessing, time, tunekit

def worker():
    for epoch in range(1, 5):
        tunekit.current_trial().report(loss=epoch)
        time.sleep(0.5)

def train(config):
    children = [multiprocessing.get_context("spawn").Process(target=worker) for _ in range(config["children"])]
    for act in multiprocessing.Process.start, multiprocessing.Process.join:
        list(map(act, children))
"""


def test_a_file_inside_a_package_can_import_relatively(bench):
    (inner := bench.folder.path / "top" / "inner").mkdir(parents=True)
    (inner.parent / "__init__.py").write_text("K = 2")
    (inner / "train.py").write_text("from .. import K\ndef train(config): return K")

    assert losses(bench.run("top/inner/train.py:train", epochs=1)) == {1: 2}


@pytest.mark.parametrize("children", [1, 2])
def test_one_spawned_child_can_report_and_several_are_pointed_to_ranks(bench, children):
    (bench.folder.path / "spawns.py").write_text(SPAWNS)

    trial = bench.run("spawns.py:train", config={"children": children})

    if children == 1:
        assert (trial.status, losses(trial)) == ("completed", {1: 1, 2: 2, 3: 3, 4: 4})
    else:
        assert (trial.cause, "`ranks`" in trial.incidents[0].fix) == ("bad_report", True)
