"""The exact best split of a node. A candidate's rows are scanned in the order of their cells, missing ones first.

A split's score is the sum over both sides of squares / weight. The squares are those of the class weights (Gini
impurity) or of the labels' sum (squared error). Entropy has a score of its own.
Only a strictly better score replaces the best, so ties go to the earlier candidate, then the lower threshold, then
missing values on the right.
"""

import math
from typing import Any

from numpy.typing import NDArray

from algorithms.growing.candidates import mark_feature_constant
from algorithms.growing.split_search import LEFT_WEIGHT, MISSING_WEIGHT, TOTAL_WEIGHT, SearchState
from algorithms.growing.weights import add_scanned_rows, has_too_few_rows, reset_scanned_rows, score_weighted_classes
from algorithms.tables.encoding import MAX_CELL, MISSING
from sim import DIVIDE, STEP, Machine, charge, helper, inline
from sim.jit import Record

_ENTROPY_TERM_SCALE, _MAX_ENTROPY_NATS = 2.0**26, 16.0


@inline
def start_scan(search: SearchState, feature: int) -> None:
    """Reset the scan for the candidate `feature`."""
    scan = search.scan
    scan["feature"], scan["distinct"] = feature, 0
    scan["weight"] = scan["weighted_sum"] = scan["squares"] = scan["with_total"] = scan["with_missing"] = 0
    scan["missing_weight"] = scan["missing_weighted_sum"] = scan["missing_squares"] = scan["missing_with_total"] = 0
    for class_index in range(search.node["classes"]):
        search.class_stats[LEFT_WEIGHT, class_index] = search.class_stats[MISSING_WEIGHT, class_index] = 0
    reset_scanned_rows(search.weight_state, False)


@inline
def _save_missing_sums(search: SearchState) -> None:
    """Save the sums so far as those of the missing values, and reset them for the present values."""
    scan, class_stats = search.scan, search.class_stats
    scan["missing_weight"], scan["missing_weighted_sum"] = scan["weight"], scan["weighted_sum"]
    scan["missing_squares"], scan["missing_with_total"] = scan["squares"], scan["with_total"]
    scan["weight"] = scan["weighted_sum"] = scan["squares"] = scan["with_total"] = 0
    for class_index in range(search.node["classes"]):
        class_stats[MISSING_WEIGHT, class_index], class_stats[LEFT_WEIGHT, class_index] = (
            class_stats[LEFT_WEIGHT, class_index],
            0,
        )
    reset_scanned_rows(search.weight_state, True)


@inline
def _compute_entropy_term(weight: int) -> int:
    """Return weight × ln(weight) in fixed point, so that sums are independent of the class order."""
    return int(float(weight) * math.log(float(max(1, weight))) * _ENTROPY_TERM_SCALE)


@helper
def _compute_entropy_score(
    class_stats: NDArray[Any], class_count: int, weight: int, right_weight: int, missing_left: bool
) -> float:
    """Return the entropy score. As with Gini impurity, it is at least 0, and two pure sides score their weight."""
    terms = -_compute_entropy_term(weight) - _compute_entropy_term(right_weight)
    for class_index in range(class_count):
        left = class_stats[LEFT_WEIGHT, class_index] + missing_left * class_stats[MISSING_WEIGHT, class_index]
        terms += _compute_entropy_term(left) + _compute_entropy_term(class_stats[TOTAL_WEIGHT, class_index] - left)
    return float(weight + right_weight) + terms / (_ENTROPY_TERM_SCALE * _MAX_ENTROPY_NATS)


@inline
def _rescore_classes(
    weight_state: Record | None, search: SearchState, score: float, weight: int, right_weight: int, missing_left: bool
) -> float:
    """Replace `score` where the scan's integer sums of squares do not apply: for entropy, and with weights."""
    if weight_state is not None:
        return score_weighted_classes(search, weight, right_weight, missing_left) if search.params["classes"] else score
    if search.params["entropy"]:
        return _compute_entropy_score(search.class_stats, search.node["classes"], weight, right_weight, missing_left)
    return score


