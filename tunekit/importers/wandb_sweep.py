"""Turn a Weights & Biases sweep into an experiment with the same meaning, and say where that is not possible.

No key is dropped in silence. Each function pops the keys that it understands out of a copy of its part of the sweep,
and every key that is then left gets a remark for the user.
"""

import math
import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal
from typing import Any

from tunekit.basics.errors import InputError, KeyPath, refusal
from tunekit.basics.range_forms import range_form
from tunekit.basics.values import label

_DEFAULT_TRIALS = 50
LONGEST_TRAINING = 10_000
_DEFAULT_COMMAND = ["${interpreter}", "${program}", "${args}"]
_MACROS_FOR_VALUES = re.compile(
    r"\$\{args(_no_hyphens|_no_equals|_no_boolean_flags|_append_hydra|_override_hydra|_json)?\}"
)
_WORDS_BY_MACRO = {"${env}": [], "${interpreter}": ["python"], "${args_json_file}": ["{config}"]}
_WITH_VALUES_AS_BOUNDS = ("uniform", "log_uniform_values", "inv_log_uniform_values")
_WITH_LOGARITHMS_AS_BOUNDS = ("log_uniform", "inv_log_uniform")
_LARGEST_EXPONENT = 700
"""`math.exp` overflows a little above this."""


def is_a_sweep(written: Mapping[str, Any]) -> bool:
    """Tell whether a YAML file is a W&B sweep, so that a user who runs it as an experiment is told to convert it."""
    return "parameters" in written and written.keys().isdisjoint({"space", "trainable"})


def form_of(parameter: Mapping[str, Any]) -> Any:
    """Return how a space writes one parameter of a random sweep, or `None` if it is no valid parameter of W&B's.

    If a user writes a range in W&B's way in an experiment, the error can then show tunekit's spelling.
    """
    try:
        return Conversion({"parameters": {"x": parameter}}).experiment["space"]["x"]
    except InputError:
        return None


