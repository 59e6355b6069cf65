"""Ranking: each value is searched for once among its feature's sorted thresholds, and splits compare 16-bit ranks.

A column is a feature with a range of its thresholds: all of them, unless 16 bits are too few. Its descriptor is three
words: the feature, its search table's offset, and the table's level count. The table is a tree of blocks of
KEYS_PER_BLOCK floats. Block k's children start at KEYS_PER_BLOCK * k + 1, and a key is the maximum of its subtree.

A rank is 1 plus the number of thresholds below the value, or 0 for a missing value, which therefore goes left. Splits
that send missing values right read a copy of the ranks at `missing_right_offset`, where those have the maximum rank.
Without missing values, a mask clears that offset instead. Ranks are stored in column-major tiles of TILE_ROWS rows.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from algorithms.scoring.node_encoding import (
    COLUMN_COUNT,
    COLUMNS_OFFSET,
    MISSING_RIGHT_OFFSET,
    RANK_SHIFT,
    TILE_CELLS,
    TILE_ROWS,
    Words,
)
from algorithms.tables.encoding import Floats
from sim import LOOKUP, STEP, Array, Machine, charge, helper, inline, kernel, load, touch
from sim.compiler.instructions import count_ones
from sim.compiler.simd import bitcast_lanes, load_lanes, pack_mask

Ranks = NDArray[np.int16]

KEYS_PER_BLOCK, _MAX_RANK = 16, 2**15 - 1
MAX_COLUMN_THRESHOLDS = _MAX_RANK - 2
_COLUMNS_PER_BATCH = 16
"""The number of search tables that stay in the CPU cache during one pass over the rows."""
CACHE_LINE_CELLS = 32
"""A rank buffer has this many extra cells, so that its tiles can start on a cache line."""


class RankColumns(NamedTuple):
    descriptors: Words
    """A row for each column. Its table's offset is relative to the first table."""
    search_tables: Words
    first_columns: Words
    """Each feature's first column."""
    min_thresholds: Floats
    """Each column's lowest threshold."""
    missing_right_offset: int


def build_rank_columns(words: Words, thresholds: Floats, feature_count: int) -> RankColumns:
    """Return the columns of a group. `thresholds` is parallel to `words`, and NaN where a word is not a split."""
    ends = np.zeros(feature_count + 1, np.int64)
    _count_splits(words, thresholds, ends[1:])
    np.cumsum(ends, out=ends)
    grouped, counts = np.empty(ends[-1]), np.diff(ends)
    _group_thresholds(words, thresholds, ends, grouped)
    first_columns, descriptors, tables, min_thresholds, start = np.zeros(feature_count + 1, np.int64), [], [], [], 0
    for feature in np.flatnonzero(counts):
        distinct = np.unique(grouped[ends[feature] - counts[feature] : ends[feature]])
        for first in range(0, len(distinct), MAX_COLUMN_THRESHOLDS):
            table, level_count = _build_search_table(distinct[first : first + MAX_COLUMN_THRESHOLDS])
            descriptors.append((int(feature), start, level_count))
            tables.append(table)
            min_thresholds.append(distinct[first])
            first_columns[feature + 1] += 1
            start += len(table)
    if not tables:  # Leaves read the first column too.
        descriptors, tables = [(0, 0, 1)], [np.full(KEYS_PER_BLOCK, np.inf)]
    missing_right_offset = TILE_ROWS << (len(tables) - 1).bit_length()
    return RankColumns(
        np.array(descriptors),
        np.concatenate(tables).view(np.int64),
        first_columns.cumsum(),
        np.array(min_thresholds),
        missing_right_offset,
    )


