"""Check whether a search can be resumed under an edited experiment.

It can as long as the old scores stay comparable with the new ones. A budget or the bounds of a range may change, but
not the code, the objective, or a constant of the training.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from tunekit.basics import spelling
from tunekit.basics.errors import KeyPath, Problem
from tunekit.basics.secrets import masked, masked_source, may_be_replaced
from tunekit.basics.values import label

COMPARABLE_IF_EQUAL = ("trainable", "command", "metric", "mode", "score", "epochs", "steps", "ranks", "repeats")


def unsound_changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[Problem]:
    """Yield a problem for each edit that would make the old scores incomparable. Both are `Experiment.describe()`."""
    if old.get("is_lost"):
        return  # A damaged journal has lost its experiment, so there is nothing to compare with.
    old, new = _without_resume_arguments(old), _without_resume_arguments(new)
    for key in COMPARABLE_IF_EQUAL:
        before, after = old.get(key), new.get(key)
        if key in old and before != after and not _is_an_allowed_raise(key, before, after):
            yield _changed((key,), masked_source(label(before), ()), masked_source(label(after), ()), _fix())
    if "space" in old:
        yield from _unsound_changes_of_the_space(old["space"], new["space"])
    else:
        yield Problem(("output",), "holds the search of a Tuner, which only Tune could resume", _fix())


def _without_resume_arguments(described: Mapping[str, Any]) -> Mapping[str, Any]:
    """Blank out `command.resume`, which may change, since it only says how a restart goes on."""
    if not described.get("command"):
        return described
    return {**described, "command": described["command"] | {"resume": []}}


def _is_an_allowed_raise(key: str, before: Any, after: Any) -> bool:
    """Tell whether this is a longer training, or more seeds for a search that had `repeats` already."""
    if key in ("epochs", "steps"):
        return bool(before and after and before < after)
    return key == "repeats" and bool(1 < before < after)


def _unsound_changes_of_the_space(old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[Problem]:
    """Yield a problem for each name that was added or removed, has another role, or is a changed constant."""
    old_roles, new_roles = _roles(old), _roles(new)
    for name in old_roles | new_roles:
        before, after = old_roles.get(name, "absent"), new_roles.get(name, "absent")
        if before != after or _is_changed_behind_its_mask(name, old["constants"], new["constants"]):
            yield _changed(("space", *name.split(".")), before, after, _fix_for_a_space())


def _roles(space: Mapping[str, Any]) -> dict[str, str]:
    """Return in words what each name in the space is: a constant's value, "a choice" or "a range", with its condition.

    Bounds and choices are left out, since every old score still fits its own config when they change. Secrets are
    masked, so a new token is no change.
    """
    roles = {name: label(masked(value, name)) for name, value in space["constants"].items()}
    for name, form in space["searched"].items():
        roles[name] = "a choice" if "choice" in form or "grid" in form else "a range"
        if "when" in form:
            roles[name] += f" when {label(form['when'])}"
    return roles


def _is_changed_behind_its_mask(name: str, old_constants: Mapping[str, Any], new_constants: Mapping[str, Any]) -> bool:
    """Tell whether a constant has changed that is only masked to be safe, and may well bear on the training."""
    before, after = old_constants.get(name), new_constants.get(name)
    is_a_credential = may_be_replaced(before, name) or may_be_replaced(after, name)
    return before != after and not is_a_credential


def _changed(key: KeyPath, before: str, after: str, fix: str) -> Problem:
    return Problem(key, f"was {before} when this search began, and is now {after}", fix)


def _fix() -> str:
    fresh = spelling.option("fresh")
    return f"change it back, or start anew with {fresh} (which keeps the old folder), or another output"


def _fix_for_a_space() -> str:
    return f"{_fix()}, where `warm_start: [this search's folder]` starts from its best configs"
