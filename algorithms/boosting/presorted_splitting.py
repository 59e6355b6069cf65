"""The kernels that grow a tree from presorted columns.

The methods differ only in their candidate thresholds. `exact` evaluates every boundary between values. The others
divide a cumulative weight into `max_bin` quantiles, and evaluate the first boundary after each. `local` uses a node's
Hessians as the weights, `approx` the tree's, and `hist` 1 for each non-missing value.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from algorithms.boosting.binning import compute_cut_point
from algorithms.boosting.losses import RowState, add_leaf_values, compute_gradient_pairs
from algorithms.boosting.nodes import (
    compute_leaf_values,
    compute_pair_gain,
    count_feature_inclusions,
    get_hessian,
    get_regularization,
    initialize_tree,
    split_leaves,
    validate_split,
)
from algorithms.tables.encoding import MAX_CELL, MISSING, Dictionaries, Floats
from sim import DIVIDE, LOOKUP, STEP, Array, Machine, charge, helper, inline, kernel, load, store, touch
from sim.compiler.instructions import PREFETCH_DISTANCE, prefetch_cache_line
from sim.jit import Record
from sim.machine.state import declare_fields

TREE_METHODS = "exact", "local", "approx", "hist"
_EXACT, _LOCAL, _APPROX, _HIST = range(4)

SCAN_STATE_DTYPE = np.dtype(
    [
        # `quantile` is that of the last evaluated boundary.
        *declare_fields("i8", "node_sum present_sum prefix_sum quantile last_cell is_active"),
        *declare_fields("i8", "feature low high left_sum missing_left"),  # The best split so far.
        ("score", "f8"),
        ("sampled_counts", "i4", 4),
    ]
)
"""One thread's scan state for one leaf."""


class SortedColumns(NamedTuple):
    entries: Array
    feature_offsets: NDArray[np.int64]
    """The index of each feature's first entry."""
    gradient_pairs: Array
    leaf_ids: Array


@kernel
def initialize_block_gradients(
    machine: Machine | None,
    params: Record,
    tree: Record,
    root: Record,
    tree_index: int,
    rows: RowState,
    columns: SortedColumns,
    active_mask: NDArray[np.uint16],
) -> None:
    """Compute a block's gradient pairs and assign its rows to `root`. The first block also initializes `tree`."""
    start, stop = rows.first_row, rows.first_row + rows.padded_row_count
    if start == 0:
        initialize_tree(params, tree, root, tree_index)
    touch(machine, columns.gradient_pairs, start, stop, True)
    touch(machine, columns.leaf_ids, start, stop, True)
    root["sum"] += compute_gradient_pairs(params, tree, rows, columns.gradient_pairs.data[start:stop], active_mask)
    for row in range(start, stop):
        columns.leaf_ids.data[row] = 0
    charge(machine, STEP, rows.padded_row_count)


@kernel
def update_block_scores(
    machine: Machine | None, params: Record, tree: Record, rows: RowState, leaf_ids: Array, values: Floats
) -> None:
    """Add the finished tree's leaf `values` to a block's scores."""
    touch(machine, leaf_ids, rows.first_row, rows.first_row + rows.padded_row_count, False)
    add_leaf_values(params, rows, tree["output"], leaf_ids.data[rows.first_row :], values)
    charge(machine, STEP, 2 * rows.padded_row_count)


@helper
def _evaluate_split(tree: Record, state: Record, feature: int, cell: int) -> None:
    """Evaluate a split before `cell`, with missing values right and then left. Ties break as in `is_better_split`."""
    missing_sum, regularization = state["node_sum"] - state["present_sum"], get_regularization(tree)
    for missing_left in range(1 + (missing_sum != 0)):
        left_sum = state["prefix_sum"] + missing_sum * missing_left
        if min(get_hessian(left_sum), get_hessian(state["node_sum"] - left_sum)) >= tree["min_hessian"]:
            score = compute_pair_gain(regularization, left_sum) + compute_pair_gain(
                regularization, state["node_sum"] - left_sum
            )
            prefers_missing_right = (
                state["feature"] == feature and missing_left < state["missing_left"] and missing_sum != 0
            )
            if score > state["score"] or (score == state["score"] and prefers_missing_right):
                state["score"], state["feature"], state["low"], state["high"] = score, feature, state["last_cell"], cell
                state["left_sum"] = left_sum
                state["missing_left"] = (
                    missing_left if missing_sum else 2 * get_hessian(left_sum) >= get_hessian(state["node_sum"])
                )


