"""Prediction. A query may branch off above any node on its path, and each node is weighted by that probability.

Class counts are smoothed towards the parent's distribution by interpolated Kneser-Ney, as in the 2014 paper.
Regression mixes the nodes' empirical means and variances, which is the 2016 paper's fast approximation.
"""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from algorithms.mondrian.bounding_boxes import Float32Array, compute_box_distance
from algorithms.mondrian.nodes import LEAF, TreeArrays, view_tree
from algorithms.mondrian.scaling import FeatureScales, compute_point_width, scale_rows
from algorithms.tables.encoding import Floats
from sim import Array, inline, kernel
from sim.jit import Record
from sim.system.threads import run_parallel

DISCOUNT_RATE = 10.0
"""The rate at which a parent's influence on a node's distribution decays with time, per non-constant feature."""
MAX_NOISE_DIVISOR = 500
"""The noise variance is the label variance divided by `min(2 * row_count, MAX_NOISE_DIVISOR)`."""
_MIN_ROWS_PER_THREAD = 128


def predict_mixture(
    groups: Iterable[TreeArrays], scales: FeatureScales, class_count: int, features: NDArray[Any], thread_count: int
) -> Floats:
    """Return each row's class probabilities, or for regression its mean and standard deviation.

    One of `groups` is loaded at a time. Threads process disjoint rows, so `thread_count` cannot change a sum.
    """
    if features.ndim != 2 or features.shape[1] != len(scales):
        raise ValueError(f"the forest takes rows of {len(scales)} features, not an array of {features.shape}")
    row_count, width = len(features), compute_point_width(len(scales))
    points, sums = np.zeros(row_count * width, np.float32), np.zeros((row_count, class_count or 2))
    scale_rows(None, scales, np.require(features, np.float64, ["C", "W", "E"]), Array(points), 0, width)
    discount_rate = DISCOUNT_RATE * max(1, int(np.count_nonzero(scales["span"])))
    rows_per_thread = max(_MIN_ROWS_PER_THREAD, -(-row_count // thread_count))

    def add_predictions(trees: TreeArrays, previous_tree_count: int, starts: Iterator[int]) -> None:
        for start in starts:
            _add_tree_predictions(
                trees,
                previous_tree_count,
                points[start * width :],
                discount_rate,
                np.empty(class_count),
                sums[start : start + rows_per_thread],
            )

    tree_count = 0
    for trees in groups:
        run_parallel(range(0, row_count, rows_per_thread), thread_count, partial(add_predictions, trees, tree_count))
        tree_count += len(trees.states)
    if class_count:
        sums /= tree_count
    else:
        sums[:, 1] = np.sqrt(sums[:, 1])
    return sums


@inline
def _compute_node_distance(tree: TreeArrays, node: int, points: Float32Array, point: int) -> float:
    return compute_box_distance(
        tree.boxes.data, node * 2 * tree.params.point_width, points, point, tree.params.point_width
    )


@inline
def _compute_event_probability(rate: float, duration: float) -> float:
    """Return the probability of a Poisson event within `duration`, which may be infinite."""
    return float(-np.expm1(-rate * duration)) if rate > 0 else 0.0


@inline
def _select_child(tree: TreeArrays, header: Record, points: Float32Array, point: int) -> int:
    """Return the query's child. A missing value in a feature that had none in training goes to the larger child."""
    value, left, right = points[np.uint64(point + header["feature"])], int(header["left"]), int(header["right"])
    if value != value:
        return left if 2 * int(tree.headers.data[left]["count"]) >= header["count"] else right
    return left if value <= header["threshold"] else right


@inline
def _add_class_probabilities(
    tree: TreeArrays, points: Float32Array, point: int, discount_rate: float, smoothed: Floats, sums: Floats
) -> None:
    """Add one tree's probabilities to `sums`. `smoothed` is scratch space for the parent's distribution."""
    headers, counts, class_count = tree.headers.data, tree.class_counts.data, len(smoothed)
    node, parent_time, stay_probability = int(tree.states[0]["root"]), 0.0, 1.0
    smoothed[:] = 1 / class_count
    while True:
        header, distance = headers[np.uint64(node)], _compute_node_distance(tree, node, points, point)
        branch_probability, decay = (
            _compute_event_probability(distance, header["time"] - parent_time),
            _compute_event_probability(discount_rate, header["time"] - parent_time),
        )
        # A branch's discount, averaged over its time, splits its weight between the parent and the classes present.
        inherited = stay_probability * min(
            branch_probability,
            distance / (distance + discount_rate) * (branch_probability + decay - branch_probability * decay),
        )
        class_share, discount = (stay_probability * branch_probability - inherited) / header["classes"], 1 - decay
        stay_probability *= 1 - branch_probability
        if header["feature"] == LEAF:
            break  # The leaf's step must stay outside: numba 0.68 miscompiles an assignment in a loop's only exit.
        left_counts, right_counts = counts[header["left"] * class_count :], counts[header["right"] * class_count :]
        normalizer = 1 / (headers[header["left"]]["classes"] + headers[header["right"]]["classes"])
        parent_share = discount * header["classes"]
        for label in range(class_count):
            children = np.float64(left_counts[label] > 0) + np.float64(right_counts[label] > 0)
            present = min(children, 1.0)
            sums[label] += inherited * smoothed[label] + class_share * present
            smoothed[label] = normalizer * (children - discount * present + parent_share * smoothed[label])
        node, parent_time = _select_child(tree, header, points, point), header["time"]
    leaf_counts, normalizer = counts[node * class_count :], stay_probability / header["count"]
    inherited, class_share = inherited + normalizer * discount * header["classes"], class_share - normalizer * discount
    for label in range(class_count):
        sums[label] += inherited * smoothed[label] + (
            class_share * (leaf_counts[label] > 0) + normalizer * leaf_counts[label]
        )


@inline
def _compute_moments(tree: TreeArrays, points: Float32Array, point: int) -> tuple[float, float]:
    """Return the mean and variance of one tree's mixture. Sums are centered on the root's mean."""
    headers, moments, node = tree.headers.data, tree.moments.data, int(tree.states[0]["root"])
    center, noise = moments[2 * node], moments[2 * node + 1] / min(2 * int(headers[node]["count"]), MAX_NOISE_DIVISOR)
    parent_time, stay_probability, mean, mean_square = 0.0, 1.0, 0.0, 0.0
    while True:
        header, weight = headers[np.uint64(node)], stay_probability
        if header["feature"] != LEAF:
            weight *= _compute_event_probability(
                _compute_node_distance(tree, node, points, point), header["time"] - parent_time
            )
        deviation = moments[2 * node] - center
        mean, mean_square = (
            mean + weight * deviation,
            mean_square + weight * (moments[2 * node + 1] + deviation * deviation),
        )
        if header["feature"] == LEAF:
            return center + mean, max(mean_square - mean * mean, 0.0) + noise
        node, parent_time, stay_probability = (
            _select_child(tree, header, points, point),
            header["time"],
            stay_probability - weight,
        )


@kernel
def _add_tree_predictions(
    trees: TreeArrays,
    previous_tree_count: int,
    points: Float32Array,
    discount_rate: float,
    smoothed: Floats,
    sums: Floats,
) -> None:
    """Add `trees` to `sums`: the previous trees' summed probabilities, or their mixture's mean and variance."""
    for index in range(len(trees.states)):
        tree, tree_weight = view_tree(trees, index), 1 / (previous_tree_count + index + 1)
        for row in range(len(sums)):
            if tree.params.class_count:
                _add_class_probabilities(
                    tree, points, row * tree.params.point_width, discount_rate, smoothed, sums[row]
                )
                continue
            mean, variance = _compute_moments(tree, points, row * tree.params.point_width)
            deviation = mean - sums[row, 0]
            sums[row, 0] += tree_weight * deviation
            sums[row, 1] = (1 - tree_weight) * (
                sums[row, 1] + tree_weight * deviation * deviation
            ) + tree_weight * variance