def _build_search_table(thresholds: Floats) -> tuple[Floats, int]:
    """Return the table and its level count. Every level ends in infinity, and all but the lowest are complete."""
    level_count, upper_size = 1, 0
    while KEYS_PER_BLOCK**level_count <= len(thresholds):
        level_count, upper_size = level_count + 1, upper_size + KEYS_PER_BLOCK**level_count
    table = np.full(upper_size + (len(thresholds) // KEYS_PER_BLOCK + 1) * KEYS_PER_BLOCK, np.inf)
    for level in range(level_count, 0, -1):
        table[upper_size : upper_size + len(thresholds)] = thresholds
        thresholds, upper_size = (
            thresholds[KEYS_PER_BLOCK - 1 :: KEYS_PER_BLOCK],
            upper_size - KEYS_PER_BLOCK ** (level - 1),
        )
    return table, level_count


@inline
def _get_feature(word: int) -> int:
    return word >> 1 & 0x7FFF


@kernel
def _count_splits(words: Words, thresholds: Floats, counts: Words) -> None:
    for offset in range(len(words)):
        if not np.isnan(thresholds[offset]):
            counts[_get_feature(words[offset])] += 1


@kernel
def _group_thresholds(words: Words, thresholds: Floats, ends: Words, grouped: Floats) -> None:
    for offset in range(len(words)):
        if not np.isnan(thresholds[offset]):
            grouped[ends[_get_feature(words[offset])]] = thresholds[offset]
            ends[_get_feature(words[offset])] += 1


@inline
def _search_block(machine: Machine | None, words: Array, level: int, block: int, value: float) -> int:
    """Return the next level's block for `value`, or at the last level the number of thresholds below it."""
    touch(machine, words, level + KEYS_PER_BLOCK * block, level + KEYS_PER_BLOCK * block + KEYS_PER_BLOCK, False)
    keys = bitcast_lanes(load_lanes(words.data, level + KEYS_PER_BLOCK * block, KEYS_PER_BLOCK), np.float64)
    return KEYS_PER_BLOCK * block + count_ones(pack_mask(keys < value))


@kernel
def rank_splits(words: Words, thresholds: Floats, columns: RankColumns) -> None:
    """Replace each split word's feature with its column's offset and its threshold's rank."""
    for offset in range(len(words)):
        word, threshold = words[offset], thresholds[offset]
        if np.isnan(threshold):
            continue
        column = columns.first_columns[_get_feature(word)]
        while (
            column + 1 < columns.first_columns[_get_feature(word) + 1]
            and columns.min_thresholds[column + 1] <= threshold
        ):
            column += 1
        table, rank, upper_block_count = columns.descriptors[column, 1], 0, 0
        for _ in range(columns.descriptors[column, 2]):
            rank = _search_block(
                None, Array(columns.search_tables, 0), table + KEYS_PER_BLOCK * upper_block_count, rank, threshold
            )
            upper_block_count = KEYS_PER_BLOCK * upper_block_count + 1
        start = column * TILE_ROWS + (word & 1) * columns.missing_right_offset
        words[offset] = word >> RANK_SHIFT << RANK_SHIFT | (0xFFFE - rank) << RANK_SHIFT | start


@inline
def compute_aligned_offset(buffer: Ranks) -> int:
    """Return the index of the first cell of `buffer` that starts a cache line."""
    return int(-np.int64(buffer.ctypes.data) // 2 % CACHE_LINE_CELLS)


@helper
def _rank_column(
    machine: Machine | None, group: Array, table: int, level_count: int, values: NDArray[Any], ranks: Ranks
) -> bool:
    """Rank `values` level by level, so that their cache misses overlap. Return whether a value is missing."""
    has_missing, upper_block_count = False, 0
    for row in range(len(values)):
        ranks[row] = 0
    for _ in range(level_count):
        for row in range(len(values)):
            ranks[row] = _search_block(
                machine, group, table + KEYS_PER_BLOCK * upper_block_count, ranks[row], values[row]
            )
        upper_block_count = KEYS_PER_BLOCK * upper_block_count + 1
    for row in range(len(values)):
        ranks[row] += values[row] == values[row]
        has_missing |= ranks[row] == 0
    charge(machine, LOOKUP, level_count)
    charge(machine, STEP, 3 * len(values) * level_count)
    return has_missing


@kernel
def rank_rows(machine: Machine | None, group: Array, features: NDArray[Any], buffer: Ranks) -> int:
    """Fill `buffer` with the rows' ranks. Return the mask that extracts a column's offset from a split word."""
    column_count, descriptors_offset = load(machine, group, COLUMN_COUNT), load(machine, group, COLUMNS_OFFSET)
    missing_right_offset, cells_per_tile = load(machine, group, MISSING_RIGHT_OFFSET), load(machine, group, TILE_CELLS)
    ranks, has_missing = buffer[compute_aligned_offset(buffer) :], False
    touch(machine, group, descriptors_offset, descriptors_offset + 3 * column_count, False)
    for first_column in range(0, column_count, _COLUMNS_PER_BATCH):
        for first_row in range(0, len(features), TILE_ROWS):
            rows, tile = features[first_row : first_row + TILE_ROWS], ranks[first_row // TILE_ROWS * cells_per_tile :]
            for column in range(first_column, min(first_column + _COLUMNS_PER_BATCH, column_count)):
                feature, table, level_count = group.data[
                    descriptors_offset + 3 * column : descriptors_offset + 3 * column + 3
                ]
                has_missing |= _rank_column(
                    machine, group, table, level_count, rows[:, feature], tile[column * TILE_ROWS :]
                )
    if has_missing:
        for start in range(0, -(-len(features) // TILE_ROWS) * cells_per_tile, cells_per_tile):
            left, right = ranks[start:], ranks[start + missing_right_offset :]
            for cell in range(column_count * TILE_ROWS):
                right[cell] = left[cell] if left[cell] else _MAX_RANK
            charge(machine, STEP, column_count)
    return int((missing_right_offset << has_missing) - TILE_ROWS)
