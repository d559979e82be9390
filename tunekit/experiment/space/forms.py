"""Turn a space as people write it, in the file's forms or with Ray's or Optuna's, into a `Space`."""

import graphlib
import math
import numbers
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tunekit.basics.errors import InputError, KeyPath, Problem, nearest, refusal, suggest
from tunekit.basics.values import label
from tunekit.experiment.document import DEEPEST_NESTING
from tunekit.experiment.space.computed import Computed
from tunekit.experiment.space.domains import (
    Choice,
    Constant,
    Domain,
    FromScipy,
    Normal,
    Param,
    Placeholder,
    Range,
    Space,
    dotted,
    draw_label,
)
from tunekit.experiment.space.foreign_domains import as_form, find_domain, is_list_like, is_sample_from, is_scipys
from tunekit.experiment.space.foreign_spellings import own_spelling
from tunekit.model.events import Draws

MOST_HYPERPARAMETERS = 500

FORMS = {
    **dict.fromkeys(["uniform", "loguniform", "int", "logint", "normal"], ("step", "when", "around")),
    "choice": ("weights", "when", "around"),
    "grid": ("when",),
}
"""Each kind of range, with the options that it takes."""
_OPTIONS = set().union(*FORMS.values())
_RAY_NAMES = {"randint": "int", "lograndint": "logint", "quniform": "uniform", "randn": "normal"}
_LARGEST = 1e15
_MOST_PROBLEMS = 20
_NAMES_OF_LISTS = re.compile(r"(betas|shape|sizes|dims|milestones|mean|std|columns|files|paths|tags|modules|ids)$")


def parse_space(written: Mapping[Any, Any]) -> Space:
    """Raises `InputError` with every problem, keyed from the top of the space."""
    _refuse_scikit_learns_lists(written)
    parser = _Parser()
    template = {key: parser.node(value, (key,)) for key, value in written.items()}
    params = parser.with_conditions()
    if len(params) > MOST_HYPERPARAMETERS:
        raise refusal(f"has over {MOST_HYPERPARAMETERS} hyperparameters", "search fewer at a time")
    if parser.problems:
        raise InputError(*parser.problems)
    return Space(template, params, parser.computed, parser.doubts, parser.guess)


def draw_for(param: Param, value: Any) -> int | float | str | None:
    """The draw that gives this value, if the domain has one."""
    if isinstance(param.domain, Choice):
        if param.domain.admits(draw := draw_label(value, param.name)):
            return draw
        equal = (name for name, item in param.domain.by_label.items() if _is_number(item) and item == value)
        return next(equal, None) if _is_number(value) else None
    return param.domain.snap(value) if _is_number(value) and param.domain.admits(value) else None


def parse_start(space: Space, written: Mapping[Any, Any], path: KeyPath = ()) -> Draws:
    """One entry of `start_with`, nested or with dotted names."""
    by_name = {param.name: param for param in space.params}
    draws: Draws = {}
    for key, value in written.items():
        here = (*path, key)
        param = by_name.get(dotted(here))
        if param is None and isinstance(value, Mapping):
            draws |= parse_start(space, value, here)
        elif param is None:
            raise refusal("is not a searched hyperparameter", suggest(dotted(here), by_name), here)
        elif (draw := draw_for(param, value)) is None:
            raise refusal(f"{value!r} is outside {param.domain.describe()}", "change it, or the space", here)
        else:
            draws[param.name] = draw
    return draws


