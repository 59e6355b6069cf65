"""Weights, and the parameters that depend on them, compared with scikit-learn's forests."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from sklearn import ensemble
from sklearn.datasets import make_classification
from sklearn.metrics import recall_score

import algorithms
from algorithms import ExtraTreesClassifier, ForestSpec, RandomForestClassifier, RandomForestRegressor
from algorithms.growing.weighted_bootstrap import compute_draw_counts, create_weighted_keys
from algorithms.tables.table import Weighting
from sim import BudgetError
from tests.algorithms.test_streaming import COLUMN_GENERATORS, generate_edge_case_table
from tests.algorithms.training_helpers import generate_table

FOREST_NAMES = ["RandomForestClassifier", "RandomForestRegressor"]
SINGLE_TREE = {"n_estimators": 1, "bootstrap": False, "max_features": None}


def fit_with_reference(name, features, target, weights=None, **parameters):
    """Return our estimator and scikit-learn's, fitted alike."""
    estimators = (getattr(package, name)(**{"random_state": 0} | parameters) for package in (algorithms, ensemble))
    return [estimator.fit(features, target, weights) for estimator in estimators]


def predict_outputs(estimator, features):
    return getattr(estimator, "predict_proba", estimator.predict)(features)


def make_table(name, row_count=600, seed=0, missing_fraction=0.0):
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(row_count, 4)).astype(np.float32)
    features[:, 1] = features[:, 1].round(1)
    signal = features @ [2, 1, 0.5, 0] + 2 * rng.normal(size=row_count)
    features[rng.random(features.shape) < missing_fraction] = np.nan
    return features, np.digitize(signal, [-1, 1]) if name.endswith("Classifier") else signal


def count_leaf_rows(estimator, features):
    return np.unique(estimator.apply(features)[:, 0], return_counts=True)[1]


@pytest.mark.parametrize("heavy_weight", [1e5, 1e15, 1e300])
def test_a_heavy_row_does_not_change_the_ratios_in_other_leaves(heavy_weight):
    forest = ExtraTreesClassifier(5).fit([[0], [0], [0], [1]], list("aabb"), sample_weight=[1, 1, 9, heavy_weight])
    assert_allclose(forest.predict_proba([[0], [1]]), [[2 / 11, 9 / 11], [0, 1]], rtol=1e-10)


@pytest.mark.parametrize("name", FOREST_NAMES)
def test_each_leaf_is_the_weighted_mean_of_its_rows_over_600_orders_of_magnitude(name):
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(61), 20)
    weights, target = 10.0 ** (10 * groups - 300) * rng.uniform(1, 9, len(groups)), np.arange(len(groups)) % 2
    forest = getattr(algorithms, name)(**SINGLE_TREE).fit(groups[:, None], target, weights)
    actual = predict_outputs(forest, np.arange(61)[:, None]).reshape(61, -1)[:, -1]
    assert_allclose(actual, np.bincount(groups, weights * target) / np.bincount(groups, weights), rtol=1e-10)
    assert forest.feature_importances_.tolist() in ([1.0], [0.0])


@pytest.mark.parametrize("class_weight", ["balanced", "balanced_subsample", {0: 1, 1: 99}])
def test_class_weights_with_a_small_bootstrap_give_scikit_learns_prior(class_weight):
    features, target = np.zeros((1000, 1)), np.arange(1000) < 10
    parameters = {"n_estimators": 400, "class_weight": class_weight, "max_samples": 20}
    actual, expected = fit_with_reference("RandomForestClassifier", features, target, **parameters)
    assert_allclose(actual.predict_proba([[0]]), expected.predict_proba([[0]]), atol=0.04)


@pytest.mark.parametrize(
    "parameters",
    [
        {"class_weight": "balanced"},
        {"class_weight": "balanced", "max_samples": 200},
        {"class_weight": "balanced", "min_samples_leaf": 10},
        {"class_weight": "balanced_subsample", "min_samples_leaf": 10},
    ],
    ids=str,
)
def test_the_recall_of_a_rare_class_is_scikit_learns(parameters):
    features, target = make_classification(23_000, 8, n_informative=5, weights=[0.97], flip_y=0, random_state=0)
    forests = fit_with_reference("RandomForestClassifier", features[:3000], target[:3000], **parameters)
    actual, expected = (recall_score(target[3000:], forest.predict(features[3000:])) for forest in forests)
    assert actual == pytest.approx(expected, abs=0.05)


def test_min_samples_leaf_counts_rows_regardless_of_weight():
    features, target = np.arange(100.0)[:, None], np.arange(100) == 99
    parameters = SINGLE_TREE | {"class_weight": "balanced", "min_samples_leaf": 20}
    for forest in fit_with_reference("RandomForestClassifier", features, target, **parameters):
        assert count_leaf_rows(forest, features).tolist() == [80, 20]


