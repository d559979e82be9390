"""A restarted trial gets the batches of one that ran straight through, however its code iterates."""

import itertools
import os

import pytest

from support.bench import losses
from tunekit.experiment.settings import Checkpoints

pytestmark = pytest.mark.slow


def train(config, trial):
    import torch
    from torch.utils.data import DataLoader, DistributedSampler

    def make_loader():
        options = {"shuffle": True} | config.get("options", {})
        if config.get("generator"):
            options["generator"] = torch.Generator().manual_seed(1)
        if config.get("sampler"):
            options = {"sampler": DistributedSampler(range(10), trial.ranks, trial.rank)}
        if config.get("stateful"):
            from torchdata.stateful_dataloader import StatefulDataLoader

            return StatefulDataLoader(range(10), 2, **options)
        return DataLoader(range(10), 2, **options)

    def passes():
        for epoch in itertools.count():
            if config.get("sampler"):
                loader.sampler.set_epoch(epoch)
            yield from make_loader() if way == "new loaders" else loader

    torch.manual_seed(trial.rank)
    loader, way, state = make_loader(), config.get("way"), {"seen": []}
    peek = iter(loader) if way == "peek" else iter([0])
    next(peek)
    ways = {"kept": iter, "counted": iter, "cycle": itertools.cycle}
    batches = ways[way](loader) if way in ways else passes()
    for step in trial.steps(state=state, loader=loader if config.get("given") else None):
        if step == config.get("crash_after", -1) + 1 and trial.attempt == 1:
            os._exit(1)
        if way == "counted" and step % 5 == 1:
            batches = iter(loader)
        if (batch := next(batches, None)) is None and way == "kept":
            batch = next(batches := iter(loader))
        state["seen"].append([batch.tolist(), torch.rand(()).item()])
        if step % 2 == 0:
            validation = iter(DataLoader(range(7)))  # Left in mid-pass, and not to be taken up.
            trial.report(loss=next(validation).item() - step)
    (trial.dir / str(trial.rank)).write_text(str(state["seen"]))


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"given": True, "generator": True},
        {"sampler": True},
        {"way": "kept"},
        {"way": "counted", "generator": True},
        {"way": "peek"},
        {"way": "new loaders"},
        {"options": {"num_workers": 1}},
        {"options": {"num_workers": 1, "persistent_workers": True}},
        {"stateful": True},
        {"stateful": True, "given": True, "way": "kept"},
    ],
    ids=str,
)
def test_a_restart_skips_what_was_used_in_mid_pass_and_at_its_end(torch_bench, config):
    how = {"steps": 16, "checkpoints": Checkpoints(every=1)}
    straight = torch_bench.run(train, config=config, **how)

    for step in (7, 10):
        resumed = torch_bench.run(train, config=config | {"crash_after": step}, **how)

        assert (resumed.status, resumed.warnings, losses(resumed)) == ("completed", [], losses(straight))
        assert f"restarting from step {step}," in resumed.incidents[0].outcome
        assert torch_bench.file(resumed, "0") == torch_bench.file(straight, "0")


def test_each_rank_goes_to_its_own_place(torch_bench):
    how = {"steps": 12, "checkpoints": Checkpoints(every=1), "ranks": 2}

    trials = [torch_bench.run(train, config=config, **how) for config in ({}, {"crash_after": 7})]

    straight, resumed = ([torch_bench.file(trial, rank) for rank in "01"] for trial in trials)
    assert (trials[1].attempts, resumed) == (2, straight)
    assert straight[0] != straight[1]


@pytest.mark.parametrize("step", [3, 7])
def test_a_cycle_which_hides_its_place_starts_over_and_keeps_its_best_state(torch_bench, step):
    how = {"steps": 12, "checkpoints": Checkpoints(every=1)}
    straight = torch_bench.run(train, config={"way": "cycle"}, **how)

    resumed = torch_bench.run(train, config={"way": "cycle", "crash_after": step}, **how)

    assert "starting over" in resumed.incidents[0].outcome
    assert (torch_bench.file(resumed, "0"), resumed.best_checkpoint.position) == (torch_bench.file(straight, "0"), 12)


def test_a_loader_can_have_a_pass_from_before_the_loop_beside_one_from_inside_it(torch_bench):
    def reads_twice(config, trial):
        from torch.utils.data import DataLoader

        loader, state = DataLoader(range(100)), {"sum": 0}
        outer = iter(loader)
        for step in trial.steps(state=state):
            inner = iter(loader)
            state["sum"] += next(outer).item() + next(inner).item()
            trial.report(loss=-step)

    trial = torch_bench.run(reads_twice, steps=4, checkpoints=Checkpoints(every=1))

    assert (trial.status, trial.incidents) == ("completed", [])
