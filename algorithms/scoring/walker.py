"""The engine for deep trees. Many rows traverse one tree at once, without branches, so their cache misses overlap.

A split's payload is its left child's offset, and the right child follows. Adding a row's rank to the word carries into
the payload exactly when the row goes right. A leaf points to itself and never carries, so a finished row stays there.

After the root come sibling pairs, each followed by the values and vote lists of its leaves. A layout is an order of
the sibling pairs.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from algorithms.scoring.node_encoding import (
    COLUMN_COUNT,
    MAX_TREE_WORDS,
    PAYLOAD_SHIFT,
    RANK_SHIFT,
    SPLIT_BIT,
    TILE_CELLS,
    TILE_ROWS,
    TREE_COUNT,
    Words,
    add_leaf_batch_votes,
    add_leaf_votes,
    count_vote_list_words,
    get_tree_words,
    needs_value_word,
    pack_row_index,
    write_leaf,
    write_split,
)
from algorithms.scoring.ranking import CACHE_LINE_CELLS, Ranks, compute_aligned_offset
from algorithms.scoring.subtree_statistics import SubtreeStatistics
from algorithms.tables.encoding import Floats
from algorithms.trees.decision_tree import DecisionTree
from sim import LOOKUP, STEP, Array, Machine, charge, helper, inline, kernel, load
from sim.compiler.instructions import count_ones, prefetch_cache_line
from sim.compiler.simd import broadcast_scalar, load_word_lanes, pack_mask, store_lanes

LAYOUTS = ("breadth-first", "depth-first", "packed")
"""Packed fills each page with the most visited nodes of a subtree, so that a path crosses few pages."""
_BREADTH_FIRST, _DEPTH_FIRST, _PACKED = range(3)

_STEPS_PER_ROUND, _LANE_COUNT, _MAX_SCALAR_ROWS = 4, 62, 2
_LOCKSTEP_ROWS, _MAX_LOCKSTEP_NODES, _LOCKSTEP_FLAG = 16, 2**14, -(2**63)
"""_LOCKSTEP_ROWS rows traverse a small, balanced tree in lockstep. Its root word has _LOCKSTEP_FLAG."""
_MAX_PREFETCHED_COLUMNS = 256
"""A tree reads too little of a wider tile to justify prefetching all of it."""
_WORD, _NODE_OFFSET, _ROW, _RANK_OFFSET, _LEAF_WORDS, WORKSPACE_WORDS = range(0, 6 * 64, 64)
"""The lanes' fields: the last word read, the next word's offset, the row, its ranks' offset, and the leaf words."""


def count_words(tree: DecisionTree, statistics: SubtreeStatistics) -> int:
    """Return the encoded size of `tree` in words."""
    return len(tree.feature) + statistics.value_word_count + statistics.vote_list_word_count


def estimate_row_cost_ns(tree: DecisionTree, statistics: SubtreeStatistics) -> float:
    """Return the estimated time for one row of a batch in `tree`, with the faster traversal."""
    return min(_estimate_refill_ns(statistics), _estimate_lockstep_ns(statistics))


def _estimate_refill_ns(statistics: SubtreeStatistics) -> float:
    return 4 + 1.4 * statistics.mean_depth


def _estimate_lockstep_ns(statistics: SubtreeStatistics) -> float:
    """Estimate the deepest row's time: the maximum of 16 normal draws is 1.8 deviations above their mean."""
    is_small = len(statistics.leaf_counts) <= _MAX_LOCKSTEP_NODES
    return 1.3 + 0.95 * (statistics.mean_depth + 1.8 * statistics.depth_std) if is_small else np.inf


def encode_tree(
    tree: DecisionTree,
    statistics: SubtreeStatistics,
    words: Words,
    thresholds: Floats,
    layout: str,
    start: int,
    page_words: int,
) -> None:
    """Encode `tree` into `words` and `thresholds` in `layout`. `start` is the tree's offset in its group."""
    queue = np.empty(statistics.leaf_counts[0], np.int64)
    _encode_nodes(tree, statistics.node_weights, words, thresholds, LAYOUTS.index(layout), start, page_words, queue)
    if _estimate_lockstep_ns(statistics) < _estimate_refill_ns(statistics):
        words[0] |= _LOCKSTEP_FLAG


