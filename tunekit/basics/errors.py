"""These are the errors that users see. Bad input is told as problems, each with its place and a fix."""

import difflib
from collections.abc import Iterable
from dataclasses import dataclass

KeyPath = tuple[str | int, ...]
"""The keys and list indices that lead to a value, such as `("space", "layers", 0)`."""


class TunekitError(Exception):
    """The user can act on this error, so the command prints it without a traceback."""

    def _render_traceback_(self) -> list[str]:
        """Return the lines that IPython shows in place of a traceback, which would only bury the message."""
        return f"{type(self).__name__}: {self}".splitlines()


@dataclass(frozen=True)
class Problem:
    key: KeyPath
    message: str
    fix: str = ""
    place: str = ""
    """Where the user wrote the value, such as `exp.yaml:12` or `--set`."""

    def __str__(self) -> str:
        parts = [self.place, _format_key(self.key), self.message]
        text = ": ".join(part for part in parts if part)
        if self.fix:
            text += f"\n  fix: {self.fix}"
        return text


class InputError(TunekitError, ValueError):
    """The input is bad, and no trial has started. The command exits with status 2."""

    def __init__(self, *problems: Problem) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        return "\n".join(map(str, self.problems))


def refusal(message: str, fix: str = "", key: KeyPath = ()) -> InputError:
    """Return an `InputError` with a single problem, for the caller to raise."""
    return InputError(Problem(key, message, fix))


def nearest(word: str, known: Iterable[str]) -> str | None:
    """Return the known name that the word may be a misspelling of, whatever its case, or `None`."""
    by_lower_case = {name.lower(): name for name in known}
    matches = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    if not matches:
        return None
    return by_lower_case[matches[0]]


def suggest(word: str, known: Iterable[str]) -> str:
    """Return a fix for an unknown name. It offers the nearest known name, or else lists them all."""
    names = list(known)
    if match := nearest(word, names):
        return f"did you mean `{match}`?"
    return f"use one of: {', '.join(names)}"


def _format_key(key: KeyPath) -> str:
    """Return the key as messages show it, such as `space.layers[0]`."""
    parts = (f"[{part}]" if isinstance(part, int) else f".{part}" for part in key)
    return "".join(parts).removeprefix(".")
