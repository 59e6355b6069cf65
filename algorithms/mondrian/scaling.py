"""Scaling rows to points. A Mondrian tree splits long sides first, so each feature's finite range is mapped to [0, 1].

Outliers are excluded from that range, since one of them would collapse the other values and hide the feature.

A point is float32, padded with zeros to a multiple of POINT_LANES. Missing values and infinities have reserved
coordinates just outside the range. A constant feature is 0 at every finite value, so it is never split.
"""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from algorithms.mondrian.bounding_boxes import POINT_LANES
from algorithms.tables.encoding import Floats
from sim import DIVIDE, STEP, Array, Machine, charge, inline, kernel, touch
from sim.jit import Record
from sim.machine.state import declare_fields

FEATURE_SCALE_DTYPE = np.dtype([*declare_fields("f8", "origin span"), ("missing", "i8")])
"""The value that maps to 0, the range that maps to a length of 1, and whether a missing value was seen."""
type FeatureScales = NDArray[Any]

_TAIL_LENGTH, _OUTLIER_GAP_FACTOR, _MIN_ROWS_FOR_OUTLIERS = 48, 10.0, 64
"""Outliers are in the outer third of a tail, beyond a gap of _OUTLIER_GAP_FACTOR times the inner range."""
TAILS_DTYPE = np.dtype([("kept", "i8", 2), ("ends", "f8", (2, _TAIL_LENGTH))])
"""A feature's extreme distinct finite values, descending: side 0 has the smallest, negated, and side 1 the largest.
`kept` is each side's length. Pickled learners contain these field names."""

MISSING_COORDINATE, INFINITY_MARGIN = -0.3, 0.15
_MAX_VALUE, _MAX_COORDINATE = sys.float_info.max / 2, 1e30
"""Limits on values and on points, within which no difference and no distance overflows."""


def compute_point_width(feature_count: int) -> int:
    """Return `feature_count` rounded up to a multiple of POINT_LANES."""
    return -(-feature_count // POINT_LANES) * POINT_LANES


@inline
def _clip_value(value: float) -> float:
    return min(max(value, -_MAX_VALUE), _MAX_VALUE)


@inline
def _insert_tail_value(tail: Record, side: int, value: float) -> bool:
    """Insert `value` if it is extreme. Return whether the other side may need it: until full, both have every value."""
    extremes, length, position = tail["ends"][side], tail["kept"][side], 0
    if length == _TAIL_LENGTH and (value <= extremes[_TAIL_LENGTH - 1] or value == extremes[0]):
        return True
    for index in range(length):
        position += extremes[index] > value
    if position < length and extremes[position] == value:
        return bool(length == _TAIL_LENGTH)
    for index in range(min(length, _TAIL_LENGTH - 1), position, -1):
        extremes[index] = extremes[index - 1]
    extremes[position], tail["kept"][side] = value, min(length + 1, _TAIL_LENGTH)
    return True


@kernel
def update_feature_ranges(machine: Machine | None, scales: FeatureScales, tails: NDArray[Any], block: Floats) -> None:
    """Update `tails` and `scales` with the rows of `block`.

    Existing points stay valid: they are all 0 in a feature that varies for the first time, so it can take any span.
    """
    for row in range(len(block)):
        for feature in range(len(scales)):
            tail, value = tails[feature], _clip_value(block[row, feature]) + 0.0
            if np.isfinite(block[row, feature]):
                if tail["kept"][0] == 0:
                    scales[feature]["origin"] = value
                if _insert_tail_value(tail, 1, value):
                    _insert_tail_value(tail, 0, -value)
            elif np.isnan(block[row, feature]):
                scales[feature]["missing"] = 1
    for feature in range(len(scales)):
        if scales[feature]["span"] == 0:
            scales[feature]["span"] = tails[feature]["ends"][0, 0] + tails[feature]["ends"][1, 0]
    charge(machine, STEP, 6 * block.size)


@inline
def _find_inlier_bound(tail: Record, side: int, max_outlier_count: int) -> float:
    """Return one side's greatest value, excluding any outliers among its first `max_outlier_count`."""
    extremes = tail["ends"]
    for position in range(max_outlier_count, 0, -1):
        if extremes[side, position - 1] - extremes[side, position] > _OUTLIER_GAP_FACTOR * (
            extremes[side, position] + extremes[1 - side, max_outlier_count]
        ):
            return float(extremes[side, position])
    return float(extremes[side, 0])


@kernel
def fit_scales(scales: FeatureScales, tails: NDArray[Any], row_count: int) -> float:
    """Refit `scales` to `tails`, which invalidates existing points. Return the largest factor of change."""
    max_change = 1.0
    for feature in range(len(scales)):
        scale, tail = scales[feature], tails[feature]
        if scale["span"] > 0:
            max_outlier_count = (tail["kept"][0] - 1) // 3 if row_count >= _MIN_ROWS_FOR_OUTLIERS else 0
            low, high = -_find_inlier_bound(tail, 0, max_outlier_count), _find_inlier_bound(tail, 1, max_outlier_count)
            union_span = max(high, scale["origin"] + scale["span"]) - min(low, scale["origin"])
            max_change = max(max_change, union_span / min(high - low, scale["span"]))
            scale["origin"], scale["span"] = low, high - low
    return max_change


@inline
def _scale_value(scale: Record, value: float) -> float:
    """Return the coordinate of `value`. It is NaN only for a query's missing value where training had none."""
    if value != value:
        return MISSING_COORDINATE if scale["missing"] else np.nan
    if np.isinf(value):
        return 1 + INFINITY_MARGIN if value > 0 else -INFINITY_MARGIN
    if scale["span"] == 0:
        return 0.0
    scaled = (_clip_value(value) - scale["origin"]) / scale["span"]
    return float(min(max(scaled, -_MAX_COORDINATE), _MAX_COORDINATE) + 0.0)


@inline
def unscale_threshold(scale: Record, threshold: float) -> float:
    """Convert `threshold` from point coordinates to the feature's units."""
    edge = (np.float64(threshold) + np.nextafter(np.float32(threshold), np.float32(np.inf))) / 2
    value = scale["origin"] + edge * scale["span"]
    if scale["span"] == 0 and threshold >= 0:
        return float(value)
    return float(value if np.float32(_scale_value(scale, value)) <= threshold else np.nextafter(value, -np.inf))


@kernel
def scale_rows(
    machine: Machine | None, scales: FeatureScales, block: Floats, points: Array, first_row: int, width: int
) -> None:
    """Write the points of `block`, starting at point `first_row`. The padding must already be zero."""
    for row in range(len(block)):
        start = (first_row + row) * width
        touch(machine, points, start, start + width, True)
        for feature in range(len(scales)):
            points.data[start + feature] = _scale_value(scales[feature], block[row, feature])
    charge(machine, DIVIDE, block.size)