@inline
def _sum_non_missing(
    machine: Machine | None, columns: SortedColumns, start: int, stop: int, states: NDArray[Any]
) -> int:
    """Add the pairs of entries `start` to `stop` to their leaves' `present_sum`, and return their total."""
    total = 0
    for entry in range(start, stop):
        row = load(machine, columns.entries, entry) & 0xFFFFFFFF
        pair = load(machine, columns.gradient_pairs, row)
        states[load(machine, columns.leaf_ids, row)]["present_sum"] += pair
        total += pair
    charge(machine, LOOKUP, stop - start)
    return total


@kernel
def find_best_splits(
    machine: Machine | None,
    params: Record,
    tree: Record,
    nodes: NDArray[Any],
    columns: SortedColumns,
    method: int,
    max_bin: int,
    thread_states: NDArray[Any],
    thread_index: int,
) -> None:
    """Find the best split of each of the last step's nodes, within one thread's share of the features."""
    states, new_nodes = thread_states[thread_index], nodes[tree["first_new_node"] : 2 * tree["leaf_count"] - 1]
    for state in states[: tree["leaf_count"]]:
        state["is_active"], state["feature"], state["score"] = 0, -1, 0.0
        state["sampled_counts"][0] = state["sampled_counts"][1] = state["sampled_counts"][2] = 0
    for feature in range(params["feature_count"]):
        start, stop, active_count = columns.feature_offsets[feature], columns.feature_offsets[feature + 1], 0
        is_complete = stop - start == params["row_count"]
        for node in new_nodes:
            state = states[node["leaf_id"]]
            state["is_active"] = (
                node["is_splittable"]
                and count_feature_inclusions(params, tree, node, feature, state["sampled_counts"][:]) == 3
            )
            state["node_sum"], state["present_sum"], state["prefix_sum"] = node["sum"], node["sum"] * is_complete, 0
            state["last_cell"], state["quantile"], active_count = MISSING, 0, active_count + state["is_active"]
        if not active_count or feature % len(thread_states) != thread_index:
            continue
        present_sum = nodes[0]["sum"] if is_complete else _sum_non_missing(machine, columns, start, stop, states)
        total_weight = max(1, stop - start if method == _HIST else get_hessian(present_sum))
        cumulative_weight, quantile, last_cell, candidate_count = 0, 0, MISSING, 0
        for entry in range(start, stop):
            word = int(load(machine, columns.entries, entry))
            prefetch_row = columns.entries.data[min(entry + PREFETCH_DISTANCE, stop - 1)] & 0xFFFFFFFF
            prefetch_cache_line(columns.gradient_pairs.data, prefetch_row)
            prefetch_cache_line(columns.leaf_ids.data, prefetch_row)
            cell, pair = word >> 32, load(machine, columns.gradient_pairs, word & 0xFFFFFFFF)
            state = states[load(machine, columns.leaf_ids, word & 0xFFFFFFFF)]
            if method >= _APPROX:
                if cell != last_cell and cumulative_weight * max_bin >= (quantile + 1) * total_weight:
                    quantile = cumulative_weight * max_bin // total_weight
                cumulative_weight, last_cell = cumulative_weight + (1 if method == _HIST else get_hessian(pair)), cell
            if not (state["is_active"] and pair):
                continue
            if cell != state["last_cell"]:
                if method == _LOCAL:
                    scaled_weight, node_weight = (
                        get_hessian(state["prefix_sum"]) * max_bin,
                        max(1, get_hessian(state["present_sum"])),
                    )
                    quantile = (
                        scaled_weight // node_weight
                        if scaled_weight >= (state["quantile"] + 1) * node_weight
                        else state["quantile"]
                    )
                if state["last_cell"] != MISSING and (method == _EXACT or quantile > state["quantile"]):
                    _evaluate_split(tree, state, feature, cell)
                    candidate_count += 1
                state["quantile"] = quantile
            state["prefix_sum"], state["last_cell"] = state["prefix_sum"] + pair, cell
        for node in new_nodes:
            if states[node["leaf_id"]]["is_active"] and states[node["leaf_id"]]["last_cell"] != MISSING:
                _evaluate_split(tree, states[node["leaf_id"]], feature, MAX_CELL)
        charge(machine, LOOKUP, stop - start)
        charge(machine, DIVIDE, (2 - is_complete) * (candidate_count + len(new_nodes)))


