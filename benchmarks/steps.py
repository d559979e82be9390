"""What a step costs under supervision, in real trials: a turn of `trial.steps`, and a training loss at each one."""

import argparse
import tempfile
import time
from pathlib import Path

import tunekit


def train(config, trial):
    began = time.perf_counter()
    for _ in range(config["steps"]):
        pass
    bare, began = time.perf_counter() - began, time.perf_counter()
    for step in trial.steps():
        if config["reports"]:
            trial.report(train_loss=1 / step)
        if step == config["steps"]:
            trial.report(microseconds=(time.perf_counter() - began - bare) / step * 1e6)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000)
    steps = parser.parse_args().steps
    print("| Each step | Costs | Journal |\n|---|---|---|")
    for name, reports in ("reports nothing", False), ("reports its training loss", True):
        with tempfile.TemporaryDirectory() as folder:
            settings = {"metric": "microseconds", "mode": "min", "trials": 1, "mlflow": False, "quiet": True}
            result = tunekit.search(
                train, steps=steps, space={"steps": steps, "reports": reports}, output=folder, **settings
            )
            size = Path(folder, "journal.jsonl").stat().st_size
            print(f"| {name} | {result.best.score:.2f} µs | {size / 1000:.0f} KB |", flush=True)


if __name__ == "__main__":
    main()
