"""Training code that a test can hold at a known epoch, and checks for the searches that run it."""

from collections import Counter

from tunekit.system.clock import wait_until

EPOCHS = 6
GATE_EPOCH = 4

# While the file `gate` exists, trials wait in their fourth epoch, in the way that the file names.
CODE = """
    import ctypes, os, time
    from pathlib import Path

    def wait_at_gate(trial):
        way = Path("PROJECT/gate").read_text()
        Path(f"PROJECT/waiting-{trial.id}").touch()
        if way == "deaf" and trial.id == 0:
            ctypes.PyDLL(None).system(b"sleep 600")  # PyDLL keeps the GIL.
        while os.path.exists("PROJECT/gate"):
            trial.heartbeat()
            time.sleep(0.02)

    def train(config, trial):
        state = {"total": 0}
        for epoch in trial.epochs(state=state):
            with open("PROJECT/epochs.txt", "a") as ran:
                ran.write(f"{trial.id} {epoch}\\n")
            if epoch == 4 and os.path.exists("PROJECT/gate"):
                wait_at_gate(trial)
            state["total"] += epoch
            trial.report(loss=config["x"] + 1 / epoch, total=state["total"])
"""


def write_gated(project, code=CODE, **settings):
    defaults = {"epochs": EPOCHS, "scheduler": "none", "mlflow": False, "concurrency": 2, "resources": {"cpu": 0.5}}
    return project.write(code, **defaults | settings)


def start_to_gate(project, *arguments, way="", trials=2, **options):
    """Returns the command, once that many trials wait at the gate with their earlier epochs saved."""
    for mark in project.root.glob("waiting-*"):
        mark.unlink()
    (project.root / "gate").write_text(way)
    command = project.start(*arguments, **options)
    wait_at_gate(project, command, trials)
    return command


def wait_at_gate(project, command, trials=2):
    def waiting():
        return [int(mark.name.partition("-")[2]) for mark in project.root.glob("waiting-*")]

    wait_until(lambda: len(waiting()) >= trials or command.poll() is not None, 120)
    assert len(waiting()) == trials, project.output()
    # A trial trains on while its checkpoint is synced, so it can be at the gate before that is recorded.
    project.wait_for(lambda record: all(is_recorded_up_to_the_gate(record, number) for number in waiting()))


def is_recorded_up_to_the_gate(record, number):
    trial, epoch = record.trials[number], GATE_EPOCH - 1
    is_saved = any(saved.position == epoch for saved in trial.restart_points)
    return trial.epochs == epoch and (is_saved or not record.experiment["checkpoints"])


def open_gate(project):
    (project.root / "gate").unlink()


def epochs_run_again(project):
    runs = Counter(tuple(map(int, line.split())) for line in (project.root / "epochs.txt").read_text().splitlines())
    return {epoch for (_, epoch), times in runs.items() if times > 1}


def assert_whole(project, trials=3):
    """Every trial has each epoch once, from the state of the epoch before. Returns the status."""
    status = project.status()
    assert status["state"] == "finished"
    assert [trial["status"] for trial in status["trials"]] == ["completed"] * trials
    for trial in status["trials"]:
        totals = [(entry["epoch"], entry["metrics"]["total"]) for entry in trial["history"]]
        assert totals == [(n, n * (n + 1) // 2) for n in range(1, EPOCHS + 1)]
    return status
