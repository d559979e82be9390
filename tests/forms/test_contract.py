"""Every form of training code completes, is pruned, and resumes after a hang as if it had not happened.

The forms that need Ray are in test_tuner.py and test_nested.py.
With TUNEKIT_TEST_SPAWN=1, every form runs under `isolation: spawn`.
"""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path

import pytest

from support.bench import losses
from support.frameworks import FRAMEWORKS
from tunekit.experiment.command import Command
from tunekit.protocol.attempt import Code

CODE = Path(__file__).with_name("code")
TORCH = ("torch", "torch._dynamo")


@dataclass
class Form:
    code: str | Command
    libraries: tuple[str, ...] = ()
    settings: dict = field(default_factory=dict)
    hang: float = 2
    past_the_end: tuple[int, ...] = ()
    """What code with an endless loop trains before it reports past the end."""


FORMS = {
    "loop": Form("plain.py:loop"),
    "spawned": Form("plain.py:loop", settings={"spawn": True}),
    "generator": Form("plain.py:generator"),
    "tune function": Form("for_tune.py:function", ("ray.tune",), past_the_end=(5,)),
    "tune class": Form("for_tune.py:Class", ("ray.tune",)),
    "with_parameters": Form("for_tune.py:with_parameters", ("ray.tune",), past_the_end=(5,)),
    "program with tunekit": Form(Command(run="python program.py --api")),
    "program that prints": Form(Command(run="python program.py --out {dir} --epochs {epochs}")),
    "lightning": Form("for_lightning.py:train", FRAMEWORKS, hang=4),
    "hugging face": Form("for_huggingface.py:train", FRAMEWORKS, hang=4),
    "managed": Form("managed.py:Managed", TORCH, hang=4),
    "ddp": Form("ranked.py:ddp", TORCH, {"ranks": 2}, hang=4),
    "fsdp": Form("ranked.py:fsdp", TORCH, {"ranks": 2}, hang=4),
}


@pytest.fixture(params=[pytest.param(name, marks=[pytest.mark.slow] * bool(FORMS[name].libraries)) for name in FORMS])
def form(request):
    form = FORMS[request.param]
    if os.environ.get("TUNEKIT_TEST_SPAWN") == "1":
        return replace(form, libraries=(), settings=form.settings | {"spawn": True})  # Spawning preloads nothing.
    return form


@pytest.fixture
def bench(form, bench_with):
    return bench_with(*form.libraries)


def run(bench, form, **how):
    code = Code(CODE, form.code) if isinstance(form.code, str) else Code(CODE, command=form.code)
    return bench.run(code, **form.settings, **how)


def visits(bench, trial):
    return list(map(int, bench.file(trial, "visits").split()))


def test_it_completes_and_a_hang_costs_one_epoch(bench, form):
    straight = run(bench, form)
    assert (straight.status, straight.incidents) == ("completed", [])
    assert visits(bench, straight) == [1, 2, 3, 4, *form.past_the_end]
    assert len(set(losses(straight).values())) == 4

    resumed = run(bench, form, config={"hang_at": 3}, hang=form.hang)

    assert (resumed.status, resumed.attempts) == ("completed", 2)
    assert visits(bench, resumed) == [1, 2, 3, 3, 4, *form.past_the_end]
    assert losses(resumed) == losses(straight)
    assert bench.judged == [1, 2, 3, 4]
    [incident] = resumed.incidents
    assert (incident.cause, incident.epoch) == ("hung", 3)
    assert incident.location.startswith("visits.py:")


def test_it_is_pruned(bench, form):
    trial = run(bench, form, prune_at=2, epochs=50)

    assert (trial.status, trial.epochs, trial.incidents) == ("pruned", 2, [])
    assert len(visits(bench, trial)) < 50
