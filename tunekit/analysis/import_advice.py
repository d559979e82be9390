"""Say when `import_once` is worth setting, in the same words before a search and after it."""

from tunekit.basics.units import format_duration

_FEWEST_SECONDS = 5.0
_SMALLEST_SHARE = 0.1


def is_worth_importing_once(saved_seconds: float, search_seconds: float) -> bool:
    """Tell whether the saving is large enough to mention, both in seconds and as a share of the search."""
    return saved_seconds >= max(_FEWEST_SECONDS, _SMALLEST_SHARE * search_seconds)


def import_once_advice(setting: str, import_seconds: float, saved_seconds: float) -> str:
    """Return the advice. `setting` is what the user would type to turn `import_once` on."""
    return (
        f"Each trial takes {format_duration(import_seconds)} to import the code. If trials may share what the top of "
        f"the file makes, {setting} saves about {format_duration(saved_seconds)} of such a search."
    )
