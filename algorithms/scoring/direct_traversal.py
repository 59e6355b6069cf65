"""Traversal of a `DecisionTree` without encoding it.

A tree that may not fit in memory is traversed in level order: all rows descend one level at a time, sorted by node.
Nodes are stored breadth-first, so each of the tree's arrays is then read once, sequentially.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from algorithms.trees.decision_tree import DecisionTree, add_leaf_votes, add_votes, find_leaves, select_child
from sim import inline, kernel

type RowQueues = NDArray[np.int32]
"""Three lists of rows: those that reached a leaf, in leaf order, those at this level, and those at the next."""
EMPTY_QUEUES: RowQueues = np.zeros((3, 0), np.int32)


def create_queues(row_count: int) -> RowQueues:
    """Return queues for a level-order traversal of `row_count` rows. Empty queues select row-by-row traversal."""
    return np.empty((3, row_count), np.int32)


@inline
def _traverse_by_level(tree: DecisionTree, features: NDArray[Any], nodes: NDArray[np.int32], queues: RowQueues) -> None:
    level, next_level, row_count, finished_count = queues[1], queues[2], len(features), 0
    for row in range(row_count):
        level[row], nodes[row] = row, 0
    while row_count:
        start = next_count = 0
        while start < row_count:
            node, stop = nodes[level[start]], start + 1
            while stop < row_count and nodes[level[stop]] == node:
                stop += 1
            if tree.feature[node] < 0:
                for row in level[start:stop]:
                    queues[0, finished_count] = row
                    finished_count += 1
            else:  # The left child's rows fill the node's range from the front, and the right child's from the back.
                front, next_count = next_count, next_count + stop - start
                back = next_count - 1
                for row in level[start:stop]:
                    nodes[row] = child = select_child(tree, node, features[row, tree.feature[node]])
                    next_level[front] = next_level[back] = row
                    front, back = front + (child == tree.left[node]), back - (child != tree.left[node])
            start = stop
        level, next_level, row_count = next_level, level, next_count


@kernel
def find_row_leaves(tree: DecisionTree, features: NDArray[Any], leaves: NDArray[np.int32], queues: RowQueues) -> None:
    """Write each row's leaf to `leaves`, in level order unless `queues` is empty."""
    if queues.shape[1]:
        _traverse_by_level(tree, features, leaves, queues)
    else:
        find_leaves(tree, features, leaves)


@kernel
def add_row_votes(tree: DecisionTree, leaves: NDArray[np.int32], sums: NDArray[Any], queues: RowQueues) -> None:
    """Add the votes of `leaves` to `sums`. `queues` must be as `find_row_leaves` left it."""
    for row in queues[0]:
        add_leaf_votes(tree, leaves[row], sums, row)
    if not queues.shape[1]:
        add_votes(tree, leaves, sums)


@kernel
def traverse_and_vote(
    tree: DecisionTree, features: NDArray[Any], leaves: NDArray[np.int32], sums: NDArray[Any], queues: RowQueues
) -> None:
    """Run `find_row_leaves` and `add_row_votes` in one call, whose overhead dominates for a few rows."""
    find_row_leaves(tree, features, leaves, queues)
    add_row_votes(tree, leaves, sums, queues)
