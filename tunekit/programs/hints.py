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
    """Return the parser's own message and the fix, if the output shows that the program refused its arguments."""
    error = _USAGE_ERROR.search(output)
    if error is None:
        return None
    # Compilers write ": error: " too. From argparse it comes with a line of usage.
    if ": error: " in error[0] and not re.search("^usage:", output, re.MULTILINE | re.IGNORECASE):
        return None
    named_values = [value for name, value in command.appended(config).items() if name in error[0]]
    is_hydra = bool(error["hydra"]) or "--hydra-help" in output
    fix = _fix_for_arguments(command.used_style, is_hydra, named_values)
    return error[0].strip()[:300], f"{fix} The command was: {shlex.join(masked_words(words))}"


def _fix_for_arguments(style: str, is_hydra: bool, named_values: list[Any]) -> str:
    """Return the likeliest fix, from the style in use and the values of the options that the error names."""
    if is_hydra:
        return "Check the names; a new key needs a `+` before it." if style == "hydra" else "Set `style: hydra`."
    if any(isinstance(value, list) for value in named_values) and style != "--k v":
        return "For a list of several words, set `style: --k v`."
    if any(isinstance(value, bool) for value in named_values):
        return (
            "Set `false_flags`: `value` for --k=false, `python` for --k=False, `no` for --no-k, "
            "`empty` for type=bool, or `omit` for a switch."
        )
    if style in ("k=v", "hydra"):
        return "The program probably wants `style: --k=v`."
    return "Spell each name in `space` as the program does, or place it in `run` as {config.NAME}."


def where_to_find(objective: str, lines: Iterable[str], folder: Path) -> str:
    """Suggest where the objective might be read: in a log that the trial wrote, or in these lines of its output.

    `folder` is the trial's `{dir}`.
    """
    hints = _hints_about_logs(folder) + _hints_about_output(objective, lines)
    return " ".join(hints) or f"Let the program print `{objective}=0.12`, or name its log in `command`'s `metrics`."


def _hints_about_logs(folder: Path) -> list[str]:
    """Suggest a `metrics` setting for each kind of log that is among the files that the trial made."""
    workdir = Workdir(folder.parent)
    made = ["{dir}" / file.relative_to(folder) for file in folder.rglob("*")]
    made += [file.relative_to(workdir.path) for file in workdir.made()]
    hints = []
    for kind, pattern in _LOGS.items():
        if log := next((file for file in made if file.match(pattern)), None):
            hints.append(f'The program writes a log: try `metrics: {{{kind}: "{_path_for(kind, log)}"}}` in `command`.')
    return hints


def _path_for(kind: str, log: Path) -> str:
    """Return a path that finds this log in every trial. TensorBoard's is a folder, and Lightning numbers its runs."""
    if kind != "tensorboard":
        return re.sub(r"version_\d+", "version_*", str(log))
    return log.parts[0] if len(log.parts) > 1 else "."


def _hints_about_output(objective: str, lines: Iterable[str]) -> list[str]:
    """Suggest a `pattern` for the name in the output that is most like the objective."""
    matches = [match for line in lines for match in _NAME_AND_NUMBER.finditer(line)]
    if not matches:
        return []
    likeness = {match["name"]: _likeness(objective, match["name"]) for match in matches}
    best = max(likeness.values())
    nearest = [match for match in matches if likeness[match["name"]] == best][-2:]
    name = re.escape(nearest[-1]["name"].strip()).replace("\\ ", " ")
    gap = " +" if nearest[-1]["gap"] == " " else r"\W+?"
    pattern = rf"{name}{gap}(?P<{grammar.group_for(objective)}>[-+]?[\d.]+(?:e[-+]?\d+)?|nan)"
    shown = ", ".join(f"`{line[:120]}`" for line in dict.fromkeys(match.string for match in nearest))
    return [f"The nearest lines of its output are {shown}, which `pattern: '{pattern}'` would read."]


def _likeness(objective: str, name: str) -> float:
    """Return how alike two names are, from 0 to 1, whatever their case and punctuation.

    The hint offers the printed name that is most like the objective, as `Val Loss` is for `val_loss`.
    """
    wanted, found = (re.sub(r"[\W_]+", " ", text.lower()) for text in (objective, name))
    return difflib.SequenceMatcher(None, wanted, found).ratio()
