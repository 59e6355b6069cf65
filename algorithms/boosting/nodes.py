"""The nodes of a boosted tree while it grows, for every tree method.

Each leaf and its rows have a leaf id. The root's is 0. Split number s, from 1, creates nodes 2s - 1 and 2s. The child
that receives the missing values inherits the parent's leaf id, and the other child's rows move to leaf id s.
Sums, regularization and gains are in the fixed-point units of the tree's gradient pairs.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from algorithms.boosting.spec import SQUARED_ERROR
from algorithms.growing.hashing import draw_random
from algorithms.tables.encoding import Floats
from algorithms.trees.decision_tree import DecisionTree, allocate_tree
from sim import helper, inline, kernel
from sim.compiler.simd import Lanes, select_greater, select_lanes
from sim.jit import Record
from sim.machine.state import declare_fields

NODE_DTYPE = np.dtype(
    declare_fields("i8", "sum left_sum key")
    + declare_fields("f8", "threshold gain value cover")  # In a finished tree, the last three are in the loss's units.
    + declare_fields(
        "i4", "feature cut left leaf_id depth"
    )  # Bins or cells up to `cut` go left. `left` is 0 in a leaf.
    + declare_fields("i4", "output missing_left is_splittable")
    + declare_fields("i4", "member row_count slot"),  # Histogram trainer only.
    align=True,
)
TREE_DTYPE = np.dtype(
    declare_fields("i8", "key output leaf_count min_hessian")
    + declare_fields("i8", "first_new_node")  # The first node that the last step created.
    + declare_fields("f8", "gradient_scale hessian_scale reg_lambda reg_alpha max_delta_step gamma")
    + declare_fields(
        "i8", "planned_count task_count first_pending_split dense_count is_growing"
    )  # Histogram trainer only.
)
_MIN_RELATIVE_GAIN = 1e-7
"""Relative to the children's total gain. A smaller gain is rounding error."""
_MAX_REGULARIZATION = 1e30

Regularization = tuple[float, float, float]


@inline
def get_hessian(pair: int) -> int:
    """Return the Hessian half of a gradient pair."""
    return pair & 0xFFFFFFFF


@inline
def get_regularization(tree: Record) -> Regularization:
    """Return the tree's scaled `reg_lambda`, `reg_alpha` and `max_delta_step`."""
    return float(tree["reg_lambda"]), float(tree["reg_alpha"]), float(tree["max_delta_step"])


@inline
def _compute_step_size(regularization: Regularization, gradient: Lanes, hessian: Lanes) -> Lanes:
    step = select_greater(abs(gradient) - regularization[1], 0.0) / (hessian + regularization[0])
    return select_lanes(step > regularization[2], regularization[2], step)


@inline
def compute_leaf_gain(regularization: Regularization, gradient: Lanes, hessian: Lanes) -> Lanes:
    """Return twice the reduction in regularized loss by a leaf with these sums, for scalars or lanes."""
    if regularization[1] == 0 and regularization[2] == _MAX_REGULARIZATION:
        return gradient * gradient / (hessian + regularization[0])
    step = _compute_step_size(regularization, gradient, hessian)
    return step * (2.0 * (abs(gradient) - regularization[1]) - (hessian + regularization[0]) * step)


@helper
def compute_pair_gain(regularization: Regularization, pair: int) -> float:
    """Return `compute_leaf_gain` of a packed gradient pair."""
    return float(compute_leaf_gain(regularization, float(pair >> 32), float(get_hessian(pair))))


@inline
def _compute_fixed_point_scale(bound: float) -> float:
    return math.ldexp(1.0, min(30 - math.frexp(bound)[1], 900))


@inline
def _initialize_node(node: Record, pair: int, key: int, leaf_id: int, depth: int) -> None:
    node["sum"], node["key"], node["leaf_id"], node["depth"] = pair, key, leaf_id, depth
    node["feature"], node["left"], node["gain"], node["slot"] = -1, 0, 0.0, 0


