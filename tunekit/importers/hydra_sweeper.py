"""Turn the config of Hydra's Optuna sweeper into an experiment with the same space, and say what is left out.

Its ranges are read by Hydra's own parser. Each function pops the keys that it understands, and the rest get remarks.
"""

from collections.abc import Mapping
from typing import Any

from tunekit.basics.errors import KeyPath, refusal
from tunekit.basics.range_forms import range_form
from tunekit.basics.values import GAP, label
from tunekit.importers.wandb_sweep import LONGEST_TRAINING, as_constant, as_section

_SWEEPER = ("hydra", "sweeper")
_DEFAULT_TRIALS = 20
_SAMPLERS = ("tpe", "random", "cmaes", "grid", "qmc", "gp")


def is_a_sweeper(written: Mapping[str, Any]) -> bool:
    return isinstance(written.get("hydra"), Mapping) and "sweeper" in written["hydra"]


class SweeperConversion:
    def __init__(self, written: Mapping[str, Any], script: str) -> None:
        """Convert the config into `experiment`, and note in `remarks` each guess and all that has no equivalent."""
        self.remarks: list[str] = []
        top = dict(written)
        hydra = as_section(top.pop("hydra"), ("hydra",))
        sweeper = as_section(hydra.pop("sweeper"), _SWEEPER)
        hydra.pop("mode", None)
        sweeper.pop("_target_", None)
        self._run = ["python", script]
        space = self._space(sweeper)
        self.experiment: dict[str, Any] = {"command": {"run": self._run, "style": "hydra"}}
        self.experiment |= self._objective(top.pop("optimized_metric", None), sweeper.pop("direction", "minimize"))
        self.experiment |= {"epochs": LONGEST_TRAINING, "trials": sweeper.pop("n_trials", _DEFAULT_TRIALS)}
        if "n_jobs" in sweeper:
            self.experiment["concurrency"] = sweeper.pop("n_jobs")
        self.experiment |= self._sampler(top.pop("defaults", None) or [], sweeper.pop("sampler", None))
        self.experiment["space"] = space
        self._remark(("command",), f"`python {script}` is a guess; add the overrides that you run it with")
        self._remark(("epochs",), f"a sweeper has no length, so the limit is {LONGEST_TRAINING}; set the real one")
        for section, key in (top, ()), (hydra, ("hydra",)), (sweeper, _SWEEPER):
            self._remark_on_leftovers(section, key)

    def _remark(self, key: KeyPath, text: str) -> None:
        self.remarks.append(f"{'.'.join(map(str, key))}: {text}")

    def _remark_on_leftovers(self, leftovers: Mapping[str, Any], key: KeyPath) -> None:
        for name, value in leftovers.items():
            if value is not None:
                fix = "" if key else "; if the training needs it, add it to `run` as an override"
                self._remark((*key, name), f"has no equivalent here, and is left out{fix}")

    def _objective(self, metric: Any, direction: Any) -> dict[str, Any]:
        """Return the keys for the objective. The sweeper takes what the main function returns, a last value."""
        if isinstance(direction, list) and direction:
            self._remark((*_SWEEPER, "direction"), "only the first objective is kept; name the others in `tradeoff`")
            direction = direction[0]
        if str(direction).lower() not in ("minimize", "maximize"):
            raise refusal(f"{label(direction)} is no direction", "write minimize or maximize", (*_SWEEPER, "direction"))
        problem = "tunekit does not see what the main function returns; print the metric, or set `metrics` in `command`"
        self._remark(("metric",), problem)
        return {"metric": metric or GAP, "mode": str(direction).lower()[:3], "score": "last"}

    def _sampler(self, defaults: Any, written: Any) -> dict[str, Any]:
        """Return the keys for the sampler, which is named by its class or in the list of `defaults`."""
        key = (*_SWEEPER, "sampler")
        options = as_section(written, key)
        name = str(options.pop("_target_", "")).rpartition(".")[2].removesuffix("Sampler").lower()
        for entry in defaults:
            if isinstance(entry, Mapping) and any(str(group).endswith("sweeper/sampler") for group in entry):
                name = name or str(next(iter(entry.values())))
            elif entry != "_self_" and "hydra/sweeper" not in str(entry):
                self._remark(("defaults",), f"{label(entry)} is left out; add it to `run` as an override")
        keys: dict[str, Any] = {}
        if name in _SAMPLERS:
            keys["sampler"] = {"type": name}
        elif name:
            self._remark(key, f"{name} has no equivalent, so the default sampler is used")
        if options.get("n_startup_trials"):
            keys.setdefault("sampler", {})["startup_trials"] = options.pop("n_startup_trials")
        if isinstance(options.get("seed"), int):
            keys["seed"] = options.pop("seed")
        self._remark_on_leftovers(options, key)
        return keys

    def _space(self, sweeper: dict[str, Any]) -> dict[str, Any]:
        """Return the space for `params`, and for the `search_space` of older configs."""
        space = {}
        for written, value in as_section(sweeper.pop("params", None), (*_SWEEPER, "params")).items():
            name = str(written).lstrip("+")
            if name != str(written):  # No `style` adds Hydra's `+`, so the value is placed in the command.
                self._run.append(f"{written}={{config.{name}}}")
            space[name] = _form_of_an_override(name, value, (*_SWEEPER, "params", written))
        for name, entry in as_section(sweeper.pop("search_space", None), (*_SWEEPER, "search_space")).items():
            key = (*_SWEEPER, "search_space", name)
            entry = as_section(entry, key)
            space[name] = _form_of_a_distribution(entry, key)
            self._remark_on_leftovers(entry, key)
        if not space:
            raise refusal("names no parameter", "give the config that has `hydra.sweeper.params`", _SWEEPER)
        return space


