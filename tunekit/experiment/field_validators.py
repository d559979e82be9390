"""Turn what people type for a top-level key into what the `Experiment` holds.

These functions run before pydantic checks the key's type. Each passes on a value that it does not know, so that
pydantic refuses it in the usual way.
"""

import os
import re
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote, urlsplit

from pathspec import GitIgnoreSpec

from tunekit.basics.errors import refusal
from tunekit.basics.secrets import masked_uri
from tunekit.importers.optuna_history import GivenStudy

MODES = {"minimize": "min", "minimise": "min", "maximize": "max", "maximise": "max"}
BOOLEAN_WORDS = {"no": False, "off": False, "false": False, "yes": True, "on": True, "true": True}
_STORAGE_SCHEMES = ("s3", "gs", "gcs", "abfs", "abfss", "hdfs")


def as_keyword(value: object) -> object:
    """Accept a word in any case, and `minimize` or `maximize` for `min` or `max`."""
    if not isinstance(value, str):
        return value
    return MODES.get(value.lower(), value.lower())


def as_name(value: object) -> object:
    """Accept a number as a search's name too, and refuse a name that cannot be that of its folder."""
    if isinstance(value, int | float) and not isinstance(value, bool):
        return str(value)
    if isinstance(value, str) and (re.search(r"[/\\\x00-\x1f]", value) or not value.strip(". ")):
        raise refusal(f"{value!r} cannot name a folder", "leave out slashes, and use `output` for a path")
    return value


def as_path(value: object) -> object:
    """Expand `~` and `$NAME` in a path. A variable that is not set is refused, or it would name a folder."""
    if not isinstance(value, str | os.PathLike):
        return value
    path = os.path.expanduser(os.path.expandvars(value))
    if unset := re.search(r"\$\{?([A-Za-z_]\w*)", path):
        raise refusal(f"the environment variable {unset[1]} is not set", "set it, or write the path out")
    if not path or "\0" in path:
        raise refusal(f"{path!r} is not a path", "write one like runs/first")
    return path


def as_gitignore_line(value: object) -> object:
    """Accept a path as a pattern too, and refuse a pattern that can match no file."""
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, str) and not _can_match_a_file(value):
        raise refusal(f"{value!r} matches no file", 'write a line as in .gitignore, like out or "*.ckpt"')
    return value


def _can_match_a_file(line: str) -> bool:
    """Tell whether this is one valid line of a .gitignore file, and not a blank or a comment."""
    if "\0" in line or "\n" in line:
        return False
    try:
        return GitIgnoreSpec.from_lines([line]).patterns[0].include is not None
    except (ValueError, IndexError, re.error):
        return False


def as_storage(value: object) -> object:
    """Return a folder's path, or the URI of a known kind of store. A URI with credentials in it is refused."""
    path = as_path(value)
    if not isinstance(path, str) or "://" not in path:
        return path
    parts = urlsplit(path)
    if parts.scheme == "file":
        return unquote(parts.path)
    if parts.scheme not in _STORAGE_SCHEMES:
        raise refusal(f"`{parts.scheme}://` is not known", f"use a shared folder, or {', '.join(_STORAGE_SCHEMES)}")
    if masked_uri(path) != path:
        raise refusal("its credentials would be recorded with every checkpoint", "give them in the environment")
    return path


def as_trainable(value: object) -> object:
    """Accept the training code itself, or a text that names it. The text may begin with a path, so it is expanded."""
    if value is None or callable(value):
        return value
    if not isinstance(value, str):
        raise refusal(f"{value!r} names no training code", "write it like train.py:train")
    return as_path(value)


def as_warm_start(value: object, validate_as_text: Callable[[object], str]) -> str:
    """Return one entry of `warm_start`: a path, a URL, or a `GivenStudy` for an Optuna `Study`.

    A `GivenStudy` bypasses pydantic's validation, which would make it a plain text and so drop its configs.
    """
    if _is_a_study(value):
        return GivenStudy.of(value)
    if isinstance(value, GivenStudy):
        return value
    return validate_as_text(as_path(value))


def _is_a_study(value: object) -> bool:
    """Tell whether this is an Optuna `Study`, without importing Optuna."""
    return hasattr(value, "study_name")


def as_list(value: object) -> object:
    """Accept a single entry in place of a list of one, and null in place of an empty list."""
    if value is None:
        return []
    if isinstance(value, str | os.PathLike) or _is_a_study(value):
        return [value]
    return value


def as_mapping(value: object) -> object:
    """Accept null for an empty mapping. That is how YAML reads a key with nothing below it."""
    if value is None:
        return {}
    return value


def or_off(value: object) -> object:
    """Accept `off`, `none` and `false` for a limit that is not set."""
    if str(value).lower() in ("off", "none", "false"):
        return None
    return value


def on_by_default(value: object) -> object:
    """Accept a switch for a section. `false` turns it off, which is held as `None`. `true` or null gives defaults."""
    if isinstance(value, str):
        value = BOOLEAN_WORDS.get(value.lower(), value)
    if value is False:
        return None
    if value is True or value is None:
        return {}
    return value


def off_by_default(value: object) -> object:
    """Accept a switch for a section as `on_by_default` does, except that null leaves it off."""
    if value is None:
        return None
    return on_by_default(value)


def as_typed_section(value: object) -> Any:
    """Accept a bare name for a sampler or a scheduler: `asha` is short for `{type: asha}`, and null for `none`."""
    if value is False:
        raise refusal("false names none of its kinds", "write `none` to turn it off")
    if value is None:
        return {"type": "none"}
    if isinstance(value, str):
        return {"type": value.lower()}
    return value
