"""Carry out `tunekit init` and `tunekit schema`. Nothing here ever overwrites a file."""

import json
import os
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

from tunekit.analysis.wording import harmless, shown_path
from tunekit.basics.errors import InputError, refusal
from tunekit.cli.output import yaml_text
from tunekit.experiment.experiment import located
from tunekit.experiment.reader import read_document
from tunekit.experiment.schema import json_schema
from tunekit.importers.wandb_sweep import Conversion

_STARTER_FILES = ("exp.yaml", "train.py")
_SCHEMA = "experiment.schema.json"
_HOW_TO_REPORT = (
    "the program: it must take its values from its arguments, as wandb.config does not get them, and "
    "`print(json.dumps(metrics))` beside `wandb.log(metrics)`, which tunekit does not see"
)


def write_starter(folder: Path) -> None:
    """Write a small project that runs as it is."""
    texts = {name: files(__package__).joinpath("templates", name).read_text() for name in _STARTER_FILES}
    _write_project(folder, texts)


def convert_sweep(sweep: Path, folder: Path) -> None:
    """Write an experiment file for a W&B sweep. What the user should check is printed, and also heads the file."""
    conversion = _read_sweep(sweep)
    # Each remark must be a single line, as it becomes a YAML comment.
    remarks = [" ".join(harmless(remark).split()) for remark in (*conversion.remarks, _HOW_TO_REPORT)]
    comments = "".join(f"# {line}\n" for line in (f"yaml-language-server: $schema={_SCHEMA}", *remarks))
    _write_project(folder, {"exp.yaml": comments + yaml_text(conversion.experiment, width=120)}, remarks)


def schema_text() -> str:
    return json.dumps(json_schema(), indent=2) + "\n"


def _read_sweep(sweep: Path) -> Conversion:
    """Read and convert a sweep's file. Each problem with it is raised with its line in that file."""
    document = read_document(sweep)
    if document.problems:
        raise InputError(*document.problems)
    try:
        return Conversion(document.value)
    except InputError as error:
        raise InputError(*(located(problem, document.places) for problem in error.problems)) from None


def _write_project(folder: Path, texts: dict[str, str], remarks: Sequence[str] = ()) -> None:
    """Write these files, and the schema for editors if it is missing. Then say what to do next."""
    _refuse_to_overwrite([folder / name for name in texts])
    if not os.path.lexists(folder / _SCHEMA):
        texts = texts | {_SCHEMA: schema_text()}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in texts.items():
            with (folder / name).open("x", encoding="utf-8") as file:
                file.write(text)
            print(f"wrote {shown_path(folder / name)}")
    except OSError as error:
        raise refusal(f"cannot write to {shown_path(folder)}: {error.strerror}", "name another folder") from None
    if remarks:
        print("\nTo check:", *remarks, sep="\n  ")
    experiment = shown_path(folder / "exp.yaml")
    print(f"\nNext:\n  tunekit check {experiment}\n  tunekit search {experiment}")


def _refuse_to_overwrite(paths: list[Path]) -> None:
    """Raise if any of the paths exists, even as a broken link, so that a project is never written in part."""
    taken = [shown_path(path) for path in paths if os.path.lexists(path)]
    if taken:
        verb = "exist" if len(taken) > 1 else "exists"
        message = f"{' and '.join(taken)} already {verb}, so nothing was written"
        raise refusal(message, "name a new folder, like `tunekit init first-search`")
