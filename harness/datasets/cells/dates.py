"""Dates and times of day as exact seconds since 1970. A time with no offset counts as UTC."""

import re
from contextlib import suppress
from datetime import date
from decimal import Decimal

FIELD_ORDERS = ("ymd", "dmy", "mdy")
MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
TWO_DIGIT_YEAR_PIVOT = 69
"""Two-digit years follow POSIX: 69 to 99 are in the 1900s."""
_FIELD = rf"(?P<{{}}>[0-9]{{{{1,4}}}}|(?:{'|'.join(MONTHS)})[a-z]*)(?:st|nd|rd|th)?"
TIMESTAMP_PATTERN = re.compile(
    r"(?:(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
    rf"{_FIELD.format('first')}(?P<mark>[-/. ]) ?{_FIELD.format('second')}[-/., ]+{_FIELD.format('third')}"
    r"(?:t|,?\s+|$))?"
    r"(?:(?P<hour>[0-9]{1,2}):(?P<minute>[0-5][0-9])(?::(?P<seconds>[0-6][0-9])(?:[.,](?P<fraction>[0-9]+))?)?"
    r"\s?(?P<half>[ap]m)? ?(?:z|utc|gmt)?"
    # With no date and no seconds, 08:00-12:00 is a span of time, and not a time with an offset.
    r"(?:(?(first)|(?(seconds)|(?!)))(?P<sign>[+-])(?P<zone_hour>[0-9]{2}):?(?P<zone_minute>[0-9]{2})?)?)?"
)
_EPOCH = date(1970, 1, 1)


def parse_timestamp(cell: str, order: str) -> Decimal | None:
    """Return the epoch seconds of `cell`, or None. `order` applies only if the cell's field order is ambiguous."""
    match = TIMESTAMP_PATTERN.fullmatch(cell.lower())
    if match is None or not cell:
        return None
    first, _, _, _, hour, minute, seconds, fraction, meridiem, sign, zone_hour, zone_minute = match.groups("")
    days = _compute_epoch_days(match, order) if first else 0
    if days is None:
        return None
    hours = int(hour or 0)
    if meridiem:
        hours = hours % 12 + (12 if meridiem == "pm" else 0)
    offset_minutes = (int(zone_hour or 0) * 60 + int(zone_minute or 0)) * (-1 if sign == "-" else 1)
    minutes = (days * 24 + hours) * 60 + int(minute or 0) - offset_minutes
    return minutes * 60 + Decimal(f"0{seconds}.{fraction}")


def resolve_date_groups(match: re.Match[str], order: str) -> tuple[str, str, str] | None:
    """Return the names of the year, month and day groups of `match`, or None. Digit values do not affect this."""
    groups = ("first", "second", "third")
    first, second, third = fields = match.group(*groups)
    if first.isalpha():
        order = "mdy"
    elif len(first) == 4:
        order = "ymd"
    elif second.isalpha() or (match["mark"] == "." and len(third) == 4):
        order = "dmy"
    elif order == "ymd" and match["mark"] == "/":
        return None
    elif len(third) != 4 and match["mark"] != "/" and set(map(len, fields)) != {2}:
        return None  # A version or a code, such as 1.2.10.
    year, month, day = (groups[order.index(part)] for part in "ymd")
    is_valid = len(match[year]) in (2, 4) and len(match[day]) <= 2 and (match[year] + match[day]).isdigit()
    return (year, month, day) if is_valid else None


def _compute_epoch_days(match: re.Match[str], order: str) -> int | None:
    if groups := resolve_date_groups(match, order):
        year, month, day = match.group(*groups)
        century = 0 if len(year) == 4 else 1900 if int(year) >= TWO_DIGIT_YEAR_PIVOT else 2000
        with suppress(ValueError):
            month_number = MONTHS.index(month[:3]) + 1 if month.isalpha() else int(month)
            return (date(century + int(year), month_number, int(day)) - _EPOCH).days
    return None
