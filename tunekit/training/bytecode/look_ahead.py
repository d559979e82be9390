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

_CALLBACKS = {"LightningCallback", "HuggingFaceCallback", "KerasCallback"}
_MOST_FUNCTIONS = 500

_Function = tuple[CodeType, Mapping[str, Any]]
"""A function's code, and the variables that it sees."""


def users_frames(frame: FrameType | None) -> Iterator[FrameType]:
    """Yield the frames of the user's code from this one outwards, up to where tunekit called the training code."""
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
    """Return these functions, and those of the user's that they name, however indirectly.

    The loop or the call that is looked for may lie in a helper. The search is bounded, so that it stays quick.
    """
    waiting = list(functions)
    seen: set[CodeType] = set()
    while waiting and len(seen) < _MOST_FUNCTIONS:
        code, names = waiting.pop()
        if code in seen:
            continue
        seen.add(code)
        yield code, names
        waiting += [(inner, names) for inner in code.co_consts if isinstance(inner, CodeType)]
        waiting += [(found.__code__, found.__globals__) for found in _functions_named(code, names)]


def _is_users(code: CodeType, names: Mapping[str, Any]) -> bool:
    """Tell whether this code, whose globals are `names`, is neither tunekit's nor a library's."""
    return not str(names.get("__name__")).startswith("tunekit.") and not is_library(code.co_filename)


def _starts_a_loop(code: CodeType, names: Mapping[str, Any]) -> bool:
    """Tell whether this one function names a callback of tunekit's, `trial.epochs` or `trial.steps`."""
    if _CALLBACKS.intersection(code.co_names):
        return True
    return any(_loads_a_trials_loop(owner, load, names) for owner, load in pairwise(dis.get_instructions(code)))


def _loads_a_trials_loop(owner: dis.Instruction, load: dis.Instruction, names: Mapping[str, Any]) -> bool:
    """Tell whether these two instructions are `trial.epochs` or `trial.steps`, and not a setting like `args.epochs`.

    They are if the owner holds a `Trial` or is named like one, or if the attribute is called.
    """
    if load.opname not in ("LOAD_ATTR", "LOAD_METHOD") or load.argval not in ("epochs", "steps"):
        return False
    holds_a_trial = isinstance(owner.argval, str) and type(names.get(owner.argval)).__name__ == "Trial"
    is_named_like_a_trial = "trial" in str(owner.argval).lower()
    is_called = load.opname == "LOAD_METHOD" or "NULL|self" in load.argrepr
    return holds_a_trial or is_named_like_a_trial or is_called


def _functions_named(code: CodeType, names: Mapping[str, Any]) -> list[FunctionType]:
    """Return the user's functions that this code names, directly or as an attribute of something else that it names."""
    variables = (*code.co_names, *code.co_varnames, *code.co_freevars)
    values = [names[name] for name in variables if name in names]
    attributes = []
    for value in values:
        attributes += [_namespace_of(value).get(name) for name in code.co_names]
    functions = [each for each in (*values, *attributes) if type(each) is FunctionType]
    return [function for function in functions if _is_users(function.__code__, function.__globals__)]


def _namespace_of(value: Any) -> Mapping[str, Any]:
    """Return where the functions of a module, a class or an object are defined. Reading it runs none of their code."""
    if not issubclass(type(value), ModuleType | type):
        value = type(value)
    namespace: Mapping[str, Any] = vars(value)
    return namespace
