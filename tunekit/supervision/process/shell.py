"""Run a command's shell script as the snapshot has it, under the script's own name."""

import os
import re
from typing import NamedTuple

from tunekit.training import snapshot_hook
from tunekit.training.protocol import Code

_SHELLS = {"sh", "bash", "dash", "zsh", "ksh"}
_LONGEST_SCRIPT = 100_000  # Linux takes 128 KB in one argument.
_OWN_PATH = re.compile(r"(\$\{?)BASH_SOURCE\b(\[0\])?(?!\[)")


class ShellScript(NamedTuple):
    position: int
    """Among the command's words."""
    shell: list[str]
    text: str


def shell_script(words: list[str], code: Code) -> ShellScript | None:
    """That of `bash run.sh` or `./run.sh`."""
    names_shell = os.path.basename(words[0]) in _SHELLS
    for position, word in enumerate(words if names_shell else words[:1]):
        if not code.snapshot or re.fullmatch(r"-\w*c\w*", word):
            break
        copy = snapshot_hook.copy_of(str(code.snapshot), str(code.root / word))
        if (position or not names_shell) and os.path.isfile(copy) and os.path.getsize(copy) < _LONGEST_SCRIPT:
            with open(copy, "rb") as file:
                text = os.fsdecode(file.read())
            shell = words[:position] or (text.partition("\n")[0][2:].split() if text.startswith("#!") else [])
            is_shells = _SHELLS.intersection(map(os.path.basename, shell)) and "\0" not in text
            return ShellScript(position, shell, text) if is_shells else None
    return None


def with_held_script(words: list[str], code: Code) -> list[str]:
    if not (script := shell_script(words, code)):
        return words
    # With `-c`, the next word becomes `$0`, but BASH_SOURCE stays empty.
    return [*script.shell, "-c", _OWN_PATH.sub(r"\g<1>0", script.text), *words[script.position :]]
