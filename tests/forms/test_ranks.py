import os
import signal
import time
from pathlib import Path

import pytest

from support.bench import line_of, losses
from tunekit.experiment.command import Command
from tunekit.protocol.attempt import Code

pytestmark = pytest.mark.slow
CODE = Path(__file__).with_name("code")


def reducing(fault):
    def train(config, trial):
        import torch
        import torch.distributed as dist

        dist.init_process_group("gloo")
        try:
            for epoch in range(1, 100):
                if (epoch, trial.rank) == (2, 1):
                    fault()
                total = torch.tensor(trial.rank + 1)
                dist.all_reduce(total)
                if trial.rank == 0:
                    trial.report(loss=total)
        finally:
            (trial.dir / f"finally {trial.rank}").touch()

    return train


def test_a_stop_ends_ranks_that_never_report(torch_bench):
    trial = torch_bench.run(reducing(lambda: None), ranks=3, prune_at=2)

    assert (trial.status, losses(trial), trial.incidents, trial.warnings) == ("pruned", {1: 6, 2: 6}, [], [])
    assert len(list(torch_bench.folder.files(trial.id).iterdir())) == 3


def test_a_hang_shows_every_rank_and_which_did_not_arrive(torch_bench):
    train = reducing(lambda: time.sleep(600))

    [incident] = torch_bench.run(train, ranks=3, hang=3, retries=0).incidents

    assert "rank 1 did not arrive at the collective in which rank 0, rank 2 waits" in incident.message
    assert incident.location.endswith("(rank 1)")
    assert incident.stack.count(line_of(train, "all_reduce")) == 2


@pytest.mark.parametrize("cause", ["exception", "crashed"])
def test_the_first_rank_to_fail_is_the_cause(torch_bench, cause):
    train = reducing(lambda: 1 / 0 if cause == "exception" else os.kill(os.getpid(), signal.SIGKILL))

    trial = torch_bench.run(train, ranks=2, retries=0)

    [incident] = trial.incidents
    assert (trial.status, trial.cause) == ("failed", cause)
    assert "rank 1" in incident.message + incident.location
    assert ("ZeroDivisionError" if cause == "exception" else "SIGKILL") in incident.message


@pytest.mark.parametrize("name", ["ddp", "fsdp"])
def test_the_checkpoint_loads_into_a_plain_model(torch_bench, name):
    import torch

    trial = torch_bench.run(Code(CODE, f"ranked.py:{name}"), ranks=2)
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1))
    before = model[0].weight.clone()
    torch_bench.result(trial).restore(model=model)

    assert (model[0].weight != before).all()


def test_a_program_can_have_ranks(bench):
    script = "import os; os.environ['RANK'] == '0' and print('loss=' + os.environ['WORLD_SIZE'])"

    trial = bench.run(Code(CODE, command=Command(run=["python", "-c", script])), ranks=2)

    assert (trial.status, losses(trial)) == ("completed", {1: 2})
