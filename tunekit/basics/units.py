"""Durations and sizes, as people write and read them."""

import math
import re
from collections.abc import Mapping

from tunekit.basics.errors import refusal

_SECONDS = {
    **dict.fromkeys(["ms"], 0.001),
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], 1.0),
    **dict.fromkeys(["m", "min", "mins", "minute", "minutes"], 60.0),
    **dict.fromkeys(["h", "hr", "hrs", "hour", "hours"], 3600.0),
    **dict.fromkeys(["d", "day", "days"], 86400.0),
}
_NUMBER = r"\d+(?:\.\d*)?|\.\d+"
_DURATION_PART = re.compile(rf"\s*({_NUMBER})\s*([a-z]+)\s*")
_SIZE = re.compile(rf"({_NUMBER})\s*(?:([kmgt])(i?))?b?")


def parse_duration(value: object) -> float:
    """Seconds, from `90`, `90s`, `1.5m`, `90 min` or `1h30m`."""
    seconds = math.nan
    if isinstance(value, int | float) and not isinstance(value, bool):
        seconds = float(min(value, 1e300))
    elif hasattr(value, "total_seconds"):
        seconds = value.total_seconds()
    elif isinstance(value, str) and len(value) < 100:
        text = value.strip().lower()
        parts = _DURATION_PART.findall(text)
        if re.fullmatch(_NUMBER, text):
            seconds = float(text)
        elif parts and not _DURATION_PART.sub("", text):
            seconds = sum(float(number) * _SECONDS.get(unit, math.nan) for number, unit in parts)
    if not 0 < seconds < 1e12:
        raise refusal(f"{value!r} is not a positive duration", "write it like 90s, 1.5m, 2h or 1h30m")
    return seconds


def parse_size(value: object) -> int:
    """Bytes, from `2GB` (powers of 1000), `512 MiB` (powers of 1024) or a number."""
    size = math.nan
    if isinstance(value, int | float) and not isinstance(value, bool):
        size = float(min(value, 1e300))
    elif isinstance(value, str) and (match := _SIZE.fullmatch(value.strip().lower())):
        number, prefix, binary = match.groups()
        size = float(number) * (1024 if binary else 1000) ** ("kmgt".index(prefix) + 1 if prefix else 0)
    if not 1e6 <= size < 1e18:
        raise refusal(f"{value!r} is not a size of at least 1 MB", "write it like 500MB or 2GiB")
    return round(size)


def format_duration(seconds: float) -> str:
    if seconds < 10:
        return f"{seconds:.2g} s" if seconds >= 0.01 else "0 s"
    if seconds < 180:
        return f"{seconds:.0f} s"
    if seconds < 7200:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"


def format_size(size: float) -> str:
    if 0 < size < 1e6:
        return f"{math.ceil(size / 1e3)} kB"
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB"


def format_amounts(resources: Mapping[str, float]) -> str:
    return " and ".join(
        f"{format_size(amount)} of memory" if name == "memory" else f"{amount:g} {name}"
        for name, amount in resources.items()
    )


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
