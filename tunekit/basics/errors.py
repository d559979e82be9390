"""The errors that users see."""

import difflib
from collections.abc import Iterable
from dataclasses import dataclass

KeyPath = tuple[str | int, ...]


class TunekitError(Exception):
    """Something that the user can act on. The command prints it without a traceback."""


@dataclass(frozen=True)
class Problem:
    key: KeyPath
    message: str
    fix: str = ""
    place: str = ""
    """Such as `exp.yaml:12` or `--set`."""

    def __str__(self) -> str:
        key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in self.key)
        text = ": ".join(filter(None, [self.place, key.removeprefix("."), self.message]))
        return f"{text}\n  fix: {self.fix}" if self.fix else text


class InputError(TunekitError, ValueError):
    """Bad input, found before any trial started. The command exits with status 2."""

    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of the traceback."""
        return f"{type(self).__name__}: {self}".splitlines()

    def __init__(self, *problems: Problem) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        return "\n".join(map(str, self.problems))


def refusal(message: str, fix: str = "", key: KeyPath = ()) -> InputError:
    return InputError(Problem(key, message, fix))


def nearest(word: str, known: Iterable[str]) -> str | None:
    by_lower = {name.lower(): name for name in known}
    matches = difflib.get_close_matches(word.lower(), by_lower, n=1)
    return by_lower[matches[0]] if matches else None


def suggest(word: str, known: Iterable[str]) -> str:
    """A fix for an unknown name: the nearest known one, or else all of them."""
    names = list(known)
    match = nearest(word, names)
    return f"did you mean `{match}`?" if match else f"use one of: {', '.join(names)}"
