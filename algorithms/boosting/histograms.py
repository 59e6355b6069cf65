"""Histograms: sum a node's gradient pairs by code, convert the sums to bins, and find the best split."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from algorithms.boosting.column_blocks import ColumnLayout, get_sparse_arrays
from algorithms.boosting.intrinsics import HISTOGRAM_STRIDE, MAX_GROUP_COLUMNS, add_gradient_pairs
from algorithms.boosting.nodes import (
    Regularization,
    compute_leaf_gain,
    count_feature_inclusions,
    get_hessian,
    get_regularization,
)
from algorithms.boosting.partitioning import BlockView
from algorithms.boosting.workspace import ThreadState
from sim import STEP, helper, inline
from sim.compiler.instructions import compute_bit_length
from sim.compiler.simd import (
    LANE_COUNT,
    Lanes,
    bitcast_lanes,
    broadcast_scalar,
    cast_lanes,
    compute_prefix_sums,
    find_max_lane_value,
    load_lanes,
    pack_mask,
    select_greater,
    select_lanes,
    store_lanes,
    sum_lanes,
)
from sim.jit import Record


@inline
def _clear_histogram(histogram: NDArray[np.int64], start: int, count: int) -> None:
    for offset in range(start, start + count, LANE_COUNT):
        store_lanes(histogram, offset, broadcast_scalar(np.int64(0)))


@helper
def add_block_to_histograms(
    layout: ColumnLayout,
    block: BlockView,
    dense_offsets: NDArray[np.int64],
    histogram_offsets: NDArray[np.int64],
    code_histograms: NDArray[np.int64],
    task_count: int,
    is_first_block: bool,
    local: ThreadState,
) -> None:
    """Add the rows in `local.row_indices` to their tasks' code histograms, which the first block clears."""
    histogram_words, histogram, bounds, group_count = (
        code_histograms.shape[1],
        code_histograms.reshape(-1),
        local.task_bounds,
        -(-len(dense_offsets) // MAX_GROUP_COLUMNS),
    )
    for group in range(group_count):
        low, high = len(dense_offsets) * group // group_count, len(dense_offsets) * (group + 1) // group_count
        for task in range(task_count):
            offset = task * histogram_words + low * HISTOGRAM_STRIDE
            for column in range(high - low if is_first_block else 0):
                _clear_histogram(
                    histogram, offset + column * HISTOGRAM_STRIDE, HISTOGRAM_STRIDE - HISTOGRAM_STRIDE % LANE_COUNT
                )
            add_gradient_pairs(
                histogram,
                offset,
                block.data,
                dense_offsets[low:],
                high - low,
                block.gradient_pairs,
                local.row_indices,
                bounds[task],
                bounds[task + 1],
            )
    local.operation_counts[STEP] += (
        bounds[task_count] * len(dense_offsets) * 2 // 3 + is_first_block * task_count * histogram_words // 8
    )
    if layout.dense_count == len(layout.columns):
        return

    row_offsets, pairs = local.row_histogram_offsets, block.gradient_pairs
    for row in range(len(pairs)):
        row_offsets[row] = (len(code_histograms) - 1) * histogram_words
    for task in range(task_count):
        for row_index in local.row_indices[bounds[task] : bounds[task + 1]]:
            row_offsets[row_index] = task * histogram_words
    entry_offsets, rows, codes = get_sparse_arrays(layout, block.data, block.row_capacity)
    for column in range(layout.dense_count, len(layout.columns)):
        if histogram_offsets[column] >= 0:
            for task in range(task_count if is_first_block else 0):
                _clear_histogram(
                    histogram, task * histogram_words + histogram_offsets[column], layout.columns[column]["width"]
                )
            column_histogram, default_code = (
                histogram[histogram_offsets[column] :],
                np.uint8(layout.columns[column]["default_code"]),
            )
            start, stop = (
                np.uint32(entry_offsets[column - layout.dense_count]),
                np.uint32(entry_offsets[column - layout.dense_count + 1]),
            )
            for entry in range(start, stop):
                column_histogram[np.uint64(row_offsets[rows[entry]] + (codes[entry] ^ default_code))] += pairs[
                    rows[entry]
                ]
            local.operation_counts[STEP] += 4 + int(stop - start)
    local.operation_counts[STEP] += bounds[task_count] + len(pairs) // 8


@inline
def _sum_histogram(histogram: NDArray[np.int64], start: int, count: int) -> int:
    total = broadcast_scalar(np.int64(0))
    for offset in range(start, start + count, LANE_COUNT):
        total = total + load_lanes(histogram, offset)
    return int(sum_lanes(total))


@inline
def _compute_prefix_sums(member: Record, histogram: NDArray[np.int64], first_word: int, out: NDArray[np.int64]) -> None:
    """Write a member's prefix sums over its bins to `out`. They exclude the missing values."""
    if member["bin_count"] < member["width"]:
        histogram[first_word + member["bin_count"]] = 0
    prefix_sums, start = broadcast_scalar(np.int64(0)), int(member["start"])
    for offset in range(0, member["width"], LANE_COUNT):
        prefix_sums = compute_prefix_sums(load_lanes(histogram, first_word + offset), prefix_sums)
        store_lanes(out, start + offset, prefix_sums)


@helper
def _build_bin_histograms(
    layout: ColumnLayout, column_index: int, histogram: NDArray[np.int64], total: int, out: NDArray[np.int64]
) -> None:
    """Write the members' prefix sums to `out`, from a column's code `histogram`, which is overwritten."""
    column = layout.columns[column_index]
    members = layout.members[column["first_member"] : column["stop_member"]]
    if column_index >= layout.dense_count:
        histogram[column["default_code"]] = total - _sum_histogram(histogram, 0, column["width"])
    if len(members) == 1:
        _compute_prefix_sums(members[0], histogram, 0, out)
        return
    member_bins = out[members[0]["start"] : members[-1]["start"] + members[-1]["width"]]
    _clear_histogram(member_bins, 0, len(member_bins))
    for term in layout.terms[column["first_term"] : column["stop_term"]]:
        member_bins[term["offset"]] += histogram[term["code"]]
    for member in members:
        out[member["start"] + member["base_bin"]] = total - _sum_histogram(out, member["start"], member["width"])
        _compute_prefix_sums(member, out, member["start"], out)


@inline
def _compute_split_scores(regularization: Regularization, min_hessian: int, left: Lanes, total: int) -> Lanes:
    """Return the children's float32 gain as int32 bits, which sort alike, or 0 if one is below `min_hessian`."""
    gradient, hessian = cast_lanes(left >> 32, np.int32), cast_lanes(left, np.int32)
    right_gradient, right_hessian = int(total >> 32) - gradient, int(get_hessian(total)) - hessian
    gain = compute_leaf_gain(regularization, cast_lanes(gradient, np.float32), cast_lanes(hessian, np.float32))
    gain = gain + compute_leaf_gain(
        regularization, cast_lanes(right_gradient, np.float32), cast_lanes(right_hessian, np.float32)
    )
    return select_lanes((hessian >= min_hessian) & (right_hessian >= min_hessian), bitcast_lanes(gain, np.int32), 0)


@inline
def is_better_split(layout: ColumnLayout, score: int, member: int, best_split: Record) -> bool:
    """Return whether `score` beats `best_split`. Ties go to the lower feature, missing right, then the lower bin."""
    has_lower_feature = layout.members[member]["feature"] < layout.members[best_split["member"]]["feature"]
    return bool(score > best_split["score"] or (score == best_split["score"] and has_lower_feature))


@helper
def _evaluate_column_splits(
    layout: ColumnLayout,
    tree: Record,
    column_index: int,
    histogram: NDArray[np.int64],
    total: int,
    inclusion_counts: NDArray[Any],
    best_split: Record,
) -> None:
    regularization, min_hessian = get_regularization(tree), int(tree["min_hessian"])
    for member_index in range(
        layout.columns[column_index]["first_member"], layout.columns[column_index]["stop_member"]
    ):
        member = layout.members[member_index]
        start, stop = int(member["start"]), int(member["start"] + member["width"])
        missing_sum = total - histogram[stop - 1]
        for missing_left in range((1 + (missing_sum != 0)) * (inclusion_counts[member["feature"]] == 3)):
            best_scores, missing_left_sum = broadcast_scalar(np.int32(0)), missing_sum * missing_left
            for offset in range(start, stop, LANE_COUNT):
                best_scores = select_greater(
                    best_scores,
                    _compute_split_scores(
                        regularization, min_hessian, load_lanes(histogram, offset) + missing_left_sum, total
                    ),
                )
            if pack_mask(best_scores >= int(best_split["score"])) and is_better_split(
                layout, find_max_lane_value(best_scores), member_index, best_split
            ):
                best_split["score"], best_split["member"], best_split["missing_left"] = (
                    find_max_lane_value(best_scores),
                    member_index,
                    missing_left,
                )


@helper
def _find_best_bin(
    layout: ColumnLayout, tree: Record, histogram: NDArray[np.int64], total: int, best_split: Record
) -> None:
    """Find the bin that has `best_split`'s score. If no value is missing, the default side has the larger Hessian."""
    start, width = (
        int(layout.members[best_split["member"]]["start"]),
        int(layout.members[best_split["member"]]["width"]),
    )
    missing_sum = total - histogram[start + width - 1]
    missing_left_sum = missing_sum * best_split["missing_left"]
    for offset in range(0, width, LANE_COUNT):
        scores = _compute_split_scores(
            get_regularization(tree),
            int(tree["min_hessian"]),
            load_lanes(histogram, start + offset) + missing_left_sum,
            total,
        )
        match_mask = int(np.int64(pack_mask(scores == int(best_split["score"]))))
        if match_mask:
            best_split["cut"] = offset + compute_bit_length(match_mask & -match_mask) - 1
            best_split["left_sum"] = histogram[start + best_split["cut"]] + missing_left_sum
            if not missing_sum:
                best_split["missing_left"] = 2 * get_hessian(best_split["left_sum"]) >= get_hessian(total)
            return


@helper
def sample_features(
    params: Record, tree: Record, node: Record, inclusion_counts: NDArray[np.uint8], local: ThreadState
) -> None:
    """Fill `inclusion_counts` with `count_feature_inclusions` of each feature at `node`."""
    local.sampled_counts[0] = local.sampled_counts[1] = local.sampled_counts[2] = 0
    for feature in range(len(inclusion_counts)):
        inclusion_counts[feature] = count_feature_inclusions(params, tree, node, feature, local.sampled_counts)
    local.operation_counts[STEP] += 10 * len(inclusion_counts)


@helper
def find_task_splits(
    params: Record,
    layout: ColumnLayout,
    tree: Record,
    nodes: NDArray[Any],
    task: Record,
    histograms: tuple[NDArray[np.int64], NDArray[np.int64], int, NDArray[np.int64]],
    rank: int,
    best_splits: NDArray[Any],
    local: ThreadState,
) -> None:
    """Find the best splits of a task's node and of its sibling, within one thread's share of the columns."""
    histogram_offsets, code_histograms, task_index, bin_histograms = histograms
    side_count, group_size, node = 1 + (task["sibling"] >= 0), len(code_histograms), nodes[task["node"]]
    task_nodes = node, nodes[max(0, task["sibling"])]
    node_histogram, sibling_histogram = bin_histograms[node["slot"]], bin_histograms[task_nodes[1]["slot"]]
    for side in range(side_count):
        best_splits[side]["score"], best_splits[side]["member"] = 1, 0
        if params["features_per_node"] < params["feature_count"] and task_nodes[side]["is_splittable"]:
            sample_features(params, tree, task_nodes[side], local.inclusion_counts[side], local)
    for column in range(len(layout.columns)):
        column_info, column_offset = layout.columns[column], histogram_offsets[column]
        start, last_member = (
            layout.members[column_info["first_member"]]["start"],
            layout.members[column_info["stop_member"] - 1],
        )
        if column_offset < 0 or not rank * len(node_histogram) <= int(start) * group_size < (rank + 1) * len(
            node_histogram
        ):
            continue
        for offset in range(0, column_info["width"], LANE_COUNT):
            total = load_lanes(code_histograms[0, task_index], column_offset + offset)
            for thread_index in range(1, group_size):
                total = total + load_lanes(code_histograms[thread_index, task_index], column_offset + offset)
            store_lanes(local.column_histogram, offset, total)
        _build_bin_histograms(layout, column, local.column_histogram, node["sum"], node_histogram)
        stop = last_member["start"] + last_member["width"]
        for offset in range(start, stop if side_count > 1 else start, LANE_COUNT):
            store_lanes(
                sibling_histogram, offset, load_lanes(sibling_histogram, offset) - load_lanes(node_histogram, offset)
            )
        for side in range(side_count):
            if task_nodes[side]["is_splittable"]:
                _evaluate_column_splits(
                    layout,
                    tree,
                    column,
                    sibling_histogram if side else node_histogram,
                    task_nodes[side]["sum"],
                    local.inclusion_counts[side],
                    best_splits[side],
                )
        local.operation_counts[STEP] += (
            10 + (stop - start) * side_count // 2 + column_info["stop_term"] - column_info["first_term"]
        )
    for side in range(side_count):
        if best_splits[side]["score"] > 1:
            _find_best_bin(
                layout, tree, sibling_histogram if side else node_histogram, task_nodes[side]["sum"], best_splits[side]
            )
