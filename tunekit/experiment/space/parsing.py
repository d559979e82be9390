"""Turn a whole space as people write it, in the file's forms or with other libraries' objects, into a `Space`.

Whatever is no range is a constant. So anything that was probably meant as a range, but is none, is refused or gets a
warning, since the search would otherwise run and vary nothing.
"""

import graphlib
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from tunekit.basics.errors import InputError, KeyPath, Problem, refusal, suggest
from tunekit.experiment.document import DEEPEST_NESTING
from tunekit.experiment.space.computed import Computed
from tunekit.experiment.space.domains import Choice, Domain, Draw, draw_label
from tunekit.experiment.space.foreign_domains import find_domain, is_list_like, is_sample_from, is_scipy_distribution
from tunekit.experiment.space.foreign_spellings import own_spelling
from tunekit.experiment.space.forms import FORMS, holds_a_domain, is_number, parse_domain
from tunekit.experiment.space.search_space import Param, Space
from tunekit.experiment.space.template import Constant, Placeholder, dotted
from tunekit.model.events import Draws

MOST_HYPERPARAMETERS = 500

_MOST_PROBLEMS = 20
_NAMES_OF_LISTS = re.compile(r"(betas|shape|sizes|dims|milestones|mean|std|columns|files|paths|tags|modules|ids)$")


def parse_space(written: Mapping[Any, Any]) -> Space:
    """Return the space, or raise `InputError` with all its problems. Their keys start below `space`."""
    _refuse_scikit_learns_lists(written)
    parser = _SpaceParser()
    template = {key: parser.parse(value, (key,)) for key, value in written.items()}
    parser.attach_conditions()
    params = parser.params_in_drawing_order()
    if len(params) > MOST_HYPERPARAMETERS:
        raise refusal(f"has over {MOST_HYPERPARAMETERS} hyperparameters", "search fewer at a time")
    if parser.problems:
        raise InputError(*parser.problems)
    return Space(template, params, parser.computed, parser.likely_mistakes, parser.guess)


def parse_start(space: Space, written: Mapping[Any, Any]) -> Draws:
    """Return the draws for one config of `start_with`. It must be in the space."""
    draws: Draws = {}
    for param, value, key in written_values(space, written):
        draw = draw_for(param, value)
        if draw is None:
            raise refusal(f"{value!r} is outside {param.domain.describe()}", "change it, or the space", key)
        draws[param.name] = draw
    return draws


def written_values(
    space: Space, written: Mapping[Any, Any], path: KeyPath = ()
) -> Iterator[tuple[Param, Any, KeyPath]]:
    """Yield each hyperparameter that a nested or dotted config names, with its value and the key it is written at."""
    by_name = {param.name: param for param in space.params}
    for key, value in written.items():
        here = (*path, key)
        if param := by_name.get(dotted(here)):
            yield param, value, here
        elif isinstance(value, Mapping):
            yield from written_values(space, value, here)
        else:
            raise refusal("is not a searched hyperparameter", suggest(dotted(here), by_name), here)


def draw_for(param: Param, value: Any) -> Draw | None:
    """Return the draw that gives the hyperparameter this value, or `None` if its domain lacks the value."""
    domain = param.domain
    if isinstance(domain, Choice):
        return _label_for(domain, value, param.name)
    if is_number(value) and domain.admits(value):
        return domain.snap(value)
    return None


def _label_for(choice: Choice, value: Any, name: str) -> str | None:
    """Return the label of the choice's value that equals this one.

    `1` and `1.0` are equal, though their labels differ.
    """
    own_label = draw_label(value, name)
    if choice.admits(own_label):
        return own_label
    if not is_number(value):
        return None
    return next((label for label, item in choice.by_label.items() if is_number(item) and item == value), None)


