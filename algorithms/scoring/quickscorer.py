"""The engine for shallow trees: QuickScorer (Lucchese et al., SIGIR 2015), vectorized over a tile of rows.

A row has a bit for each leaf of a tree. Every split that sends it right clears the leaves of its left subtree, and the
leftmost remaining leaf is the row's. The bits are divided into planes of 16, so that one vector has a plane for all
rows of the tile. In a tile, some row goes right at nearly every split, so the paper's scan of a feature's thresholds
could not stop early. Ranking replaces it, and the splits are stored by tree, which leaves the planes in registers.

A tree's words are: its plane count; its only output, or -1; for each plane from last to first, a split count and those
splits, whose payload is the mask; and its leaves from left to right. With one output a leaf is just its value.
Otherwise it is a leaf word and a value, and the vote lists come last.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from algorithms.scoring.node_encoding import (
    PAYLOAD_SHIFT,
    RANK_SHIFT,
    TILE_CELLS,
    TILE_ROWS,
    TREE_COUNT,
    Words,
    add_leaf_batch_votes,
    bitcast_to_float,
    bitcast_to_word,
    count_vote_list_words,
    get_tree_words,
    pack_row_index,
    write_leaf,
    write_split,
)
from algorithms.scoring.ranking import Ranks, compute_aligned_offset
from algorithms.scoring.subtree_statistics import SubtreeStatistics
from algorithms.tables.encoding import Floats
from algorithms.trees.decision_tree import DecisionTree
from sim import STEP, Array, Machine, charge, helper, inline, kernel, load, touch
from sim.compiler.simd import (
    bitcast_lanes,
    broadcast_scalar,
    count_trailing_zeros,
    load_lanes,
    select_lanes,
    store_lanes,
)

MAX_LEAVES = 4096
_LEAVES_PER_PLANE, _TREES_PER_BATCH = 16, 64
_EIGHT_LEAF_OFFSET = 10
"""The offset of the leaves in a tree with one plane of seven splits."""


def count_words(tree: DecisionTree, statistics: SubtreeStatistics) -> int:
    """Return the encoded size of `tree` in words."""
    split_counts = _plan_bit_planes(tree, statistics)[1]
    leaf_words = (
        statistics.leaf_counts[0]
        if statistics.single_output >= 0
        else 2 * statistics.leaf_counts[0] + statistics.vote_list_word_count
    )
    return int(2 + len(split_counts) + split_counts.sum() + leaf_words)


def estimate_row_cost_ns(tree: DecisionTree, statistics: SubtreeStatistics) -> float:
    """Return the estimated time for one row of a batch in `tree`."""
    split_counts = _plan_bit_planes(tree, statistics)[1]
    return (0.5 if statistics.single_output >= 0 else 3) + 0.018 * float(split_counts.sum() + 2 * len(split_counts))


def encode_tree(
    tree: DecisionTree,
    statistics: SubtreeStatistics,
    words: Words,
    thresholds: Floats,
    layout: str,
    start: int,
    page_words: int,
) -> None:
    """Encode `tree` into `words` and `thresholds`. Every split is read in order, so `layout` has no effect."""
    _encode_nodes(
        tree, statistics.leaf_counts, statistics.single_output, *_plan_bit_planes(tree, statistics), words, thresholds
    )


def _plan_bit_planes(tree: DecisionTree, statistics: SubtreeStatistics) -> tuple[Words, Words]:
    """Return each node's leftmost leaf, and each plane's split count."""
    first_leaves, split_counts = (
        np.zeros_like(statistics.leaf_counts),
        np.zeros(-(-statistics.leaf_counts[0] // _LEAVES_PER_PLANE), np.int64),
    )
    _assign_leaf_indices(tree, statistics.leaf_counts, first_leaves, split_counts)
    return first_leaves, split_counts


@inline
def _get_plane_range(first: int, stop: int) -> range:
    return range(first // _LEAVES_PER_PLANE, (stop - 1) // _LEAVES_PER_PLANE + 1)


@kernel
def _assign_leaf_indices(tree: DecisionTree, leaf_counts: Words, first_leaves: Words, split_counts: Words) -> None:
    for node in range(len(first_leaves)):
        if tree.feature[node] >= 0:
            left = tree.left[node]
            first_leaves[left], first_leaves[left + 1] = first_leaves[node], first_leaves[node] + leaf_counts[left]
            for plane in _get_plane_range(first_leaves[left], first_leaves[left + 1]):
                split_counts[plane] += 1


@kernel
def _encode_nodes(
    tree: DecisionTree,
    leaf_counts: Words,
    output: int,
    first_leaves: Words,
    split_counts: Words,
    words: Words,
    thresholds: Floats,
) -> None:
    """Write the tree's words. `split_counts` is overwritten with the offset of each plane's next split."""
    words[0], words[1], end = len(split_counts), output, 2
    for plane in range(len(split_counts) - 1, -1, -1):
        words[end] = split_counts[plane]
        split_counts[plane], end = end + 1, end + 1 + words[end]
    list_start = end + 2 * leaf_counts[0]
    for node in range(len(first_leaves)):
        first_leaf = first_leaves[node]
        if tree.feature[node] >= 0:
            stop = first_leaves[tree.left[node] + 1]
            for plane in _get_plane_range(first_leaf, stop):
                low, high = (
                    max(first_leaf - plane * _LEAVES_PER_PLANE, 0),
                    min(stop - plane * _LEAVES_PER_PLANE, _LEAVES_PER_PLANE),
                )
                write_split(tree, node, words, thresholds, split_counts[plane], 0xFFFF ^ ((1 << high) - (1 << low)))
                split_counts[plane] += 1
        elif output >= 0:
            words[end + first_leaf] = bitcast_to_word(tree.vote_value[tree.first_vote[node]])
        else:
            write_leaf(tree, node, words, end + 2 * first_leaf, 1, list_start)
            list_start += count_vote_list_words(tree, node)


@inline
def _find_leaves(machine: Machine | None, tree: Array, tile: Ranks, mask: int, leaves: NDArray[np.uint16]) -> int:
    """Write each row's leaf index to `leaves`, and return the offset of the tree's leaves."""
    leaf_indices, end = broadcast_scalar(np.int16(0), TILE_ROWS), 2
    for plane in range(load(machine, tree, 0) - 1, -1, -1):
        bits, split_count = broadcast_scalar(np.int16(-1), TILE_ROWS), load(machine, tree, end)
        touch(machine, tree, end + 1, end + 1 + split_count, False)
        for offset in range(end + 1, end + 1 + split_count):
            split_word = tree.data[np.uint64(offset)]
            goes_right = load_lanes(tile, split_word & mask, TILE_ROWS) > np.int16(~split_word >> RANK_SHIFT)
            bits = select_lanes(goes_right, bits & np.int16(split_word >> PAYLOAD_SHIFT), bits)
        leaf_indices, end = (
            select_lanes(bits != 0, count_trailing_zeros(bits) + plane * _LEAVES_PER_PLANE, leaf_indices),
            end + 1 + split_count,
        )
    store_lanes(leaves, 0, bitcast_lanes(leaf_indices, np.uint16))
    charge(machine, STEP, 4 * end)
    return end


@helper
def _add_small_tree_values(values: Words, leaves: NDArray[np.uint16], sums: NDArray[Any]) -> None:
    """Add values by selects, which vectorize, unlike lookups. Values past the last leaf are never selected."""
    a, b, c, d, e, f, g, h = values[:8]
    if sums.shape[1] == 1:
        for row in range(len(sums)):
            odd, second, upper = leaves[row] & 1, leaves[row] & 2, leaves[row] & 4
            low = (d if odd else c) if second else (b if odd else a)
            high = (h if odd else g) if second else (f if odd else e)
            sums[row, 0] += bitcast_to_float(high if upper else low)


@kernel
def add_votes(
    machine: Machine | None, group: Array, buffer: Ranks, mask: int, sums: NDArray[Any], workspace: Words
) -> None:
    """Add the group's votes to `sums`. Each batch of trees scores every tile before the next batch is read."""
    ranks, words, leaves = (
        buffer[compute_aligned_offset(buffer) :],
        workspace[:TILE_ROWS],
        workspace[TILE_ROWS:].view(np.uint16),
    )
    tree_count, cells_per_tile = load(machine, group, TREE_COUNT), load(machine, group, TILE_CELLS)
    for first_tree in range(0, tree_count, _TREES_PER_BATCH):
        for first_row in range(0, len(sums), TILE_ROWS):
            tile, tile_sums = ranks[first_row // TILE_ROWS * cells_per_tile :], sums[first_row : first_row + TILE_ROWS]
            for index in range(first_tree, min(first_tree + _TREES_PER_BATCH, tree_count)):
                tree = get_tree_words(machine, group, index)
                output = load(machine, tree, 1)
                start = _find_leaves(machine, tree, tile, mask, leaves)
                if output >= 0 and start <= _EIGHT_LEAF_OFFSET and sums.shape[1] == 1:
                    touch(machine, tree, start, start + 8, False)
                    _add_small_tree_values(tree.data[start:], leaves, tile_sums)
                elif output >= 0:
                    values, column = Array(tree.data[start:], tree.address + 8 * start), tile_sums[:, output]
                    for row in range(len(tile_sums)):
                        column[row] += bitcast_to_float(load(machine, values, leaves[row]))
                else:
                    for row in range(len(tile_sums)):
                        words[row] = pack_row_index(load(machine, tree, start + 2 * leaves[row]), row)
                    add_leaf_batch_votes(machine, tree, words, len(tile_sums), tile_sums)
                charge(machine, STEP, len(tile_sums))
