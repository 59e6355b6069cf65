"""The node state of a weighted forest.

Each node converts its rows' float64 weights to integers with its own power-of-two scale, which depends only on its row
count and its maximum weight. Sums are therefore independent of the row order, and rows that are negligible beside a
heavy row regain full precision in the first node without it. Row counts are tracked beside the weights.

`SearchState.weight_state` is None in an unweighted forest. numba prunes a branch that tests such an argument for
None, so unweighted kernels contain none of this code.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from algorithms.growing.split_search import LEFT_WEIGHT, MISSING_WEIGHT, TOTAL_WEIGHT, SearchState
from sim import helper, inline
from sim.jit import Record

WEIGHT_BITS = 61
"""A node's integer weights sum to less than 2^WEIGHT_BITS."""
_LEAF_WEIGHT_SHIFT = 31


@inline
def set_weight_scale(sums: Record, row_count: int, max_weight: float) -> None:
    """Store a node's row count and the largest scale that cannot overflow its sums."""
    sums["row_count"] = row_count
    sums["weight_exponent"] = WEIGHT_BITS - math.frexp(float(row_count))[1] - math.frexp(max_weight)[1]


@inline
def get_weight_scale(sums: Record) -> tuple[float, float]:
    """Return a node's scale as two factors, since their product can exceed the range of a float64."""
    exponent = int(sums["weight_exponent"])
    return math.ldexp(1.0, exponent // 2), math.ldexp(1.0, exponent - exponent // 2)


@inline
def quantize_weight(weight: float, scale: tuple[float, float]) -> int:
    return max(1, int(weight * scale[0] * scale[1] + 0.5))


@inline
def load_weight_scale(weight_state: Record | None, params: Record, sums: Record) -> None:
    """Copy a node's scale from `sums` into the search, and convert the minimum leaf weight to that scale."""
    if weight_state is not None:
        weight_state["row_count"], weight_state["weight_exponent"] = sums["row_count"], sums["weight_exponent"]
        scale = get_weight_scale(sums)
        params["min_leaf_weight"] = max(
            1, int(min(2.0**WEIGHT_BITS, weight_state["min_leaf_weight"] * scale[0] * scale[1]))
        )


@inline
def is_large_enough_to_split(weight_state: Record | None, search: SearchState) -> bool:
    if weight_state is not None:
        return bool(
            weight_state["row_count"] >= max(weight_state["min_split_rows"], 2 * search.params["min_leaf_rows"])
        )
    return bool(search.node["weight"] >= 2 * search.params["min_leaf_weight"])


@inline
def reset_scanned_rows(weight_state: Record | None, were_missing: bool) -> None:
    """Empty the left side. With `were_missing`, its rows become the candidate's missing rows."""
    if weight_state is not None:
        weight_state["missing_rows"] = weight_state["left_rows"] if were_missing else 0
        weight_state["left_rows"] = 0


@inline
def add_scanned_rows(weight_state: Record | None, row_count: int) -> None:
    if weight_state is not None:
        weight_state["left_rows"] += row_count


@inline
def has_too_few_rows(weight_state: Record | None, params: Record, missing_left: bool) -> bool:
    """Return whether the scan's current split leaves a side with fewer than `min_leaf_rows` rows."""
    if weight_state is None:
        return False
    left_rows = weight_state["left_rows"] + missing_left * weight_state["missing_rows"]
    return bool(min(left_rows, weight_state["row_count"] - left_rows) < params["min_leaf_rows"])


@helper
def score_weighted_classes(search: SearchState, left_weight: int, right_weight: int, missing_left: bool) -> float:
    """Return the scan's score in floating point, since the squares of these weights overflow an int64.

    The search must list its classes in ascending order, so that every code path rounds alike.
    """
    class_stats, left_sum, right_sum = search.class_stats, 0.0, 0.0
    for index in range(search.node["classes"]):
        left_units = class_stats[LEFT_WEIGHT, index] + missing_left * class_stats[MISSING_WEIGHT, index]
        left, right = float(left_units), float(class_stats[TOTAL_WEIGHT, index] - left_units)
        if search.params["entropy"]:
            left_sum += left * math.log(max(1.0, left) / left_weight)
            right_sum += right * math.log(max(1.0, right) / right_weight)
        else:
            left_sum, right_sum = left_sum + left * left, right_sum + right * right
    if search.params["entropy"]:  # 16 nats exceed the entropy of 65,535 classes, so the score is positive.
        return float(left_weight + right_weight) + (left_sum + right_sum) / 16
    return left_sum / float(left_weight) + right_sum / float(right_weight)


@inline
def encode_leaf_weight(weight_state: Record, node: Record) -> int:
    """Return the node's weight in the user's units, as the 32 bits of its float64 that follow the sign."""
    scale = get_weight_scale(weight_state)
    bits = np.float64(float(node["weight"]) / scale[0] / scale[1]).view(np.int64)
    return int(((bits + (1 << _LEAF_WEIGHT_SHIFT - 1)) << 1) >> _LEAF_WEIGHT_SHIFT + 1)


def decode_leaf_weights(nodes: NDArray[Any]) -> NDArray[np.float64]:
    """Return the weight of each leaf of a stored tree, and 0 for other nodes, in the finished tree's node order."""
    levels = [np.zeros(1, np.int32)]
    while len(parents := levels[-1][nodes["feature"][levels[-1]] >= 0]):
        levels.append(np.add.outer(nodes["left"][parents], np.arange(2, dtype=np.int32)).ravel())
    order = np.concatenate(levels)
    bits = nodes["left"][order].view(np.uint32).astype(np.int64) << _LEAF_WEIGHT_SHIFT
    return np.where(nodes["feature"][order] < 0, bits.view(np.float64), 0.0)