@inline
def _write_siblings(
    tree: DecisionTree, first: int, count: int, words: Words, start: int, queue: Words, queue_length: int
) -> tuple[int, int]:
    """Write the leaves, and append each internal node and its offset to `queue`. Return the new ends of both."""
    value_offset = end = start + count
    for node in range(first, first + count):
        end += tree.feature[node] < 0 and needs_value_word(tree, node)
    for node in range(first, first + count):
        offset = start + node - first
        if tree.feature[node] >= 0:
            queue[queue_length], queue_length = offset << 32 | node, queue_length + 1
        else:
            has_value_word = needs_value_word(tree, node)
            write_leaf(tree, node, words, offset, value_offset - offset if has_value_word else 0, end)
            value_offset, end = value_offset + has_value_word, end + count_vote_list_words(tree, node)
    return end, queue_length


@kernel
def _encode_nodes(
    tree: DecisionTree,
    node_weights: Floats,
    words: Words,
    thresholds: Floats,
    layout: int,
    start: int,
    page_words: int,
    queue: Words,
) -> None:
    """Write the tree's words. `queue[head:tail]` has the splits to write, from `page_head` in the current page."""
    head = page_head = end = tail = first = 0
    count = 1
    while True:
        page = (start + end) // page_words if layout == _PACKED else 0
        end, tail = _write_siblings(tree, first, count, words, end, queue, tail)
        if head == tail:
            return
        if layout == _BREADTH_FIRST:
            chosen, head = queue[head], head + 1
        else:
            if layout == _DEPTH_FIRST:
                page_head = max(0, tail - 2) if tail > page_head + 1 else tail - 1
            elif page_head >= tail or (start + end) // page_words != page:
                page_head = tail - 1
            best = page_head
            for other in range(page_head + 1, tail):
                best = (
                    other if node_weights[queue[other] & 0xFFFFFFFF] > node_weights[queue[best] & 0xFFFFFFFF] else best
                )
            chosen, tail = queue[best], tail - 1
            queue[best] = queue[tail]
            page_head = tail if layout == _DEPTH_FIRST else page_head
        write_split(tree, chosen & 0xFFFFFFFF, words, thresholds, chosen >> 32, end)
        first, count = int(tree.left[chosen & 0xFFFFFFFF]), 2


@inline
def _compute_child_offset(word: int, ranks: Ranks, start: int, mask: int) -> int:
    return word + (np.int64(ranks[np.uint64(start + (word & mask))]) << RANK_SHIFT) >> PAYLOAD_SHIFT  # type: ignore[return-value]


@helper
def _traverse_scalar(machine: Machine | None, tree: Array, ranks: Ranks, mask: int, sums: NDArray[Any]) -> None:
    """Traverse one row at a time, for batches too small to amortize the lanes."""
    for row in range(len(sums)):
        word = load(machine, tree, 0)
        while word >> SPLIT_BIT & 1:
            word = load(machine, tree, _compute_child_offset(word, ranks, row, mask) & MAX_TREE_WORDS)
            charge(machine, LOOKUP, 1)
        add_leaf_votes(machine, tree, word, sums, row)


