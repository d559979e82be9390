"""Evaluate the rules of `require`, such as `dim % heads == 0`, which say what configs may run.

simpleeval evaluates them, so a rule can compute but cannot run code. Floats that differ only by rounding are equal.
"""

import ast
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any

from tunekit.basics.errors import Problem, suggest

_FUNCTIONS = {"abs": abs, "min": min, "max": max, "len": len, "sum": sum, "round": round, "log": math.log}
_TOO_RARE = 0.002
"""The rules must let more than this share of the configs pass, or the sampler could not find one."""
_ERRORS_OF_AN_UNFIT_VALUE = (TypeError, ValueError, LookupError)


def meets(rules: Sequence[str], config: Mapping[str, Any]) -> bool:
    """Tell whether the config breaks no rule.

    A rule about a hyperparameter that the config lacks is not broken. A rule that does not fit the config's value, as
    one that compares a text with a number, is.
    """
    try:
        return all(_evaluate(rule, config) is not False for rule in rules)
    except _ERRORS_OF_AN_UNFIT_VALUE:
        return False


def rule_problems(rules: Sequence[str], configs: Sequence[Mapping[str, Any]]) -> Iterator[Problem]:
    """Try the rules on a fair sample of the space, and yield a problem if they are faulty or too strict."""
    import simpleeval

    breaking: set[int] = set()  # This gets the index of each config that breaks a rule.
    for number, rule in enumerate(rules):
        try:
            results = [_evaluate(rule, config) for config in configs]
        except (SyntaxError, *_ERRORS_OF_AN_UNFIT_VALUE, simpleeval.InvalidExpression) as error:
            reason, _, _ = str(error).partition(" (")
            yield Problem(("require", number), f"cannot be evaluated: {reason}", "write it like `dim % heads == 0`")
            return
        applies_to_no_config = all(result is None for result in results)
        if applies_to_no_config:
            fix = _fix_for_an_unknown_name(rule, configs)
            yield Problem(("require", number), f"`{rule}` names something that is not in the space", fix)
        breaking.update(index for index, result in enumerate(results) if result is False)
    passing = len(configs) - len(breaking)
    if passing <= _TOO_RARE * len(configs):
        message = f"almost no config meets it: {passing} of {len(configs):,} that were tried"
        yield Problem(("require",), message, "loosen it, or search one value and compute the other in your code")


def _fix_for_an_unknown_name(rule: str, configs: Sequence[Mapping[str, Any]]) -> str:
    """Suggest a key for a name in the rule that no config has. If all names are known, a nested one must be wrong."""
    known = {name for config in configs for name in config}
    used = {node.id for node in ast.walk(_parsed(rule)) if isinstance(node, ast.Name)}
    if unknown := used - known - _FUNCTIONS.keys():
        return suggest(min(unknown), known)
    return "write nested names like model.size"


def _evaluate(rule: str, config: Mapping[str, Any]) -> bool | None:
    """Tell whether the rule holds.

    Return `None` if it names what the config lacks, as a `when` may leave values out.
    """
    import simpleeval

    evaluator = simpleeval.EvalWithCompoundTypes(functions=dict(_FUNCTIONS), names=_nested(config))
    evaluator.operators = evaluator.operators | _OPERATORS_THAT_IGNORE_ROUNDING
    # The config's tuples have become lists in the journal, so the rule's tuples must be lists too.
    evaluator.nodes[ast.Tuple] = evaluator.nodes[ast.List]
    try:
        return bool(evaluator.eval(rule, previously_parsed=_parsed(rule)))
    except (simpleeval.NameNotDefined, simpleeval.AttributeDoesNotExist):
        return None
    except ArithmeticError:
        return False


def _nested(config: Mapping[str, Any]) -> dict[str, Any]:
    """Turn each key like `model.size` into nested dicts, since a rule reads that name as an attribute of `model`."""
    nested: dict[str, Any] = {}
    for key, value in config.items():
        head, _, rest = key.partition(".")
        if rest:
            nested[head] = _nested({**nested.get(head, {}), rest: value})
        else:
            nested[head] = value
    return nested


@cache
def _parsed(rule: str) -> ast.expr:
    return ast.parse(rule.strip(), mode="eval").body


def _are_equal(one: Any, other: Any) -> bool:
    """Tell whether two values are equal, or are floats that differ only by rounding, like `0.1 + 0.2` and `0.3`."""
    if one == other:
        return True
    are_numbers = isinstance(one, int | float) and isinstance(other, int | float)
    if not are_numbers or float not in (type(one), type(other)):
        return False
    if one == 0 or other == 0:
        return bool(abs(one - other) <= 1e-15)  # No relative tolerance brings a number close to zero.
    return math.isclose(one, other, rel_tol=1e-9)


def _remainder(one: Any, other: Any) -> Any:
    """Return `one % other`, but 0 if only rounding keeps it from being a multiple, as in `0.3 % 0.1`."""
    nearest_multiple = round(one / other) * other
    if _are_equal(one, nearest_multiple):
        return 0
    return one % other


_OPERATORS_THAT_IGNORE_ROUNDING: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: _are_equal,
    ast.NotEq: lambda one, other: not _are_equal(one, other),
    ast.LtE: lambda one, other: one <= other or _are_equal(one, other),
    ast.GtE: lambda one, other: one >= other or _are_equal(one, other),
    ast.Lt: lambda one, other: one < other and not _are_equal(one, other),
    ast.Gt: lambda one, other: one > other and not _are_equal(one, other),
    ast.Mod: _remainder,
}
