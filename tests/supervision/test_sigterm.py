"""SIGTERM for a single process of a trial keeps its meaning."""

import multiprocessing
import os
import signal
import subprocess
import time


def test_training_code_can_terminate_its_children(torch_bench):
    def train(config, trial):
        import torch

        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(100,))
        child.start()
        child.terminate()
        child.join(20)
        with subprocess.Popen(["sleep", "100"]) as program:
            program.terminate()
        next(batches := iter(torch.utils.data.DataLoader(range(9), num_workers=1)))
        batches._workers[0].terminate()
        batches._workers[0].join(20)
        trial.report(loss=child.exitcode, program=program.returncode, worker=batches._workers[0].exitcode)

    assert torch_bench.run(train, epochs=1).history[1].metrics == {"loss": -15, "program": -15, "worker": 0}


def test_a_trial_that_alone_gets_sigterm_dies_of_it(bench):
    def train(config, trial):
        os.kill(os.getpid(), signal.SIGTERM)
        trial.report(loss=1)

    trial = bench.run(train, retries=0)

    assert (trial.cause, trial.incidents[0].message) == ("crashed", "the process was killed by SIGTERM")
