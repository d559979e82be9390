"""Whether a search can go on under an edited experiment."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from tunekit.basics.errors import Problem
from tunekit.basics.secrets import masked, masked_source, may_be_replaced
from tunekit.basics.values import label

COMPARABLE_IF_EQUAL = ("trainable", "command", "metric", "mode", "score", "epochs", "steps", "ranks", "repeats")
FIX = "change it back, or start anew with --fresh or fresh=True (which keeps the old folder), or another output"


def unsound_changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[Problem]:
    """Both are `Experiment.describe()`. A range may change, as every old score still fits its config."""
    if old.get("is_lost"):
        return  # The journal is damaged, and has nothing to compare with.
    # How a restart goes on does not bear on the scores.
    old, new = (
        {**side, "command": side["command"] | {"resume": []}} if side.get("command") else side for side in (old, new)
    )
    for key in COMPARABLE_IF_EQUAL:
        is_longer = key in ("epochs", "steps") and 0 < (old.get(key) or 0) < (new.get(key) or 0)
        has_more_seeds = key == "repeats" and 1 < old.get(key, 1) < new[key]
        if key in old and old[key] != new.get(key) and not (is_longer or has_more_seeds):
            yield _changed((key,), *(masked_source(label(side.get(key)), ()) for side in (old, new)))
    if "space" not in old:
        yield Problem(("output",), "holds the search of a Tuner, which only Tune could resume", FIX)
        return
    before, after = _roles(old["space"]), _roles(new["space"])
    for name in dict.fromkeys([*before, *after]):
        if before.get(name) != after.get(name) or _is_changed_behind_its_mask(name, old["space"], new["space"]):
            changed = _changed(("space", *name.split(".")), before.get(name, "absent"), after.get(name, "absent"))
            yield replace(
                changed, fix=f"{FIX}, where `warm_start: [this search's folder]` starts from its best configs"
            )


def _roles(space: Mapping[str, Any]) -> dict[str, str]:
    """Secrets are masked first, so a new token is no change."""
    roles = {name: label(masked(value, name)) for name, value in space["constants"].items()}
    for name, form in space["searched"].items():
        kind = "a choice" if {"choice", "grid"} & set(form) else "a range"
        roles[name] = f"{kind} when {label(form['when'])}" if "when" in form else kind
    return roles


def _is_changed_behind_its_mask(name: str, *spaces: Mapping[str, Any]) -> bool:
    before, after = (space["constants"].get(name) for space in spaces)
    return before != after and not (may_be_replaced(before, name) or may_be_replaced(after, name))


def _changed(key: tuple[str, ...], before: str, after: str) -> Problem:
    return Problem(key, f"was {before} when this search began, and is now {after}", FIX)
