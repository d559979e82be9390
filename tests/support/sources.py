"""A project on disk, and its code as a search would hold it."""

import textwrap

from tunekit.experiment.validation import build_experiment
from tunekit.planning import build

FORMS = [{"trainable": "train.py:train"}, {"command": "python train.py"}]


def script(*lines):
    """Training code that runs as a function and as a program."""
    body = "".join(f"    {line}\n" for line in lines)
    head = "import os, pathlib, shutil, subprocess, time\ndef train(config):\n"
    return f"{head}{body}if __name__ == '__main__':\n    print('loss =', train(None))\n"


def many_files(folder, number):
    folder.mkdir(parents=True)
    for index in range(number):
        (folder / str(index)).write_text(str(index))


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(textwrap.dedent(text).lstrip("\n"))
        (root / name).chmod(0o755)


def experiment(root, /, **keys):
    written = {"name": "exp", "metric": "loss", "mode": "min", "epochs": 1, "trials": 1}
    return build_experiment(written | ({} if "command" in keys else {"trainable": "train.py:train"}) | keys, root)


def held(root, /, snapshot=None, **keys):
    planned = experiment(root, **keys)
    plan = build.with_snapshot(
        build.make_plan(planned), planned, build.sources_of(planned), snapshot or root.parents[1] / "snapshot"
    )
    return plan.code


def contents(folder):
    """Every file's text by its name. Links count as what they point to."""
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}
