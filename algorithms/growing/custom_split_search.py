"""The `search_split` plug-in stage: a Python function of one candidate's column, called for nodes in memory."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from algorithms.growing.candidates import mark_feature_constant
from algorithms.growing.samples import row_of, weight_of
from algorithms.growing.split_search import SearchState
from algorithms.tables.encoding import MAX_CELL, MISSING
from algorithms.tables.table import ColumnViews, cell_at, get_target
from sim import LOOKUP, STEP, Array, Machine, Storage, charge, kernel


class Candidate(NamedTuple):
    """One non-constant feature of one node. The arrays have one element per row of the node."""

    machine: Machine | None
    """The first argument of `sim.charge`."""
    feature: int
    identity: int
    """The node's hash, which can seed random choices."""
    depth: int
    classes: int
    """Zero for regression."""
    cells: NDArray[np.int32]
    """Integers that sort as the feature's values do, with missing values first."""
    labels: NDArray[np.float64]
    weights: NDArray[np.int32]


type SplitSearchFunction = Callable[[Candidate], tuple[float, int] | None]
"""Returns a score and the maximum cell that goes left, or None for no split. The node's highest score wins."""


def run_custom_search(
    search_split: SplitSearchFunction,
    storage: Storage,
    search: SearchState,
    source: ColumnViews,
    feature: int,
    column: int,
    samples: Array,
    scratch: Array,
) -> bool:
    """Search one candidate, and return whether it is non-constant. `samples` and `scratch` must be buffers."""
    node = search.node
    node_samples = samples.data[node["start"] : node["stop"]]
    labels = scratch.data[: len(node_samples)].view(np.float64)
    cells, weights = scratch.data[len(node_samples) : 2 * len(node_samples)].view(np.int32).reshape(2, -1)
    if not storage.run(_unpack_candidate, search, source, feature, column, node_samples, cells, labels, weights):
        return False
    node_fields = int(node["identity"]), int(node["depth"]), int(search.params["classes"])
    if result := search_split(Candidate(storage.machine, feature, *node_fields, cells, labels, weights)):
        storage.run(_update_best_split, search, source, feature, column, node_samples, float(result[0]), int(result[1]))
    return True


@kernel
def _unpack_candidate(
    machine: Machine | None,
    search: SearchState,
    source: ColumnViews,
    feature: int,
    column: int,
    samples: NDArray[Any],
    cells: NDArray[Any],
    labels: NDArray[Any],
    weights: NDArray[Any],
) -> bool:
    is_varying = False
    for index in range(len(samples)):
        row = row_of(samples[index])
        cells[index], weights[index] = cell_at(machine, source.values, row, column), weight_of(samples[index])
        if search.params["classes"]:
            labels[index] = cell_at(machine, source.labels, row, 0)
        else:
            labels[index] = get_target(machine, source.labels, row)
        is_varying |= cells[index] != cells[0]
    charge(machine, LOOKUP, len(samples))
    if not is_varying:
        mark_feature_constant(search, feature)
    return is_varying


@kernel
def _update_best_split(
    machine: Machine | None,
    search: SearchState,
    source: ColumnViews,
    feature: int,
    column: int,
    samples: NDArray[Any],
    score: float,
    max_left_cell: int,
) -> None:
    """Keep the split if it scores best so far and leaves enough weight on both sides."""
    split = search.split
    if score != score or (split["feature"] >= 0 and score <= search.best["score"]):
        return
    low, high, max_cell, weight, has_missing = MISSING, MAX_CELL, MISSING, 0, False
    for sample in samples:
        cell = cell_at(machine, source.values, row_of(sample), column)
        max_cell, has_missing = max(max_cell, cell), has_missing or cell == MISSING
        if cell <= max_left_cell:
            low, weight = max(low, cell), weight + weight_of(sample)
        else:
            high = min(high, cell)
    charge(machine, STEP, 6 * len(samples))
    right_weight = search.node["weight"] - weight
    if min(weight, right_weight) < search.params["min_leaf_weight"]:
        return
    search.best["score"], split["feature"] = score, feature
    if low == MISSING:  # A split that isolates the missing values is stored with them on the right.
        split["low"], split["high"], split["missing_left"] = max_cell, MAX_CELL, False
    else:
        split["low"], split["high"], split["missing_left"] = low, high, has_missing or weight > right_weight
