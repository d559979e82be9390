"""Turn a Weights & Biases sweep into an experiment with the same meaning, and say where that is not possible."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal
from typing import Any

from tunekit.basics.errors import InputError, KeyPath, refusal
from tunekit.basics.values import label

_DEFAULT_TRIALS, _DEFAULT_LENGTH = 50, 10_000
_STYLES = {
    "${args}": {"style": "--k=v", "false_flags": "python"},
    "${args_no_hyphens}": {"style": "k=v", "false_flags": "python"},
    "${args_no_equals}": {"style": "--k v", "false_flags": "python"},
    "${args_no_boolean_flags}": {"style": "--k=v", "false_flags": "omit"},
}
_HYDRA_PREFIXES = {"${args_append_hydra}": "+", "${args_override_hydra}": "++"}
_WITH_BOUNDS = ("uniform", "log_uniform_values", "inv_log_uniform_values", "log_uniform", "inv_log_uniform")


def is_a_sweep(written: Mapping[str, Any]) -> bool:
    return "parameters" in written and not written.keys() & {"space", "trainable"}


def form_of(parameter: Mapping[str, Any]) -> Any:
    """What one parameter of a random sweep is here. `None` if it is none of W&B's."""
    try:
        return Conversion({"parameters": {"x": parameter}}).experiment["space"]["x"]
    except InputError:
        return None