class Conversion:
    def __init__(self, sweep: Mapping[str, Any]) -> None:
        """Convert the sweep into `experiment`, and note in `remarks` each guess and all that has no equivalent."""
        self.remarks: list[str] = []
        self.experiment: dict[str, Any] = {}
        sweep = dict(sweep)
        method = sweep.pop("method", None)
        self._is_grid = method == "grid"

        space = self._space(sweep.pop("parameters", None), ("parameters",))
        if sweep.get("name"):
            self.experiment["name"] = re.sub(r"[/\\]", "-", str(sweep.pop("name")))  # It will name a folder.
        self.experiment["command"] = self._command(sweep.pop("program", None), sweep.pop("command", None))
        self.experiment |= self._objective(as_section(sweep.pop("metric", {}), ("metric",)))
        self.experiment["epochs"] = self._epochs(space)
        self.experiment |= self._budget(sweep)
        self.experiment["sampler"] = self._sampler(method)
        self.experiment["scheduler"] = self._scheduler(
            as_section(sweep.pop("early_terminate", {}), ("early_terminate",))
        )
        self.experiment["space"] = space
        self._remark_on_leftovers(sweep, ())

    def _remark(self, key: KeyPath, text: str) -> None:
        self.remarks.append(f"{'.'.join(map(str, key))}: {text}")

    def _remark_on_leftovers(self, leftovers: Mapping[str, Any], key: KeyPath) -> None:
        """Tell the user of each key that the conversion has not understood, and so has not popped."""
        for name in leftovers:
            self._remark((*key, name), "has no equivalent here, and is left out")

    # The objective, the budget, the sampler and the scheduler

    def _objective(self, metric: dict[str, Any]) -> dict[str, Any]:
        """Return the experiment's keys for the sweep's `metric`. W&B ranks runs by their last values."""
        name, goal = metric.pop("name", None), metric.pop("goal", "minimize")
        if not name:
            self._remark(("metric",), "names none, so `metric: loss` is written; correct it")
        if goal not in ("minimize", "maximize"):
            self._remark(("metric", "goal"), f"W&B takes {goal!r} for minimize, so `mode` is min; check that")
        keys = {"metric": name or "loss", "mode": "max" if goal == "maximize" else "min", "score": "last"}
        if "target" in metric:
            keys["target"] = metric.pop("target")
        self._remark_on_leftovers(metric, ("metric",))
        return keys

    def _epochs(self, space: Mapping[str, Any]) -> int:
        """Return the largest value of a parameter named `epochs`, or a default. A search needs a length."""
        form = space.get("epochs")
        values = [form]
        if isinstance(form, dict):
            values = next(iter(form.values()))  # A form's first entry has its bounds or its choices.
        if isinstance(values, list) and all(type(value) is int and value > 0 for value in values):
            return int(max(values))
        self._remark(("epochs",), f"a sweep has no length, so the limit is {LONGEST_TRAINING}; set the real one")
        return LONGEST_TRAINING

    def _budget(self, sweep: dict[str, Any]) -> dict[str, Any]:
        """Return the key `trials` for the sweep's `run_cap`. Only a grid, which ends by itself, can do without."""
        if "run_cap" in sweep:
            return {"trials": sweep.pop("run_cap")}
        if self._is_grid:
            return {}
        self._remark(("run_cap",), f"is not set, and a search must end, so `trials` is {_DEFAULT_TRIALS}")
        return {"trials": _DEFAULT_TRIALS}

    def _sampler(self, method: Any) -> str:
        """Return the sampler for the sweep's `method`. The equivalent of `bayes` is `auto`."""
        if method in ("grid", "random"):
            return str(method)
        if method != "bayes":
            self._remark(("method",), f"{method} has no equivalent, so the default sampler is used")
        return "auto"

    def _scheduler(self, rule: dict[str, Any]) -> Any:
        """Return the scheduler for `early_terminate`: plain ASHA for W&B's Hyperband, and otherwise none."""
        key = ("early_terminate",)
        if not rule:
            return "none"
        counts_from_the_end = rule.get("max_iter") and rule.get("s")
        if rule.pop("type", None) != "hyperband" or not (counts_from_the_end or rule.get("min_iter")):
            self._remark(key, "is not hyperband with `min_iter`, or with `max_iter` and `s`, so nothing is pruned")
            return "none"
        eta = _pop_number(rule, "eta", key, 3)
        if counts_from_the_end:
            bands = _bands(_pop_number(rule, "max_iter", key), int(_pop_number(rule, "s", key)), eta)
            self._remark(key, f"its bands are {bands}; ASHA starts at the first, and has rungs beyond the last too")
            grace = bands[0]
        else:
            grace = int(_pop_number(rule, "min_iter", key))
        if ("strict", True) in rule.items():  # ASHA needs no such option.
            del rule["strict"]
        elif "strict" not in rule:
            self._remark(key, "without `strict`, W&B judges a run by its best value so far, and ASHA by its latest")
        self._remark_on_leftovers(rule, key)
        return {"type": "asha", "grace": grace, "reduction": eta, "look_back": False}

    # The command

    def _command(self, program: Any, written: Any) -> dict[str, Any]:
        """Return the `command` section that gives the program the words that W&B's agent would give it."""
        if not isinstance(written, list | None):
            raise refusal("is not a list", "write one word on each line", ("command",))
        words = list(map(str, written or _DEFAULT_COMMAND))
        if "${program}" in words and not program:
            self._remark(("program",), "is not set, so train.py is written; correct it")
        run = [each for word in words for each in self._words_for(word, program)]
        if not any(map(_MACROS_FOR_VALUES.fullmatch, words)):
            run.append("${args_none}")
        return {"run": run, "style": "wandb", "metrics": "wandb"}

    def _words_for(self, word: str, program: Any) -> list[str]:
        """Return what stands in `run` for one word of the sweep's command, which may be a macro like `${program}`."""
        if word == "${program}":
            return [str(program or "train.py")]
        if word in _WORDS_BY_MACRO:
            return _WORDS_BY_MACRO[word]
        if _MACROS_FOR_VALUES.fullmatch(word):
            return [word]  # `style: wandb` fills it in.
        if "${envvar:" in word:
            self._remark(("command",), f"{word} is not filled in; write the value, or read it in the program")
        elif re.fullmatch(r"\$\{.*\}", word):
            self._remark(("command",), f"{word} is not known, and is left out, as W&B does")
            return []
        # A literal `{name}` gets double braces, or it would be taken for one of tunekit's placeholders.
        return [re.sub(r"(?<!\$)\{[^\W\d]\w*\}", r"{\g<0>}", word)]

    # The space

    def _space(self, written: Any, key: KeyPath) -> dict[str, Any]:
        """Return the space for W&B's `parameters`, which may be nested."""
        parameters = as_section(written, key)
        if not parameters:
            raise refusal("names no parameter, so this is not a W&B sweep", "give the sweep's own file", key)
        space = {}
        for name in parameters:
            here = (*key, name)
            parameter = as_section(parameters[name], here)
            if "parameters" in parameter:
                space[name] = self._space(parameter.pop("parameters"), (*here, "parameters"))
            else:
                space[name] = self._form(parameter, here)
            self._remark_on_leftovers(parameter, here)
        return space

    def _form(self, parameter: dict[str, Any], key: KeyPath) -> Any:
        """Return what a space has for one parameter: a constant, a choice, a grid or a range."""
        distribution = _pop_distribution(parameter)
        if "value" in parameter:
            return as_constant(parameter.pop("value"))
        if "values" in parameter:
            return self._choice(parameter, key)
        if self._is_grid:
            return {"grid": _grid_values(distribution, parameter, key)}
        if distribution == "int_uniform":
            return {"int": list(map(int, _pop_bounds(parameter, key)))}
        step = _pop_step(distribution, parameter, key)
        return self._range(distribution.removeprefix("q_"), step, parameter, key)

    def _choice(self, parameter: dict[str, Any], key: KeyPath) -> dict[str, Any]:
        """Return the grid or the choice for a list of `values`. A choice gets weights if they are not all alike."""
        values = parameter.pop("values")
        if not (isinstance(values, list) and values):
            raise refusal("is not a list of values", "write it like [a, b]", (*key, "values"))
        by_label = {label(value): value for value in values}  # A space refuses a value that is listed twice.
        if self._is_grid:
            return {"grid": list(by_label.values())}
        weights = _weights_by_label(values, parameter.pop("probabilities", None), key)
        form = {"choice": [by_label[name] for name in weights]}
        if len(set(weights.values())) > 1:
            form["weights"] = list(weights.values())
        return form

    def _range(self, distribution: str, step: float | None, parameter: dict[str, Any], key: KeyPath) -> Any:
        """Return the form for a continuous distribution, whose values are rounded to multiples of `step` if given."""
        if distribution == "normal":
            form: dict[str, Any] = {"normal": list(_pop_mean_and_deviation(parameter, key))}
            if step:
                form["step"] = step
            return form
        low, high = self._ends(distribution, parameter, key)
        is_log = "log" in distribution
        if step:
            return self._stepped_range(low, high, is_log, step, key)
        return range_form(float(low), float(high), integer=False, log=is_log)

    def _ends(self, distribution: str, parameter: dict[str, Any], key: KeyPath) -> tuple[float, float]:
        """Return the lowest and highest value to search. A distribution with no equivalent is covered in its bulk."""
        if distribution in _WITH_VALUES_AS_BOUNDS:
            return _pop_bounds(parameter, key)
        if distribution in _WITH_LOGARITHMS_AS_BOUNDS:
            sign = -1 if distribution.startswith("inv_") else 1
            low, high = sorted(math.exp(min(sign * end, _LARGEST_EXPONENT)) for end in _pop_bounds(parameter, key))
            # Authors often take these bounds for values, so the real span is spelt out.
            self._remark(key, f"{distribution} takes logarithms as bounds, so it spans {low:.4g} to {high:.4g}")
            return low, high
        if distribution == "log_normal":
            mean, deviation = _pop_mean_and_deviation(parameter, key)
            self._remark(key, "log_normal has no equivalent, so its middle 95% is searched on a log scale")
            return math.exp(mean - 2 * deviation), math.exp(mean + 2 * deviation)
        if distribution == "beta":
            is_uniform = (_pop_number(parameter, "a", key, 1), _pop_number(parameter, "b", key, 1)) == (1, 1)
            if not is_uniform:
                self._remark(key, "beta has no equivalent, so 0 to 1 is searched evenly")
            return 0.0, 1.0
        raise refusal(f"`{distribution}` is no distribution of W&B's, or lacks its values", "correct it", key)

    def _stepped_range(self, low: float, high: float, is_log: bool, step: float, key: KeyPath) -> Any:
        """Return the form for a range that W&B rounds to multiples of `step`, or the constant if only one is left."""
        is_whole = step == int(step)
        number = int if is_whole else float
        low, high = (number(round(end / step) * Decimal(str(step))) for end in (low, high))
        if is_log and low == 0:  # A log range cannot hold 0, so it begins at the first step.
            how_many = "some" if high else "all"
            self._remark(key, f"with q: {step}, W&B rounds {how_many} of its values to 0; check `q`")
            low = min(number(step), high)
        if low == high:
            return low
        if step == 1:
            return range_form(low, high, is_whole, is_log)
        return range_form(low, high, is_whole, is_log, number(step))