@inline
def _evaluate_split(search: SearchState, high: int, missing_left: bool) -> None:
    """Score the split between the last scanned cell and `high`, and keep it if it is the best so far."""
    scan, node = search.scan, search.node
    weight, weighted_sum, squares, with_total = (
        scan["weight"],
        scan["weighted_sum"],
        scan["squares"],
        scan["with_total"],
    )
    if missing_left:
        weight += scan["missing_weight"]
        weighted_sum += scan["missing_weighted_sum"]
        squares += 2 * scan["with_missing"] + scan["missing_squares"]
        with_total += scan["missing_with_total"]
    right_weight = node["weight"] - weight
    if min(weight, right_weight) < search.params["min_leaf_weight"]:
        return
    if has_too_few_rows(search.weight_state, search.params, missing_left):
        return

    if search.params["classes"]:  # The right side is total - left, and (t - l)² = t² - 2tl + l².
        left, right = float(squares), float(node["squares"] - 2 * with_total + squares)
    else:
        left, right = float(weighted_sum), float(node["weighted_sum"] - weighted_sum)
        left, right = left * left, right * right
    score = left / float(weight) + right / float(right_weight)
    score = _rescore_classes(search.weight_state, search, score, weight, right_weight, missing_left)
    if score > search.best["score"]:
        split = search.split
        search.best["score"] = score
        split["feature"], split["low"], split["high"] = scan["feature"], scan["cell"], high
        # If the node has no missing values, prediction sends them to the heavier child.
        split["missing_left"] = missing_left if scan["missing_weight"] else weight > right_weight


@inline
def scan_cell(search: SearchState, cell: int, tag: int, weighted_sum: int) -> None:
    """Move rows with this `cell` to the left side. Calls must come in ascending order of `cell`."""
    scan, class_stats = search.scan, search.class_stats
    if scan["distinct"] == 0 or cell != scan["cell"]:
        if scan["distinct"] and scan["cell"] == MISSING:
            _save_missing_sums(search)
        elif scan["distinct"]:
            _evaluate_split(search, cell, False)
            if scan["missing_weight"]:
                _evaluate_split(search, cell, True)
        scan["cell"] = cell
        scan["distinct"] += 1

    if search.params["classes"]:
        scan["weight"] += weighted_sum
        if search.weight_state is None:
            scan["squares"] += weighted_sum * (2 * class_stats[LEFT_WEIGHT, tag] + weighted_sum)
            scan["with_total"] += weighted_sum * class_stats[TOTAL_WEIGHT, tag]
            scan["with_missing"] += weighted_sum * class_stats[MISSING_WEIGHT, tag]
        class_stats[LEFT_WEIGHT, tag] += weighted_sum
    else:
        scan["weight"] += tag
        scan["weighted_sum"] += weighted_sum


@helper
def finish_scan(machine: Machine | None, search: SearchState) -> None:
    """Mark the candidate constant, or else score the split that isolates its missing values."""
    scan = search.scan
    charge(machine, STEP, 200 + 30 * scan["distinct"])  # Mostly branch mispredictions.
    charge(machine, DIVIDE, scan["distinct"] * (2 if scan["missing_weight"] else 1))
    if scan["distinct"] < 2:
        mark_feature_constant(search, scan["feature"])
    elif scan["missing_weight"]:
        _evaluate_split(search, MAX_CELL, False)


# A row's statistics as an entry: the key packs a candidate's slot, the cell and the tag; the value is its sum.
TAG_BITS, SLOT_SHIFT = 16, 48
MAX_TAG = (1 << TAG_BITS) - 1
WEIGHT_TAG, WEIGHTED_SUM_TAG = 0, 1
"""A weighted regression has two entries for each row, since its weight does not fit in the tag."""


@inline
def encode_entry_key(slot: int, cell: int, tag: int) -> int:
    return (slot << SLOT_SHIFT) | ((cell - MISSING) << TAG_BITS) | tag


@inline
def _decode_entry(weight_state: Record | None, params: Record, tag: int, value: int) -> tuple[int, int]:
    """Return the tag and the weighted sum that `scan_cell` takes."""
    if weight_state is None:
        return tag, value
    if params["classes"]:
        return tag, value
    return (value, 0) if tag == WEIGHT_TAG else (0, value)


@inline
def scan_entry(search: SearchState, key: int, value: int) -> None:
    """Decode one statistics entry, and pass it to `scan_cell`."""
    tag, weighted_sum = _decode_entry(search.weight_state, search.params, key & MAX_TAG, value)
    scan_cell(search, ((key >> TAG_BITS) & 0xFFFFFFFF) + MISSING, tag, weighted_sum)
    add_scanned_rows(search.weight_state, int(search.params["classes"] > 0 or tag > 0))
