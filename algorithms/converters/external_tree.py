"""Conversion of another library's trees and thresholds to DecisionTree."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from algorithms.converters.inputs import AbsentEntries
from algorithms.errors import ModelError
from algorithms.models.combination import Combination
from algorithms.tables.encoding import Floats
from algorithms.trees.decision_tree import DecisionTree, allocate_tree
from sim import kernel


class ConvertedModel(NamedTuple):
    trees: list[DecisionTree]
    feature_count: int
    combination: Combination
    class_labels: NDArray[Any] | None
    """The labels. None for regression."""
    feature_names: list[str] | None
    rounds_integers: bool = False
    """Whether the library casts integer arrays to float32, though it keeps float64 arrays."""
    rounds_to_float32: bool = False
    """Whether the library turns every input into float32."""
    absent_entries: AbsentEntries = "zero"


class ExternalTree(NamedTuple):
    """Each array has an entry for every node, and the root is node 0."""

    left: NDArray[Any]
    """Negative in a leaf."""
    right: NDArray[Any]
    feature: NDArray[Any]
    threshold: NDArray[Any]
    """Values <= threshold go left."""
    missing_left: NDArray[Any]
    values: NDArray[Any]
    """Either a number for each node, or a row with one for each output."""
    weight: NDArray[Any]

    def to_decision_tree(self, feature_count: int, output: int = 0) -> DecisionTree:
        """Return the tree in breadth-first order. Scalar leaf values vote for `output`."""
        if {len(array) for array in self} != {len(self.left)} or not len(self.left):
            raise ModelError("a tree's arrays differ in length, so the model is damaged")
        order = np.zeros(len(self.left), np.int64)
        reachable_count = _order_breadth_first(np.array(self.left, np.int64), np.array(self.right, np.int64), order)
        order = order[:reachable_count]
        is_internal = self.left[order] >= 0
        split_features = self.feature[order[is_internal]]
        if not reachable_count or ((split_features < 0) | (split_features >= feature_count)).any():
            raise ModelError("a tree has a node or feature index that is out of range, so the model is damaged")
        values = self.values[order[~is_internal]].reshape(reachable_count - len(split_features), -1)
        has_vote = (values != 0) | (self.values.ndim == 1)
        tree = allocate_tree(reachable_count, int(has_vote.sum()))
        tree.feature[:] = -1
        tree.feature[is_internal], tree.left[is_internal] = split_features, np.arange(1, reachable_count, 2)
        tree.threshold[is_internal], tree.missing_left[is_internal] = (
            self.threshold[order[is_internal]],
            self.missing_left[order[is_internal]],
        )
        tree.first_vote[1:][~is_internal] = has_vote.sum(axis=1)
        np.cumsum(tree.first_vote, out=tree.first_vote)
        tree.vote_output[:], tree.vote_value[:] = output + np.nonzero(has_vote)[1], values[has_vote]
        tree.weight[~is_internal] = (
            np.nan_to_num(self.weight[order[~is_internal]].astype(float)).clip(1, 2**32 - 1).round()
        )
        return tree


@kernel
def _order_breadth_first(left: NDArray[np.int64], right: NDArray[np.int64], order: NDArray[np.int64]) -> int:
    """Fill `order`, and return the number of reachable nodes, or 0 if they do not form a tree."""
    index, reachable_count = 0, 1
    while index < reachable_count:
        node, index = order[index], index + 1
        if left[node] >= 0:
            if reachable_count + 2 > len(order) or left[node] >= len(order) or not 0 <= right[node] < len(order):
                return 0
            order[reachable_count], order[reachable_count + 1] = left[node], right[node]
            reachable_count += 2
    return reachable_count


def adjust_thresholds_for_float32(thresholds: NDArray[Any]) -> Floats:
    """Return the largest float64 values whose float32 rounding is <= `thresholds`."""
    with np.errstate(over="ignore", invalid="ignore"):
        nearest = thresholds.astype(np.float32)
        below = np.where(nearest > thresholds, np.nextafter(nearest, np.float32(-np.inf)), nearest)
        above = np.nextafter(below, np.float32(np.inf))
        low, high = (np.clip(bound.astype(np.float64), -(2.0**128), 2.0**128) for bound in (below, above))
        middle = (low + high) / 2
        edge = np.where(middle.astype(np.float32) == below, middle, np.nextafter(middle, -np.inf))
    return np.where(below == np.inf, np.inf, edge)


def build_categorical_error(library: str) -> ModelError:
    return ModelError(
        f"this {library} model has categorical splits, and only numeric thresholds are supported; "
        "train it on ordinal or one-hot codes"
    )
