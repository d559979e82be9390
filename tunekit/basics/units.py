"""Read durations and sizes as people write them, and format them for messages."""

import math
import re
from collections.abc import Mapping

from tunekit.basics.errors import refusal

_SECONDS_BY_UNIT = {
    "ms": 0.001,
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], 1.0),
    **dict.fromkeys(["m", "min", "mins", "minute", "minutes"], 60.0),
    **dict.fromkeys(["h", "hr", "hrs", "hour", "hours"], 3600.0),
    **dict.fromkeys(["d", "day", "days"], 86400.0),
}
_POWERS_BY_PREFIX = {None: 0, "k": 1, "m": 2, "g": 3, "t": 4}
_NUMBER = r"\d+(?:\.\d*)?|\.\d+"
_NUMBER_AND_UNIT = re.compile(rf"\s*({_NUMBER})\s*([a-z]+)\s*")
_SIZE = re.compile(rf"(?P<number>{_NUMBER})\s*(?:(?P<prefix>[kmgt])(?P<binary>i?))?b?")
_HUGE = 1e300
"""Numbers are capped at this, since a far larger integer cannot become a float."""


def parse_duration(value: object) -> float:
    """Return the seconds in a `timedelta`, or in a value like `90`, `90s`, `1.5m`, `90 min` or `1h30m`."""
    seconds = math.nan  # A value that cannot be read stays NaN, and fails the check of the range below.
    if isinstance(value, int | float) and not isinstance(value, bool):
        seconds = float(min(value, _HUGE))
    elif hasattr(value, "total_seconds"):
        seconds = value.total_seconds()
    elif isinstance(value, str) and len(value) < 100:
        seconds = _seconds_in(value.strip().lower())
    if not 0 < seconds < 1e12:
        raise refusal(f"{value!r} is not a positive duration", "write it like 90s, 1.5m, 2h or 1h30m")
    return seconds


def _seconds_in(text: str) -> float:
    """Return the seconds in a bare number or in parts like `1h` and `30m`. Any other text gives NaN."""
    if re.fullmatch(_NUMBER, text):
        return float(text)
    parts, leftover = _NUMBER_AND_UNIT.findall(text), _NUMBER_AND_UNIT.sub("", text)
    if not parts or leftover:
        return math.nan
    return sum(float(number) * _SECONDS_BY_UNIT.get(unit, math.nan) for number, unit in parts)


def parse_size(value: object) -> int:
    """Return the bytes in a number, or in a text like `2GB` (powers of 1000) or `512 MiB` (powers of 1024)."""
    size = math.nan  # A value that cannot be read stays NaN, and fails the check of the range below.
    if isinstance(value, int | float) and not isinstance(value, bool):
        size = float(min(value, _HUGE))
    elif isinstance(value, str):
        size = _bytes_in(value.strip().lower())
    if not 1e6 <= size < 1e18:
        raise refusal(f"{value!r} is not a size of at least 1 MB", "write it like 500MB or 2GiB")
    return round(size)


def _bytes_in(text: str) -> float:
    """Return the bytes in a text like `2gb` or `512 mib`. Any other text gives NaN."""
    match = _SIZE.fullmatch(text)
    if not match:
        return math.nan
    base = 1024 if match["binary"] else 1000
    return float(match["number"]) * int(base ** _POWERS_BY_PREFIX[match["prefix"]])


def format_duration(seconds: float) -> str:
    """Return the duration, rounded, in a unit that keeps its number short."""
    if seconds < 0.01:
        return "0 s"
    if seconds < 10:
        return f"{seconds:.2g} s"
    if seconds < 180:
        return f"{seconds:.0f} s"
    if seconds < 7200:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"


def format_size(size: float) -> str:
    """Return so many bytes in kB, MB or GB. A small size is rounded up, so that it never reads as nothing."""
    if 0 < size < 1e6:
        return f"{math.ceil(size / 1e3)} kB"
    if size >= 1e9:
        return f"{size / 1e9:.1f} GB"
    return f"{size / 1e6:.0f} MB"


def format_amounts(resources: Mapping[str, float]) -> str:
    """Return Ray's resources in words, such as "2 CPU and 4.0 GB of memory"."""
    return " and ".join(_format_amount(name, amount) for name, amount in resources.items())


def _format_amount(resource: str, amount: float) -> str:
    if resource == "memory":
        return f"{format_size(amount)} of memory"
    return f"{amount:g} {resource}"


def count(number: int, noun: str) -> str:
    """Return the number with its noun, such as "1 trial" or "1,200 trials"."""
    if number == 1:
        return f"{number:,} {noun}"
    return f"{number:,} {noun}s"