class _SpaceParser:
    """This builds a space's template, and collects its hyperparameters and all its problems on the way."""

    def __init__(self) -> None:
        self.problems: list[Problem] = []
        self.likely_mistakes: list[Problem] = []
        self.computed: list[Computed] = []
        self.guess: Draws = {}
        self._params: dict[str, Param] = {}
        self._written_conditions: dict[str, Any] = {}
        """Each `when`, by its hyperparameter's name. It may name a later one, so all are parsed at the end."""
        self._refused_names: set[str] = set()

    def parse(self, value: Any, path: KeyPath) -> Any:
        """Return the template's node for one value of the space. A faulty range adds a problem, and parsing goes on."""
        if len(path) > DEEPEST_NESTING:
            raise refusal(f"is nested over {DEEPEST_NESTING} levels deep", "flatten it", path[:1])
        value = _in_builtin_containers(value)
        if is_sample_from(value):
            computed = Computed(path, value.func)
            self.computed.append(computed)
            return computed
        try:
            if domain := parse_domain(value):
                return self._add_a_hyperparameter(domain, value, path)
        except InputError as error:
            self.problems += [replace(problem, key=(*path, *problem.key)) for problem in error.problems]
            self._refused_names.add(dotted(path))
            return Constant(None)
        return self._parse_what_is_no_range(value, path)

    def _add_a_hyperparameter(self, domain: Domain, form: Any, path: KeyPath) -> Placeholder:
        """Note a hyperparameter with its form's `when` and `around`, and return what stands for it in the template."""
        name = dotted(path)
        if name in self._params:
            raise refusal("has the same dotted name as another hyperparameter", "rename one of them")
        if isinstance(domain, Choice):
            domain = replace(domain, name=name)
        self._params[name] = Param(path, domain)
        if isinstance(form, Mapping) and "when" in form:
            self._written_conditions[name] = form["when"]
        if isinstance(form, Mapping) and "around" in form:
            self._add_a_guess(self._params[name], form["around"])
        return Placeholder(name)

    def _add_a_guess(self, param: Param, value: Any) -> None:
        """Note the value of `around`, which must be in the hyperparameter's domain."""
        draw = draw_for(param, value)
        if draw is None:
            message = f"{value!r} is outside {param.domain.describe()}"
            self.problems.append(Problem((*param.path, "around"), message, "change it, or the range"))
        else:
            self.guess[param.name] = draw

    def _parse_what_is_no_range(self, value: Any, path: KeyPath) -> Any:
        """Return the node for a constant, or for a dict or list that may have ranges further down."""
        if isinstance(value, Mapping) and set(value) == {"value"}:  # This is how to mark anything as a constant.
            return self._constant(value["value"], path)
        if spelling := own_spelling(value):
            fix = f"write {spelling} to search it, or {{value: ...}} to keep it as a constant"
            self.problems.append(Problem(path, "is a range as another tool writes it", fix))
            return Constant(None)
        if isinstance(value, dict):
            return {key: self.parse(item, (*path, key)) for key, item in value.items()}
        if type(value) in (list, tuple):
            return self._parse_a_list(value, path)
        return self._constant(value, path)

    def _parse_a_list(self, items: list[Any] | tuple[Any, ...], path: KeyPath) -> Any:
        """Return the node for a list or tuple. If it has only constants, it is one constant as a whole."""
        nodes = [self.parse(item, (*path, index)) for index, item in enumerate(items)]
        if not all(isinstance(node, Constant) for node in nodes):
            return type(items)(nodes)
        if _looks_like_choices(items, path):
            fix = "write {choice: [...]} to search its values, or {value: [...]} to keep the list"
            self.likely_mistakes.append(Problem(path, "is a constant, so every trial gets the whole list", fix))
        return Constant(type(items)(node.value for node in nodes))

    def _constant(self, value: Any, path: KeyPath) -> Constant:
        """Return the node for a value that trials get as it is.

        A range inside it could never be drawn, so that is a problem.
        """
        inner_path = find_domain(value)
        if inner_path is not None:
            message = f"is a range inside a {type(value).__name__} that is passed on whole, so it cannot be sampled"
            fix = "put the range into a dict or list, and build the object in the training code"
            self.problems.append(Problem((*path, *inner_path), message, fix))
        return Constant(value)

    def attach_conditions(self) -> None:
        """Parse each `when` and give it to its hyperparameter. Call this once all hyperparameters are known."""
        for name, written in self._written_conditions.items():
            if len(self.problems) >= _MOST_PROBLEMS:
                break  # Each further problem would cost a slow search for the nearest name.
            param = self._params[name]
            try:
                self._params[name] = replace(param, when=self._condition(param, written))
            except InputError as error:
                self.problems += [replace(problem, key=(*param.path, "when")) for problem in error.problems]

    def params_in_drawing_order(self) -> list[Param]:
        """Return the hyperparameters, each after those that its condition names.

        A circle of conditions is a problem.
        """
        graph = graphlib.TopologicalSorter({name: param.when for name, param in self._params.items()})
        try:
            return [self._params[name] for name in graph.static_order()]
        except graphlib.CycleError as error:
            _, circle = error.args
            message = f"the conditions form a circle: {' -> '.join(circle)}"
            self.problems.append(Problem((*self._params[circle[0]].path, "when"), message, "remove one"))
            return []

    def _condition(self, param: Param, written: Any) -> dict[str, frozenset[Draw]]:
        """Return the draws that a `when` allows, by the dotted name of each hyperparameter that it names."""
        is_an_item_of_a_list = isinstance(param.path[-1], int)  # Leaving it out would move the others.
        if not isinstance(written, Mapping) or is_an_item_of_a_list:
            raise refusal("is not a condition on a named value", "write it like `when: {optimizer: sgd}`")
        when = {}
        for name, wanted in written.items():
            # The name is that of a sibling, or else a full dotted name.
            readings = [dotted((*param.path[:-1], name)), str(name)]
            if self._refused_names.intersection(readings):
                continue  # That hyperparameter has its own problem already.
            parent = self._first_param_among(readings)
            if parent is None:
                raise refusal(f"`{name}` is not a searched hyperparameter", suggest(str(name), self._params))
            if param.is_grid and not parent.is_grid:
                raise refusal(f"a grid cannot depend on the sampled `{name}`", "make both grids or neither")
            when[parent.name] = _allowed_draws(parent, wanted, name)
        return when

    def _first_param_among(self, names: list[str]) -> Param | None:
        return next((self._params[name] for name in names if name in self._params), None)


