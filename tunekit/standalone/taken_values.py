"""Note which of a trial's values a Python program takes, so that the search can stop if some never arrive.

A value is taken once the program's parser has accepted it, or the program has looked at where it is: at `sys.argv`,
at its config file, or at `wandb.config`. In doubt it counts as taken, so a working program is not refused.
"""

from __future__ import annotations

import argparse
import copyreg
import functools
import json
import linecache
import os
import re
import sys
from collections.abc import Iterable
from types import FrameType, ModuleType
from typing import Any

from .imports import when_imported
from .trackers import after_each_wandb_init

VALUES_VARIABLE = "TUNEKIT_VALUES"
"""It holds JSON: the `names` of the values, the `options` that pass some, a `config` file's name, and `wandb`."""
UNTAKEN = "untaken.json"
"""This file in the attempt's folder lists the names of the values that have not been taken so far."""
_BYSTANDERS = ("argparse", "wandb", "mlflow", "sentry_sdk", "runpy", "warnings", __package__)
"""These packages read the arguments without acting on them. What argparse accepts is noted by itself."""
_PASSERS_ON = ("subprocess", "os", "platform", "ctypes", "uuid")
_STARTS_A_PROGRAM = ("subprocess.Popen", "os.system", "os.exec", "os.posix_spawn")


def watch(attempt_folder: str) -> None:
    """Begin to watch this process, if it is the command's own. The processes that it starts are not watched."""
    given = json.loads(os.environ.pop(VALUES_VARIABLE, "null"))
    if given is None:
        return
    values = _Values(given["names"], os.path.join(attempt_folder, UNTAKEN))
    if given["options"]:
        _watch_argv(values)
        _watch_argparse(values, given["options"])
    if given["config"]:
        _watch_the_file(values, given["config"])
    if given["config"] or given["wandb"]:
        _watch_for_other_programs(values, given["config"])
    if given["wandb"]:
        when_imported("wandb", lambda: after_each_wandb_init(functools.partial(_watch_wandbs_config, values)))


class _Values:
    """The names of the values that are still untaken. The supervisor reads them from a file."""

    def __init__(self, names: list[str], file: str) -> None:
        self.untaken = names
        self._file = file
        self._write()

    def take(self, names: Iterable[str]) -> None:
        taken = set(names)
        if taken.intersection(self.untaken):
            self.untaken = [name for name in self.untaken if name not in taken]
            self._write()
        if not self.untaken:
            sys.__class__ = ModuleType  # There is no more need to watch `sys.argv`.

    def take_all_if_it_acts(self, reader: FrameType) -> None:
        """Count every value as taken, unless the code that has looked at them is only a bystander."""
        if self.untaken and _package_of(reader) not in _BYSTANDERS:
            self.take(self.untaken)

    def _write(self) -> None:
        with open(f"{self._file}.new", "w") as file:
            json.dump(self.untaken, file)
        os.replace(f"{self._file}.new", self._file)


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]


def _watch_argv(values: _Values) -> None:
    """Make `sys.argv` a property that tells who reads it. The list stays a plain one, and `sys` can be pickled."""

    class WatchedSys(ModuleType):
        @property
        def argv(self) -> Any:
            reader = sys._getframe(1)
            line = linecache.getline(reader.f_code.co_filename, reader.f_lineno)
            wants_only_the_script = "argv[0]" in line and not re.search(r"argv(?!\[0\])", line)
            if not wants_only_the_script:
                values.take_all_if_it_acts(reader)
            return vars(sys)["argv"]

        @argv.setter
        def argv(self, words: Any) -> None:
            vars(sys)["argv"] = words

    copyreg.pickle(WatchedSys, lambda _: (__import__, ("sys",)))  # type: ignore[arg-type,return-value]
    sys.__class__ = WatchedSys


def _watch_argparse(values: _Values, options: dict[str, list[str]]) -> None:
    """Take the values whose options a parser accepts. `parse_known_args` may leave others over without a word."""
    real = argparse.ArgumentParser.parse_known_args

    def named_in(words: Iterable[Any]) -> set[str]:
        heads = {str(word).partition("=")[0] for word in words}
        return {name for name, own in options.items() if heads.intersection(own)}

    @functools.wraps(real)
    def parse_known_args(parser: Any, args: Any = None, namespace: Any = None) -> Any:
        words = vars(sys)["argv"][1:] if args is None else list(args)
        parsed, leftovers = real(parser, words, namespace)
        values.take(named_in(words) - named_in(leftovers))
        if leftovers and not _drops_the_leftovers(sys._getframe(1)):
            values.take_all_if_it_acts(sys._getframe(1))
        return parsed, leftovers

    argparse.ArgumentParser.parse_known_args = parse_known_args  # type: ignore[assignment,method-assign]


def _drops_the_leftovers(caller: FrameType) -> bool:
    """Tell whether the line that calls `parse_known_args` gives its second result no name, or an unused one."""
    line = linecache.getline(caller.f_code.co_filename, caller.f_lineno)
    assignment = re.match(r"\s*[\w.]+\s*,\s*(\w+)\s*=[^=]*parse_known_args", line)
    if assignment is None:
        return line.count("parse_known_args") == line.count("parse_known_args()[0]") > 0
    source = "".join(linecache.getlines(caller.f_code.co_filename))
    return assignment[1] == "_" or len(re.findall(rf"\b{assignment[1]}\b", source)) == 1


def _watch_the_file(values: _Values, name: str) -> None:
    """Take all values when a file of this name is opened."""

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and values.untaken and os.path.basename(str(arguments[0])) == name:
            values.take_all_if_it_acts(sys._getframe(1))

    sys.addaudithook(audit)


def _watch_for_other_programs(values: _Values, config_name: str | None) -> None:
    """Take all values when another program is started, which might read them in its turn.

    Installed libraries start helpers of their own, such as git. Those count only if they are given the config file.
    """

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "import" and arguments[0].startswith("multiprocessing.popen_"):
            values.take(values.untaken)  # `multiprocessing` imports this to start its first process.
        if event not in _STARTS_A_PROGRAM or not values.untaken:
            return
        starter = sys._getframe(1)
        while starter.f_back and _package_of(starter) in _PASSERS_ON:
            starter = starter.f_back
        is_a_library = "-packages" in starter.f_code.co_filename
        if not is_a_library or (config_name and config_name in str(arguments)):
            values.take_all_if_it_acts(starter)

    sys.addaudithook(audit)


def _watch_wandbs_config(values: _Values, run: Any) -> None:
    """Take all values at the program's first reading of the run's config."""
    kind = type(run.config)

    def watched(method: str) -> None:
        real = getattr(kind, method)

        def read(config: Any, key: Any) -> Any:
            if key not in ("update", "setdefaults", "__class__"):
                values.take_all_if_it_acts(sys._getframe(1))
            return real(config, key)

        setattr(kind, method, read)

    if values.untaken:
        watched("__getitem__")
        watched("__getattribute__")