class _Parser:
    def __init__(self) -> None:
        self.problems: list[Problem] = []
        self.doubts: list[Problem] = []
        self.computed: list[Computed] = []
        self.guess: Draws = {}
        self._params: dict[str, Param] = {}
        self._conditions: dict[str, Any] = {}
        self._broken: set[str] = set()

    def node(self, value: Any, path: KeyPath) -> Any:
        if len(path) > DEEPEST_NESTING:
            raise refusal(f"is nested over {DEEPEST_NESTING} levels deep", "flatten it", path[:1])
        value = _as_builtin(value)
        if is_sample_from(value):
            self.computed.append(Computed(path, value.func))
            return self.computed[-1]
        try:
            domain = _domain(as_form(value))
            if domain and dotted(path) in self._params:
                raise refusal("has the same dotted name as another hyperparameter", "rename one of them")
        except InputError as error:
            self.problems += [replace(problem, key=(*path, *problem.key)) for problem in error.problems]
            self._broken.add(dotted(path))
            return Constant(None)
        if domain:
            self._params[dotted(path)] = Param(
                path, replace(domain, name=dotted(path)) if isinstance(domain, Choice) else domain
            )
            if isinstance(value, Mapping) and "when" in value:
                self._conditions[dotted(path)] = value["when"]
            if isinstance(value, Mapping) and "around" in value:
                self._take_guess(self._params[dotted(path)], value["around"])
            return Placeholder(dotted(path))
        if isinstance(value, Mapping) and set(value) == {"value"}:
            return self._constant(value["value"], path)
        if spelling := own_spelling(value):
            fix = f"write {spelling} to search it, or {{value: ...}} to keep it as a constant"
            self.problems.append(Problem(path, "is a range as another tool writes it", fix))
            return Constant(None)
        if isinstance(value, dict):
            return {key: self.node(item, (*path, key)) for key, item in value.items()}
        if type(value) in (list, tuple):
            before = len(self._params)
            items = type(value)(self.node(item, (*path, index)) for index, item in enumerate(value))
            if len(self._params) > before or not all(isinstance(item, Constant) for item in items):
                return items
            if _looks_like_choices(value, path):
                fix = "write {choice: [...]} to search its values, or {value: [...]} to keep the list"
                self.doubts.append(Problem(path, "is a constant, so every trial gets the whole list", fix))
            return Constant(type(value)(item.value for item in items))
        return self._constant(value, path)

    def _take_guess(self, param: Param, value: Any) -> None:
        if (draw := draw_for(param, value)) is None:
            message = f"{value!r} is outside {param.domain.describe()}"
            self.problems.append(Problem((*param.path, "around"), message, "change it, or the range"))
        else:
            self.guess[param.name] = draw

    def _constant(self, value: Any, path: KeyPath) -> Constant:
        if (inside := find_domain(value)) is not None:
            message = f"is a range inside a {type(value).__name__} that is passed on whole, so it cannot be sampled"
            fix = "put the range into a dict or list, and build the object in the training code"
            self.problems.append(Problem((*path, *inside), message, fix))
        return Constant(value)

    def with_conditions(self) -> list[Param]:
        for name, condition in self._conditions.items():
            if len(self.problems) >= _MOST_PROBLEMS:
                break  # Finding the nearest name is slow.
            param = self._params[name]
            try:
                self._params[name] = replace(param, when=self._condition(param, condition))
            except InputError as error:
                self.problems += [replace(problem, key=(*param.path, "when")) for problem in error.problems]
        try:
            graph = graphlib.TopologicalSorter({name: param.when for name, param in self._params.items()})
            return [self._params[name] for name in graph.static_order()]
        except graphlib.CycleError as error:
            circle = error.args[1]
            message = f"the conditions form a circle: {' -> '.join(circle)}"
            self.problems.append(Problem((*self._params[circle[0]].path, "when"), message, "remove one"))
            return []

    def _condition(self, param: Param, condition: Any) -> dict[str, frozenset[int | float | str]]:
        if not isinstance(condition, Mapping) or isinstance(param.path[-1], int):
            raise refusal("is not a condition on a named value", "write it like `when: {optimizer: sgd}`")
        when = {}
        for name, wanted in condition.items():
            names = [dotted((*param.path[:-1], name)), str(name)]
            if self._broken.intersection(names):
                continue
            parent = next((self._params[known] for known in names if known in self._params), None)
            if parent is None:
                raise refusal(f"`{name}` is not a searched hyperparameter", suggest(str(name), self._params))
            if param.is_grid and not parent.is_grid:
                raise refusal(f"a grid cannot depend on the sampled `{name}`", "make both grids or neither")
            several = is_list_like(wanted) and draw_for(parent, wanted) is None
            draws = [draw_for(parent, value) for value in (wanted if several else [wanted])]
            if None in draws or not draws or parent.domain.size == math.inf:
                raise refusal(f"`{name}` never is {wanted!r}", f"name values of {parent.domain.describe()}")
            when[parent.name] = frozenset(draw for draw in draws if draw is not None)
        return when


def _refuse_scikit_learns_lists(written: Mapping[Any, Any]) -> None:
    """In a dict with only lists and SciPy's distributions, each list is a choice. Here it would be a constant."""
    lists = [
        key
        for key, value in written.items()
        if (isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) == 1) and not _holds_domain(value)
    ]
    if lists and all(key in lists or is_scipys(value) for key, value in written.items()):
        fix = (
            'write {"choice": [...]} to sample its values, {"grid": [...]} to try each, or {"value": [...]} to keep it'
        )
        raise InputError(*(Problem((key,), "is a list, as in scikit-learn's parameter dicts", fix) for key in lists))


def _as_builtin(value: Any) -> Any:
    """Another kind of mapping or sequence, such as OmegaConf's, becomes a dict or list if it holds a range."""
    if isinstance(value, Mapping) and any(key in FORMS for key in value):
        return {key: list(item) if is_list_like(item) and key != "when" else item for key, item in value.items()}
    if isinstance(value, dict | list | tuple) or not _holds_domain(value):
        return value
    return dict(value) if isinstance(value, Mapping) else list(value) if is_list_like(value) else value


