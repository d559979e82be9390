"""TUNEKIT_CHAOS_ROUNDS sets how many faults are injected, and TUNEKIT_CHAOS_SEED which, when and into what."""

import itertools
import os
import random

import pytest

from support.chaos import KINDS, Chaos, draw_faults
from support.project import Project

ROUNDS = int(os.environ.get("TUNEKIT_CHAOS_ROUNDS", "3"))
SEED = int(os.environ.get("TUNEKIT_CHAOS_SEED", "7"))


@pytest.mark.ray
@pytest.mark.timeout(180 + 60 * ROUNDS)
def test_random_kills_and_freezes_lose_nothing(tmp_path, leftovers):
    generator = random.Random(SEED)
    faults = draw_faults(generator, ROUNDS)
    for number in itertools.count():
        root = tmp_path / str(number)
        root.mkdir()
        Chaos(Project(root), generator, len(faults), *KINDS[(SEED + number) % len(KINDS)]).run(faults)
        leftovers.assert_none()
        if not faults:
            break