@helper
def initialize_tree(params: Record, tree: Record, root: Record, tree_index: int) -> None:
    """Set the tree's key, scales and regularization, and initialize `root` with a sum of 0."""
    tree["key"], tree["output"], tree["leaf_count"] = (
        draw_random(params["seed"], tree_index),
        tree_index % params["output_count"],
        1,
    )
    tree["first_new_node"] = 0
    tree["gradient_scale"] = _compute_fixed_point_scale(params["gradient_norm"])
    tree["hessian_scale"] = _compute_fixed_point_scale(
        params["training_weight"] if params["loss"] == SQUARED_ERROR else 2 * params["gradient_norm"]
    )
    weight_unit, ratio = params["weight_unit"], tree["gradient_scale"] / tree["hessian_scale"]
    tree["reg_lambda"] = min(params["reg_lambda"] / weight_unit * tree["hessian_scale"], _MAX_REGULARIZATION)
    tree["reg_alpha"] = min(params["reg_alpha"] / weight_unit * tree["gradient_scale"], _MAX_REGULARIZATION)
    tree["max_delta_step"] = (
        min(params["max_delta_step"] * ratio, _MAX_REGULARIZATION) if params["max_delta_step"] else _MAX_REGULARIZATION
    )
    tree["gamma"] = params["gamma"] / weight_unit * tree["gradient_scale"] * ratio
    tree["min_hessian"] = max(
        1, math.ceil(min(params["min_child_weight"] / weight_unit * tree["hessian_scale"], 2.0**31 - 1))
    )
    _initialize_node(root, 0, draw_random(tree["key"], 1), 0, 0)
    root["is_splittable"] = 1


@helper
def count_feature_inclusions(
    params: Record, tree: Record, node: Record, feature: int, sampled_counts: NDArray[np.int32]
) -> int:
    """Return how many of the nested per-tree, per-level and per-node column samples include `feature`.

    Call it for each feature in order. `sampled_counts` starts at zero, and counts each sample's features so far.
    """
    counts = (
        params["feature_count"],
        params["features_per_tree"],
        params["features_per_level"],
        params["features_per_node"],
    )
    keys, visited_count = (
        (draw_random(tree["key"], 2), draw_random(tree["key"], 3 + int(node["depth"])), node["key"]),
        feature,
    )
    for stage in range(3):
        needed_count, remaining_count = counts[stage + 1] - sampled_counts[stage], counts[stage] - visited_count
        if needed_count < remaining_count and draw_random(keys[stage], 2 + feature) % remaining_count >= needed_count:
            return stage
        visited_count = int(sampled_counts[stage])
        sampled_counts[stage] += 1
    return 3


@helper
def validate_split(tree: Record, node: Record) -> None:
    """Compute the gain of the node's best split, and discard the split if the gain is too small."""
    if node["feature"] >= 0:
        regularization, left_sum = get_regularization(tree), node["left_sum"]
        children_gain = compute_pair_gain(regularization, left_sum) + compute_pair_gain(
            regularization, node["sum"] - left_sum
        )
        node["gain"] = children_gain - compute_pair_gain(regularization, node["sum"])
        if not (node["gain"] >= tree["gamma"] and node["gain"] > _MIN_RELATIVE_GAIN * children_gain):
            node["feature"] = -1


@helper
def split_leaves(params: Record, tree: Record, nodes: NDArray[Any], parents: NDArray[np.int32]) -> None:
    """Split the last step's nodes, or with `best_first` the best leaf. `parents[s]` becomes split s's node."""
    first, stop = tree["first_new_node"], 2 * tree["leaf_count"] - 1
    tree["first_new_node"] = stop
    if params["best_first"]:
        first, best_gain = stop, 0.0
        for node_index in range(tree["first_new_node"]):
            if (
                nodes[node_index]["feature"] >= 0
                and not nodes[node_index]["left"]
                and nodes[node_index]["gain"] > best_gain
            ):
                first, stop, best_gain = node_index, node_index + 1, nodes[node_index]["gain"]
    for node_index in range(first, stop):
        node, split = nodes[node_index], tree["leaf_count"]
        if node["feature"] >= 0 and split < params["max_leaves"]:
            node["left"], parents[split], tree["leaf_count"] = 2 * split - 1, node_index, split + 1
            for side in range(2):
                pair = node["sum"] - node["left_sum"] if side else node["left_sum"]
                leaf_id = split if side == node["missing_left"] else int(node["leaf_id"])
                _initialize_node(
                    nodes[2 * split - 1 + side], pair, draw_random(node["key"], side), leaf_id, node["depth"] + 1
                )
    for node in nodes[tree["first_new_node"] : 2 * tree["leaf_count"] - 1]:
        is_within_limits = node["depth"] < params["max_depth"] and tree["leaf_count"] < params["max_leaves"]
        node["is_splittable"] = is_within_limits and get_hessian(node["sum"]) >= 2 * tree["min_hessian"]


