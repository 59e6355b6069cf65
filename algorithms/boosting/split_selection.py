"""The histogram grower's serial steps, which a group's first thread runs between passes over the rows."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from algorithms.boosting.column_blocks import ColumnLayout, compute_dense_offset
from algorithms.boosting.histograms import is_better_split, sample_features
from algorithms.boosting.intrinsics import HISTOGRAM_STRIDE
from algorithms.boosting.nodes import get_hessian, initialize_tree, split_leaves, validate_split
from algorithms.boosting.partitioning import fill_code_bitset
from algorithms.boosting.workspace import SharedState, ThreadState
from sim import STEP, helper, inline
from sim.jit import Record


@inline
def sum_thread_counters(thread_counters: NDArray[np.int64], index: int) -> int:
    """Return the sum of counter `index` over all threads."""
    total = 0
    for thread_index in range(len(thread_counters)):
        total += thread_counters[thread_index, index]
    return total


@helper
def begin_tree(
    params: Record,
    layout: ColumnLayout,
    shared: SharedState,
    slot: int,
    root: Record,
    tree_index: int,
    local: ThreadState,
) -> None:
    """Initialize the tree in `slot`, and lay out the histograms of its sampled columns."""
    tree, counters, inclusion_counts = (
        shared.trees[slot],
        shared.thread_counters[slot].reshape(-1),
        local.inclusion_counts[0],
    )
    initialize_tree(params, tree, root, tree_index)
    tree["planned_count"], tree["task_count"], tree["first_pending_split"], shared.splits[slot, 0]["column"] = (
        0,
        0,
        1,
        -1,
    )
    for counter in range(len(counters)):
        counters[counter] = 0
    if params["features_per_node"] < params["feature_count"]:
        sample_features(params, tree, root, inclusion_counts, local)
    dense_count, sparse_offset = 0, layout.dense_count * HISTOGRAM_STRIDE
    for column_index in range(len(layout.columns)):
        column, is_sampled = layout.columns[column_index], False
        for member in layout.members[column["first_member"] : column["stop_member"]]:
            is_sampled |= inclusion_counts[member["feature"]] > 0
        shared.histogram_offsets[slot, column_index] = -1
        if is_sampled and column_index < layout.dense_count:
            shared.histogram_offsets[slot, column_index], shared.dense_offsets[slot, dense_count] = (
                dense_count * HISTOGRAM_STRIDE,
                compute_dense_offset(column_index, params["block_rows"]),
            )
            dense_count += 1
        elif is_sampled:
            shared.histogram_offsets[slot, column_index], sparse_offset = sparse_offset, sparse_offset + column["width"]
    tree["dense_count"] = dense_count


@helper
def select_splits(
    params: Record, layout: ColumnLayout, shared: SharedState, slot: int, nodes: NDArray[Any], local: ThreadState
) -> None:
    """Reduce the threads' candidates to each node's best. Once a step's nodes are all searched, split them."""
    tree, candidates = shared.trees[slot], shared.best_splits[slot]
    for candidate_index in range(2 * tree["task_count"]):
        task = shared.tasks[slot, candidate_index >> 1]
        node_index, best = task["sibling"] if candidate_index & 1 else task["node"], candidates[0, candidate_index]
        for thread_index in range(1, len(candidates)):
            if is_better_split(
                layout,
                candidates[thread_index, candidate_index]["score"],
                candidates[thread_index, candidate_index]["member"],
                best,
            ):
                best = candidates[thread_index, candidate_index]
        if node_index >= 0 and best["score"] > 1:
            node, feature = nodes[node_index], layout.members[best["member"]]["feature"]
            node["feature"], node["member"], node["cut"] = feature, best["member"], best["cut"]
            node["left_sum"], node["missing_left"] = best["left_sum"], best["missing_left"]
            node["threshold"] = layout.thresholds[feature, best["cut"]]
            validate_split(tree, node)
    if tree["planned_count"] < 2 * tree["leaf_count"] - 1:
        return
    first_split = tree["leaf_count"]
    split_leaves(params, tree, nodes, shared.parents[slot])
    for split in range(first_split, tree["leaf_count"]):
        node, split_info = nodes[shared.parents[slot, split]], shared.splits[slot, split]
        member, first_right_bin = layout.members[node["member"]], int(node["cut"]) + 1
        split_info["leaf_id"], split_info["column"], split_info["step_stop"] = (
            node["leaf_id"],
            member["column"],
            tree["leaf_count"],
        )
        min_bin, stop_bin = (
            (first_right_bin, int(member["bin_count"])) if node["missing_left"] else (0, first_right_bin)
        )
        fill_code_bitset(layout.code_to_bin[node["member"]], min_bin, stop_bin, shared.code_bitsets[slot, split])
    local.operation_counts[STEP] += 200 * (tree["leaf_count"] - first_split)


@inline
def _add_task(tree: Record, tasks: NDArray[Any], nodes: NDArray[Any], node_index: int, sibling: int) -> None:
    task = tasks[tree["task_count"]]
    task["node"], task["sibling"], task["leaf_id"] = node_index, sibling, nodes[node_index]["leaf_id"]
    tree["task_count"] += 1


@helper
def plan_histogram_tasks(shared: SharedState, slot: int, nodes: NDArray[Any], has_row_counts: bool) -> bool:
    """Choose the nodes whose histograms the next pass builds. Return whether the tree is still growing.

    While every leaf has a histogram slot, only the smaller child's is built: smaller by rows if `has_row_counts`, and
    otherwise by Hessian. After that every node's is built, in as many passes as needed.
    """
    tree, tasks = shared.trees[slot], shared.tasks[slot]
    first, stop = tree["planned_count"], 2 * tree["leaf_count"] - 1
    tree["task_count"], tree["first_pending_split"] = 0, tree["leaf_count"]
    if first == 0 or tree["leaf_count"] > shared.bin_histograms.shape[1]:
        while tree["planned_count"] < stop and tree["task_count"] < len(tasks):
            if nodes[tree["planned_count"]]["is_splittable"]:
                _add_task(tree, tasks, nodes, tree["planned_count"], -1)
            tree["planned_count"] += 1
        return bool(first < stop)
    nodes[0]["row_count"], tree["planned_count"] = sum_thread_counters(shared.thread_counters[slot], 0), stop
    for split in range((first + 1) // 2, tree["leaf_count"]):
        parent = nodes[shared.parents[slot, split]]
        small, large = 2 * split - 1 + parent["missing_left"], 2 * split - parent["missing_left"]
        nodes[small]["row_count"] = moved_count = sum_thread_counters(shared.thread_counters[slot], split)
        nodes[large]["row_count"] = parent["row_count"] - moved_count
        if (
            2 * moved_count > parent["row_count"]
            if has_row_counts
            else 2 * get_hessian(nodes[small]["sum"]) > get_hessian(parent["sum"])
        ):
            small, large = large, small
        nodes[small]["slot"], nodes[large]["slot"] = split, parent["slot"]
        if nodes[small]["is_splittable"] or nodes[large]["is_splittable"]:
            _add_task(tree, tasks, nodes, small, large)
    return bool(first < stop)
