"""Read from the training code's bytecode what it is going to do.

A report before a loop is a baseline, and one in code that has no such loop is an epoch. They look the same when they
are made. These answers are guesses: a wrong one delays a verdict or brings a warning, and never loses a value.
"""

import dis
import inspect
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import pairwise, starmap
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from tunekit.system.files import is_library

_CALLBACKS = {"LightningCallback", "HuggingFaceCallback"}
_MOST_FUNCTIONS = 500


def users_frames(frame: FrameType | None) -> Iterator[FrameType]:
    """From this one outwards, up to where tunekit called the training code."""
    while frame and frame.f_globals.get("__name__") != "tunekit.training.forms":
        if _is_users(frame.f_code, frame.f_globals):
            yield frame
        frame = frame.f_back


def has_a_loop(frame: FrameType) -> bool:
    """Whether these frames, or functions that they name, use `trial.epochs`, `trial.steps` or one of our callbacks."""
    waiting = [(each.f_code, {**each.f_globals, **each.f_locals}) for each in users_frames(frame)]
    seen: set[CodeType] = set()
    while waiting and len(seen) < _MOST_FUNCTIONS:
        code, names = waiting.pop()
        if code not in seen:
            seen.add(code)
            if _starts_a_loop(code):
                return True
            waiting += [(inner, names) for inner in code.co_consts if isinstance(inner, CodeType)]
            waiting += [(found.__code__, found.__globals__) for found in _functions_named(code, names)]
    return False


def returns_a_value(function: Any) -> bool:
    while isinstance(function, partial):
        function = function.func
    if not (code := getattr(inspect.unwrap(function), "__code__", None)):
        return False
    if is_library(code.co_filename):  # A wrapper, such as that of `tune.with_parameters`, returns what it is given.
        enclosed = inspect.getclosurevars(inspect.unwrap(function)).nonlocals.values()
        return any(
            returns_a_value(each) for each in enclosed if isinstance(each, FunctionType) and each is not function
        )
    return any(
        (this.opname == "RETURN_VALUE" and not (before.opname == "LOAD_CONST" and before.argval is None))
        for before, this in pairwise(dis.get_instructions(code))
    )


def _is_users(code: CodeType, names: Mapping[str, Any]) -> bool:
    return not str(names.get("__name__")).startswith("tunekit.") and not is_library(code.co_filename)


def _starts_a_loop(code: CodeType) -> bool:
    def is_loop(owner: dis.Instruction, load: dis.Instruction) -> bool:
        is_of_a_trial = (
            "trial" in str(owner.argval).lower() or load.opname == "LOAD_METHOD" or "NULL|self" in load.argrepr
        )
        return load.opname in ("LOAD_ATTR", "LOAD_METHOD") and load.argval in ("epochs", "steps") and is_of_a_trial

    return bool(_CALLBACKS.intersection(code.co_names)) or any(starmap(is_loop, pairwise(dis.get_instructions(code))))


def _functions_named(code: CodeType, names: Mapping[str, Any]) -> Iterator[FunctionType]:
    """Also as attributes of the modules, classes and objects that it names."""
    values = [names[name] for name in (*code.co_names, *code.co_varnames, *code.co_freevars) if name in names]
    owners = [value if issubclass(type(value), ModuleType | type) else type(value) for value in values]
    values += [vars(owner).get(name) for owner in owners for name in code.co_names]
    return (each for each in values if type(each) is FunctionType and _is_users(each.__code__, each.__globals__))
