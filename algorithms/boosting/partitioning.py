"""Row partitioning: update a block's leaf ids after splits, and list the rows of given leaves.

If a step has few nodes, each node scans all the rows, 64 at a time. Otherwise each row looks up its node.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from algorithms.boosting.column_blocks import ColumnLayout, compute_dense_offset, get_sparse_arrays
from algorithms.boosting.intrinsics import CODE_COUNT, shuffle_bytes, write_bit_indices
from algorithms.boosting.workspace import ThreadState
from sim import STEP, helper, inline
from sim.compiler.instructions import count_ones
from sim.compiler.simd import WORD_LANE_COUNT, load_lanes, load_word_lanes, pack_mask, select_lanes, store_lanes

_MAX_VECTORIZED_NODES = 48
_BIT_MASKS = np.array([1, 2, 4, 8, 16, 32, 64, 128] * 2, np.uint8)


class BlockView(NamedTuple):
    """One block's column data, with one tree's gradient pairs and leaf ids."""

    data: NDArray[np.uint8]
    row_capacity: int
    """The row count of a full block."""
    gradient_pairs: NDArray[np.int64]
    leaf_ids: NDArray[np.uint16]
    active_mask: NDArray[np.uint64]


@inline
def fill_code_bitset(bins: NDArray[np.uint8], min_bin: int, stop_bin: int, bitset: NDArray[np.uint8]) -> None:
    """Set the bits of the codes whose bins are in the non-empty range from `min_bin` up to `stop_bin`."""
    for offset in range(0, CODE_COUNT, WORD_LANE_COUNT):
        bin_lanes = load_word_lanes(bins, offset)
        bitset.view(np.uint64)[offset // WORD_LANE_COUNT] = pack_mask(bin_lanes >= min_bin) & ~pack_mask(
            bin_lanes > stop_bin - 1
        )


@inline
def _scatter_sparse_codes(
    layout: ColumnLayout, block: BlockView, splits: NDArray[Any], first: int, stop: int, local: ThreadState
) -> None:
    """Fill `local.row_codes` for the rows whose node splits on a sparse column."""
    starts, rows, codes = get_sparse_arrays(layout, block.data, block.row_capacity)
    row_codes, leaf_ids, is_cleared = local.row_codes, block.leaf_ids, False
    for split_info in splits[first:stop]:
        sparse_index = split_info["column"] - layout.dense_count
        if sparse_index >= 0 and not local.visited_columns[sparse_index]:
            for row in range(0 if is_cleared else len(leaf_ids)):
                row_codes[row] = 0
            local.visited_columns[sparse_index], is_cleared, column = 1, True, split_info["column"]
            for entry in range(np.uint32(starts[sparse_index]), np.uint32(starts[sparse_index + 1])):
                entry_row = rows[entry]
                row_codes[entry_row] |= codes[entry] * (
                    splits[local.index_by_leaf[leaf_ids[entry_row]]]["column"] == column
                )
            local.operation_counts[STEP] += starts[sparse_index + 1] - starts[sparse_index]
    for split_info in splits[first:stop]:
        if split_info["column"] >= layout.dense_count:
            local.visited_columns[split_info["column"] - layout.dense_count] = 0


@helper
def apply_splits(
    layout: ColumnLayout,
    block: BlockView,
    splits: NDArray[Any],
    code_bitsets: NDArray[np.uint8],
    first: int,
    stop: int,
    row_counts: NDArray[np.int64],
    local: ThreadState,
) -> None:
    """Apply `splits[first:stop]`, and add the active rows that each moves to `row_counts`. Split 0 moves none."""
    leaf_ids, bit_masks = block.leaf_ids, load_lanes(_BIT_MASKS, 0)
    for split in range(first, stop):
        local.index_by_leaf[splits[split]["leaf_id"]] = split
    _scatter_sparse_codes(layout, block, splits, first, stop, local)
    if stop - first <= _MAX_VECTORIZED_NODES:
        for split in range(first, stop):
            column, leaf_id, moved_count = splits[split]["column"], int(splits[split]["leaf_id"]), 0
            codes = (
                block.data[compute_dense_offset(column, block.row_capacity) :]
                if column < layout.dense_count
                else local.row_codes
            )
            low, high = load_lanes(code_bitsets[split], 0), load_lanes(code_bitsets[split], 16)
            for word in range(len(block.active_mask)):
                code, old_leaf_ids = (
                    load_word_lanes(codes, word * WORD_LANE_COUNT),
                    load_word_lanes(leaf_ids, word * WORD_LANE_COUNT),
                )
                byte = select_lanes(
                    code < 128, shuffle_bytes(low, (code >> 3) & 15), shuffle_bytes(high, (code >> 3) & 15)
                )
                moved = (old_leaf_ids == leaf_id) & ((byte & shuffle_bytes(bit_masks, code & 7)) != 0)
                store_lanes(leaf_ids, word * WORD_LANE_COUNT, select_lanes(moved, split, old_leaf_ids))
                moved_count += count_ones(pack_mask(moved) & block.active_mask[word])
            row_counts[split] += moved_count
        local.operation_counts[STEP] += 2 * (stop - first) * len(block.active_mask)
    else:
        for row in range(len(leaf_ids)):
            row_split = local.index_by_leaf[leaf_ids[row]]
            column = splits[row_split]["column"]
            is_dense = 0 <= column < layout.dense_count
            row_code = int(
                block.data[np.uint64(compute_dense_offset(column, block.row_capacity) + row)]
                if is_dense
                else local.row_codes[row]
            )
            is_moved = (int(code_bitsets[row_split, row_code >> 3]) >> (row_code & 7)) & 1
            leaf_ids[row] = row_split if is_moved else leaf_ids[row]
            row_counts[row_split] += is_moved & (block.gradient_pairs[row] != 0)
        local.operation_counts[STEP] += 3 * len(leaf_ids)
    for split in range(first, stop):
        local.index_by_leaf[splits[split]["leaf_id"]] = 0


@helper
def group_rows_by_task(block: BlockView, tasks: NDArray[Any], local: ThreadState) -> None:
    """List task t's active rows in `local.row_indices`, from `task_bounds[t]` to `task_bounds[t + 1]`."""
    leaf_ids, bounds, row_indices = block.leaf_ids, local.task_bounds, local.row_indices
    bounds[0] = count = 0
    if len(tasks) <= _MAX_VECTORIZED_NODES:
        for task in range(len(tasks)):
            leaf_id = int(tasks[task]["leaf_id"])
            for word in range(len(block.active_mask)):
                row_mask = (
                    pack_mask(load_word_lanes(leaf_ids, word * WORD_LANE_COUNT) == leaf_id) & block.active_mask[word]
                )
                count = write_bit_indices(row_mask, word * WORD_LANE_COUNT, row_indices, count)
            bounds[task + 1] = count
        local.operation_counts[STEP] += 2 * len(tasks) * len(block.active_mask)
        return
    for task in range(len(tasks)):
        local.index_by_leaf[tasks[task]["leaf_id"]], bounds[task + 1] = task + 1, 0
    for row in range(len(leaf_ids)):
        if local.index_by_leaf[leaf_ids[row]] and block.gradient_pairs[row]:
            bounds[local.index_by_leaf[leaf_ids[row]]] += 1
    for task in range(len(tasks)):
        bounds[task + 1], count = count, count + bounds[task + 1]
    for row in range(len(leaf_ids)):
        if local.index_by_leaf[leaf_ids[row]] and block.gradient_pairs[row]:
            row_indices[bounds[local.index_by_leaf[leaf_ids[row]]]] = row
            bounds[local.index_by_leaf[leaf_ids[row]]] += 1
    for task in range(len(tasks)):
        local.index_by_leaf[tasks[task]["leaf_id"]] = 0
    local.operation_counts[STEP] += 6 * len(leaf_ids)
