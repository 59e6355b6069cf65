"""Arithmetic on points and bounding boxes. A point is a range of float32, and a box is its min and max corners.

Each function takes two ranges, each as an array and an offset, and their `length`, a multiple of POINT_LANES.
Sums have a fixed order, so they are the same on every CPU.
"""

import numpy as np
from numpy.typing import NDArray

from sim import inline
from sim.compiler.instructions import disable_unrolling
from sim.compiler.simd import (
    Lanes,
    broadcast_scalar,
    load_lanes,
    select_greater,
    select_maximum,
    select_minimum,
    store_lanes,
    sum_lanes,
)

POINT_LANES = 8
type Float32Array = NDArray[np.float32]


@inline
def _load_vector(array: Float32Array, start: int) -> Lanes:
    disable_unrolling()  # A point is only a few vectors long.
    return load_lanes(array, start, POINT_LANES)


@inline
def sum_positive_differences(
    first: Float32Array, first_offset: int, second: Float32Array, second_offset: int, length: int
) -> float:
    """Return the sum of `max(first - second, 0)` over the two ranges."""
    sums = broadcast_scalar(np.float32(0), POINT_LANES)
    for lane in range(0, length, POINT_LANES):
        sums = sums + select_greater(
            _load_vector(first, first_offset + lane) - _load_vector(second, second_offset + lane), 0.0
        )
    return float(np.float64(sum_lanes(sums)))


@inline
def compute_box_distance(
    boxes: Float32Array, box_offset: int, points: Float32Array, point_offset: int, length: int
) -> float:
    """Return the L1 distance from a point to a box. A NaN coordinate adds 0."""
    sums = broadcast_scalar(np.float32(0), POINT_LANES)
    for lane in range(0, length, POINT_LANES):
        low, high, point = (
            _load_vector(boxes, box_offset + lane),
            _load_vector(boxes, box_offset + length + lane),
            _load_vector(points, point_offset + lane),
        )
        sums = sums + select_greater(select_greater(low - point, point - high), 0.0)
    return float(np.float64(sum_lanes(sums)))


@inline
def expand_box(boxes: Float32Array, box_offset: int, points: Float32Array, point_offset: int, length: int) -> None:
    """Expand a box to contain a point, which must have no NaN."""
    for lane in range(0, length, POINT_LANES):
        low, high, point = (
            _load_vector(boxes, box_offset + lane),
            _load_vector(boxes, box_offset + length + lane),
            _load_vector(points, point_offset + lane),
        )
        store_lanes(boxes, box_offset + lane, select_minimum(low, point))
        store_lanes(boxes, box_offset + length + lane, select_maximum(high, point))


@inline
def copy_coordinates(
    target: Float32Array, target_offset: int, source: Float32Array, source_offset: int, length: int
) -> None:
    """Copy `length` coordinates from `source` to `target`."""
    for lane in range(0, length, POINT_LANES):
        store_lanes(target, target_offset + lane, _load_vector(source, source_offset + lane))


@inline
def swap_coordinates(
    first: Float32Array, first_offset: int, second: Float32Array, second_offset: int, length: int
) -> None:
    """Exchange `length` coordinates between `first` and `second`."""
    for lane in range(0, length, POINT_LANES):
        first_lanes, second_lanes = _load_vector(first, first_offset + lane), _load_vector(second, second_offset + lane)
        store_lanes(first, first_offset + lane, second_lanes)
        store_lanes(second, second_offset + lane, first_lanes)
