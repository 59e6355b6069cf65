"""The split search, compared with brute force and on edge cases that are common sources of bugs."""

from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from algorithms import BUILDERS, ForestSpec
from algorithms.growing.hashing import compute_bootstrap_weight, create_tree_keys, draw_random
from tests.algorithms.training_helpers import generate_table, grow_temporary_forest


def compute_exact_score(target, weights, class_count, sides):
    """Return the sum over `sides` of squares / weight, in exact arithmetic."""
    total = Fraction(0)
    for side in sides:
        if class_count:
            sums = [int(weights[side & (target == label)].sum()) for label in range(class_count)]
        else:
            sums = [sum(Fraction(y) * int(w) for y, w in zip(target[side], weights[side], strict=True))]
        total += Fraction(sum(part**2 for part in sums)) / int(weights[side].sum())
    return total


def iter_all_splits(column, rows):
    """Yield the left-side mask of every split of `column`."""
    missing = np.isnan(column)
    for value in np.unique(column[rows & ~missing]):
        yield rows & (column <= value)
        yield rows & ((column <= value) | missing)


def select_candidates(features, rows, identity, spec):
    order = sorted(range(features.shape[1]), key=lambda feature: draw_random(identity, 2 + feature))
    count = spec.candidate_count(features.shape[1])
    pool = order[:count] if spec.candidates == "ranger" else order
    return [feature for feature in pool if len(np.unique(features[rows, feature])) > 1][:count]


def check_tree(tree, features, target, class_count, spec):
    identity, bootstrap = create_tree_keys(spec.seed, 0, len(target))
    weights = np.array([compute_bootstrap_weight(bootstrap, row) for row in range(len(target))])
    queue = [(0, weights > 0, identity, 0)]
    for node, rows, identity, depth in queue:
        scores = {}
        if len(set(target[rows])) > 1 and depth != spec.max_depth:
            for feature in select_candidates(features, rows, identity, spec):
                for left in iter_all_splits(features[:, feature], rows):
                    if min(weights[left].sum(), weights[rows & ~left].sum()) >= spec.min_samples_leaf:
                        scores[feature, left.tobytes()] = compute_exact_score(
                            target, weights, class_count, [left, rows & ~left]
                        )
        if not scores:
            assert tree.feature[node] == -1
            votes = slice(tree.first_vote[node], tree.first_vote[node + 1])
            outputs = np.bincount(tree.vote_output[votes], tree.vote_value[votes], max(1, class_count))
            expected = np.eye(class_count)[target[rows].astype(int)] if class_count else target[rows, None]
            assert outputs == pytest.approx(np.average(expected, axis=0, weights=weights[rows]), rel=1e-12, abs=1e-12)
            continue
        column = features[:, tree.feature[node]]
        left = rows & np.where(np.isnan(column), tree.missing_left[node], column <= tree.threshold[node])
        assert float(scores[tree.feature[node], left.tobytes()]) == pytest.approx(
            float(max(scores.values())), rel=1e-12
        )
        for side, side_rows in enumerate([left, rows & ~left]):
            queue.append((tree.left[node] + side, side_rows, draw_random(identity, side), depth + 1))
    assert len(queue) == len(tree.feature)


@settings(max_examples=150)
@given(
    seed=st.integers(0, 2**32),
    row_count=st.integers(1, 40),
    feature_count=st.integers(1, 6),
    class_count=st.sampled_from([0, 2, 5]),
    missing_fraction=st.sampled_from([0, 0.3]),
    builder=st.sampled_from(["baseline", "on-demand"]),
    spec=st.builds(
        ForestSpec,
        trees=st.just(1),
        seed=st.integers(0, 99),
        max_depth=st.sampled_from([None, 2]),
        max_features=st.sampled_from(["sqrt", "all", 2]),
        min_samples_leaf=st.sampled_from([1, 3]),
        candidates=st.sampled_from(["varying", "ranger"]),
    ),
)
def test_every_node_has_the_best_split_that_brute_force_finds(
    seed, row_count, feature_count, class_count, missing_fraction, builder, spec
):
    features, target = generate_table(seed, row_count, feature_count, class_count, missing_fraction)
    with grow_temporary_forest(features, target, class_count, spec, builder) as forest:
        check_tree(next(iter(forest)), features, target, class_count, spec)


