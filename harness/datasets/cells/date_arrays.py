"""Vectorized timestamp parsing, with the same results as dates.py.

A cell's pattern is its text with every digit replaced by 0. Cells of one pattern have their fields at the same offsets,
so the regular expression runs once for each pattern, and the rest is array arithmetic.
"""

import re
from functools import cache
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from harness.datasets.cells.dates import (
    FIELD_ORDERS,
    MONTHS,
    TIMESTAMP_PATTERN,
    TWO_DIGIT_YEAR_PIVOT,
    resolve_date_groups,
)
from harness.datasets.dataset import Floats

Integers = NDArray[np.int64]
_MAX_PATTERNS = 2000
_MAX_FRACTION_DIGITS, _MAX_FRACTIONAL_S = 6, 2**32
"""Within these limits, distinct timestamps are distinct in float64."""


def parse_timestamps(
    digits: NDArray[np.uint8], starts: NDArray[np.int32], codes: NDArray[np.int32], patterns: Any
) -> dict[str, Floats]:
    """Return the epoch seconds under each field order that parses every cell. Equal arrays are the same object.

    `digits` is the text minus ord("0"), `starts` has each cell's offset in it, and `codes` has each cell's index in
    `patterns`, an Arrow array. The result is also empty for some dates that only dates.py can parse.
    """
    if len(patterns) > _MAX_PATTERNS:
        return {}
    matches = [
        match
        for pattern in patterns.to_pylist()
        if pattern.isascii() and (match := TIMESTAMP_PATTERN.fullmatch(pattern.lower()))
    ]
    if len(matches) < len(patterns):
        return {}
    if len(matches) == 1:  # All cells have one width, so the text is a matrix.
        seconds_by_order = _parse_pattern_cells(matches[0], digits.reshape(len(codes), -1))
    else:
        seconds_by_order = {order: np.empty(len(codes)) for order in FIELD_ORDERS}
        sorted_cells = np.argsort(codes.astype(np.int16), kind="stable")
        for match, cells in zip(matches, np.split(sorted_cells, np.cumsum(np.bincount(codes))[:-1]), strict=True):
            pattern_seconds = _parse_pattern_cells(match, sliding_window_view(digits, match.end())[starts[cells]])
            seconds_by_order = {order: values for order, values in seconds_by_order.items() if order in pattern_seconds}
            for order, values in seconds_by_order.items():
                values[cells] = pattern_seconds[order]
    return {
        order: next(other for other in seconds_by_order.values() if other is values or np.array_equal(other, values))
        for order, values in seconds_by_order.items()
    }


def _parse_pattern_cells(match: re.Match[str], digits: NDArray[np.uint8]) -> dict[str, Floats]:
    """Return the epoch seconds of the cells of one pattern, one in each row of `digits`, for each valid order."""

    @cache
    def parse_field(group: str) -> Any:
        if (match[group] or "").isalpha():
            return np.int64(MONTHS.index(match[group][:3]) + 1)
        # The narrowest type that can represent the field is the fastest.
        start, stop = match.span(group)
        value: Any = np.min_scalar_type(10 ** (stop - start)).type(0)
        for offset in range(start, stop):
            value = value * 10 + digits[:, offset]
        return value.astype(np.int64)

    @cache
    def compute_seconds(groups: tuple[str, ...]) -> Floats | None:
        """`groups` names the year, month and day groups, and is empty for a time of day."""
        fraction_digit_count = len(match["fraction"] or "")
        days = (
            _compute_epoch_days(
                parse_field(groups[0]), parse_field(groups[1]), parse_field(groups[2]), len(match[groups[0]])
            )
            if groups
            else 0
        )
        if (
            days is None
            or fraction_digit_count > _MAX_FRACTION_DIGITS
            or parse_field("minute").max() > 59
            or parse_field("seconds").max() > 69
        ):
            return None
        hours = parse_field("hour") % 12 + 12 * (match["half"] == "pm") if match["half"] else parse_field("hour")
        offset_minutes = (parse_field("zone_hour") * 60 + parse_field("zone_minute")) * (
            -1 if match["sign"] == "-" else 1
        )
        integer_seconds = ((days * 24 + hours) * 60 + parse_field("minute") - offset_minutes) * 60 + parse_field(
            "seconds"
        )
        if not fraction_digit_count:
            return np.asarray(integer_seconds, np.float64)
        # Both operands are exact, so the result is rounded once.
        exact: Floats = (
            integer_seconds * 10**fraction_digit_count + parse_field("fraction")
        ) / 10**fraction_digit_count
        return exact if np.abs(integer_seconds).max() < _MAX_FRACTIONAL_S else None

    orders = {order: resolve_date_groups(match, order) if match["first"] else () for order in FIELD_ORDERS}
    seconds_by_order = {order: compute_seconds(groups) for order, groups in orders.items() if groups is not None}
    return {order: values for order, values in seconds_by_order.items() if values is not None}


def _compute_epoch_days(year: Integers, month: Integers, day: Integers, year_digit_count: int) -> Integers | None:
    """Return the days since 1970-01-01, or None if any date is invalid."""
    if year_digit_count == 2:
        year = year + np.where(year >= TWO_DIGIT_YEAR_PIVOT, 1900, 2000)
    if min(year.min(), month.min(), day.min()) < 1 or month.max() > 12:
        return None
    months = (year - 1970) * 12 + (month - 1)
    min_month = months.min()
    month_start_days = np.arange(min_month, months.max() + 2).astype("M8[M]").astype("M8[D]").view(np.int64)
    months -= min_month
    days: Integers = month_start_days.take(months) + (day - 1)
    return days if (days < month_start_days[1:].take(months)).all() else None
