"""Carry out `tunekit init` and `tunekit schema`. Nothing here ever overwrites a file."""

import json
import os
import re
import sys
import warnings
from collections.abc import Sequence
from importlib.resources import files
from itertools import islice
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from tunekit.analysis.wording import harmless, shown_path
from tunekit.basics.errors import InputError, refusal
from tunekit.basics.secrets import MASK, secrets_in
from tunekit.basics.units import format_duration, parse_duration
from tunekit.cli.output import yaml_text
from tunekit.experiment.experiment import located
from tunekit.experiment.reader import read_document
from tunekit.experiment.schema import json_schema
from tunekit.importers.hydra_sweeper import SweeperConversion, is_a_sweeper
from tunekit.importers.wandb_sweep import Conversion
from tunekit.system.processes import describe_exit

_STARTER_FILES = ("exp.yaml", "train.py")
_SCHEMA = "experiment.schema.json"
_HEADER = f"# yaml-language-server: $schema={_SCHEMA}\n"
_LINES_SHOWN = 12
_MOST_FILES_SEARCHED = 500
_SCRIPTS = ("train.py", "src/train.py", "main.py", "run.py")


def initialize(folder: Path, words: list[str] | None, sweep: Path | None, time: str) -> None:
    """Write an experiment for the command's `words` or for the sweep, and with neither a starter project."""
    if words is not None and sweep:
        raise refusal("`--from` is given as well as a command", "give one of them")
    if words == []:
        raise refusal("there is no command after `--`", "write it like: tunekit init -- python train.py")
    if words:
        write_for_a_command(words, folder, parse_duration(time))
    elif sweep:
        convert_sweep(sweep, folder)
    else:
        write_starter(folder)


def write_starter(folder: Path) -> None:
    """Write a small project that runs as it is."""
    texts = {name: files(__package__).joinpath("templates", name).read_text() for name in _STARTER_FILES}
    _write_project(folder, texts)


def convert_sweep(sweep: Path, folder: Path) -> None:
    """Write an experiment for a sweep of W&B's or Hydra's. What to check is printed, and also heads the file."""
    conversion = _read_sweep(sweep, folder)
    # Each remark must be a single line, as it becomes a YAML comment.
    remarks = [" ".join(harmless(remark).split()) for remark in conversion.remarks]
    comments = "".join(f"# {line}\n" for line in remarks)
    _write_project(folder, {"exp.yaml": _HEADER + comments + yaml_text(conversion.experiment, width=120)}, remarks)


def write_for_a_command(words: list[str], folder: Path, seconds: float) -> None:
    """Run the command briefly in a copy of the folder, and write an experiment for it there."""
    from tunekit.importers.command.draft import Draft
    from tunekit.local.observer import observe

    _refuse_to_overwrite([folder / "exp.yaml"])
    if not folder.is_dir():
        raise refusal(f"there is no folder {shown_path(folder)}", "name the one in which the command runs")
    print(f"running it in a private folder, up to its first scores or for {format_duration(seconds)}", flush=True)
    seen, exit_code, output = observe(words, folder.resolve(), seconds)
    for secret in secrets_in(words):
        output = output.replace(secret, MASK)
    last_lines = "".join(f"\n  | {harmless(line[-200:])}" for line in output.strip().splitlines()[-_LINES_SHOWN:])
    if exit_code:
        raise refusal(f"the command {describe_exit(exit_code)}{last_lines}", "make it run by itself, and try again")
    if not seen.series and exit_code is None:
        message = f"the command has shown no metric in {format_duration(seconds)}{last_lines or ', nor any output'}"
        raise refusal(message, "if it is only slow, give it longer with --time, or a smaller training")
    if not seen.series:
        fix = "let it print a line like `epoch 1 val_loss=0.5`, or log to CSV, TensorBoard, W&B or MLflow"
        raise refusal(f"the command has ended without showing a metric{last_lines}", fix)
    draft = Draft(seen, _ask)
    print(f"\n{harmless(draft.text)}")
    remarks = [f"{key}: fill in the gap, which `search` refuses" for key in draft.gaps]
    _write_project(folder, {"exp.yaml": _HEADER + draft.text}, remarks)


def _ask(question: str, answers: Sequence[str]) -> str | None:
    """Put a question to the user at a terminal. Elsewhere nobody can answer, and the file gets a gap."""
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        return None
    likely = f" ({harmless(', '.join(answers[:10]))})" if answers else ""
    try:
        return input(f"{question}{likely} ").strip()
    except EOFError:
        return None


def schema_text() -> str:
    return json.dumps(json_schema(), indent=2) + "\n"


def _read_sweep(sweep: Path, folder: Path) -> Conversion | SweeperConversion:
    """Read and convert a sweep's file. Each problem with it is raised with its line in that file."""
    document = read_document(sweep)
    if document.problems:
        raise InputError(*document.problems)
    try:
        if is_a_sweeper(document.value):
            script = next((name for name in _SCRIPTS if (folder / name).is_file()), _SCRIPTS[0])
            return SweeperConversion(document.value, script)
        conversion = Conversion(_with_yaml_1_1_booleans(document.value, document.text))
    except InputError as error:
        raise InputError(*(located(problem, document.places) for problem in error.problems)) from None
    if _never_mentions_wandb(folder):
        del conversion.experiment["command"]["metrics"]
        conversion.remarks.append("metrics: the code does not mention wandb, so they are read from its output")
    return conversion


def _with_yaml_1_1_booleans(value: Any, text: str) -> Any:
    """Turn a bare `on`, `off`, `yes` or `no` into a boolean, since W&B reads a sweep as YAML 1.1."""
    older = YAML(typ="safe", pure=True)
    older.version = (1, 1)

    def merged(new: Any, old: Any) -> Any:
        if isinstance(new, dict):
            return {key: merged(item, old.get(key, item)) for key, item in new.items()}
        if isinstance(new, list):
            return list(map(merged, new, old))
        return old if isinstance(old, bool) and str(new).lower() in ("on", "off", "yes", "no") else new

    # At a document's marker, ruamel would go back to YAML 1.2.
    with warnings.catch_warnings(action="ignore"):  # ruamel warns of a float like 1e-5, which stays as it was read.
        return merged(value, older.load(re.sub(r"(?m)^---", "", text)))


def _never_mentions_wandb(folder: Path) -> bool:
    """Tell whether the folder has Python code, and none of it can log to W&B, not even through a framework."""
    files = list(islice(folder.rglob("*.py"), _MOST_FILES_SEARCHED))
    has_read_all = 0 < len(files) < _MOST_FILES_SEARCHED
    texts = (file.read_bytes() for file in files if file.is_file())
    return has_read_all and not any(re.search(rb"(?i)wandb|lightning|transformers", text) for text in texts)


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