class Conversion:
    """It takes each key that it understands out of a copy, so that what is left can be named."""

    def __init__(self, sweep: Mapping[str, Any]) -> None:
        self.remarks: list[str] = []
        sweep = dict(sweep)
        method, self._names = sweep.pop("method", None), list[str]()
        self._is_grid = method == "grid"
        space = self._space(sweep.pop("parameters", None), ("parameters",))
        self.experiment: dict[str, Any] = (
            {"name": re.sub(r"[/\\]", "-", str(sweep.pop("name")))} if sweep.get("name") else {}
        )
        self.experiment |= {"command": self._command(sweep.pop("program", None), sweep.pop("command", None))}
        self.experiment |= self._objective(_mapping(sweep.pop("metric", {}), ("metric",)))
        self.experiment |= {"epochs": self._length(space)}
        if "run_cap" in sweep or not self._is_grid:
            if "run_cap" not in sweep:
                self._remark(("run_cap",), f"is not set, and a search must end, so `trials` is {_DEFAULT_TRIALS}")
            self.experiment["trials"] = sweep.pop("run_cap", _DEFAULT_TRIALS)
        if method not in ("grid", "random", "bayes"):
            self._remark(("method",), f"{method} has no equivalent, so the default sampler is used")
        self.experiment["sampler"] = method if method in ("grid", "random") else "auto"
        self.experiment["scheduler"] = self._scheduler(_mapping(sweep.pop("early_terminate", {}), ("early_terminate",)))
        self.experiment["space"] = space
        self._leave(sweep, ())

    def _remark(self, key: KeyPath, text: str) -> None:
        self.remarks.append(f"{'.'.join(map(str, key))}: {text}")

    def _leave(self, rest: Mapping[str, Any], key: KeyPath) -> None:
        for name in rest:
            self._remark((*key, name), "has no equivalent here, and is left out")

    def _objective(self, metric: dict[str, Any]) -> dict[str, Any]:
        if not metric.get("name"):
            self._remark(("metric",), "names none, so `metric: loss` is written; correct it")
        if (goal := metric.pop("goal", "minimize")) not in ("minimize", "maximize"):
            self._remark(("metric", "goal"), f"W&B takes {goal!r} for minimize, so `mode` is min; check that")
        found = {
            "metric": metric.pop("name", None) or "loss",
            "mode": "max" if goal == "maximize" else "min",
            "score": "last",
        }
        found |= {"target": metric.pop("target")} if "target" in metric else {}
        self._leave(metric, ("metric",))
        return found

    def _length(self, space: Mapping[str, Any]) -> int:
        form = space.get("epochs")
        values = next(iter(form.values())) if isinstance(form, dict) else [form]
        if isinstance(values, list) and all(type(value) is int and value > 0 for value in values):
            return int(max(values))
        self._remark(("epochs",), f"a sweep has no length, so the limit is {_DEFAULT_LENGTH}; set the real one")
        return _DEFAULT_LENGTH

    def _scheduler(self, rule: dict[str, Any]) -> Any:
        key = ("early_terminate",)
        if rule.get("type") != "hyperband" or not (rule.get("min_iter") or (rule.get("max_iter") and rule.get("s"))):
            if rule:
                self._remark(key, "is not hyperband with `min_iter`, or with `max_iter` and `s`, so nothing is pruned")
            return "none"
        del rule["type"]
        eta = _number(rule, "eta", key, 3)
        if rule.get("max_iter") and rule.get("s"):
            last, count = _number(rule, "max_iter", key), int(_number(rule, "s", key))
            bands = [band for power in range(count, 0, -1) if (band := int(last / eta**power))] or [1]
            self._remark(key, f"its bands are {bands}; ASHA starts at the first, and has rungs beyond the last too")
        else:
            bands = [int(_number(rule, "min_iter", key))]
        self._leave({name: value for name, value in rule.items() if (name, value) != ("strict", True)}, key)
        return {"type": "asha", "grace": bands[0], "reduction": eta, "look_back": False}

    def _command(self, program: Any, words: Any) -> dict[str, Any]:
        if words is not None and not isinstance(words, list):
            raise refusal("is not a list", "write one word on each line", ("command",))
        words = list(map(str, words or ["${interpreter}", "${program}", "${args}"]))
        if "${program}" in words and not program:
            self._remark(("program",), "is not set, so train.py is written; correct it")
        known = {"${env}": [], "${interpreter}": ["python"], "${program}": [str(program or "train.py")]}
        known["${args_json_file}"] = ["{config}"]
        command: dict[str, Any] = {"run": []}
        for index, word in enumerate(words):
            if word in _STYLES:
                command |= _STYLES[word]
                if words[index + 1 :]:
                    self._remark(("command",), f"the values come last, after {' '.join(words[index + 1 :])}")
                if nested := [name for name in self._names if name.endswith(".")]:
                    self._remark(
                        ("command",), f"nested values are passed one by one, as {nested[0]}NAME, not as a dict"
                    )
            elif word in _HYDRA_PREFIXES:
                names = (name for name in self._names if not name.endswith("."))
                command["run"] += [f"{_HYDRA_PREFIXES[word]}{name}={{config.{name}}}" for name in names]
                command["style"] = "hydra"
            elif word in known:
                command["run"] += known[word]
            elif word == "${args_json}":
                self._remark(("command",), "${args_json} has no equivalent, so a JSON file is passed; read that")
                command["run"].append("{config}")
            elif "${envvar:" not in word and re.fullmatch(r"\$\{.*\}", word):
                self._remark(("command",), f"{word} is not known, and is left out, as W&B does")
            else:
                if "${envvar:" in word:
                    self._remark(("command",), f"{word} is not filled in; write the value, or read it in the program")
                command["run"].append(re.sub(r"(?<!\$)\{[^\W\d]\w*\}", r"{\g<0>}", word))
        if not any(word.startswith("${args") for word in words):
            self._remark(("command",), "passes no values, which W&B gives to wandb.init; they are added as --k=v")
            command |= _STYLES["${args}"]
        return command

    def _space(self, parameters: Any, key: KeyPath, prefix: str = "") -> dict[str, Any]:
        if not (parameters := _mapping(parameters, key)):
            raise refusal("names no parameter, so this is not a W&B sweep", "give the sweep's own file", key)
        space = {}
        for name, given in parameters.items():
            given, here = _mapping(given, (*key, name)), (*key, name)
            self._names.append(f"{prefix}{name}{'.' if 'parameters' in given else ''}")
            if "parameters" in given:
                space[name] = self._space(given.pop("parameters"), (*here, "parameters"), f"{prefix}{name}.")
            else:
                space[name] = self._form(given, here)
            self._leave(given, here)
        return space

    def _form(self, given: dict[str, Any], key: KeyPath) -> Any:
        are_whole = all(type(given.get(end)) is int for end in ("min", "max"))
        kind = str(given.pop("distribution", None) or ("int_uniform" if are_whole else "uniform"))
        if "value" in given:
            value = given.pop("value")
            return {"value": value} if isinstance(value, dict | list) or "(" in str(value) else value
        if "values" in given:
            return self._choice(given, key)
        if kind == "int_uniform":
            low, high = (int(_number(given, end, key)) for end in ("min", "max"))
            return {"grid": list(range(low, high + 1))} if self._is_grid else {"int": [low, high]}
        step = _number(given, "q", key, 1) if kind.startswith("q_") else None
        if self._is_grid and kind == "q_uniform" and step:
            first, end, size = (
                Decimal(str(each)) for each in (_number(given, "min", key), _number(given, "max", key), step)
            )
            values = [first + index * size for index in range(math.ceil((end - first) / size))]
            return {"grid": [int(value) if first % 1 == size % 1 == 0 else float(value) for value in values]}
        if self._is_grid:
            raise refusal(f"a grid cannot hold `{kind}`", "list its values, or use another method", key)
        return self._range(kind.removeprefix("q_"), step, given, key)

    def _choice(self, given: dict[str, Any], key: KeyPath) -> dict[str, Any]:
        values = given.pop("values")
        if not (isinstance(values, list) and values):
            raise refusal("is not a list of values", "write it like [a, b]", (*key, "values"))
        chances = given.pop("probabilities", None) if not self._is_grid else None
        if chances and not (isinstance(chances, list) and len(chances) == len(values)):
            raise refusal("needs a number for each value", "correct it", (*key, "probabilities"))
        by_label, weights = {label(value): value for value in values}, Counter[str]()
        for value, chance in zip(values, chances or [1] * len(values), strict=True):
            weights[label(value)] += chance
        weights = +weights
        form = {"grid" if self._is_grid else "choice": [by_label[name] for name in weights]}
        return form | (
            {"weights": list(weights.values())} if len(set(weights.values())) > 1 and not self._is_grid else {}
        )

    def _range(self, kind: str, step: float | None, given: dict[str, Any], key: KeyPath) -> Any:
        if kind in ("normal", "log_normal"):
            mean, deviation = _number(given, "mu", key, 0), _number(given, "sigma", key, 1)
            if kind == "normal":
                return {"normal": [mean, deviation]} | ({"step": step} if step else {})
            self._remark(key, "log_normal has no equivalent, so its middle 95% is searched on a log scale")
            low, high = math.exp(mean - 2 * deviation), math.exp(mean + 2 * deviation)
        elif kind == "beta":
            if (_number(given, "a", key, 1), _number(given, "b", key, 1)) != (1, 1):
                self._remark(key, "beta has no equivalent, so 0 to 1 is searched evenly")
            low, high = 0.0, 1.0
        elif kind in _WITH_BOUNDS:
            low, high = _number(given, "min", key), _number(given, "max", key)
            if kind.endswith("log_uniform"):  # Its bounds are logarithms, which their authors often did not know.
                low, high = sorted(math.exp(min(-end if "inv" in kind else end, 700)) for end in (low, high))
                self._remark(key, f"{kind} takes logarithms as bounds, so it spans {low:.4g} to {high:.4g}")
        else:
            raise refusal(f"`{kind}` is no distribution of W&B's, or lacks its values", "correct it", key)
        scale = "log" if "log" in kind else ""
        if not step:
            return {f"{scale}uniform": [float(low), float(high)]}
        number = int if step == int(step) else float
        low, high = (number(round(end / step) * Decimal(str(step))) for end in (low, high))
        if scale and not low:
            self._remark(key, f"with q: {step}, W&B rounds {'some' if high else 'all'} of its values to 0; check `q`")
            low = min(number(step), high)
        if low == high:
            return low
        return {scale + ("int" if number is int else "uniform"): [low, high]} | (
            {} if step == 1 else {"step": number(step)}
        )


def _mapping(value: Any, key: KeyPath) -> dict[str, Any]:
    if not isinstance(value, Mapping | None):
        raise refusal("is not a mapping", "write it as W&B does, like {values: [a, b]} or {name: loss}", key)
    return dict(value or {})


def _number(given: dict[str, Any], name: str, key: KeyPath, default: float | None = None) -> float:
    value = given.pop(name, default)
    if isinstance(value, str):
        with suppress(ValueError):  # W&B takes a number in quotes.
            value = float(value)
    if type(value) not in (int, float) or not math.isfinite(value):
        raise refusal(f"{label(value)} is not a number", "give one", (*key, name))
    return value  # type: ignore[no-any-return]