def _allowed_draws(parent: Param, wanted: Any, written_name: Any) -> frozenset[Draw]:
    """Return the draws for the value, or the list of values, that a `when` asks of another hyperparameter.

    Each must be a value that can be drawn. That of a continuous range never is, as its chance is nil.
    """
    values = [wanted]
    if is_list_like(wanted) and draw_for(parent, wanted) is None:  # A list may also be one value of a choice.
        values = list(wanted)
    draws = [draw_for(parent, value) for value in values]
    if not draws or None in draws or parent.domain.size == math.inf:
        raise refusal(f"`{written_name}` never is {wanted!r}", f"name values of {parent.domain.describe()}")
    return frozenset(draw for draw in draws if draw is not None)


def _refuse_scikit_learns_lists(written: Mapping[Any, Any]) -> None:
    """Refuse a space of only lists and SciPy's distributions. In scikit-learn each list is a choice, but not here."""
    lists = [key for key, value in written.items() if _is_a_list_of_constants(value)]
    if lists and all(key in lists or is_scipy_distribution(value) for key, value in written.items()):
        fix = (
            'write {"choice": [...]} to sample its values, {"grid": [...]} to try each, or {"value": [...]} to keep it'
        )
        raise InputError(*(Problem((key,), "is a list, as in scikit-learn's parameter dicts", fix) for key in lists))


def _is_a_list_of_constants(value: Any) -> bool:
    """Tell whether this is a list, a tuple, a `range` or a one-dimensional array, with no hyperparameter in it."""
    is_a_list = isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) == 1
    return is_a_list and not holds_a_domain(value)


def _in_builtin_containers(value: Any) -> Any:
    """Turn another kind of mapping or sequence, such as OmegaConf's, into a dict or list if it is or holds a range.

    One that holds no range stays as it is, so that the training code gets the object that was given.
    """
    if isinstance(value, Mapping) and any(key in FORMS for key in value):
        return _form_with_builtin_lists(value)
    if isinstance(value, dict | list | tuple) or not holds_a_domain(value):
        return value
    if isinstance(value, Mapping):
        return dict(value)
    if is_list_like(value):
        return list(value)
    return value


def _form_with_builtin_lists(form: Mapping[Any, Any]) -> dict[Any, Any]:
    """Return the form as a dict in which the bounds, values and weights are plain lists."""
    return {key: list(item) if is_list_like(item) and key != "when" else item for key, item in form.items()}


def _looks_like_choices(value: Any, path: KeyPath) -> bool:
    """Tell whether a constant list was probably meant as a choice, as in `lr: [0.1, 0.01]`.

    It was if it has several distinct scalars, unless it is inside another list or has a name like `betas`.
    """
    key = path[-1]
    if not isinstance(value, list) or isinstance(key, int) or _NAMES_OF_LISTS.search(str(key)):
        return False
    are_scalars = all(isinstance(item, int | float | str | None) for item in value)
    return are_scalars and len(value) > 1 and len(set(value)) == len(value)
