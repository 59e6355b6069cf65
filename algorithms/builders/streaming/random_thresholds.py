"""Random thresholds for extra trees, drawn uniformly between a candidate's minimum and maximum in the node.

The candidate's keys are then clamped to the two around the threshold, so that the exact search has only that split to
score. A dictionary column's values come from an in-memory linear interpolant through MAX_KNOT_COUNT of them, which is
exact for a dictionary of at most that size.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from algorithms.builders.streaming.key_encoding import decode_key, find_floor_key
from algorithms.growing.candidates import compute_feature_rank
from algorithms.growing.hashing import draw_random
from algorithms.tables.encoding import MISSING, Floats
from algorithms.trees.decision_tree import THRESHOLD_FRACTION_BITS
from sim import DIVIDE, STEP, Machine, charge, inline, kernel
from sim.jit import Record

MAX_KNOT_COUNT = 257
INTERPOLANT_DTYPE = np.dtype([("knots", "i8"), ("knot_spacing", "f8"), ("values", "f8", MAX_KNOT_COUNT)])
_MAX_FLOAT32_CELL = 0x7F7FFFFF


def fit_interpolant(interpolant: Record, dictionary: Floats) -> None:
    """Fit `interpolant` to `dictionary`. An infinite value is replaced by the nearest finite one."""
    knot_count = interpolant["knots"] = min(MAX_KNOT_COUNT, len(dictionary))
    interpolant["knot_spacing"] = max(1, len(dictionary) - 1) / max(1, knot_count - 1)
    cells = np.rint(np.arange(knot_count) * interpolant["knot_spacing"]).astype(int)
    values = dictionary[cells.clip(int(dictionary[0] == -np.inf), len(dictionary) - 1 - (dictionary[-1] == np.inf))]
    interpolant["values"][:knot_count] = values.clip(-1e300, 1e300)


@inline
def _interpolate_value(interpolant: Record, cell: int) -> float:
    position = cell / interpolant["knot_spacing"]
    knot, values = min(int(position), interpolant["knots"] - 2), interpolant["values"]
    return float(values[knot] + (values[knot + 1] - values[knot]) * (position - knot))


@inline
def _compute_ranked_threshold(interpolant: Record, low: int, high: int, fraction: float) -> int:
    min_value, values, first, stop = (
        _interpolate_value(interpolant, low),
        interpolant["values"],
        0,
        interpolant["knots"] - 1,
    )
    value = min_value + fraction * (_interpolate_value(interpolant, high) - min_value)
    while stop - first > 1:
        middle = (first + stop) >> 1
        first, stop = (middle, stop) if values[middle] <= value else (first, middle)
    knot_fraction = (value - values[first]) / max(1e-300, values[first + 1] - values[first])
    return int((first + min(1.0, knot_fraction)) * interpolant["knot_spacing"])


@inline
def _decode_float32(cell: int) -> float:
    magnitude = np.float64(np.int32(min(abs(cell), _MAX_FLOAT32_CELL)).view(np.float32))
    return float(-magnitude if cell < 0 else magnitude)


@inline
def _compute_float32_threshold(low: int, high: int, fraction: float) -> int:
    value = _decode_float32(low) + fraction * (_decode_float32(high) - _decode_float32(low))
    magnitude = np.int64(np.float32(abs(value)).view(np.int32))
    return int(-magnitude if value < 0 else magnitude)


@kernel
def draw_threshold(machine: Machine | None, packing: Any, identity: int, candidate: Record) -> None:
    """Narrow the candidate's range of non-missing keys to the two around a random threshold, unless it is constant."""
    if candidate["min_key"] >= candidate["max_key"]:
        return
    feature = candidate["feature"]
    first, stop, interpolant_index = (
        packing.segment_offsets[feature],
        packing.segment_offsets[feature + 1],
        packing.fields[feature]["interpolant"],
    )
    low = decode_key(packing.segments, first, stop, candidate["min_key"])
    high = decode_key(packing.segments, first, stop, candidate["max_key"])
    fraction = draw_random(compute_feature_rank(identity, feature), 0) / 2**62
    cell = (
        _compute_ranked_threshold(packing.interpolants[interpolant_index], low, high, fraction)
        if interpolant_index >= 0
        else _compute_float32_threshold(low, high, fraction)
    )
    candidate["min_key"] = find_floor_key(packing.segments, first, stop, min(max(cell, low), high - 1))
    candidate["max_key"] = candidate["min_key"] + 1
    charge(machine, STEP, 100)
    charge(machine, DIVIDE, 3 * (interpolant_index >= 0))


@inline
def clamp_keys(machine: Machine | None, candidate: Record, keys: NDArray[Any]) -> None:
    """Clamp the non-missing `keys` to the candidate's range."""
    min_key, max_key = np.int32(candidate["min_key"]), np.int32(candidate["max_key"])
    for index in range(len(keys)):
        keys[index] = MISSING if keys[index] == MISSING else min(max(keys[index], min_key), max_key)
    charge(machine, STEP, len(keys))


@inline
def draw_gap_fraction(split: Record, identity: int) -> None:
    """Store a uniformly random position for the threshold between the two values of `split`."""
    split["missing_left"] |= (1 + draw_random(identity, 2**20) % (2**THRESHOLD_FRACTION_BITS - 1)) << 1
