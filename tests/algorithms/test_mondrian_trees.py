"""Mondrian trees: their invariants, their distribution, and their predictions against the papers' formulas."""

import math
from itertools import combinations

import numpy as np
import pytest
from scipy import stats

from algorithms.mondrian import MondrianSpec, online
from algorithms.mondrian.learner import Learner
from algorithms.mondrian.nodes import (
    LEAF,
    NULL_INDEX,
    TreeParams,
    allocate_rows,
    allocate_trees,
    compute_interleaved_index,
    create_tree_state,
    extract_tree,
    view_tree,
)
from sim import Array
from tests.algorithms.training_helpers import generate_table


def get_leaf_rows(tree, header):
    rows, row = [], int(header["left"])
    while row != NULL_INDEX:
        rows.append(row)
        row = int(tree.next_rows.data[compute_interleaved_index(tree.params, row)])
    return sorted(rows)


def get_box(tree, node):
    return tree.boxes.data[2 * tree.params.point_width * node :][: 2 * tree.params.point_width].reshape(2, -1)


def check_node(tree, node, points, labels, rows, parent_time):
    """Compare a subtree with the rows that reach it, and return its number of nodes."""
    header, params, box = tree.headers.data[node], tree.params, get_box(tree, node)
    assert np.array_equal(box, [points[rows].min(axis=0), points[rows].max(axis=0)])
    assert header["count"] == len(rows)
    if params.class_count:
        counts = np.bincount(labels[rows].astype(int), minlength=params.class_count)
        assert np.array_equal(tree.class_counts.data[node * params.class_count :][: params.class_count], counts)
        assert header["classes"] == np.count_nonzero(counts)
    else:
        assert np.allclose(tree.moments.data[2 * node :][:2], [labels[rows].mean(), labels[rows].var()])
    paused = header["classes"] == 1 or len(rows) < params.min_samples_split
    if header["feature"] == LEAF:
        assert parent_time < header["time"] == params.lifetime
        assert get_leaf_rows(tree, header) == rows.tolist()
        assert paused or params.lifetime < math.inf or np.array_equal(*box)
        return 1
    assert parent_time < header["time"] < params.lifetime
    assert not paused
    left = points[rows, header["feature"]] <= header["threshold"]
    sides = [(int(header["left"]), rows[left]), (int(header["right"]), rows[~left])]
    return 1 + sum(check_node(tree, child, points, labels, child_rows, header["time"]) for child, child_rows in sides)


@pytest.mark.parametrize(
    ("class_count", "lifetime", "min_split"), [(3, math.inf, 2), (2, 1.5, 4), (0, math.inf, 3), (0, 2, 2)]
)
def test_box_count_and_time_invariants_are_true_after_every_insert(class_count, lifetime, min_split):
    features, labels = generate_table(class_count, 50, 9, class_count, missing_fraction=0.05)
    features[30:40] = features[5:15]
    learner = Learner(MondrianSpec(2, 0, lifetime, min_split), 9, class_count, 2**30)
    for count in range(1, len(labels) + 1):
        learner.add_rows([features[count - 1 : count]], labels[count - 1 : count])
        points = learner.points.points.data.reshape(-1, 16)
        for index, state in enumerate(learner.trees.states):
            tree = view_tree(learner.trees, index)
            assert check_node(tree, int(state["root"]), points, labels, np.arange(count), 0) == state["nodes"]
    assert learner.scaled_rows < 40, "the last rows must have been inserted, not learned in batch"


POINTS = np.array([[0, 0.1], [1, 0.3], [0.5, 0.5], [0.4, 0], [0.9, 0.2], [0.1, 0.45], [0.5, 0.5], [0.6, 0.05]], "f4")
LABELS = np.array([0, 1, 0, 0, 1, 2, 1, 0])
OUTWARD_ORDER = [6, 2, 3, 7, 0, 4, 1, 5]
"""An order in which most splits are inserted above a node. In row order, most come from unpaused leaves."""
SIGNIFICANCE_LEVEL = 1e-3
"""Each test's family-wise error rate over all its comparisons."""


