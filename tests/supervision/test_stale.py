"""Trials that work, but no longer deliver epochs."""

import itertools
import time

from support.bench import line_of, losses


def test_optimizer_steps_without_reports_are_stale(torch_bench):
    def train(config, trial):
        import torch

        optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters())
        for epoch in trial.epochs(optimizer=optimizer):
            while epoch == 2 and trial.attempt == 1:
                optimizer.step()
                time.sleep(0.01)
            trial.report(loss=epoch)

    trial = torch_bench.run(train, hang=1.5, stale=2.5, checkpoints=None)

    [incident] = trial.incidents
    assert (incident.cause, incident.epoch, trial.status) == ("stale", 2, "completed")
    assert incident.evidence["steps"] > 10
    assert f"{incident.evidence['steps']:.0f} optimizer steps since the last report" in incident.message


def test_forward_calls_count_as_progress_even_when_compiled(torch_bench):
    def train(config, trial):
        import torch

        model = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.ReLU())
        with trial.allow("5m"):
            compiled = torch.compile(model, backend="eager", fullgraph=True)
            compiled(torch.ones(1))
        for epoch in trial.epochs(model=compiled):
            with trial.allow("5m"):  # It may compile again, now that it is watched.
                compiled(torch.ones(1))
            for _ in range(25):
                (compiled if epoch == 1 else model)(torch.ones(1))
                time.sleep(0.1)
            trial.report(loss=epoch)

    trial = torch_bench.run(train, hang=2, epochs=2, checkpoints=None)

    assert (trial.status, trial.incidents) == ("completed", [])
    assert not torch_bench.folder.log(trial.id).exists()


def test_repeats_of_an_epoch_are_stale_and_are_not_recorded(bench):
    def train(config, trial):
        for count in itertools.count(1):
            trial.report(epoch=min(count, 2), loss=count)
            time.sleep(0.02)

    trial = bench.run(train, stale=1.5, retries=0)

    assert (trial.status, trial.cause) == ("failed", "stale")
    assert losses(trial) == {1: 1, 2: 2}
    assert bench.judged == [1, 2]
    assert "repeated reports" in trial.incidents[0].message
    assert line_of(train, "def train").split(":")[0] in trial.incidents[0].location


def test_an_endless_loop_with_good_reports_completes(bench):
    def train(config, trial):
        try:
            while True:
                try:
                    trial.report(loss=1)
                except Exception:  # noqa: BLE001
                    (trial.dir / "caught").touch()
        finally:
            (trial.dir / "finally").write_text("ran")

    trial = bench.run(train)

    assert (trial.status, trial.epochs, trial.incidents) == ("completed", 4, [])
    assert [path.name for path in bench.folder.files(trial.id).iterdir()] == ["finally"]
