"""For `tunekit init`, write down a running program's options as its own parser sees them.

Each line of the file is one parser's result: its `source`, and its `options` with their `name`, `value`, the `flags`
that set them, and for a boolean how false is passed.
"""

from __future__ import annotations

import argparse
import dataclasses
import functools
import json
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from .imports import when_imported
from .trackers import after_each_wandb_init

OPTIONS_VARIABLE = "TUNEKIT_LIST_OPTIONS"
OPTIONS = "options.jsonl"


def watch(attempt_folder: str) -> None:
    """Wrap each kind of parser as soon as it is imported."""
    write = functools.partial(_write, os.path.join(attempt_folder, OPTIONS))
    _watch_argparse(write)
    when_imported("click", lambda: _watch_click(write))
    when_imported("tyro", lambda: _watch_tyro(write))
    when_imported("hydra._internal.hydra", lambda: _watch_hydra(write))
    when_imported("wandb", lambda: after_each_wandb_init(lambda run: write("wandb", _leaves(dict(run.config)))))


def _write(path: str, source: str, options: Iterator[dict[str, Any]]) -> None:
    with open(path, "a") as file:
        file.write(json.dumps({"source": source, "options": list(options)}, default=str) + "\n")


def _after(owner: Any, name: str, action: Callable[..., None]) -> None:
    """Replace a function by one that also passes its result, and then its arguments, to the action."""
    real = getattr(owner, name)

    @functools.wraps(real)
    def watched(*arguments: Any, **keywords: Any) -> Any:
        result = real(*arguments, **keywords)
        action(result, *arguments)
        return result

    setattr(owner, name, watched)


def _watch_argparse(write: Callable[..., None]) -> None:
    """Wrap the private method that does the parsing, as the parsers that build on argparse replace the public ones."""

    def options(parser: Any, parsed: Any) -> Iterator[dict[str, Any]]:
        forks = (action for action in parser._actions if isinstance(action, argparse._SubParsersAction))
        subcommands = [name for action in forks for name in action.choices]
        for action in parser._actions:
            if action.option_strings and hasattr(parsed, action.dest):
                option = _flagged(action.option_strings, getattr(parsed, action.dest))
                option.update(false_flags=_false_flags_of(action), is_float=action.type is float)
                choices = list(action.choices) if isinstance(action.choices, (list, tuple, set)) else []
                yield {**option, "choices": choices, "goes_before": subcommands}

    _after(
        argparse.ArgumentParser, "_parse_known_args", lambda out, parser, *_: write("parser", options(parser, out[0]))
    )


def _false_flags_of(action: Any) -> str | None:
    """Return the `false_flags` that can make this option false, or `None` if it is no boolean that a name can set."""
    if any(flag.startswith("--no-") for flag in action.option_strings[1:]):
        return "no"
    if action.nargs == 0:
        return "omit" if action.const is True else None
    if action.type is bool:
        return "empty"
    return "value" if isinstance(action.default, bool) else None


def _watch_click(write: Callable[..., None]) -> None:
    def options(command: Any, context: Any) -> Iterator[dict[str, Any]]:
        for parameter in command.params:
            if parameter.opts[0].startswith("-") and parameter.name in context.params:
                false_flags = None
                if getattr(parameter, "is_bool_flag", False):
                    false_flags = "no" if parameter.secondary_opts else "omit"
                option = _flagged(parameter.opts, context.params[parameter.name])
                yield {**option, "false_flags": false_flags, "goes_before": list(getattr(command, "commands", ()))}

    click = sys.modules["click"]
    _after(click.Command, "parse_args", lambda _, command, context, *__: write("parser", options(command, context)))


def _watch_tyro(write: Callable[..., None]) -> None:
    """Read tyro's result if that is a dataclass. Each field is an option, with hyphens for its underscores."""

    def options(result: Any) -> Iterator[dict[str, Any]]:
        for leaf in _leaves(result):
            flags = [f"--{leaf['name'].replace('_', '-')}", f"--{leaf['name']}"]
            yield {**_flagged(flags, leaf["value"]), "false_flags": "no" if isinstance(leaf["value"], bool) else None}

    _after(sys.modules["tyro"], "cli", lambda result, *_: write("parser", options(result)))


def _watch_hydra(write: Callable[..., None]) -> None:
    """Read the composed config, without Hydra's own part, and with its interpolations left as text."""

    def options(config: Any) -> Iterator[dict[str, Any]]:
        values = sys.modules["omegaconf"].OmegaConf.to_container(config, resolve=False)
        return _leaves({name: value for name, value in values.items() if name != "hydra"})

    hydra = sys.modules["hydra._internal.hydra"].Hydra
    _after(hydra, "compose_config", lambda config, *_: write("hydra", options(config)))


def _flagged(flags: list[str], value: Any) -> dict[str, Any]:
    """Return an option under the name of its first long flag, which is how tunekit would pass it."""
    flag = next((flag for flag in flags if flag.startswith("--")), flags[0])
    return {"name": flag.lstrip("-"), "value": value, "flags": [flag, *(each for each in flags if each != flag)]}


def _leaves(values: Any, prefix: str = "") -> Iterator[dict[str, Any]]:
    """Yield each value in nested mappings or dataclasses, under its dotted name."""
    if dataclasses.is_dataclass(values):
        values = {field.name: getattr(values, field.name, None) for field in dataclasses.fields(values)}
    if isinstance(values, Mapping):
        for name, value in values.items():
            yield from _leaves(value, f"{prefix}{name}.")
    elif prefix:
        yield {"name": prefix[:-1], "value": values}
