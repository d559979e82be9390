"""Put the guesses about a command together as a short experiment file, in which each guess has its comment."""

import json
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import PurePath
from typing import Any

from tunekit.basics.secrets import masked
from tunekit.basics.values import GAP
from tunekit.importers.command import metrics, options
from tunekit.importers.command.command_line import CommandLine, can_be_appended, joined
from tunekit.importers.command.observation import Observation, Option, OptionSource, Series
from tunekit.standalone.trackers import TRACKERS

Ask = Callable[[str, Sequence[str]], str | None]
"""It takes a question and some likely answers, and returns the user's answer, or `None` if nobody can be asked."""

_TRAININGS = 15
_MOST_OFFERED = 12
_COMMENT_COLUMN = 44
_DOWNLOADS = re.compile(r"(^|/)\.?(data|datasets?|cache|downloads?|corpus|corpora)[\w-]*/", re.IGNORECASE)
_OUTPUT_OPTION = re.compile(r"(output|out|save|log|logging|results?)_?(dir|path)")
_RESULTS = (".pt", ".pth", ".ckpt", ".safetensors", ".h5", ".keras", ".log")
"""Any other file that the program writes anew may also be its input, and so is not ignored."""


class Draft:
    """Its `text` is the file. `gaps` are the keys that could not be chosen, for which the file has `???`."""

    def __init__(self, seen: Observation, ask: Ask) -> None:
        self.gaps: list[str] = []
        self._seen = seen
        self._ask = ask
        self._source = _source_of_the_values(seen)
        self._line = CommandLine(seen.words, is_for_hydra=self._source == "hydra")
        self._options = options.without_presets(seen.options.get(self._source, [])) if self._source else []
        if self._source == "config":
            self._options = _with_their_flags(self._options, seen.options.get("parser", []), self._line)
        self._ranges = options.ranges_that_matter(self._options)
        self._series = self._choose_the_series()
        keys = [*self._objective(), *self._length(), _line("trainings", _TRAININGS, "the budget; raise it to extend")]
        space = self._space()
        self.text = "\n".join([*self._command(), *keys, *self._resources(), *self._files(), "", *space]) + "\n"

    # The objective and the length

    def _choose_the_series(self) -> Series | None:
        """Return the objective's series. A training metric is taken only once the program has shown no better one."""
        likeliest = metrics.likeliest_first(self._seen.series)
        if likeliest and (self._seen.has_ended or metrics.is_fit_to_rank_by(likeliest[0])):
            return likeliest[0]
        by_name = {series.name: series for series in reversed([*likeliest, *self._seen.series])}
        return by_name.get(self._ask("Which metric is to be optimized?", list(reversed(by_name))) or "")

    def _objective(self) -> list[str]:
        series = self._series
        if series is None:
            names = ", ".join(list(dict.fromkeys(each.name for each in self._seen.series))[:8]) or "none"
            return [
                self._gap("metric", f"no validation score came; it showed {names}"),
                self._gap("mode", "min or max"),
            ]
        reason = "the likeliest score" if metrics.is_fit_to_rank_by(series) else "it shows no validation score"
        lines = [_line("metric", series.name, f"{reason}; it was last {series.rows[-1][series.name]:.4g}")]
        mode = metrics.mode_of(series.name) or self._ask(
            f"Is a lower or a higher {series.name} better?", ["min", "max"]
        )
        lines.append(_line("mode", mode, "going by its name") if mode else self._gap("mode", "min or max"))
        if metrics.is_a_return(series.name) and len(series.rows) > 1:
            lines.append(_line("score", "recent", "returns are noisy, so the last tenth is averaged"))
        return lines

    def _length(self) -> list[str]:
        """Return the line for `epochs` or `steps`, in a unit by which the objective's reports can be placed."""
        rows = self._series.rows if self._series else []
        for key, option in options.length_options(self._options):
            length = int(option.number or 0)
            if self._can_be_placed(rows, key, length):
                self._line.place(option, f"{{{key}}}")
                return [_line(key, length, f"the script's own {option.name}")]
        if self._seen.has_ended and rows:
            self._forget_the_counts()
            reason = "it scores only once, so no trial can be pruned" if len(rows) == 1 else "it gave so many scores"
            return [_line("epochs", len(rows), reason)]
        answer = self._ask("For how many epochs does it train?", []) or ""
        if answer.isdigit():
            return [_line("epochs", int(answer), "")]
        return [self._gap("epochs", "how many scores a whole training gives; or write `steps`")]

    def _can_be_placed(self, rows: list[dict[str, float]], key: str, length: int) -> bool:
        """Tell whether these reports fit a training of this length: by their own count, or as one for each epoch."""
        if self._seen.has_ended and len(rows) == 1 and length > 1:
            return False
        if key == "steps":
            return all("step" in row and row["step"] <= 1.25 * length for row in rows)
        if rows and all("epoch" in row for row in rows):
            return True
        return not self._seen.has_ended or len(rows) == length

    def _forget_the_counts(self) -> None:
        """Take the count out of the pattern, so that the scores are simply counted."""
        series = self._series
        if series and series.source == "output":
            pattern = re.sub(r"\?P<(epoch|step)>", "?:", series.place)
            self._series = Series(series.name, series.source, pattern, series.rows)

    # The command

    def _command(self) -> list[str]:
        """Return the section. This comes after the other guesses, as those put placeholders into the command line."""
        if seed := options.seed_option(self._options):
            self._line.place(seed, "{seed}")
        for option in self._options:
            is_absolute = isinstance(option.value, str) and option.value.startswith("/")
            if is_absolute and _OUTPUT_OPTION.fullmatch(option.key):
                self._line.place(option, "{dir}")  # Trials that run side by side would overwrite each other there.
        if self._source == "wandb":
            self._line.words.append("${args_none}")  # A parser of its own would refuse them as arguments.
        shown = masked(self._line.words)
        if shown == self._line.words:
            run = _line("  run", joined(shown), "")
        else:
            run = "  " + self._gap("run", f"{joined(shown)}; a secret is best read from the environment")
        return ["command:", run, *self._style(), *self._reading()]

    def _style(self) -> list[str]:
        match self._source:
            case "hydra":
                return [_line("  style", "hydra", "the values become Hydra's overrides")]
            case "wandb":
                return [_line("  style", "wandb", "the values go into wandb.config")]
            case "config":
                return [_line("  config", self._seen.config_file, "each trial's copy gets its values")]
        ways = Counter(option.false_flags for option in self._options if option.false_flags)
        lines = [_line("  style", "--k=v", "the values are appended as --name=value")]
        return lines + [_line("  false_flags", way, "how its booleans take a false") for way, _ in ways.most_common(1)]

    def _reading(self) -> list[str]:
        """Return the line that says where the objective is read."""
        series = self._series
        if series is None:
            return []
        if series.source == "output":
            return [
                "  # It writes no log that has the metric, so this reads its output.",
                _line("  pattern", series.place, ""),
            ]
        if series.source in TRACKERS:
            return [_line("  metrics", series.source, "what it logs there")]
        return [_line("  metrics", {series.source: _for_any_run(series)}, "its own log")]

    # The space and the files

    def _space(self) -> list[str]:
        """Return the ranges, the defaults, and as comments the other options that could be searched."""
        by_name = {option.name: option for option in self._options}
        lines = []
        for name, (form, reason) in self._ranges.items():
            option = by_name[name]
            if self._source == "config" or not can_be_appended(option):
                self._line.place(option, f"{{config.{name}}}")
            else:
                self._line.remove(option)
            lines.append(_line(f"  {_scalar(name)}", form, reason))
        others = [option for option in self._options if option.name not in {*self._ranges, *self._line.placed}]
        offers = [(option, offer) for option in others if (offer := options.range_to_offer(option))]
        for option, form in offers[:_MOST_OFFERED]:
            lines.append(_line(f"  # {_scalar(option.name)}", form, f"for `defaults`: {_scalar(option.number)}"))
        if not self._ranges:
            found = "none of its options is one that usually matters" if self._options else "no option was found"
            return [self._gap("space", f"{found}; give some ranges"), *lines]
        defaults = {name: by_name[name].number for name in self._ranges}
        return ["space:", *lines, _line("defaults", defaults, "the script's own values, to beat")]

    def _resources(self) -> list[str]:
        if not self._seen.idle_gpu:
            return []
        return [_line("resources", {"gpu": "pack"}, f"it uses {self._seen.idle_gpu}, so trials can share one")]

    def _files(self) -> list[str]:
        """Return `shared` for the folders that it downloads into, and `ignore` for an earlier run's results."""
        downloads = {path[: found.end() - 1] for path in self._seen.made if (found := _DOWNLOADS.search(path))}
        earlier = sorted(
            path for path in self._seen.replaced if path.endswith(_RESULTS) and not _DOWNLOADS.search(path)
        )
        lines = []
        if downloads - {"data"}:
            lines.append(_line("shared", sorted({"data", *downloads}), "it downloads there, once for all trials"))
        if earlier:
            lines.append(_line("ignore", [f"/{path}" for path in earlier], "an earlier run's, which it writes anew"))
        return lines

    def _gap(self, key: str, what_to_write: str) -> str:
        self.gaps.append(key)
        return _line(key, GAP, f"FILL IN: {what_to_write}")