@helper
def compute_leaf_values(params: Record, tree: Record, nodes: NDArray[Any], values: Floats) -> None:
    """Convert the nodes to the loss's units, and write each leaf's value to `values`, by leaf id."""
    ratio = tree["hessian_scale"] / tree["gradient_scale"]
    for node in nodes[: 2 * tree["leaf_count"] - 1]:
        gradient, hessian = float(node["sum"] >> 32), float(get_hessian(node["sum"]))
        node["gain"] = node["gain"] * ratio / tree["gradient_scale"] * params["weight_unit"]
        if not node["left"]:
            step = (
                _compute_step_size(get_regularization(tree), gradient, hessian)
                if hessian >= tree["min_hessian"]
                else 0.0
            )
            node["value"] = values[node["leaf_id"]] = (
                0.0 - math.copysign(step, gradient) * ratio * params["learning_rate"]
            )
            node["cover"], node["output"] = hessian / tree["hessian_scale"] * params["weight_unit"], tree["output"]


def iter_decision_trees(tree_nodes: NDArray[Any]) -> Iterator[tuple[DecisionTree, Floats]]:
    """Yield a `DecisionTree` and its nodes' gains for each row of `tree_nodes`."""
    node_counts = np.empty(len(tree_nodes), np.int64)
    _count_nodes(tree_nodes, node_counts)
    capacity = int(node_counts.sum()) + len(node_counts)
    combined, gains, start = allocate_tree(capacity, capacity), np.zeros(capacity), 0
    _write_nodes_breadth_first(tree_nodes, node_counts, combined, gains)
    arrays: Any = combined
    for node_count in node_counts.tolist():
        node_slice, vote_slice = slice(start, start + node_count), slice(start, start + node_count // 2 + 1)
        slices: Any = (
            node_slice,
            node_slice,
            node_slice,
            node_slice,
            slice(start, start + node_count + 1),
            vote_slice,
            vote_slice,
            node_slice,
        )
        yield DecisionTree._make([array[part] for array, part in zip(arrays, slices, strict=True)]), gains[node_slice]
        start += node_count + 1


@kernel
def _count_nodes(tree_nodes: NDArray[Any], node_counts: NDArray[np.int64]) -> None:
    for tree in range(len(tree_nodes)):
        node_count, node_index = 1, 0
        while node_index < node_count:
            node_count, node_index = (
                max(node_count, tree_nodes[tree, node_index]["left"] + 2 * (tree_nodes[tree, node_index]["left"] > 0)),
                node_index + 1,
            )
        node_counts[tree] = node_count


@kernel
def _write_nodes_breadth_first(
    tree_nodes: NDArray[Any], node_counts: NDArray[np.int64], combined: DecisionTree, gains: Floats
) -> None:
    """Write the trees to `combined`, with one spare element after each. A queued node's `left` is its source index."""
    start = 0
    for tree in range(len(tree_nodes)):
        queued_count, vote_count = 1, 0
        for index in range(start, start + node_counts[tree]):
            node = tree_nodes[tree, combined.left[index]]
            combined.feature[index], combined.left[index] = -1, 0
            if node["left"]:
                combined.feature[index], combined.threshold[index] = node["feature"], node["threshold"]
                combined.missing_left[index], combined.left[index], gains[index] = (
                    node["missing_left"],
                    queued_count,
                    node["gain"],
                )
                combined.left[start + queued_count], combined.left[start + queued_count + 1] = (
                    node["left"],
                    node["left"] + 1,
                )
                queued_count += 2
            else:
                combined.vote_output[start + vote_count], combined.vote_value[start + vote_count] = (
                    node["output"],
                    node["value"],
                )
                combined.weight[index] = math.ceil(min(node["cover"], 2.0**32 - 1))
                vote_count += 1
            combined.first_vote[index + 1] = vote_count
        start += node_counts[tree] + 1
