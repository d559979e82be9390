"""Make sure that a Python program takes the values that it is given. If it does not, every trial trains one config.

`standalone/taken_values.py` watches from inside the program. This is the supervisor's side of that.
"""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tunekit.basics.values import flatten
from tunekit.experiment.command import Command, placeholders_in
from tunekit.protocol.attempt import AttemptFolder, Misused
from tunekit.standalone.taken_values import UNTAKEN, VALUES_VARIABLE

_PYTHON = re.compile(r"python[\d.]*")
_MOST_NAMED = 4


def variables_for_the_watch(command: Command, config: Mapping[str, Any], config_file: Path | None) -> dict[str, str]:
    """Return the variable that tells a Python program's hook what to watch for. Any other program is trusted.

    So is a value that a placeholder passes on, as the user has then chosen where it goes.
    """
    if not _PYTHON.fullmatch(Path(command.run[0]).name):
        return {}
    options = command.options_for(config)
    reads_a_file = bool(config_file and (command.config or "config" in placeholders_in(command.texts)))
    is_for_wandb = command.used_style == "wandb"
    names = list(options)
    if is_for_wandb or (reads_a_file and not options):
        names = names or [name for name in flatten(config) if name not in command.placed]
    if not names:
        return {}
    file_name = config_file.name if config_file and reads_a_file else None
    return {
        VALUES_VARIABLE: json.dumps({"names": names, "options": options, "config": file_name, "wandb": is_for_wandb})
    }


def values_not_taken(command: Command, folder: AttemptFolder) -> Misused | None:
    """Return the fault if a program that has given a score has still not taken some of its values."""
    try:
        names = json.loads((folder.path / UNTAKEN).read_text())
    except FileNotFoundError:
        return None  # It is not watched.
    if not names:
        return None
    shown = ", ".join(f"`{name}`" for name in names[:_MOST_NAMED]) + (" and others" if names[_MOST_NAMED:] else "")
    return Misused("bad_report", f"the program has never looked at {shown}", _fix_for(command), stops_the_search=True)


def _fix_for(command: Command) -> str:
    if command.used_style == "wandb":
        return "Let it read `wandb.config` after `wandb.init`, or parse its arguments."
    if command.used_style == "none":
        return "Let it read its config file, or set `config` in `command` to the file that it does read."
    return (
        "Name each value as the program's own option is named. If it reads `wandb.config`, set `style: wandb` in "
        "`command`; if it reads a file, name that as `config`. `tunekit init -- COMMAND` finds this out."
    )
