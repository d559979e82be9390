"""Read from the training code's bytecode what it is going to do.

A report before a loop is a baseline, and one in code that has no such loop is an epoch. They look the same when they
are made. These answers are guesses: a wrong one delays a verdict or brings a warning, and never loses a value.
"""

import dis
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise, starmap
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from tunekit.system.files import is_library

_CALLBACKS = {"LightningCallback", "HuggingFaceCallback"}
_MOST_FUNCTIONS = 500

_Function = tuple[CodeType, Mapping[str, Any]]
"""A function's code, and the variables that it sees."""


def users_frames(frame: FrameType | None) -> Iterator[FrameType]:
    """From this one outwards, up to where tunekit called the training code."""
    while frame and frame.f_globals.get("__name__") != "tunekit.entry.forms":
        if _is_users(frame.f_code, frame.f_globals):
            yield frame
        frame = frame.f_back


def has_a_loop(frame: FrameType) -> bool:
    """Tell whether the code uses `trial.epochs`, `trial.steps` or one of tunekit's callbacks."""
    functions = [(each.f_code, {**each.f_globals, **each.f_locals}) for each in users_frames(frame)]
    return any(starmap(_starts_a_loop, _reachable_from(functions)))


def may_call(method: str, code: CodeType, variables: Mapping[str, Any]) -> bool:
    """Tell whether this code, or a function that it names, names such a method."""
    return any(method in each.co_names for each, _ in _reachable_from([(code, variables)]))


def _reachable_from(functions: Sequence[_Function]) -> Iterator[_Function]:
    """Return these functions, and those of the user's that they name, however indirectly."""
    waiting = list(functions)
    seen: set[CodeType] = set()
    while waiting and len(seen) < _MOST_FUNCTIONS:
        code, names = waiting.pop()
        if code not in seen:
            seen.add(code)
            yield code, names
            waiting += [(inner, names) for inner in code.co_consts if isinstance(inner, CodeType)]
            waiting += [(found.__code__, found.__globals__) for found in _functions_named(code, names)]


def _is_users(code: CodeType, names: Mapping[str, Any]) -> bool:
    return not str(names.get("__name__")).startswith("tunekit.") and not is_library(code.co_filename)


def _starts_a_loop(code: CodeType, names: Mapping[str, Any]) -> bool:
    def is_loop(owner: dis.Instruction, load: dis.Instruction) -> bool:
        holds_a_trial = isinstance(owner.argval, str) and type(names.get(owner.argval)).__name__ == "Trial"
        is_called = load.opname == "LOAD_METHOD" or "NULL|self" in load.argrepr
        is_of_a_trial = holds_a_trial or is_called or "trial" in str(owner.argval).lower()
        return load.opname in ("LOAD_ATTR", "LOAD_METHOD") and load.argval in ("epochs", "steps") and is_of_a_trial

    return bool(_CALLBACKS.intersection(code.co_names)) or any(starmap(is_loop, pairwise(dis.get_instructions(code))))


def _functions_named(code: CodeType, names: Mapping[str, Any]) -> Iterator[FunctionType]:
    """Also as attributes of the modules, classes and objects that it names."""
    values = [names[name] for name in (*code.co_names, *code.co_varnames, *code.co_freevars) if name in names]
    owners = [value if issubclass(type(value), ModuleType | type) else type(value) for value in values]
    values += [vars(owner).get(name) for owner in owners for name in code.co_names]
    return (each for each in values if type(each) is FunctionType and _is_users(each.__code__, each.__globals__))
