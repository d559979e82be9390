"""Write what several commands print in the same way."""

import io
from typing import Any

from ruamel.yaml import YAML

from tunekit.analysis.wording import harmless


def say(text: str) -> None:
    """Print users' text safely, and at once, so that it keeps its place among a running trial's own output."""
    print(harmless(text), flush=True)


def yaml_text(experiment: Any, width: int) -> str:
    """Return an experiment as people write one: with its keys in their own order, and its innermost parts inline."""
    yaml = YAML(typ="safe", pure=True)
    yaml.default_flow_style = None
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    yaml.width = width
    text = io.StringIO()
    yaml.dump(experiment, text)
    return text.getvalue()