@pytest.mark.parametrize("name", FOREST_NAMES)
@pytest.mark.parametrize(
    "limit",
    [
        {"max_depth": 3},
        {"min_samples_leaf": 30},
        {"min_samples_leaf": 0.1},
        {"min_samples_split": 150},
        {"min_samples_split": 0.3},
        {"min_weight_fraction_leaf": 0.08},
        {"min_weight_fraction_leaf": 0.03, "min_samples_leaf": 25},
        {"max_leaf_nodes": 7},
        {"min_impurity_decrease": 0.02, "min_samples_leaf": 15},  # In smaller nodes, features tie.
        {"ccp_alpha": 0.03, "min_samples_leaf": 15},
    ],
    ids=str,
)
@pytest.mark.parametrize("seed", range(3))
def test_one_weighted_tree_is_scikit_learns(name, limit, seed):
    features, target = make_table(name, 1500, seed, missing_fraction=0.05 * (seed == 1))
    rng = np.random.default_rng(seed)
    weights = 10 ** rng.uniform(-6, 1, len(target)) * (rng.random(len(target)) > 0.1)
    parameters = SINGLE_TREE | limit
    if name.endswith("Classifier"):
        parameters |= [{"class_weight": "balanced"}, {"class_weight": {0: 0.3}}, {"criterion": "entropy"}][seed]
    actual, expected = fit_with_reference(name, features, target, weights, **parameters)
    features = features[weights > 0]
    assert_allclose(predict_outputs(actual, features), predict_outputs(expected, features), atol=1e-5)
    assert_allclose(actual.feature_importances_, expected.feature_importances_, atol=1e-5)
    assert sorted(actual.trees_[0].weight[actual.trees_[0].feature < 0]) == sorted(count_leaf_rows(expected, features))


def test_importances_come_from_light_rows_beside_a_heavy_one_and_survive_pickling_and_warm_start():
    features, target = make_table("Classifier")
    weights = np.where(np.arange(len(target)) == features[:, 0].argmax(), 1e10, 1.0)
    actual, expected = fit_with_reference(
        "RandomForestClassifier", features, target, weights, **SINGLE_TREE, max_depth=3
    )
    assert_allclose(actual.feature_importances_, expected.feature_importances_, atol=1e-4)
    actual = pickle.loads(pickle.dumps(actual.set_params(memory="8MiB").fit(features, target, weights)))
    actual.set_params(n_estimators=2, warm_start=True).fit(features, target, weights)
    assert_allclose(actual.feature_importances_, expected.feature_importances_, atol=1e-4)


@pytest.mark.parametrize("mean", [0.01, 1, 30, 255, 257, 1e4, 1e12])
def test_draw_counts_are_poisson(mean):
    row_ids = np.arange(20_000)
    weighting = Weighting(row_ids, len(row_ids))
    bootstrap = create_weighted_keys(ForestSpec(bootstrap=mean), 0, weighting)[1]
    counts = np.sort(compute_draw_counts(bootstrap, row_ids, np.ones(len(row_ids))))
    assert_allclose(np.searchsorted(counts, counts, "right") / len(counts), stats.poisson.cdf(counts, mean), atol=0.015)


@pytest.mark.parametrize("max_samples", [None, 1, 100, 3000, 0.2, 2.5])
@pytest.mark.parametrize("weight_scale", [None, 0.5, 3])
def test_a_tree_has_as_many_distinct_rows_as_scikit_learns(max_samples, weight_scale):
    features, target = make_table("Regressor", 500)
    rng = np.random.default_rng(0)
    weights = weight_scale and weight_scale * rng.exponential(size=500) * (np.arange(500) % 4 > 0)
    actual, expected = fit_with_reference("RandomForestRegressor", features, target, weights, max_samples=max_samples)
    leaf_counts = [(tree.feature < 0).sum() for tree in actual.trees_]
    assert np.mean(leaf_counts) == pytest.approx(np.mean([tree.get_n_leaves() for tree in expected]), rel=0.04, abs=1)


def test_leaf_limits_count_distinct_rows_in_a_weighted_bootstrap():
    features, target = make_table("Regressor", 1000)
    weights = np.random.default_rng(0).exponential(size=1000) ** 3
    for limit in ({"min_samples_leaf": 8}, {"min_samples_split": 30}, {"min_weight_fraction_leaf": 0.02}):
        actual, expected = fit_with_reference("RandomForestRegressor", features, target, weights, **limit)
        leaf_counts = [(tree.feature < 0).sum() for tree in actual.trees_]
        assert np.mean(leaf_counts) == pytest.approx(np.mean([tree.get_n_leaves() for tree in expected]), rel=0.05)


