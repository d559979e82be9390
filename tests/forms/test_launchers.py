"""Programs under the real `torchrun` and `accelerate launch`."""

import sys
from pathlib import Path

import pytest

from tunekit.experiment.command import Command
from tunekit.protocol.attempt import Code

pytestmark = pytest.mark.slow

TORCHRUN, ACCELERATE = "torchrun --nproc-per-node 2", "accelerate launch --num_processes 1"
ON_LOOPBACK = 'import os, sys\nos.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"\n'
ONE_RANK_FAILS = """import torch.distributed as dist
if "RANK" in os.environ:
    dist.init_process_group("gloo")
    if dist.get_rank() == 0:
        dist.barrier()
raise MemoryError("CUDA out of memory")
"""


def launch(bench, tmp_path, launcher, script):
    (tmp_path / "train.py").write_text(ON_LOOPBACK + script)
    program, *words = launcher.split()
    command = Command(run=[str(Path(sys.executable).with_name(program)), *words, "train.py"])
    return bench.run(Code(tmp_path, command=command), epochs=1, retries=0)


@pytest.mark.parametrize("launcher", [TORCHRUN, ACCELERATE])
def test_the_cause_and_the_line_are_the_users(bench, tmp_path, launcher):
    trial = launch(bench, tmp_path, launcher, ONE_RANK_FAILS)

    assert (trial.cause, trial.incidents[0].location) == ("oom", "train.py:8 in <module>")


@pytest.mark.parametrize("launcher", [TORCHRUN, ACCELERATE])
def test_a_rank_that_is_killed_has_crashed(bench, tmp_path, launcher):
    trial = launch(bench, tmp_path, launcher, "os.kill(os.getpid(), 11)")

    assert trial.cause == "crashed"
    assert "SIGSEGV" in trial.incidents[0].message


def test_accelerate_gets_a_port_of_its_own(bench, tmp_path):
    script = 'print("loss=" + os.environ["MASTER_PORT"])'

    ports = {launch(bench, tmp_path, "accelerate launch --cpu --num_processes 2", script).score for _ in range(2)}

    assert len(ports - {None, 29500}) == 2
