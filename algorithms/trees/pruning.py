"""Impurity decreases of a finished tree, and pruning.

A node's split does not depend on any other branch, so a pruned tree equals one whose growth stopped early.
"""

import heapq
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from algorithms.tables.encoding import Floats
from algorithms.trees.decision_tree import DecisionTree, allocate_tree
from sim import kernel


class NodeStatistics(NamedTuple):
    weight: Floats
    mean: Floats
    """Indexed by node and output."""
    gain: Floats
    """The decrease in Gini impurity, squared error or entropy, times the node's fraction of the tree's weight."""


def compute_node_statistics(
    tree: DecisionTree, output_count: int, entropy: bool, leaf_weights: Floats | None = None
) -> NodeStatistics:
    """Return each node's weight, mean and gain.

    `leaf_weights`, indexed by node, replaces `tree.weight`, which in a weighted forest counts rows.
    """
    weights = tree.weight.astype(np.float64) if leaf_weights is None else _normalize_weights(leaf_weights)
    statistics = NodeStatistics(weights, np.zeros((len(tree.left), output_count)), np.zeros(len(tree.left)))
    _accumulate_node_statistics(tree, statistics)
    if entropy:
        bits = -statistics.weight * (statistics.mean * np.log2(np.where(statistics.mean > 0, statistics.mean, 1))).sum(
            axis=1
        )
        internal_nodes = np.flatnonzero(tree.feature >= 0)
        statistics.gain[internal_nodes] = (
            bits[internal_nodes] - bits[tree.left[internal_nodes]] - bits[tree.left[internal_nodes] + 1]
        ).clip(min=0)
    return statistics._replace(gain=statistics.gain / statistics.weight[0])


def _normalize_weights(weights: Floats) -> Floats:
    """Scale by a power of two so that no gain overflows, and keep every weight positive."""
    return np.ldexp(weights, -math.frexp(weights.max())[1]).clip(min=np.finfo(np.float64).tiny)


def compute_feature_importances(
    tree: DecisionTree, feature_count: int, output_count: int, entropy: bool, leaf_weights: Floats | None
) -> Floats:
    """Return the total gain of each feature's splits."""
    gains = compute_node_statistics(tree, output_count, entropy, leaf_weights).gain
    return np.bincount(tree.feature + 1, gains, feature_count + 1)[1:].astype(np.float64)


@dataclass(frozen=True)
class PruningSpec:
    min_split_weight: float = 0
    min_impurity_decrease: float = 0
    max_leaf_nodes: int | None = None
    ccp_alpha: float = 0
    """Minimal cost-complexity pruning's alpha."""

    def prune_tree(
        self, tree: DecisionTree, class_count: int, entropy: bool, leaf_weights: Floats | None
    ) -> tuple[DecisionTree, Floats | None]:
        """Return the pruned tree and its `leaf_weights`."""
        if self == PruningSpec():
            return tree, leaf_weights
        statistics = compute_node_statistics(tree, max(1, class_count), entropy, leaf_weights)
        is_split = (
            (tree.feature >= 0)
            & (statistics.weight >= self.min_split_weight)
            & (statistics.gain >= self.min_impurity_decrease)
        )
        if self.max_leaf_nodes:
            is_split = _select_splits_best_first(tree, is_split, statistics.gain, self.max_leaf_nodes)
        if self.ccp_alpha:
            _prune_by_cost_complexity(tree.left, is_split, statistics.gain - self.ccp_alpha)
        is_reachable = np.zeros(len(is_split), bool)
        _mark_reachable_nodes(tree.left, is_split, is_reachable)
        if leaf_weights is None:
            return _build_pruned_tree(tree, statistics, is_reachable, is_split[is_reachable], class_count), None
        row_counts = compute_node_statistics(tree, max(1, class_count), False).weight
        pruned = _build_pruned_tree(
            tree, statistics._replace(weight=row_counts), is_reachable, is_split[is_reachable], class_count
        )
        return pruned, (statistics.weight * ~is_split)[is_reachable]


def _select_splits_best_first(
    tree: DecisionTree, is_allowed: NDArray[np.bool_], gain: Floats, leaf_budget: int
) -> NDArray[np.bool_]:
    is_split, heap = np.zeros_like(is_allowed), [(0.0, 0)] if is_allowed[0] else []
    while heap and leaf_budget > 1:
        node = heapq.heappop(heap)[1]
        is_split[node], leaf_budget = True, leaf_budget - 1
        for child in (int(tree.left[node]), int(tree.left[node]) + 1):
            if is_allowed[child]:
                heapq.heappush(heap, (-gain[child], child))
    return is_split


def _build_pruned_tree(
    tree: DecisionTree,
    statistics: NodeStatistics,
    is_reachable: NDArray[np.bool_],
    is_internal: NDArray[np.bool_],
    class_count: int,
) -> DecisionTree:
    means = statistics.mean[is_reachable]
    votes = ((means > 0) | (class_count == 0)) & ~is_internal[:, None]
    pruned = allocate_tree(len(is_internal), int(votes.sum()))
    pruned.feature[:], pruned.left[:] = (
        np.where(is_internal, tree.feature[is_reachable], -1),
        (2 * is_internal.cumsum() - 1) * is_internal,
    )
    pruned.threshold[:], pruned.missing_left[:] = (
        np.where(is_internal, tree.threshold[is_reachable], 0),
        tree.missing_left[is_reachable] & is_internal,
    )
    pruned.first_vote[1:], pruned.weight[:] = votes.sum(axis=1).cumsum(), statistics.weight[is_reachable] * ~is_internal
    pruned.vote_output[:], pruned.vote_value[:] = votes.nonzero()[1], means[votes]
    return pruned


@kernel
def _accumulate_node_statistics(tree: DecisionTree, statistics: NodeStatistics) -> None:
    for node in range(len(tree.left) - 1, -1, -1):
        for vote in range(tree.first_vote[node], tree.first_vote[node + 1]):
            statistics.mean[node, tree.vote_output[vote]] = tree.vote_value[vote]
        if tree.feature[node] >= 0:
            left = tree.left[node]
            statistics.weight[node] = statistics.weight[left] + statistics.weight[left + 1]
            fraction = statistics.weight[left + 1] / statistics.weight[node]
            for output in range(statistics.mean.shape[1]):
                difference = statistics.mean[left + 1, output] - statistics.mean[left, output]
                statistics.mean[node, output] = statistics.mean[left, output] + fraction * difference
                statistics.gain[node] += statistics.weight[left] * fraction * difference * difference


@kernel
def _prune_by_cost_complexity(left: NDArray[np.int32], is_split: NDArray[np.bool_], net_gains: Floats) -> None:
    """Replace each split's net gain by that of its best subtree, and remove the splits where it is 0."""
    for node in range(len(left) - 1, -1, -1):
        net_gains[node] = (
            max(0.0, net_gains[node] + net_gains[left[node]] + net_gains[left[node] + 1]) if is_split[node] else 0.0
        )
        is_split[node] = net_gains[node] > 0


@kernel
def _mark_reachable_nodes(
    left: NDArray[np.int32], is_split: NDArray[np.bool_], is_reachable: NDArray[np.bool_]
) -> None:
    is_reachable[0] = True
    for node in range(len(left)):
        if is_reachable[node] and is_split[node]:
            is_reachable[left[node]] = is_reachable[left[node] + 1] = True