@kernel
def apply_best_splits(
    machine: Machine | None,
    params: Record,
    tree: Record,
    nodes: NDArray[Any],
    columns: SortedColumns,
    dictionaries: Dictionaries,
    states: NDArray[Any],
    parents: NDArray[np.int32],
    values: Floats,
) -> bool:
    """Apply the best splits and partition their rows. If there are none, finish the tree and return False."""
    for node in nodes[tree["first_new_node"] : 2 * tree["leaf_count"] - 1]:
        best = states[0, node["leaf_id"]]
        for thread_index in range(1, len(states)):
            state = states[thread_index, node["leaf_id"]]
            if state["score"] > best["score"] or (
                state["score"] == best["score"] and state["feature"] < best["feature"]
            ):
                best = state
        if node["is_splittable"] and best["feature"] >= 0:
            node["feature"], node["left_sum"], node["missing_left"] = (
                best["feature"],
                best["left_sum"],
                best["missing_left"],
            )
            node["cut"], node["threshold"] = compute_cut_point(dictionaries, best["feature"], best["low"], best["high"])
            validate_split(tree, node)
    first_split, states_by_leaf = tree["leaf_count"], states[0]
    split_leaves(params, tree, nodes, parents)
    if tree["leaf_count"] == first_split:
        compute_leaf_values(params, tree, nodes, values)
        return False
    for state in states_by_leaf[
        : tree["leaf_count"]
    ]:  # Until the next scan, these store each leaf's split and feature.
        state["feature"] = -1
    for split in range(first_split, tree["leaf_count"]):
        state = states_by_leaf[nodes[parents[split]]["leaf_id"]]
        state["feature"], state["quantile"], state["is_active"] = nodes[parents[split]]["feature"], split, 1
    for split in range(first_split, tree["leaf_count"]):
        feature = nodes[parents[split]]["feature"]
        if states_by_leaf[nodes[parents[split]]["leaf_id"]]["is_active"]:
            _partition_rows(machine, columns, feature, nodes, parents, states_by_leaf)
            for later_split in range(split, tree["leaf_count"]):
                states_by_leaf[nodes[parents[later_split]]["leaf_id"]]["is_active"] &= (
                    nodes[parents[later_split]]["feature"] != feature
                )
    return True


@inline
def _partition_rows(
    machine: Machine | None,
    columns: SortedColumns,
    feature: int,
    nodes: NDArray[Any],
    parents: NDArray[Any],
    states_by_leaf: Any,
) -> None:
    for entry in range(columns.feature_offsets[feature], columns.feature_offsets[feature + 1]):
        word = load(machine, columns.entries, entry)
        state = states_by_leaf[load(machine, columns.leaf_ids, word & 0xFFFFFFFF)]
        if state["feature"] == feature:
            node = nodes[parents[state["quantile"]]]
            if (word >> 32 > node["cut"]) == (node["missing_left"] != 0):
                store(machine, columns.leaf_ids, word & 0xFFFFFFFF, state["quantile"])
    charge(machine, LOOKUP, columns.feature_offsets[feature + 1] - columns.feature_offsets[feature])