def _bands(max_iter: float, count: int, eta: float) -> list[int]:
    """Return the iterations at which W&B's Hyperband prunes: `max_iter` divided by `eta` up to `count` times.

    ASHA needs the first as its `grace`, and a remark shows the user all of them.
    """
    bands = [int(max_iter / eta**power) for power in range(count, 0, -1)]
    return [band for band in bands if band] or [1]


def as_constant(value: Any) -> Any:
    """Return a constant for the space. One that could be mistaken for a range is wrapped in `{value: ...}`."""
    if isinstance(value, dict | list) or "(" in str(value):
        return {"value": value}
    return value


def _weights_by_label(values: list[Any], probabilities: Any, key: KeyPath) -> Counter[str]:
    """Return how likely each value is. One that is listed twice gets both shares, and one with none is left out."""
    if not probabilities:
        probabilities = [1] * len(values)
    if not isinstance(probabilities, list) or len(probabilities) != len(values):
        raise refusal("needs a number for each value", "correct it", (*key, "probabilities"))
    weights = Counter[str]()
    for value, probability in zip(values, probabilities, strict=True):
        weights[label(value)] += probability
    return Counter({name: weight for name, weight in weights.items() if weight > 0})


def _grid_values(distribution: str, parameter: dict[str, Any], key: KeyPath) -> list[Any]:
    """Return the values that W&B's grid tries in a range. It includes `max` of whole numbers, but not of steps."""
    if distribution == "int_uniform":
        low, high = map(int, _pop_bounds(parameter, key))
        return list(range(low, high + 1))
    step = _pop_step(distribution, parameter, key)
    if distribution != "q_uniform" or not step:
        raise refusal(f"a grid cannot hold `{distribution}`", "list its values, or use another method", key)
    # Decimals keep floating-point error out of the values.
    first, end, size = (Decimal(str(number)) for number in (*_pop_bounds(parameter, key), step))
    values = [first + index * size for index in range(math.ceil((end - first) / size))]
    if first % 1 == 0 and size % 1 == 0:
        return list(map(int, values))
    return list(map(float, values))