def sample_trees(tree_count, seed, order=None, class_count=3, lifetime=math.inf, learn=online.update_trees):
    """Return trees grown on POINTS: online in `order`, or in batch if it is None."""

    def allocate_zeros(name, dtype, length):
        return Array(np.zeros(length, dtype))

    params = TreeParams.from_spec(MondrianSpec(lifetime=lifetime, min_samples_split=2), 2, class_count, 8)._replace(
        tree_count=tree_count
    )
    trees, rows, work_rows = (
        allocate_trees(allocate_zeros, params),
        allocate_rows(allocate_zeros, "", params),
        allocate_rows(allocate_zeros, "", params),
    )
    trees.states[:] = [create_tree_state(seed, index) for index in range(tree_count)]
    rows.points.data.reshape(8, -1)[:, :2], rows.metadata.data["label"] = POINTS[order or ...], LABELS[order or ...]
    for total in [1, 8] if order else [8]:
        learn(None, trees, 0, tree_count, rows, total, work_rows, online.create_prefetch_buffer())
    return trees


def compute_tree_statistics(trees):
    """Return each tree's node count, root split, row depths, and the separation time of each pair of rows."""
    headers, index = trees.headers.data, np.arange(len(trees.states))
    nodes, root = np.tile(trees.states["root"], (8, 1)), headers[trees.states["root"] + index]
    pairs = np.array(list(combinations(range(8), 2))).T
    depths, separation_times = np.zeros(nodes.shape), np.full((pairs.shape[1], len(index)), 1e9)
    while (is_internal := (current := headers[nodes + index])["feature"] != LEAF).any():
        left = np.take_along_axis(POINTS, current["feature"], axis=1) <= current["threshold"]
        children = np.where(is_internal, np.where(left, current["left"], current["right"]), nodes)
        is_separated = (nodes[pairs[0]] == nodes[pairs[1]]) & (children[pairs[0]] != children[pairs[1]])
        nodes, depths, separation_times = (
            children,
            depths + is_internal,
            np.where(is_separated, current["time"][pairs[0]], separation_times),
        )
    return [trees.states["nodes"], 2 * root["feature"] + root["threshold"], *depths, *separation_times]


def have_same_distribution(first, second):
    pairs = list(zip(compute_tree_statistics(first), compute_tree_statistics(second), strict=True))
    return min(stats.ks_2samp(*pair, method="asymp").pvalue for pair in pairs) > SIGNIFICANCE_LEVEL / len(pairs)


@pytest.mark.parametrize("order", [list(range(8)), OUTWARD_ORDER])
@pytest.mark.parametrize(("class_count", "lifetime"), [(3, math.inf), (3, 3.0), (0, 5.0)])
def test_online_and_batch_trees_have_the_same_distribution(order, class_count, lifetime):
    assert have_same_distribution(
        sample_trees(10_000, 1, None, class_count, lifetime), sample_trees(10_000, 2, order, class_count, lifetime)
    )


@pytest.mark.parametrize("order", [None, OUTWARD_ORDER])
def test_two_rows_are_separated_at_a_rate_equal_to_their_distance(order):
    separation_times = compute_tree_statistics(sample_trees(10_000, 3, order, class_count=0))[10:]
    for times, (one, other) in zip(separation_times, combinations(POINTS, 2), strict=True):
        if distance := np.abs(one - other).sum():
            assert stats.kstest(times * distance, "expon").pvalue > SIGNIFICANCE_LEVEL / len(separation_times)


def get_python_kernel(monkeypatch):
    """Return the uncompiled `update_trees`, which calls its module's patched functions."""
    monkeypatch.setattr(online, "_prefetch_paths", lambda *arguments: None)
    return np.errstate(invalid="ignore")(getattr(online.update_trees, "py_func", online.update_trees))


def test_a_wrong_rate_fails_the_test_of_distributions(monkeypatch):
    learn, original_distance = get_python_kernel(monkeypatch), online.compute_box_distance
    monkeypatch.setattr(online, "compute_box_distance", lambda *arguments: 2 * original_distance(*arguments))
    assert not have_same_distribution(sample_trees(10_000, 1), sample_trees(400, 2, OUTWARD_ORDER, learn=learn))


