"""How long a trial's working folder takes to build and clear in each way, beside a plain copy of 200 files."""

import argparse
import os
import shutil
import statistics
import tempfile
import time
from pathlib import Path

from tunekit.basics.errors import InputError
from tunekit.experiment.validation import build_experiment
from tunekit.planning import build
from tunekit.supervision.folder.working_folder import WorkingFolder
from tunekit.workspace import way

ROUNDS = 40


def make_project(root):
    """Half code and half other files, in ten folders."""
    for number in range(199):
        file = root / f"part{number % 10}" / f"file{number}{'.py' if number % 4 < 2 else '.txt'}"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("VALUE = 1\n" * 400)
    (root / "train.py").write_text("def train(config): pass")


def add_files(folder, number):
    for index in range(number):
        if index % 1000 == 0:
            (part := folder / str(index // 1000)).mkdir(parents=True)
        os.close(os.open(f"{part}/{index}.jpg", os.O_CREAT))


def milliseconds(work):
    times = []
    for number in range(ROUNDS):
        began = time.perf_counter()
        work(number)
        times.append(time.perf_counter() - began)
    return 1000 * statistics.median(times)


def planned(root, **keys):
    keys |= {"name": "a", "trainable": "train.py:train", "metric": "loss", "mode": "min", "epochs": 1, "trials": 1}
    experiment = build_experiment(keys, root)
    snapshot = Path(tempfile.mkdtemp(dir=root.parent), "code")
    return build.with_snapshot(build.make_plan(experiment), experiment, build.sources_of(experiment), snapshot)


def working_folder(root, **keys):
    """Return the milliseconds for each trial, and those that the search spends once."""
    began = time.perf_counter()
    plan = planned(root, **keys)
    once = 1000 * (time.perf_counter() - began)

    def build_and_clear(number):
        folder = WorkingFolder(plan.code, plan.placement, plan.placement.folder.workdir(number))
        folder.open()
        folder.close(has_ended_well=True)

    plan.placement.folder.path.mkdir(parents=True)
    each = milliseconds(build_and_clear)
    shutil.rmtree(root / "runs")
    return each, once


def seconds_to_refuse(root):
    began = time.perf_counter()
    try:
        planned(root, workdir="copy")
    except InputError:
        return time.perf_counter() - began
    raise SystemExit("The project was not refused; give more --data-files.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-files", type=int, default=1_000_000)
    data_files = parser.parse_args().data_files
    with tempfile.TemporaryDirectory() as name:
        make_project(root := Path(name, "project"))
        copy = milliseconds(lambda _: shutil.rmtree(shutil.copytree(root, Path(name, "copy"))))
        rows = {"A copy": working_folder(root)}
        way.SMALL_FILES = 0  # A project of this size would never get an overlay.
        rows["An overlay"] = working_folder(root)
        add_files(root / "images", data_files)
        rows[f"An overlay, with {data_files:,} more files"] = working_folder(root)
        refusal = seconds_to_refuse(root)
    print("| Working folder | Each trial | Times a plain copy's | Once for a search |\n|---|---|---|---|")
    for title, (each, once) in rows.items():
        print(f"| {title} | {each:.1f} ms | {each / copy:.2f} | {once:.0f} ms |")
    print(f"\nA plain copy takes {copy:.1f} ms. Without an overlay, the large project is refused in {refusal:.1f} s.")


if __name__ == "__main__":
    main()