def fit_and_predict(values, labels, queries, class_count=2, builder="on-demand"):
    """Fit a forest on one feature, and predict `queries`. Rows repeat 30 times, so every bootstrap has each."""
    with grow_temporary_forest(
        np.repeat(values, 30)[:, None], np.repeat(labels, 30), class_count, builder=builder
    ) as forest:
        return forest.predict(np.array(queries, float)[:, None]).tolist()


@pytest.mark.parametrize("builder", BUILDERS)
@pytest.mark.parametrize(
    "pair",
    [
        (1.0, np.nextafter(1.0, 2)),
        (np.nextafter(1.0, 0), 1.0),
        (1.0, float(np.nextafter(np.float32(1), np.float32(2)))),
        (1_700_000_000, 1_700_000_001),
        (0.0, 5e-324),
        (1.7e308, 1.79e308),
        (-np.inf, np.inf),
        (3.0, np.inf),
        (np.inf, np.nan),
        (np.nan, -np.inf),
    ],
)
def test_any_two_different_values_can_be_separated(pair, builder):
    assert fit_and_predict(pair, [0, 1], pair, builder=builder) == [0, 1]


def test_a_value_on_the_threshold_goes_left():
    assert fit_and_predict([1, 3], [0, 1], [np.nextafter(2, 0), 2, np.nextafter(2, 3)]) == [0, 0, 1]


def test_the_two_zeros_are_one_value():
    with grow_temporary_forest([[-0.0], [0.0]] * 30, [0, 1] * 30, 2) as forest:
        assert [len(tree.feature) for tree in forest] == [1, 1]


@pytest.mark.parametrize("label", [0, 1])
def test_missing_values_join_the_side_that_shares_their_class(label):
    with grow_temporary_forest([[1], [2], [np.nan]] * 30, [0, 1, label] * 30, 2) as forest:
        assert [len(tree.feature) for tree in forest] == [3, 3]
        assert forest.predict(np.array([[1], [2], [np.nan]])).tolist() == [0, 1, label]


def test_a_value_missing_only_in_prediction_follows_the_majority():
    assert fit_and_predict([1, 1, 1, 2], [0, 0, 0, 1], [np.nan]) == [0]
    assert fit_and_predict([1, 2, 2, 2], [0, 1, 1, 1], [np.nan]) == [1]


def test_ties_go_to_the_earlier_candidate_and_the_lower_threshold():
    spec = ForestSpec(trees=1, max_features="all")
    identity, bootstrap = create_tree_keys(spec.seed, 0, 200)
    single_draw_rows = [row for row in range(200) if compute_bootstrap_weight(bootstrap, row) == 1]
    values, target = np.ones(200), np.ones(200)
    values[single_draw_rows[:2]], target[single_draw_rows[:2]] = [0, 2], 0  # Splitting off either end scores the same.
    with grow_temporary_forest(np.column_stack([values] * 5), target, 2, spec) as forest:
        tree = next(iter(forest))
    assert tree.feature[0] == min(range(5), key=lambda feature: draw_random(identity, 2 + feature))
    assert tree.threshold[0] == 0.5


@pytest.mark.parametrize(
    "labels", [[1e-3, 2e-3, 1e100], [-1e150, 1, 1e150], [1e15, 1e15 + 1, 1e15 + 2], [0, 1e-300, 1]]
)
def test_neither_an_outlier_nor_an_offset_destroys_the_precision_of_other_targets(labels):
    assert fit_and_predict([0, 1, 2], labels, [0, 1, 2], class_count=0) == labels


def test_a_class_with_one_row_in_a_sorted_file_keeps_its_column():
    values = np.arange(1000.0)
    with grow_temporary_forest(values[:, None], (values >= 500) * 2 + (values == 0), 4, ForestSpec(trees=25)) as forest:
        outputs = forest.outputs(np.array([[0.0], [250], [750]]))
    assert outputs.argmax(axis=1).tolist() == [1, 0, 2]
    assert outputs.sum(axis=1) == pytest.approx(1)
