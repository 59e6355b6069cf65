"""A group of trees encoded as one array of 64-bit words, which the engines read in memory or paged.

    the header, whose fields are numbered below
    the trees, each in its engine's layout
    the directory: each tree's offset, and the end of the last
    the rank columns and their search tables (ranking.py)

Both engines have the same two kinds of word:

    bits    split                                         leaf
    0-23    its column's offset in a tile of ranks        0-1: the distance to its value, or 0 for 1.0; 2: list flag
    24-39   0xFFFF minus the highest rank that goes left  the output that it votes for, below 0x8000
    40-62   engine-specific payload                       its offset in the tree
    63      engine-specific                               engine-specific

With _VOTE_LIST_FLAG, the value word has the offset of a list of outputs and values, and from bit 32 the list's length.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from algorithms.tables.encoding import Floats
from algorithms.trees.decision_tree import DecisionTree
from sim import LOOKUP, STEP, Array, Machine, charge, helper, inline, load

Words = NDArray[np.int64]

TREE_COUNT, DIRECTORY_OFFSET, COLUMN_COUNT, COLUMNS_OFFSET, MISSING_RIGHT_OFFSET, TILE_CELLS = range(6)
HEADER_WORDS = 8

TILE_ROWS = 128
"""The number of rows whose ranks in one column form a vector."""
RANK_SHIFT, PAYLOAD_SHIFT, SPLIT_BIT = 24, 40, 39
MAX_TREE_WORDS, MAX_BLOCK_ROWS = 2**23 - 1, 2**16
_VOTE_LIST_FLAG, _ROW_SHIFT, _MAX_OUTPUT, _FLOAT_ONE_BITS = 4, 7, 0x7FFF, int(np.float64(1).view(np.int64))


@inline
def bitcast_to_float(word: int) -> float:
    """Return the float64 that has the bits of `word`."""
    return np.int64(word).view(np.float64)


@inline
def bitcast_to_word(value: float) -> int:
    """Return the int64 that has the bits of `value`."""
    return np.float64(value).view(np.int64)  # type: ignore[return-value]


@inline
def get_tree_words(machine: Machine | None, group: Array, index: int) -> Array:
    """Return a view of `group` that starts at tree `index`."""
    start = load(machine, group, load(machine, group, DIRECTORY_OFFSET) + index)
    return Array(group.data[start:], group.address + 8 * start)


@inline
def write_split(tree: DecisionTree, node: int, words: Words, thresholds: Floats, offset: int, payload: int) -> None:
    """Write a split word. Until `rank_splits` runs on the group, it stores the feature and the default direction."""
    words[offset] = payload << PAYLOAD_SHIFT | 2 * np.int64(tree.feature[node]) | (0 if tree.missing_left[node] else 1)
    thresholds[offset] = tree.threshold[node]


@inline
def _has_vote_list(tree: DecisionTree, leaf: int) -> bool:
    first_vote = tree.first_vote[leaf]
    return bool(tree.first_vote[leaf + 1] != first_vote + 1 or tree.vote_output[first_vote] > _MAX_OUTPUT)


@inline
def count_vote_list_words(tree: DecisionTree, leaf: int) -> int:
    """Return the length of the leaf's vote list in words, or 0 if it needs none."""
    return 2 * int(tree.first_vote[leaf + 1] - tree.first_vote[leaf]) if _has_vote_list(tree, leaf) else 0


@inline
def needs_value_word(tree: DecisionTree, leaf: int) -> bool:
    """Return False for a single vote of 1.0, as in most leaves of a classifier, and otherwise True."""
    return _has_vote_list(tree, leaf) or bool(tree.vote_value[tree.first_vote[leaf]] != 1)


@inline
def write_leaf(tree: DecisionTree, leaf: int, words: Words, offset: int, value_distance: int, list_start: int) -> None:
    """Write a leaf word at `offset`, with its value and its vote list if it has them."""
    first_vote, length = tree.first_vote[leaf], count_vote_list_words(tree, leaf)
    if not _has_vote_list(tree, leaf):
        words[offset] = offset << PAYLOAD_SHIFT | np.int64(tree.vote_output[first_vote]) << RANK_SHIFT | value_distance
        if value_distance:
            words[offset + value_distance] = bitcast_to_word(tree.vote_value[first_vote])
        return
    words[offset], words[offset + value_distance] = (
        offset << PAYLOAD_SHIFT | _VOTE_LIST_FLAG | value_distance,
        length << 32 | list_start,
    )
    for vote in range(length // 2):
        words[list_start + 2 * vote] = tree.vote_output[first_vote + vote]
        words[list_start + 2 * vote + 1] = bitcast_to_word(tree.vote_value[first_vote + vote])


@inline
def pack_row_index(leaf: int, row: int) -> int:
    """Return the word `leaf` with the index of a `row` that reached it in its unused bits."""
    return leaf | row << _ROW_SHIFT


@inline
def add_leaf_votes(machine: Machine | None, tree: Array, word: int, sums: NDArray[Any], row: int) -> None:
    """Add the votes of the leaf `word` to `sums[row]`."""
    value = load(machine, tree, (word >> PAYLOAD_SHIFT & MAX_TREE_WORDS) + (word & 3))
    charge(machine, STEP, 6)
    if not word & _VOTE_LIST_FLAG:
        sums[row, word >> RANK_SHIFT & _MAX_OUTPUT] += bitcast_to_float(value if word & 3 else _FLOAT_ONE_BITS)
        return
    list_start = value & MAX_TREE_WORDS
    for offset in range(list_start, list_start + (value >> 32), 2):
        sums[row, load(machine, tree, offset) & 0xFFFF] += bitcast_to_float(load(machine, tree, offset + 1))
    charge(machine, LOOKUP, 1)


@helper
def add_leaf_batch_votes(machine: Machine | None, tree: Array, leaves: Words, count: int, sums: NDArray[Any]) -> None:
    """Add the votes of the first `count` of `leaves`, which come from `pack_row_index`."""
    for index in range(count):
        add_leaf_votes(machine, tree, leaves[index], sums, leaves[index] >> _ROW_SHIFT & 0xFFFF)
