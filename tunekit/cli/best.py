"""`tunekit best`."""

import os
import shlex
import stat
import sys
from pathlib import Path

from tunekit.analysis.wording import is_in_its_folder, print_damage
from tunekit.basics.errors import refusal, suggest
from tunekit.basics.secrets import from_the_environment, has_references, masked, masked_words
from tunekit.basics.values import json_text, plain
from tunekit.experiment.command import Command, filled
from tunekit.experiment.config_file import as_yaml
from tunekit.model.trial_record import TrialRecord
from tunekit.store.view import SearchView

_FORMATS = ("yaml", "json", "command")
_NEW_FOLDER = "TUNEKITS_NEW_FOLDER"


def print_best(path: Path, which: str, format: str) -> None:
    if format not in _FORMATS:
        raise refusal(f"{format!r} is not a format", suggest(format, _FORMATS), ("--format",))
    view = SearchView.read(path)
    print_damage(view.record)
    trial = view.trial(view.number_of(which))
    is_to_a_file = sys.stdout is sys.__stdout__ and stat.S_ISREG(os.fstat(1).st_mode)
    if format == "command":
        print(_command_line(view, trial, is_to_a_file))
        return
    if trial.literal is None:
        print("warning: objects in this config are only known as text", file=sys.stderr)
    if view.record.ancestry(trial)[1:]:
        print("warning: these are the last values of a schedule, which `tunekit retrain` follows", file=sys.stderr)
    config = plain(trial.exact_config, is_strict=False)
    config = from_the_environment(config) if is_to_a_file else masked(config)
    print(json_text(config, indent=2, ensure_ascii=False) if format == "json" else as_yaml(config).rstrip("\n"))


def _command_line(view: SearchView, trial: TrialRecord, shows_secrets: bool) -> str:
    """Not the recorded line, which may resume, and whose `{dir}` would write over the trial's own files."""
    record, folder = view.record, view.folder
    if not is_in_its_folder(record):
        raise refusal("this search's training code is in a notebook or script", "call it with the config")
    again = shlex.join(["tunekit", "retrain", str(folder.path), str(trial.id)])
    if not record.experiment["command"] or record.experiment["ranks"] > 1:
        return again
    reveal = from_the_environment if shows_secrets else lambda value: value
    command = Command(**reveal(record.experiment["command"]))
    config = reveal(plain(trial.exact_config, is_strict=False))
    file = folder.trial(trial.id) / f"config{Path(command.config).suffix if command.config else '.json'}"
    places = {"config": file, "dir": _NEW_FOLDER, "seed": trial.seed, "trial": trial.id, "repeat": trial.origin.repeat}
    places[record.axis.key] = trial.length
    words = command.line(config, places)
    if has_references(trial.config) and (command.config or any("{config}" in text for text in command.texts)):
        return again  # The file only names the secret.
    words[:0] = ["env", *(f"{k}={filled(v, config, places)}" for k, v in command.env.items())] if command.env else []
    if command.config:  # In a trial's working folder, that path leads to the copy with its values.
        words = [
            word.removesuffix(command.config) + str(file) if word.rpartition("=")[2] == command.config else word
            for word in words
        ]
        if not any(str(file) in word for word in words):
            return again
    words = words if shows_secrets else masked_words(words, record.secrets)
    line = " ".join(
        '"$dir"'.join(shlex.quote(part) if part else "" for part in word.split(_NEW_FOLDER)) or "''" for word in words
    )
    root = shlex.quote(str((folder.path / record.experiment["source"]["root"]).resolve()))
    new_folder = 'dir=$(mktemp -d "trial-XXXX") && dir=$PWD/$dir && ' if '"$dir"' in line else ""
    return f"(cd {root} && {new_folder}{line})"