def _domain(value: Any) -> Domain | None:
    if is_scipys(value):
        return FromScipy(float(value.median()), float(value.std()), frozen=value)
    if not isinstance(value, Mapping):
        return None
    kinds = [key for key in value if key in FORMS]
    if not kinds:
        _refuse_misspelt_form(value)
        return None
    kind = kinds[0]
    allowed = [kind, *FORMS[kind]]
    if unknown := [key for key in value if key not in allowed]:
        fix = f"`{kind}` takes {' and '.join(allowed[1:])}; for a plain mapping write {{value: {{...}}}}"
        raise refusal(f"does not go with `{kind}`", fix, (unknown[0],))
    return _choice(kind, value) if kind in ("choice", "grid") else _numeric(kind, value)


def _refuse_misspelt_form(value: Mapping[Any, Any]) -> None:
    """A misspelt form would otherwise pass through as a constant, and nothing would be searched."""
    others = [key for key in value if key not in _OPTIONS]
    if len(others) != 1 or not isinstance(value[others[0]], list):
        return
    word = str(others[0])
    meant = _RAY_NAMES.get(word) or nearest(word, FORMS)
    if meant and (word in _RAY_NAMES or abs(len(word) - len(meant)) <= 1) and word[0].lower() in "cgilnqru":
        fix = f"did you mean `{meant}`? For a plain mapping write {{value: {{...}}}}"
        raise refusal("is not a kind of range", fix, (others[0],))


def _looks_like_choices(value: Any, path: KeyPath) -> bool:
    if not isinstance(value, list) or isinstance(path[-1], int) or _NAMES_OF_LISTS.search(str(path[-1])):
        return False
    return all(isinstance(item, int | float | str | None) for item in value) and len(set(value)) == len(value) > 1


def _choice(kind: str, form: Mapping[Any, Any]) -> Choice:
    values, weights = form[kind], form.get("weights")
    values = values.tolist() if getattr(values, "ndim", 0) == 1 else values
    if not isinstance(values, list | tuple | range) or not values:
        raise refusal("needs a list of values", f"write it like {{{kind}: [a, b]}}", (kind,))
    if any(map(_holds_domain, values)):
        raise refusal("a value holds a range of its own", "give that range its own key and `when`", (kind,))
    labels = [label(value) for value in values if isinstance(value, int | float | str | list | dict | None)]
    if len(set(labels)) < len(labels):
        raise refusal("lists a value twice", "remove it; `weights` makes a choice likelier", (kind,))
    if weights is not None and not (
        isinstance(weights, list | tuple)
        and len(weights) == len(values)
        and all(_is_number(weight) and weight > 0 for weight in weights)
    ):
        raise refusal(f"needs {len(values)} positive numbers", "give one weight for each value", ("weights",))
    return Choice(list(values), weights, grid=kind == "grid")


def _holds_domain(value: Any) -> bool:
    if isinstance(value := as_form(value), Mapping):
        keys = [key for key in value if key not in _OPTIONS]
        is_form = len(keys) == 1 and keys[0] in FORMS and is_list_like(value[keys[0]])
        return is_form or any(map(_holds_domain, value.values()))
    return any(map(_holds_domain, value)) if is_list_like(value) else is_sample_from(value) or is_scipys(value)


def _numeric(kind: str, form: Mapping[Any, Any]) -> Range | Normal:
    pair, step = form[kind], form.get("step")
    integer, log = kind.endswith("int"), kind.startswith("log")
    if not (isinstance(pair, list | tuple) and len(pair) == 2 and all(map(_is_number, pair))):
        ends = "mean, deviation" if kind == "normal" else "low, high"
        fix = f"write it like {{{kind}: [{ends}]}}, with a dot for decimals"
        raise refusal(f"needs two finite numbers, not {pair!r}", fix, (kind,))
    if step is not None and not (_is_number(step) and step > 0):
        raise refusal(f"{step!r} is not a positive number", "write it like `step: 0.1`", ("step",))
    if integer and any(number != int(number) for number in (*pair, step or 1)):
        raise refusal("needs whole numbers", f"for fractions use `{kind.replace('int', 'uniform')}`", (kind,))
    number = int if integer else float
    low, high, step = number(pair[0]), number(pair[1]), step and number(step)
    if kind == "normal":
        if high <= 0:
            raise refusal("the deviation must be above 0", "write it as [mean, deviation]", (kind,))
        return Normal(low, high, step)
    if low > high:
        raise refusal("the bounds are reversed", f"write [{high}, {low}]", (kind,))
    if log and low <= 0:
        fix = f"start above 0, or use `{kind.removeprefix('log')}`"
        raise refusal("a log range cannot include 0 or less", fix, (kind,))
    if step and (high - low) / step > _LARGEST:
        raise refusal("is too fine for this range", "remove it", ("step",))
    return Range(low, high, integer, log, step)


def _is_number(value: Any) -> bool:
    is_real = isinstance(value, numbers.Real) and not isinstance(value, bool)  # NumPy's numbers too.
    return is_real and bool(abs(value) < _LARGEST)
