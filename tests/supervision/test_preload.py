"""What is done once in the fork server, or left out, so that an attempt starts quickly."""

import sys
import traceback
from types import SimpleNamespace

import pytest

from tunekit.entry import preload
from tunekit.training.state import randomness


def test_scikit_learn_checks_its_first_data_in_the_fork_server(tmp_path, monkeypatch):
    (tmp_path / "train.py").write_text("import sklearn.datasets")
    checked = []
    library = SimpleNamespace(check_consistent_length=checked.append)
    monkeypatch.setattr(preload.pkgutil, "resolve_name", lambda name: library)

    for name in preload.for_reference("train.py:train", tmp_path):
        preload.load(name)

    assert len(checked) == 1


@pytest.mark.parametrize("limit", ["unset", 5])
def test_seeding_torch_formats_no_stack_and_leaves_tracebacks_as_they_were(monkeypatch, limit):
    stacks = []
    monkeypatch.setitem(
        sys.modules, "torch", SimpleNamespace(manual_seed=lambda _: stacks.append(traceback.format_stack()))
    )
    if limit != "unset":
        monkeypatch.setattr(sys, "tracebacklimit", limit, raising=False)

    randomness._seed_torch(1)

    assert (stacks, getattr(sys, "tracebacklimit", "unset")) == ([[]], limit)
