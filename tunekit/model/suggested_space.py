"""Put together the space that an Optuna objective defines as it runs."""

from collections.abc import Mapping
from typing import Any

from tunekit.basics.values import label


def widened(known: Mapping[str, Any] | None, form: Mapping[str, Any]) -> dict[str, Any]:
    """Return a range or choice that covers both, as the bounds may depend on other hyperparameters."""
    kind = next(iter(form))
    if known is None or kind not in known or known == form:
        return dict(form)
    if kind == "choice":
        by_label = {label(value): value for value in [*known[kind], *form[kind]]}
        return {kind: list(by_label.values())}
    lows, highs = zip(known[kind], form[kind], strict=True)
    wider: dict[str, Any] = {kind: [min(lows), max(highs)]}
    step = form.get("step")
    if step and step == known.get("step") and round((lows[0] - lows[1]) / step, 9) % 1 == 0:
        wider["step"] = step  # Both ranges lie on one grid.
    return wider
