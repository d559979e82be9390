"""The expressions of `require`. simpleeval evaluates them, so they can compute but not run code."""

import ast
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any

from tunekit.basics.errors import Problem, suggest

_FUNCTIONS = {"abs": abs, "min": min, "max": max, "len": len, "sum": sum, "round": round, "log": math.log}
_RAREST = 0.002
_UNFIT_VALUE = (TypeError, ValueError, LookupError)


def _same(one: Any, other: Any) -> bool:
    """Floats that differ only by rounding are equal."""
    are_numbers = isinstance(one, int | float) and isinstance(other, int | float)
    return one == other or (are_numbers and float in (type(one), type(other)) and _is_close(one, other))


def _is_close(one: float, other: float) -> bool:
    return math.isclose(one, other, rel_tol=1e-9, abs_tol=0.0 if one and other else 1e-15)


_DESPITE_ROUNDING: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: _same,
    ast.NotEq: lambda one, other: not _same(one, other),
    ast.LtE: lambda one, other: one <= other or _same(one, other),
    ast.GtE: lambda one, other: one >= other or _same(one, other),
    ast.Lt: lambda one, other: one < other and not _same(one, other),
    ast.Gt: lambda one, other: one > other and not _same(one, other),
    ast.Mod: lambda one, other: 0 if _same(one, round(one / other) * other) else one % other,
}


def meets(rules: Sequence[str], config: Mapping[str, Any]) -> bool:
    try:
        return all(_holds(rule, config) is not False for rule in rules)
    except _UNFIT_VALUE:
        return False


def rule_problems(rules: Sequence[str], configs: Sequence[Mapping[str, Any]]) -> Iterator[Problem]:
    """`configs` are a fair sample of the space, or all of it."""
    import simpleeval

    met = [True] * len(configs)
    for index, rule in enumerate(rules):
        try:
            outcomes = [_holds(rule, config) for config in configs]
        except (SyntaxError, *_UNFIT_VALUE, simpleeval.InvalidExpression) as error:
            reason = str(error).partition(" (")[0]
            yield Problem(("require", index), f"cannot be evaluated: {reason}", "write it like `dim % heads == 0`")
            return
        if all(outcome is None for outcome in outcomes):
            known = {name for config in configs for name in config}
            names = {node.id for node in ast.walk(_parsed(rule)) if isinstance(node, ast.Name)} - known - {*_FUNCTIONS}
            fix = suggest(min(names), known) if names else "write nested names like model.size"
            yield Problem(("require", index), f"`{rule}` names something that is not in the space", fix)
        met = [before and outcome is not False for before, outcome in zip(met, outcomes, strict=True)]
    if sum(met) <= _RAREST * len(configs):
        message = f"almost no config meets it: {sum(met)} of {len(configs):,} that were tried"
        yield Problem(("require",), message, "loosen it, or search one value and compute the other in your code")


def _holds(rule: str, config: Mapping[str, Any]) -> bool | None:
    """`None` if it names a hyperparameter that a condition has left out."""
    import simpleeval

    evaluator = simpleeval.EvalWithCompoundTypes(functions=dict(_FUNCTIONS), names=_nested(config))
    evaluator.operators = evaluator.operators | _DESPITE_ROUNDING
    evaluator.nodes[ast.Tuple] = evaluator.nodes[ast.List]  # As the config's own tuples are lists here.
    try:
        return bool(evaluator.eval(rule, previously_parsed=_parsed(rule)))
    except (simpleeval.NameNotDefined, simpleeval.AttributeDoesNotExist):
        return None
    except ArithmeticError:
        return False


def _nested(config: Mapping[str, Any]) -> dict[str, Any]:
    """A key may itself be a dotted name."""
    nested: dict[str, Any] = {}
    for key, value in config.items():
        head, _, rest = key.partition(".")
        nested[head] = _nested({**nested.get(head, {}), rest: value}) if rest else value
    return nested


@cache
def _parsed(rule: str) -> ast.expr:
    return ast.parse(rule.strip(), mode="eval").body