def _form_of_an_override(name: str, value: Any, key: KeyPath) -> Any:
    """Return what a space has for a sweep such as `tag(log, interval(0.1, 1))`, as the Optuna sweeper reads it."""
    if not isinstance(value, str):
        return as_constant(value)
    try:
        from hydra.core.override_parser.overrides_parser import OverridesParser
        from hydra.errors import HydraException
    except ImportError:
        raise refusal("needs Hydra's own parser", "install 'tunekit-ray[hydra]'", key) from None
    try:
        [override] = OverridesParser.create().parse_overrides([f"{name}={value}"])
    except HydraException as error:
        cause = " ".join(str(error).partition("\nSee http")[0].split())
        raise refusal(f"Hydra cannot read it: {cause}", "correct it", key) from None
    sweep: Any = override.value()
    if not override.is_sweep_override():
        return as_constant(_plain(sweep))
    if override.is_interval_sweep():
        is_whole = isinstance(sweep.start, int) and isinstance(sweep.end, int)
        return range_form(sweep.start, sweep.end, is_whole, "log" in sweep.tags)
    if override.is_range_sweep() and not sweep.shuffle and sweep.step > 0:
        # Unlike Hydra's basic sweeper, the Optuna sweeper includes the end of a range.
        is_whole = all(isinstance(number, int) for number in (sweep.start, sweep.stop, sweep.step))
        return range_form(
            sweep.start, sweep.stop, is_whole, False, None if is_whole and sweep.step == 1 else sweep.step
        )
    if "glob(" in value:
        raise refusal("`glob` needs the project's config groups", "list its choices", key)
    return {"choice": list(map(_plain, override.sweep_iterator()))}


def _form_of_a_distribution(entry: dict[str, Any], key: KeyPath) -> Any:
    """Return what a space has for an entry such as `{type: float, low: 0.1, high: 1, log: true}`."""
    kind = entry.pop("type", None)
    if kind == "categorical" and isinstance(entry.get("choices"), list):
        return {"choice": entry.pop("choices")}
    if kind not in ("int", "float") or not {"low", "high"} <= entry.keys():
        raise refusal(
            "is no distribution of the sweeper's", "give it a `type`, with `low` and `high` or `choices`", key
        )
    return range_form(
        entry.pop("low"), entry.pop("high"), kind == "int", entry.pop("log", False), entry.pop("step", None)
    )


def _plain(value: Any) -> Any:
    """Return a parsed value with plain texts in place of the objects in which Hydra keeps quoted ones."""
    if isinstance(value, list):
        return list(map(_plain, value))
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    return getattr(value, "text", value)
