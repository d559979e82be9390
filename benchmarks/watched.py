"""What being watched adds to a training step, on a model of 300 small modules.

A real trial and a bare process take turns at timing the same steps. Both share one core, so that they see the same
machine, and each times itself by its process's CPU time, which includes tunekit's threads.
"""

import multiprocessing.connection
import os
import tempfile
import time
from statistics import median

import tunekit

PAIRS, STEPS_PER_TURN = 400, 10


def make_timer():
    import torch

    torch.set_num_threads(1)
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    model = torch.nn.Sequential(*(layer for _ in range(150) for layer in (torch.nn.Linear(8, 8), torch.nn.ReLU())))
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=0.0), torch.ones(4, 8)

    def seconds_per_step():
        began = time.process_time()
        for _ in range(STEPS_PER_TURN):
            optimizer.zero_grad()
            model(batch).sum().backward()
            optimizer.step()
        return (time.process_time() - began) / STEPS_PER_TURN

    return seconds_per_step


def bare(connection):
    timer = make_timer()
    while connection.recv():
        connection.send(timer())


def main():
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=bare, args=(theirs,))
    process.start()
    with tempfile.TemporaryDirectory() as folder:
        address = os.path.join(folder, "socket")
        with multiprocessing.connection.Listener(address) as listener:

            def train(config, trial):
                timer = make_timer()
                with multiprocessing.connection.Client(address) as connection:
                    while connection.recv():
                        connection.send(timer())
                trial.report(loss=0)

            settings = {"metric": "loss", "mode": "min", "epochs": 1, "trials": 1, "mlflow": False}
            search = tunekit.start(train, output=os.path.join(folder, "search"), **settings)
            with listener.accept() as watched:
                pairs = [[side.send(True) or side.recv() for side in (ours, watched)] for _ in range(PAIRS)]
                for side in ours, watched:
                    side.send(False)
            search.wait()
    process.join(10)
    step = median(pair[0] for pair in pairs)
    print(f"a bare step: {step * 1e3:.2f} ms; watched: {median(b / a for a, b in pairs) - 1:+.2%}")


if __name__ == "__main__":
    main()
