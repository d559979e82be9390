"""What tunekit itself costs as a search grows. Linux only."""

import argparse
import statistics
import time
from contextlib import suppress
from pathlib import Path

import psutil
from stage import TUNEKIT, print_head, print_row, staged

from tunekit.experiment.reader import read_experiment
from tunekit.scheduling.coordinator import Coordinator
from tunekit.store.journal import JournalReader
from tunekit.store.recorder import Recorder
from tunekit.system.clock import wait_until
from tunekit.system.processes import name_of

LIGHT = Path(__file__).resolve().parent / "work" / "light.py"


def experiment(function, **settings):
    space = {"x": {"uniform": [0, 1]}, "y": {"uniform": [0, 1]}}
    return {"trainable": f"{LIGHT}:{function}", "metric": "loss", "mode": "min", "space": space} | settings


def driver_of(command):
    def drivers():
        children = psutil.Process(command.pid).children()
        return [child for child in children if "tunekit.ray_backend.driver" in " ".join(child.cmdline())]

    wait_until(drivers, 60)
    return drivers()[0]


def cpu_seconds(*processes):
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def follow(stage):
    """Run the search. Returns the driver's peak memory, and its CPU seconds from the first report to the last."""
    command = stage.start(*TUNEKIT, "search", "exp.json")
    driver, peak = driver_of(command), 0
    wait_until(lambda: any(trial.epochs for trial in stage.folder.read().trials.values()), 120)
    first = last = cpu_seconds(driver)
    with suppress(psutil.NoSuchProcess):
        while command.poll() is None:
            peak, last = max(peak, driver.memory_info().rss), cpu_seconds(driver)
            time.sleep(0.1)
    stage.wait(command)
    return peak, last - first


def growth():
    columns = ["Reports", "Per trial", "Times that at 200", "Driver", "`status`", "`status --json`", "Replay"]
    print_head("Growth, with MLflow on", "Search", "Trials", *columns, "MLflow's tail")
    searches = {
        "the defaults": {"epochs": 9},
        "TPE, no pruning": {"epochs": 50, "sampler": "tpe", "scheduler": "none", "checkpoints": False},
    }
    for title, settings in searches.items():
        costs = []
        for trials in 200, 2000:
            with staged(experiment("instant", trials=trials, concurrency=2, **settings)) as stage:
                peak, _ = follow(stage)
                exited, events = time.time(), JournalReader(stage.folder.journal).read()
                reports = [event.time for event in events if event.event == "report"]
                costs.append((reports[-1] - reports[0]) / trials)
                views = [median_seconds(stage, "status", "exp.json", *flags) for flags in ([], ["--json"])]
                times = [f"{seconds:.2f} s" for seconds in (*views, replay(stage), exited - events[-1].time)]
                cost = [f"{costs[-1] * 1000:.0f} ms", f"{costs[-1] / costs[0]:.2f}", f"{peak / 1e6:.0f} MB"]
                print_row(title, trials, len(reports), *cost, *times)


def median_seconds(stage, *arguments):
    return statistics.median(stage.seconds(*TUNEKIT, *arguments) for _ in range(3))


def replay(stage):
    """What a resumed driver does before its first trial."""
    settings = read_experiment(stage.path / "exp.json", ["trials=9999"])
    start = time.monotonic()
    recorder = Recorder(stage.folder, keep=3)
    assert Coordinator(settings, recorder).next_trial()
    seconds = time.monotonic() - start
    recorder.close()
    return seconds


def fixed_costs():
    print_head("Fixed costs", "What", "Measured")
    quiet = {"epochs": 1, "trials": 8, "resources": {"cpu": 0.25}, "mlflow": False}
    with staged(experiment("waiting", **quiet)) as stage:
        print_row("`tunekit --help`", f"{median_seconds(stage, '--help'):.2f} s")
        command = stage.start(*TUNEKIT, "search", "exp.json")
        wait_until(lambda: [trial.status for trial in stage.folder.read().trials.values()] == ["running"] * 8, 120)
        time.sleep(2)
        driver, tree = driver_of(command), psutil.Process(command.pid).children(recursive=True)
        watchers = [
            process for process in tree if name_of(process).startswith("ray::") and "IDLE" not in name_of(process)
        ]
        before = cpu_seconds(*watchers), cpu_seconds(driver)
        time.sleep(20)
        print_row(
            "A supervisor, watching", f"{(cpu_seconds(*watchers) - before[0]) / 20 / len(watchers):.2%} of a core"
        )
        print_row("The driver, with 8 quiet trials", f"{(cpu_seconds(driver) - before[1]) / 20:.1%} of a core")
        stage.wait(command)
    with staged(experiment("heavy", epochs=1, trials=1, mlflow=False)) as stage:
        follow(stage)
        trial = stage.folder.read().trials[0]
        [saved] = trial.checkpoints
        print_row(
            f"Bytes written for a {saved.size / 1e6:.0f} MB checkpoint", f"{trial.summary['written'] / 1e6:.0f} MB"
        )


def driver_limits():
    """The driver is one Python process, so it is saturated at one CPU second a second."""
    print_head("What one driver sustains", "Work", "Per second")
    searches = {
        "Reports, each with a checkpoint": ("instant", {"trials": 4, "epochs": 2000, "scheduler": "none"}),
        "The same, where the scheduler judges each": (
            "never_pruned",
            {"trials": 4, "epochs": 500, "scheduler": "median"},
        ),
        "Trials of one epoch": ("instant", {"trials": 300, "epochs": 1}),
    }
    for title, (function, settings) in searches.items():
        with staged(experiment(function, mlflow=False, **settings)) as stage:
            _, seconds = follow(stage)
            print_row(title, round(sum(trial.epochs for trial in stage.folder.read().trials.values()) / seconds))


PARTS = {"fixed": fixed_costs, "driver": driver_limits, "growth": growth}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    for part in parser.parse_args().parts:
        PARTS[part]()