@pytest.mark.parametrize("name", FOREST_NAMES)
def test_out_of_bag_predictions_with_weights_are_near_scikit_learns(name):
    features, target = make_table(name, 2000)
    weights = np.random.default_rng(0).uniform(0.1, 3, 2000) * (np.arange(2000) % 10 > 0)
    actual, expected = fit_with_reference(name, features, target, weights, oob_score=True)
    assert actual.oob_score_ == pytest.approx(expected.oob_score_, abs=0.02)
    assert actual.oob_score_ < actual.score(features, target) - 0.1


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("RandomForestClassifier", {"class_weight": "balanced_subsample", "min_samples_leaf": 3}),
        ("RandomForestClassifier", {"criterion": "entropy", "min_weight_fraction_leaf": 0.05, "max_samples": 3.0}),
        ("RandomForestClassifier", {"bootstrap": False, "min_samples_split": 5000}),
        ("RandomForestRegressor", {"min_samples_leaf": 2500, "bootstrap": False}),
        ("RandomForestRegressor", {"max_depth": 9}),
        ("ExtraTreesClassifier", {"min_samples_leaf": 50}),
        ("ExtraTreesRegressor", {"max_depth": 2}),
    ],
    ids=str,
)
def test_a_weighted_forest_is_independent_of_memory_and_threads(name, parameters):
    features, target = generate_table(1, 20_000, 12, 4 * name.endswith("Classifier"), missing_fraction=0.03)
    weights = 10 ** np.random.default_rng(0).uniform(-9, 0, len(target))
    settings = [{}, {"n_jobs": 2}, {"memory": 2**21}, {"memory": 2**18}]
    forests = [
        getattr(algorithms, name)(2, random_state=0, **parameters, **setting).fit(features, target, weights)
        for setting in settings
    ]
    assert len({forest.forest_.compute_hash() for forest in forests}) == 1
    for forest in forests[1:]:
        assert_array_equal(forest.feature_importances_, forests[0].feature_importances_)


@pytest.mark.parametrize("seed", range(12))
def test_integer_weights_split_as_repeated_rows_do_on_edge_case_columns(seed):
    rng = np.random.default_rng(seed)
    column_types, class_count = rng.choice(list(COLUMN_GENERATORS), 5), [2, 3, 11][seed % 3]
    features, target, _ = generate_edge_case_table(seed, 6000, column_types, class_count, 0.2 * (seed % 2), 0.1)
    weights = rng.integers(0, 5, len(target))
    parameters = {"n_estimators": 1, "bootstrap": False, "max_depth": 12, "random_state": seed}
    (expected,) = RandomForestClassifier(**parameters).fit(features.repeat(weights, 0), target.repeat(weights)).trees_
    for memory in (None, 2**18):
        (actual,) = RandomForestClassifier(**parameters, memory=memory).fit(features, target, weights).trees_
        for field in ("feature", "threshold", "missing_left", "vote_output"):
            assert_array_equal(getattr(actual, field), getattr(expected, field))
        assert_allclose(actual.vote_value, expected.vote_value, rtol=1e-10)


@pytest.mark.parametrize("seed", range(12))
def test_a_weighted_regression_on_edge_case_columns_is_independent_of_memory(seed):
    rng = np.random.default_rng(seed)
    features, target, _ = generate_edge_case_table(
        seed, 6000, rng.choice(list(COLUMN_GENERATORS), 5), 0, 0.2 * (seed % 2), 0.1
    )
    weights = 10 ** rng.uniform(-2 * seed, 1, len(target))
    parameters = {"bootstrap": False, "max_depth": 12, "min_samples_leaf": [1, 7, 900][seed % 3], "random_state": 0}
    forests = [RandomForestRegressor(1, **parameters, memory=memory) for memory in (None, 2**18, 2**19)]
    assert len({forest.fit(features, target, weights).forest_.compute_hash() for forest in forests}) == 1


def test_equal_weights_give_the_unweighted_forest():
    features, target = make_table("Classifier")
    forests = [RandomForestClassifier(3, random_state=0).fit(features, target, setting) for setting in (None, 0.1)]
    assert forests[0].forest_.compute_hash() == forests[1].forest_.compute_hash()


@pytest.mark.parametrize(
    ("parameters", "weight", "message"),
    [
        ({"class_weight": {0: -1}}, 1, "class_weight must have finite weights"),
        ({"class_weight": {0: np.nan}}, 1, "class_weight must have finite weights"),
        ({"class_weight": {7: 2}}, 1, "are not in class_weight"),
        ({}, 1e308, "the sum of the weights overflows"),
    ],
)
def test_invalid_weights_are_refused(parameters, weight, message):
    with pytest.raises(ValueError, match=message):
        RandomForestClassifier(1, **parameters).fit(*make_table("Classifier"), weight)


def test_a_budget_below_the_streaming_builders_minimum_is_refused_with_weights():
    features, target = generate_table(1, 8000, 40, 0)
    with pytest.raises(BudgetError, match="too small for a weighted forest"):
        RandomForestRegressor(1, memory=2**16, max_features=20).fit(features, target, np.arange(8000))
