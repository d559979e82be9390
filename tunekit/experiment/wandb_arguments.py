"""Under `style: wandb`, give a program its values exactly as W&B's agent does: as arguments, and in `wandb.config`."""

import json
from collections.abc import Callable, Mapping
from typing import Any

WANDB_VARIABLE = "WANDB_SWEEP_PARAM_PATH"
WANDB_PARAMETERS = "wandb-config.yaml"


def _flag_or_value(name: str, value: Any) -> list[str]:
    if isinstance(value, bool):
        return [f"--{name}"] if value else []
    return [f"--{name}={value}"]


_WORDS_OF_ONE_VALUE: dict[str, Callable[[str, Any], list[str]]] = {
    "${args}": lambda name, value: [f"--{name}={value}"],
    "${args_no_hyphens}": lambda name, value: [f"{name}={value}"],
    "${args_no_equals}": lambda name, value: [f"--{name}", str(value)],
    "${args_no_boolean_flags}": _flag_or_value,
    "${args_append_hydra}": lambda name, value: [f"+{name}={value}"],
    "${args_override_hydra}": lambda name, value: [f"++{name}={value}"],
    "${args_none}": lambda name, value: [],  # This one is tunekit's own, for a command that takes no values.
}
MACROS = (*_WORDS_OF_ONE_VALUE, "${args_json}")


def expanded(macro: str, config: Mapping[str, Any]) -> list[str]:
    """Return the words that stand for a macro. A list or a nested mapping is one word of Python."""
    values = _as_sent(config)
    if macro == "${args_json}":
        return [json.dumps(values)]
    return [word for name, value in values.items() for word in _WORDS_OF_ONE_VALUE[macro](name, value)]


def sweep_parameters(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the content of the file from which `wandb.init` takes a sweep's values, over the script's own."""
    return {"wandb_version": 1, **{name: {"value": value} for name, value in _as_sent(config).items()}}


def _as_sent(value: Any) -> Any:
    """Return the value as it comes from W&B's server, whose JSON has no whole floats."""
    if isinstance(value, Mapping):
        return {name: _as_sent(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_sent, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value