@helper
def _traverse_lockstep(
    machine: Machine | None, tree: Array, ranks: Ranks, mask: int, cells_per_tile: int, sums: NDArray[Any], words: Words
) -> None:
    """Traverse without refilling lanes, which is faster for a cached tree whose paths have similar lengths."""
    for first in range(0, len(sums), _LOCKSTEP_ROWS):
        row_ranks = ranks[first // TILE_ROWS * cells_per_tile + first % TILE_ROWS :]
        if first + _LOCKSTEP_ROWS > len(sums):
            _traverse_scalar(machine, tree, row_ranks, mask, sums[first:])
            break
        combined_word = load(machine, tree, 0)
        store_lanes(words, 0, broadcast_scalar(combined_word, _LOCKSTEP_ROWS))
        while combined_word >> SPLIT_BIT & 1:
            combined_word = 0
            for lane in range(_LOCKSTEP_ROWS):
                word = load(machine, tree, _compute_child_offset(words[lane], row_ranks, lane, mask) & MAX_TREE_WORDS)
                words[lane], combined_word = word, combined_word | word
            charge(machine, LOOKUP, 1)
            charge(machine, STEP, 2 * _LOCKSTEP_ROWS)
        for lane in range(_LOCKSTEP_ROWS):
            add_leaf_votes(machine, tree, words[lane], sums, first + lane)


@helper
def _advance_lanes(
    machine: Machine | None, tree: Array, ranks: Ranks, mask: int, lanes: Words, lane_count: int
) -> None:
    """Advance each lane by _STEPS_PER_ROUND nodes, prefetching each child one step ahead."""
    for _ in range(_STEPS_PER_ROUND):
        for lane in range(lane_count):
            word = load(machine, tree, lanes[_NODE_OFFSET + lane] & MAX_TREE_WORDS)
            offset = _compute_child_offset(word, ranks, lanes[_RANK_OFFSET + lane], mask)
            lanes[_WORD + lane], lanes[_NODE_OFFSET + lane] = word, offset
            prefetch_cache_line(tree.data, offset)
    charge(machine, LOOKUP, _STEPS_PER_ROUND)
    charge(machine, STEP, 3 * _STEPS_PER_ROUND * lane_count)


@helper
def _refill_lanes(lanes: Words, finished_mask: int, started_count: int, cells_per_tile: int) -> None:
    """Save the leaf words of the lanes in `finished_mask`, and assign them the rows from `started_count`."""
    for finished_index in range(count_ones(finished_mask)):
        lane, row = count_ones(finished_mask - 1 & ~finished_mask) & 63, started_count + finished_index
        lanes[_LEAF_WORDS + finished_index], finished_mask = (
            pack_row_index(lanes[_WORD + lane], lanes[_ROW + lane]),
            finished_mask & finished_mask - 1,
        )
        lanes[_NODE_OFFSET + lane], lanes[_ROW + lane] = 0, row
        lanes[_RANK_OFFSET + lane] = row // TILE_ROWS * cells_per_tile + row % TILE_ROWS


@inline
def _compact_lanes(lanes: Words, lane_count: int, row_count: int) -> int:
    """Remove the lanes whose row is past `row_count`, and return the number that remain."""
    active_count = 0
    for lane in range(lane_count):
        for field in (_NODE_OFFSET, _ROW, _RANK_OFFSET):
            lanes[field + active_count] = lanes[field + lane]
        active_count += lanes[_ROW + lane] < row_count
    return active_count


@kernel
def add_votes(
    machine: Machine | None, group: Array, buffer: Ranks, mask: int, sums: NDArray[Any], workspace: Words
) -> None:
    """Add the group's votes to `sums`. After each round of steps, finished rows vote and their lanes are refilled."""
    ranks, cells_per_tile = buffer[compute_aligned_offset(buffer) :], load(machine, group, TILE_CELLS)
    column_count, row_count = load(machine, group, COLUMN_COUNT), len(sums)
    for index in range(load(machine, group, TREE_COUNT)):
        tree = get_tree_words(machine, group, index)
        if row_count <= _MAX_SCALAR_ROWS:
            _traverse_scalar(machine, tree, ranks, mask, sums)
            continue
        if row_count >= _LOCKSTEP_ROWS and load(machine, tree, 0) & _LOCKSTEP_FLAG:
            _traverse_lockstep(machine, tree, ranks, mask, cells_per_tile, sums, workspace)
            continue
        lane_count = started_count = min(_LANE_COUNT, row_count)
        for lane in range(lane_count):
            workspace[_NODE_OFFSET + lane], workspace[_ROW + lane], workspace[_RANK_OFFSET + lane] = 0, lane, lane
        while lane_count:
            _advance_lanes(machine, tree, ranks, mask, workspace, lane_count)
            finished_mask = (
                int(np.int64(pack_mask((load_word_lanes(workspace, _WORD) & 1 << SPLIT_BIT) == 0)))
                & (1 << lane_count) - 1
            )
            finished_count = count_ones(finished_mask)
            _refill_lanes(workspace, finished_mask, started_count, cells_per_tile)
            add_leaf_batch_votes(machine, tree, workspace[_LEAF_WORDS:], finished_count, sums)
            next_tile = (started_count + finished_count + _LANE_COUNT) // TILE_ROWS
            if next_tile > (started_count + _LANE_COUNT) // TILE_ROWS and column_count <= _MAX_PREFETCHED_COLUMNS:
                for cell in range(0, column_count * TILE_ROWS, CACHE_LINE_CELLS):
                    prefetch_cache_line(ranks, next_tile * cells_per_tile + cell)
            started_count += finished_count
            if started_count > row_count:
                lane_count = _compact_lanes(workspace, lane_count, row_count)
