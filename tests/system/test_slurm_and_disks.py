"""Inside a Slurm job, and on the disks that clusters share."""

import errno
import fcntl

import pytest

from tunekit.attempts.launcher import Launcher
from tunekit.basics.errors import InputError
from tunekit.store.checkpoints import open_checkpoint, remove_checkpoint, write_checkpoint
from tunekit.store.folder import SearchFolder


@pytest.mark.slow
def test_lightning_takes_its_ranks_from_the_trial_and_not_from_slurm(bench, monkeypatch):
    for name, value in {"JOB_ID": 1, "JOB_NAME": "job", "NTASKS": 4, "NNODES": 4, "PROCID": 0, "LOCALID": 0}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))

    def train(config, trial):
        import lightning
        import torch

        class Module(lightning.LightningModule):
            def training_step(self, batch, index):
                return self.layer(batch).sum()

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.1)

        assert lightning.pytorch.utilities.rank_zero_only.rank == trial.rank
        module = Module()
        module.layer = torch.nn.Linear(1, 1)
        trainer = lightning.Trainer(devices=2, max_epochs=1, logger=False, enable_checkpointing=False)
        trainer.fit(module, torch.utils.data.DataLoader(torch.arange(4.0).reshape(4, 1)))
        (trial.dir / str(trainer.global_rank)).write_text(f"{trainer.world_size} {module.layer.weight.item()}")
        return 1

    bench.launcher = Launcher(["lightning"], threads=1)
    try:
        trial = bench.run(train, ranks=2, epochs=1)
    finally:
        bench.launcher.close()

    assert trial.incidents == []
    assert bench.file(trial, "0") == bench.file(trial, "1")
    assert bench.file(trial, "0").startswith("2 ")


def test_a_disk_without_flock_holds_checkpoints_but_no_search_folder(tmp_path, monkeypatch):
    def flock(*arguments):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", flock)

    with pytest.raises(InputError, match="has no flock"), SearchFolder(tmp_path / "search").held():
        pass
    folder, _ = write_checkpoint(tmp_path, 1, lambda draft: (draft / "weights").write_text("1"))
    open_checkpoint(folder).release()
    assert remove_checkpoint(folder)


SLOW_DISK = """
import os, time
from pathlib import Path

def slowly(call, is_slow):
    def wrapper(*arguments, **keywords):
        if is_slow(*arguments) and not os.path.exists(mark := f"{os.environ['MARKS']}/{call.__name__}"):
            open(mark, "w").close()
            time.sleep(35)
        return call(*arguments, **keywords)
    return wrapper

os.write = slowly(os.write, lambda descriptor, data: b'"trial":0,"attempt":1,"position":3' in data)
Path.open = slowly(Path.open, lambda path, *rest: path.match("trials/1/output.log"))
os.fsync = slowly(os.fsync, lambda file: "/2/checkpoints/.epoch-0003" in os.readlink(f"/proc/self/fd/{file}"))
"""


@pytest.mark.ray
@pytest.mark.timeout(300)
def test_a_disk_that_stalls_for_longer_than_the_limits_costs_no_work(project, tmp_path_factory, monkeypatch):
    marks = tmp_path_factory.mktemp("marks")
    (marks / "sitecustomize.py").write_text(SLOW_DISK)
    monkeypatch.setenv("PYTHONPATH", str(marks), prepend=":")
    monkeypatch.setenv("MARKS", str(marks))
    code = """
        def train(config, trial):
            done = []
            for epoch in trial.epochs(done=done):
                done.append(epoch)
                print("epoch", epoch)
                trial.report(loss=1 / epoch)
    """
    project.write(code, trials=3, epochs=4, scheduler="none", resources={"cpu": 0.5}).search(timeout=280)

    assert {"write", "open", "fsync"} <= {path.name for path in marks.iterdir()}
    assert [(trial["status"], trial["incidents"]) for trial in project.status()["trials"]] == [("completed", [])] * 3
