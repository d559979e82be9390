"""Carry out `tunekit best`, which prints a trial's exact config or a command line that trains it.

Only that goes to standard output, so it can be piped. Secrets are masked, unless the output goes to a file.
"""

import os
import shlex
import stat
import sys
from pathlib import Path
from typing import Any

from tunekit.analysis.wording import is_in_its_folder, print_damage
from tunekit.basics.errors import refusal, suggest
from tunekit.basics.secrets import from_the_environment, has_references, masked, masked_words
from tunekit.basics.values import json_text, plain
from tunekit.experiment.command import Command, filled
from tunekit.experiment.config_file import as_yaml
from tunekit.experiment.wandb_arguments import WANDB_PARAMETERS, WANDB_VARIABLE
from tunekit.model.search_record import SearchRecord
from tunekit.model.trial_record import TrialRecord
from tunekit.store.view import SearchView

_FORMATS = ("yaml", "json", "command")
_NEW_FOLDER = "TUNEKITS_NEW_FOLDER"
"""This stands for `{dir}` until the words are quoted, and then becomes a variable of the shell."""


def print_best(path: Path, which: str, format: str) -> None:
    """Print the config or the command of the trial `which`, which is a number or `best`."""
    if format not in _FORMATS:
        raise refusal(f"{format!r} is not a format", suggest(format, _FORMATS), ("--format",))
    view = SearchView.read(path)
    print_damage(view.record)
    trial = view.trial(view.number_of(which))
    shows_secrets = _is_output_to_a_file()
    if format == "command":
        print(_command_line(view, trial, shows_secrets))
    else:
        _warn_if_the_config_is_not_all(view.record, trial)
        print(_config_text(trial, format, shows_secrets))


def _is_output_to_a_file() -> bool:
    return sys.stdout is sys.__stdout__ and stat.S_ISREG(os.fstat(1).st_mode)


def _warn_if_the_config_is_not_all(record: SearchRecord, trial: TrialRecord) -> None:
    """Warn if the printed config would not be enough to train the same model again."""
    if trial.literal is None:
        print("warning: objects in this config are only known as text", file=sys.stderr)
    if len(record.ancestry(trial)) > 1:
        print("warning: these are the last values of a schedule, which `tunekit retrain` follows", file=sys.stderr)


def _config_text(trial: TrialRecord, format: str, shows_secrets: bool) -> str:
    """Return the config as YAML or JSON. With `shows_secrets` it has their real values, so that code can load it."""
    config = plain(trial.exact_config, is_strict=False)
    config = from_the_environment(config) if shows_secrets else masked(config)
    if format == "json":
        return json_text(config, indent=2, ensure_ascii=False)
    return as_yaml(config).rstrip("\n")


def _command_line(view: SearchView, trial: TrialRecord, shows_secrets: bool) -> str:
    """Return a line for the shell that trains the trial again: the program's own, or else a `tunekit retrain`.

    Only tunekit can call a function or start several ranks, so those trials get a `retrain`.
    """
    record = view.record
    if not is_in_its_folder(record):
        raise refusal("this search's training code is in a notebook or script", "call it with the config")
    words = None
    if record.experiment["command"] and record.experiment["ranks"] <= 1:
        words = _program_words(view, trial, shows_secrets)
    if words is None:
        return shlex.join(["tunekit", "retrain", str(view.folder.path), str(trial.id)])
    if not shows_secrets:
        words = masked_words(words, record.secrets)
    project = (view.folder.path / record.experiment["source"]["root"]).resolve()
    return _shell_line(words, project)


def _program_words(view: SearchView, trial: TrialRecord, shows_secrets: bool) -> list[str] | None:
    """Return the program's words with the trial's values, or `None` if only tunekit can hand it those values.

    The line that the trial really ran will not do. It may resume, and its `{dir}` holds the trial's own files.
    """
    settings = view.record.experiment["command"]
    config = plain(trial.exact_config, is_strict=False)
    if shows_secrets:
        settings, config = from_the_environment(settings), from_the_environment(config)
    command = Command(**settings)
    reads_a_config_file = command.config or any("{config}" in text for text in command.texts)
    if reads_a_config_file and has_references(trial.config):
        return None  # The trial's config file has only the name of the secret's variable.

    suffix = Path(command.config).suffix if command.config else ".json"
    config_file = view.folder.trial(trial.id) / f"config{suffix}"
    placeholders = {
        "config": config_file,
        "dir": _NEW_FOLDER,
        "seed": trial.seed,
        "trial": trial.id,
        "repeat": trial.origin.repeat,
        view.record.axis.key: trial.length,
    }
    parameters = view.folder.trial(trial.id) / WANDB_PARAMETERS
    if command.used_style == "wandb":  # Without this file, `wandb.config` would have the script's own values.
        command = command.model_copy(update={"env": {WANDB_VARIABLE: str(parameters), **command.env}})
    words = [*_env_words(command, config, placeholders), *command.line(config, placeholders)]
    if command.config:
        return _with_the_trials_config_file(words, command.config, str(config_file))
    return words


def _env_words(command: Command, config: dict[str, Any], placeholders: dict[str, Any]) -> list[str]:
    """Return the words that set the command's environment variables, such as `env LR=0.01`."""
    if not command.env:
        return []
    return ["env", *(f"{name}={filled(text, config, placeholders)}" for name, text in command.env.items())]


def _with_the_trials_config_file(words: list[str], original: str, trials_copy: str) -> list[str] | None:
    """Make the words name the trial's copy of the config file, or return `None` if they do not name that file at all.

    Only in a trial's working folder does the original's path lead to the copy with its values.
    """
    changed = []
    for word in words:
        option, equals, value = word.rpartition("=")
        if value == original:
            value = trials_copy
        changed.append(option + equals + value)
    if any(trials_copy in word for word in changed):
        return changed
    return None


def _shell_line(words: list[str], project: Path) -> str:
    """Return a subshell that runs the words in the project's folder, after making a new folder if they need one.

    A subshell leaves the user's own shell in its folder. The new folder takes the place of the trial's `{dir}`.
    """
    line = " ".join(map(_quoted, words))
    steps = [f"cd {shlex.quote(str(project))}"]
    if '"$dir"' in line:
        steps += ['dir=$(mktemp -d "trial-XXXX")', "dir=$PWD/$dir"]
    steps.append(line)
    return f"({' && '.join(steps)})"


def _quoted(word: str) -> str:
    """Quote a word for the shell, leaving `$dir` to be expanded where the new folder belongs."""
    if _NEW_FOLDER not in word:
        return shlex.quote(word)
    parts = [shlex.quote(part) if part else "" for part in word.split(_NEW_FOLDER)]
    return '"$dir"'.join(parts)