def _source_of_the_values(seen: Observation) -> OptionSource | None:
    """Return the first source that has an option that matters, or else the first that has any.

    A config file comes before the parser, which may only override it. `wandb.config` often just records the others.
    """
    sources: list[OptionSource] = ["hydra", "config", "parser", "wandb"]
    found = [source for source in sources if seen.options.get(source)]
    for rules in options.WHAT_USUALLY_MATTERS, options.WHAT_ELSE_MATTERS:
        for source in found:
            if options.ranges_by(rules, options.without_presets(seen.options[source])):
                return source
    return found[0] if found else None


def _with_their_flags(of_the_file: list[Option], of_the_parser: list[Option], line: CommandLine) -> list[Option]:
    """Join each option of a config file with the parser's of the same name, so that a trial's value is set in both.

    It then does not matter which of the two the program prefers.
    """
    twins = {option.key: option for option in of_the_parser}
    keys = Counter(option.key for option in of_the_file)
    joined_options = []
    for option in of_the_file:
        twin = twins.get(option.key) if keys[option.key] == 1 else None
        if twin is None:
            joined_options.append(option)
        else:
            value = twin.value if line.sets(twin) else option.value
            joined_options.append(replace(twin, name=option.name, value=value))
    return joined_options


def _for_any_run(series: Series) -> str:
    """Return a path that finds the log in every trial. A part with a digit may be a time, a version or a value."""
    *folders, name = PurePath(series.place).parts
    if series.source == "tensorboard":
        fixed = folders[: next((at for at, part in enumerate(folders) if re.search(r"\d", part)), len(folders))]
        return str(PurePath(*fixed))
    if re.search(r"\d", name):
        name = re.sub(r"\d.*\d|\d", "*", PurePath(name).stem) + PurePath(name).suffix
    return str(PurePath(*("*" if re.search(r"\d", part) else part for part in folders), name))


def _line(key: str, value: Any, comment: str) -> str:
    line = f"{key}: {_scalar(value, is_inside=False)}"
    return f"{line:<{_COMMENT_COLUMN}}  # {' '.join(comment.split())}" if comment else line


def _scalar(value: Any, is_inside: bool = True) -> str:
    """Return a value as YAML on one line. Text has quotes only if it needs them, which it does sooner in brackets."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_scalar(key)}: {_scalar(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_scalar, value)) + "]"
    if not isinstance(value, str):
        return json.dumps(value)
    plain = r"[A-Za-z_][\w./-]*" if is_inside else r"(--|[A-Za-z_/])[\w./={}+@, -]*(?<! )"
    is_a_keyword = value.lower() in ("true", "false", "null")
    if re.fullmatch(plain, value) and not is_a_keyword:
        return value
    return "'" + value.replace("'", "''") + "'" if value.isprintable() else json.dumps(value)
