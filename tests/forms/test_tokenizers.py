"""With TOKENIZERS_PARALLELISM=true, a tokenizer that has been used freezes in a forked loader worker."""

from pathlib import Path

import pytest

from support.frameworks import FRAMEWORKS
from tunekit.protocol.attempt import Code

pytestmark = pytest.mark.slow

TEXTS = Code(Path(__file__).with_name("code"), "texts.py:train")


@pytest.fixture
def bench(bench_with):
    return bench_with(*FRAMEWORKS)


def test_by_default_a_trial_does_not_freeze(bench):
    trial = bench.run(TEXTS, epochs=1)

    assert (trial.status, trial.score, trial.incidents) == ("completed", 64, [])


def test_the_freeze_is_named_with_its_fix(bench):
    trial = bench.run(TEXTS, config={"TOKENIZERS_PARALLELISM": "true"}, startup=10, retries=0)

    [incident] = trial.incidents
    assert (trial.status, trial.cause) == ("failed", "hung")
    assert incident.location == "texts.py:17 in collate (DataLoader worker 0)"
    assert "TOKENIZERS_PARALLELISM" in incident.fix