def test_the_vector_instructions_grow_the_trees_that_numpy_does(monkeypatch):
    fast, slow = (
        sample_trees(20, 2, OUTWARD_ORDER, learn=learn)
        for learn in (online.update_trees, get_python_kernel(monkeypatch))
    )
    assert np.array_equal(fast.boxes.data, slow.boxes.data)
    assert np.allclose(compute_tree_statistics(fast), compute_tree_statistics(slow), rtol=1e-12)


def iter_path(tree, point):
    """Yield each node's index, header, distance and duration, and the probability of branching off above it."""
    node, parent_time = int(tree.states[0]["root"]), 0.0
    while True:
        header, (low, high) = tree.headers.data[node], get_box(tree, node)[:, : len(point)]
        distance, duration = (
            (np.maximum(low - point, 0) + np.maximum(point - high, 0)).sum(),
            header["time"] - parent_time,
        )
        yield node, header, distance, duration, 1 - math.exp(-distance * duration) if distance else 0
        if header["feature"] == LEAF:
            return
        node, parent_time = (
            int(header["left" if point[header["feature"]] <= header["threshold"] else "right"]),
            header["time"],
        )


def compute_reference_probabilities(tree, point):
    def smooth_counts(counts, discount, parent):
        tables = np.minimum(counts, 1)
        return (counts - discount * tables + discount * tables.sum() * parent) / counts.sum()

    rate, rows = 10 * len(point), tree.class_counts.data.reshape(-1, tree.params.class_count)
    parent, stay_probability, total = np.full(rows.shape[1], 1 / rows.shape[1]), 1, 0
    for node, header, distance, duration, branch_probability in iter_path(tree, point):
        counts = (
            rows[node] if header["feature"] == LEAF else np.minimum(rows[[header["left"], header["right"]]], 1).sum(0)
        )
        if branch_probability:
            discount = distance / (distance + rate) * (1 - math.exp(-(distance + rate) * duration)) / branch_probability
            total += stay_probability * branch_probability * smooth_counts(np.minimum(counts, 1), discount, parent)
        parent, stay_probability = (
            smooth_counts(counts, math.exp(-rate * duration), parent),
            stay_probability * (1 - branch_probability),
        )
    return total + stay_probability * parent


def iter_reference_components(tree, point, noise):
    stay_probability = 1
    for node, header, _, _, branch_probability in iter_path(tree, point):
        mean, variance = tree.moments.data[2 * node :][:2]
        yield stay_probability * (1 if header["feature"] == LEAF else branch_probability), mean, variance + noise
        stay_probability *= 1 - branch_probability


@pytest.mark.parametrize("lifetime", [math.inf, 0.8])
@pytest.mark.parametrize("class_count", [4, 0])
def test_predictions_follow_the_papers_formulas(class_count, lifetime):
    random = np.random.default_rng(0)
    features = np.vstack([np.zeros(11), np.ones(11), random.integers(0, 9, (60, 11)) / 8])
    features[40:50] = features[10:20]
    labels = random.integers(4, size=62) if class_count else random.normal(50, 3, 62)
    queries = np.vstack([features[8:14], random.normal(0.5, 0.2, (10, 11)), random.normal(0, 30, (4, 11))])
    learner = Learner(MondrianSpec(3, lifetime=lifetime), 11, class_count, 2**30)
    for part in (slice(30), slice(30, None)):
        learner.add_rows([features[part]], labels[part])
    trees = [extract_tree(learner.trees, index) for index in range(3)]
    for query, actual in zip(queries, learner.predict_rows(queries), strict=True):
        if class_count:
            expected = np.mean([compute_reference_probabilities(tree, query) for tree in trees], axis=0)
        else:
            parts = [part for tree in trees for part in iter_reference_components(tree, query, labels.var() / 124)]
            weights, means, variances = np.transpose(parts)
            mean = weights @ means / 3
            expected = [mean, math.sqrt(weights @ (variances + (means - mean) ** 2) / 3)]
        assert actual == pytest.approx(expected, rel=1e-5)
