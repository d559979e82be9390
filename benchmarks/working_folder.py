"""How long a trial's working folder takes to build and clear, beside a plain copy of a project of 200 files."""

import argparse
import os
import shutil
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from tunekit.planning import build, snapshot
from tunekit.spec.validation import build_experiment
from tunekit.supervision.mirroring import Mirror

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


def mirroring(root, scratch):
    keys = {"name": "a", "trainable": "train.py:train", "metric": "loss", "mode": "min", "epochs": 1, "trials": 1}
    experiment = build_experiment(keys, root)
    scratch.mkdir()
    snapshot.write_snapshot(snapshot.read_sources(experiment), scratch / "code")
    code = replace(build.make_plan(experiment).code, snapshot=scratch / "code")

    def build_and_clear(number):
        (mirror := Mirror(code, scratch / "trials" / str(number))).open()
        mirror.close(is_sound=True)

    return milliseconds(build_and_clear)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-files", type=int, default=1_000_000)
    data_files = parser.parse_args().data_files
    with tempfile.TemporaryDirectory() as name:
        make_project(root := Path(name, "project"))
        copy = milliseconds(lambda _: shutil.rmtree(shutil.copytree(root, Path(name, "copy"))))
        rows = {"A plain copy of 200 files": copy, "The working folder": mirroring(root, Path(name, "small"))}
        add_files(root / "images", data_files)
        rows[f"The same, with {data_files:,} more files of data"] = mirroring(root, Path(name, "large"))
    print("| Build and clear | Median | Times the copy's |\n|---|---|---|")
    for title, taken in rows.items():
        print(f"| {title} | {taken:.1f} ms | {taken / copy:.2f} |")


if __name__ == "__main__":
    main()
