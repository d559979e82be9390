"""Ranges as other tools write them. To tunekit they are constants, so it says how it would spell them."""

import re
from collections.abc import Mapping
from typing import Any

from tunekit.importers.wandb_sweep import form_of

_CALL = re.compile(r"(tag\(log, *)?(choice|range|interval|(?:log|q)?uniform|randint)\((.*?)\)\)?")
_ENDS = (("min", "max"), ("low", "high"), ("lower", "upper"), ("min_value", "max_value"))
_KINDS = ("distribution", "type", "_type", "parameter_type", "value_type", "scaling", "scale")
_OPTIONS = {*_KINDS, "name", "log", "log_scale", "q", "step", "is_ordered", "probabilities"}
_OF_WANDB = {"distribution", "min", "max", "q", "mu", "sigma", "a", "b"}


def own_spelling(value: Any) -> str | None:
    """For W&B's, Ax's, NNI's and Hydra's forms."""
    if isinstance(value, str) and (call := _CALL.fullmatch(value.strip())):
        kind = {"interval": "uniform", "quniform": "uniform", "range": "int", "randint": "int"}.get(call[2], call[2])
        return f"{{{'log' * bool(call[1])}{kind}: [{call[3]}]}}"
    if not isinstance(value, Mapping):
        return None
    if "distribution" in value and value.keys() <= _OF_WANDB and (form := form_of(value)):
        return repr(form).replace("'", "")
    kind = " ".join(str(value.get(key, "")) for key in _KINDS).lower()
    own = {key: item for key, item in value.items() if key not in _OPTIONS}
    listed = (
        next(iter(own.values())) if len(own) == 1 and own.keys() <= {"values", "choices", "bounds", "_value"} else None
    )
    if isinstance(listed, list) and ("choice" in kind or own.keys() <= {"values", "choices"}):
        return f"{{choice: {listed}}}"
    ends = listed or next(([own[low], own[high]] for low, high in _ENDS if own.keys() == {low, high}), None)
    if isinstance(ends, list) and all(type(end) in (int, float) for end in ends):
        is_log = "log" in kind or value.get("log") or value.get("log_scale")
        is_whole = "int" in kind or (not kind.strip() and all(isinstance(end, int) for end in ends))
        return f"{{{'log' * bool(is_log)}{'int' if is_whole else 'uniform'}: {ends[:2]}}}"
    return None
