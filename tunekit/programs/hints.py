"""Say how to mend a command whose arguments were refused, or whose objective was never found."""

import difflib
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tunekit.basics.secrets import masked_words
from tunekit.experiment.command import Command
from tunekit.programs import grammar
from tunekit.workspace.workdir import Workdir

_HYDRAS = r"Could not override .*|Ambiguous value for argument .*|.*(LexerNoViableAlt|mismatched input|no viable alt).*"
_USAGE_ERROR = re.compile(
    rf"^(?:\S+ ?\S*: error: .*|Error: (?:No such option|Invalid value|Missing|Got unexpected|Option).*"
    rf"|FATAL Flags parsing error.*|.*arguments are not used by the HfArgumentParser.*|ERROR: Could not consume arg.*"
    rf"|(?P<hydra>{_HYDRAS}|extraneous input .*|token recognition error.*|Error parsing override.*))$",
    re.MULTILINE,
)
_LOGS = {"tensorboard": "*tfevents*", "csv": "*.csv", "jsonl": "*.jsonl"}
_NAME_AND_NUMBER = re.compile(rf"(?P<name>[A-Za-z][A-Za-z_/@ -]{{0,40}}?)(?P<gap>[^\w\n+.-]{{1,4}}){grammar.NUMBER}")


def usage_error(
    output: str, command: Command, config: Mapping[str, Any], words: Sequence[str]
) -> tuple[str, str] | None:
    """The parser's own message and the fix, for a program that has exited at once."""
    match = _USAGE_ERROR.search(output)
    if not match or (": error: " in match[0] and not re.search("^usage:", output, re.MULTILINE | re.IGNORECASE)):
        return None
    named = [value for name, value in command.appended(config).items() if name in match[0]]
    style, is_hydra = command.used_style, match["hydra"] or "--hydra-help" in output
    if is_hydra:
        fix = "Check the names; a new key needs a `+` before it." if style == "hydra" else "Set `style: hydra`."
    elif any(isinstance(value, list) for value in named) and style != "--k v":
        fix = "For a list of several words, set `style: --k v`."
    elif any(isinstance(value, bool) for value in named):
        fix = "Set `false_flags`: `value` for --k=false, `python` for --k=False, `no` for --no-k, "
        fix += "`empty` for type=bool, or `omit` for a switch."
    elif not style.startswith("--") and style != "none":
        fix = "The program probably wants `style: --k=v`."
    else:
        fix = "Spell each name in `space` as the program does, or place it in `run` as {config.NAME}."
    return match[0].strip()[:300], f"{fix} The command was: {shlex.join(masked_words(words))}"


def where_to_find(objective: str, lines: Iterable[str], folder: Path) -> str:
    """`lines` are from the output, and `folder` is the trial's `{dir}`."""
    hints, workdir = [], Workdir(folder.parent)
    made = ["{dir}" / file.relative_to(folder) for file in folder.rglob("*")]
    made += [file.relative_to(workdir.path) for file in workdir.made()]
    for kind, pattern in _LOGS.items():
        if log := next((file for file in made if file.match(pattern)), None):
            top = log.parts[0] if log.parts[1:] else "."
            path = top if kind == "tensorboard" else re.sub(r"version_\d+", "version_*", str(log))
            hints.append(f'The program writes a log: try `metrics: {{{kind}: "{path}"}}` in `command`.')
    found = [(_likeness(objective, m["name"]), line, m) for line in lines for m in _NAME_AND_NUMBER.finditer(line)]
    if found:
        best = max(likeness for likeness, *_ in found)
        nearest = [(line, match) for likeness, line, match in found if likeness == best][-2:]
        match = nearest[-1][1]
        lead = re.escape(match["name"].strip()).replace("\\ ", " ") + (r"\W+?" if match["gap"] != " " else " +")
        pattern = rf"{lead}(?P<{grammar.group_for(objective)}>[-+]?[\d.]+(?:e[-+]?\d+)?|nan)"
        shown = ", ".join(f"`{line[:120]}`" for line in dict.fromkeys(line for line, _ in nearest))
        hints.append(f"The nearest lines of its output are {shown}, which `pattern: '{pattern}'` would read.")
    return " ".join(hints) or f"Let the program print `{objective}=0.12`, or name its log in `command`'s `metrics`."


def _likeness(objective: str, name: str) -> float:
    wanted, found = (re.sub(r"[\W_]+", " ", text.lower()) for text in (objective, name))
    return difflib.SequenceMatcher(None, wanted, found).ratio()
