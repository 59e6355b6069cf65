"""Encoding a forest for an engine, in groups of trees that each fit in a given amount of memory."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from algorithms.scoring import node_encoding
from algorithms.scoring.engines import Engine
from algorithms.scoring.node_encoding import HEADER_WORDS, MAX_BLOCK_ROWS, MAX_TREE_WORDS, TILE_ROWS, Words
from algorithms.scoring.ranking import (
    CACHE_LINE_CELLS,
    KEYS_PER_BLOCK,
    Ranks,
    build_rank_columns,
    rank_rows,
    rank_splits,
)
from algorithms.scoring.subtree_statistics import compute_subtree_statistics
from algorithms.tables.encoding import Floats
from algorithms.trees.decision_tree import DecisionTree
from sim import Array

ENCODING_BYTES_PER_WORD = 64
"""The worst case: a word, its threshold, their sorted copies and search tables, subtree statistics and the group."""


class TreeGroup(NamedTuple):
    engine: Engine
    words: Array
    tree_count: int
    cells_per_tile: int

    def compute_block_rows(self, ranks_bytes: int) -> int:
        """Return the maximum row count of a block whose ranks fit in `ranks_bytes`, but at least one tile."""
        tile_count = ranks_bytes // 2 // self.cells_per_tile
        return min(MAX_BLOCK_ROWS, max(1, tile_count) * TILE_ROWS)

    def count_rank_cells(self, row_count: int) -> int:
        """Return the length of a rank buffer for `row_count` rows."""
        return -(-row_count // TILE_ROWS) * self.cells_per_tile + CACHE_LINE_CELLS

    def add_votes(
        self, run: Callable[..., Any], features: NDArray[Any], sums: NDArray[Any], ranks: Ranks, workspace: Words
    ) -> None:
        """Add the votes for one block of rows to `sums`. `run` calls a kernel with a machine, like `Storage.run`."""
        run(self.engine.add_votes, self.words, ranks, run(rank_rows, self.words, features, ranks), sums, workspace)


def encode_groups(
    get_tree: Callable[[int], DecisionTree],
    indices: range,
    feature_count: int,
    engine: Engine,
    max_words: int = MAX_TREE_WORDS,
    layout: str = "depth-first",
    page_bytes: int = 4096,
) -> Iterator[TreeGroup | int]:
    """Yield the groups in order. For a tree that exceeds `max_words` or that `engine` cannot run, yield its index.

    One tree of the forest is loaded at a time.
    """
    capacity = HEADER_WORDS + min(max_words, MAX_TREE_WORDS)
    words, thresholds, starts = np.empty(capacity, np.int64), np.empty(capacity), [HEADER_WORDS]
    for index in indices:
        tree = get_tree(index)
        statistics = compute_subtree_statistics(tree) if len(tree.feature) <= max_words else None
        word_count = engine.get_size_or_error(tree, statistics) if statistics else capacity
        word_count = capacity if isinstance(word_count, str) else word_count
        if starts[-1] + word_count > capacity and len(starts) > 1:
            yield _build_group(engine, words, thresholds, starts, feature_count)
            starts = [HEADER_WORDS]
        if statistics is None or starts[-1] + word_count > capacity:
            yield index
            continue
        tree_slice = slice(starts[-1], starts[-1] + word_count)
        thresholds[tree_slice] = np.nan
        engine.encode_tree(
            tree, statistics, words[tree_slice], thresholds[tree_slice], layout, tree_slice.start, page_bytes // 8
        )
        starts.append(tree_slice.stop)
    if len(starts) > 1:
        yield _build_group(engine, words, thresholds, starts, feature_count)


def _build_group(engine: Engine, words: Words, thresholds: Floats, starts: list[int], feature_count: int) -> TreeGroup:
    directory_offset = starts[-1]
    tree_words, thresholds = words[HEADER_WORDS:directory_offset], thresholds[HEADER_WORDS:directory_offset]
    columns = build_rank_columns(tree_words, thresholds, feature_count)
    rank_splits(tree_words, thresholds, columns)
    descriptors_offset = directory_offset + len(starts)
    tables_offset = -(-(descriptors_offset + columns.descriptors.size) // KEYS_PER_BLOCK) * KEYS_PER_BLOCK
    columns.descriptors[:, 1] += tables_offset

    padded = np.zeros(tables_offset + len(columns.search_tables) + KEYS_PER_BLOCK, np.int64)
    group_words = padded[-padded.ctypes.data // 8 % KEYS_PER_BLOCK :][: len(padded) - KEYS_PER_BLOCK]
    (
        group_words[HEADER_WORDS:directory_offset],
        group_words[directory_offset:descriptors_offset],
        group_words[tables_offset:],
    ) = tree_words, starts, columns.search_tables
    group_words[descriptors_offset : descriptors_offset + columns.descriptors.size] = columns.descriptors.ravel()
    # An odd number of columns spreads the tiles over all sets of the CPU cache.
    cells_per_tile = (columns.missing_right_offset + len(columns.descriptors) * TILE_ROWS) | TILE_ROWS
    group_words[node_encoding.TREE_COUNT], group_words[node_encoding.DIRECTORY_OFFSET] = (
        len(starts) - 1,
        directory_offset,
    )
    group_words[node_encoding.COLUMN_COUNT], group_words[node_encoding.COLUMNS_OFFSET] = (
        len(columns.descriptors),
        descriptors_offset,
    )
    group_words[node_encoding.MISSING_RIGHT_OFFSET], group_words[node_encoding.TILE_CELLS] = (
        columns.missing_right_offset,
        cells_per_tile,
    )
    return TreeGroup(engine, Array(group_words), len(starts) - 1, cells_per_tile)
