"""Per-node subtree statistics, from which the engines plan a tree's encoding."""

from typing import NamedTuple

import numpy as np

from algorithms.scoring.node_encoding import Words, count_vote_list_words, needs_value_word
from algorithms.tables.encoding import Floats
from algorithms.trees.decision_tree import DecisionTree
from sim import kernel


class SubtreeStatistics(NamedTuple):
    leaf_counts: Words
    """The leaf count of each node's subtree."""
    node_weights: Floats
    """For each node: the training rows that reached it, and 1 for each leaf."""
    is_well_formed: bool
    """Whether no two nodes share children, and every threshold is a number. Otherwise the other fields are invalid."""
    value_word_count: int
    """The number of leaves that need a word for their value."""
    vote_list_word_count: int
    single_output: int
    """The output that every leaf's only vote is for, or -1."""
    mean_depth: float
    """The mean leaf depth, weighted by `node_weights`."""
    depth_std: float


def compute_subtree_statistics(tree: DecisionTree) -> SubtreeStatistics:
    """Return the statistics of `tree`, in two passes over its nodes."""
    leaf_counts, node_weights = np.zeros(len(tree.feature), np.int64), np.zeros(len(tree.feature))
    return SubtreeStatistics(leaf_counts, node_weights, *_accumulate_statistics(tree, leaf_counts, node_weights))


@kernel
def _accumulate_statistics(
    tree: DecisionTree, leaf_counts: Words, node_weights: Floats
) -> tuple[bool, int, int, int, float, float]:
    """Fill both arrays and return the other fields. The first pass stores parent counts and depths in them."""
    node_count, is_well_formed = len(leaf_counts), True
    for node in range(node_count):
        is_well_formed &= leaf_counts[node] == (node > 0)
        if tree.feature[node] >= 0:
            is_well_formed &= not np.isnan(tree.threshold[node])
            leaf_counts[tree.left[node]] += 1
            leaf_counts[tree.left[node] + 1] += 1
            node_weights[tree.left[node]] = node_weights[tree.left[node] + 1] = node_weights[node] + 1
    if not is_well_formed:
        return False, 0, 0, -1, 0.0, 0.0
    value_word_count, vote_list_word_count, depth_sum, squared_depth_sum, has_single_votes = 0, 0, 0.0, 0.0, True
    for node in range(node_count - 1, -1, -1):
        if tree.feature[node] >= 0:
            left = tree.left[node]
            leaf_counts[node], node_weights[node] = (
                leaf_counts[left] + leaf_counts[left + 1],
                node_weights[left] + node_weights[left + 1],
            )
            depth_sum += node_weights[node]
        else:
            squared_depth_sum += (tree.weight[node] + 1.0) * node_weights[node] ** 2
            leaf_counts[node], node_weights[node] = 1, tree.weight[node] + 1.0
            value_word_count, vote_list_word_count = (
                value_word_count + needs_value_word(tree, node),
                vote_list_word_count + count_vote_list_words(tree, node),
            )
            has_single_votes &= tree.first_vote[node + 1] == tree.first_vote[node] + 1
    output = np.int64(tree.vote_output[0]) if has_single_votes else -1
    for vote_output in tree.vote_output:
        output = output if vote_output == output else -1
    mean_depth = depth_sum / node_weights[0]
    return (
        True,
        value_word_count,
        vote_list_word_count,
        int(output),
        mean_depth,
        np.sqrt(max(0.0, squared_depth_sum / node_weights[0] - mean_depth * mean_depth)),
    )
