"""Sizes and durations as people write them. As for cgroups and Docker, 4K and 4KiB are 4,096 bytes; 4KB is 4,000."""

import re
from fractions import Fraction

_SIZE_PATTERN = re.compile(r"(\d{1,20}(?:\.\d{1,20})?) ?(?:([kmgt])(i?b?)|b?)", re.IGNORECASE | re.ASCII)
_SECONDS_PER_UNIT = {"ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_DURATION_PATTERN = re.compile(
    rf"(\d{{1,20}}(?:\.\d{{1,20}})?) ?({'|'.join(_SECONDS_PER_UNIT)})?", re.IGNORECASE | re.ASCII
)


def parse_size(text: str) -> int:
    """Return the bytes in a size such as "4KiB", or raise ValueError."""
    match = _SIZE_PATTERN.fullmatch(text.strip())
    if match is None:
        raise ValueError(f"{text[:40]!r} is not a size; write one like 4096, 4KiB or 1.5GiB")
    number, prefix, suffix = match.groups()
    base = 1000 if prefix and suffix.lower() == "b" else 1024
    return int(Fraction(number) * base ** ("kmgt".index(prefix.lower()) + 1 if prefix else 0))


def format_size(size_bytes: float) -> str:
    """Format `size_bytes` with three significant digits and a binary unit."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size_bytes < 999.5:
            return f"{size_bytes:.3g} {unit}"
        size_bytes /= 1024
    return f"{size_bytes:.3g} TiB"


def parse_duration(text: str) -> float:
    """Return the seconds in a duration such as "10min", or raise ValueError."""
    match = _DURATION_PATTERN.fullmatch(text.strip())
    if match is None:
        raise ValueError(f"{text[:40]!r} is not a duration; write one like 90s, 10min or 1.5h")
    return float(match[1]) * _SECONDS_PER_UNIT[(match[2] or "s").lower()]


def format_duration(seconds: float) -> str:
    """Format `seconds` in the largest unit of which there are at least two."""
    unit = next((unit for unit in ("d", "h", "min") if seconds >= 2 * _SECONDS_PER_UNIT[unit]), "s")
    count = seconds / _SECONDS_PER_UNIT[unit]
    return f"{count:,.0f} {unit}" if count >= 10 else f"{count:.2g} {unit}"