def _pop_distribution(parameter: dict[str, Any]) -> str:
    """Remove and return the name of the distribution. Without one, W&B goes by whether the bounds are integers."""
    if distribution := parameter.pop("distribution", None):
        return str(distribution)
    if type(parameter.get("min")) is int and type(parameter.get("max")) is int:
        return "int_uniform"
    return "uniform"


def _pop_step(distribution: str, parameter: dict[str, Any], key: KeyPath) -> float | None:
    """Remove and return `q`, to whose multiples a distribution like `q_uniform` rounds. Others have no step."""
    if distribution.startswith("q_"):
        return _pop_number(parameter, "q", key, 1)
    return None


def _pop_bounds(parameter: dict[str, Any], key: KeyPath) -> tuple[float, float]:
    return _pop_number(parameter, "min", key), _pop_number(parameter, "max", key)


def _pop_mean_and_deviation(parameter: dict[str, Any], key: KeyPath) -> tuple[float, float]:
    return _pop_number(parameter, "mu", key, 0), _pop_number(parameter, "sigma", key, 1)


def _pop_number(section: dict[str, Any], name: str, key: KeyPath, default: float | None = None) -> float:
    """Remove and return an entry that must be a finite number. Without a default, a missing one is refused."""
    value = section.pop(name, default)
    if isinstance(value, str):
        with suppress(ValueError):  # W&B takes a number in quotes.
            value = float(value)
    if type(value) not in (int, float) or not math.isfinite(value):
        raise refusal(f"{label(value)} is not a number", "give one", (*key, name))
    return value  # type: ignore[no-any-return]


def as_section(value: Any, key: KeyPath) -> dict[str, Any]:
    """Return a copy of a part of the sweep, from which keys can be popped. A part that is left empty has none."""
    if not isinstance(value, Mapping | None):
        raise refusal("is not a mapping", "write it as keys with values, like {name: loss}", key)
    return dict(value or {})
