"""The boosting estimators, against scikit-learn's checks and XGBoost."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
from sklearn.utils.estimator_checks import parametrize_with_checks
from xgboost import XGBClassifier, XGBRegressor

from algorithms import GradientBoostingClassifier, GradientBoostingRegressor
from tests.algorithms.test_boosting import PENALTIES, generate_mixed_table


def create_estimator(class_count, *arguments, **settings):
    return (GradientBoostingClassifier if class_count else GradientBoostingRegressor)(*arguments, **settings)


def compute_outputs(model, features):
    return getattr(model, "predict_proba", model.predict)(features)


@parametrize_with_checks([GradientBoostingClassifier(8), GradientBoostingRegressor(8)])
def test_scikit_learns_checks(estimator, check, monkeypatch):
    monkeypatch.setenv("SCIPY_ARRAY_API", "1")  # Without it, the array API check skips.
    check(estimator)


@pytest.mark.parametrize(
    ("class_count", "settings"),
    [
        (0, {}),
        (2, PENALTIES | {"max_delta_step": 0}),
        (0, PENALTIES | {"reg_alpha": 0}),  # With both, XGBoost leaves reg_alpha out of the gain.
        (3, {}),
        (0, {"tree_method": "exact", "base_score": 2.0}),
        (2, {"scale_pos_weight": 3, "base_score": 0.3}),
        (0, {"grow_policy": "lossguide", "max_leaves": 9}),
    ],
)
def test_predictions_and_importances_are_xgboosts(class_count, settings):
    features, target = generate_mixed_table(4000, class_count)
    settings = {"n_estimators": 4, "max_depth": 4, "n_jobs": 1} | settings
    actual = create_estimator(class_count, **settings).fit(features, target)
    expected = (XGBClassifier if class_count else XGBRegressor)(**settings).fit(features, target)
    np.testing.assert_allclose(compute_outputs(actual, features), compute_outputs(expected, features), atol=1e-4)
    np.testing.assert_allclose(actual.feature_importances_, expected.feature_importances_, atol=1e-4)


def test_a_budget_and_a_warm_start_do_not_change_the_model():
    features, target = generate_mixed_table(3000, 3, high_cardinality=True)
    single_fit = create_estimator(3, 6, subsample=0.8, random_state=4).fit(features, target)
    warm_started = create_estimator(3, 2, subsample=0.8, random_state=4, warm_start=True, memory="2MiB").fit(
        features, target
    )
    warm_started = pickle.loads(pickle.dumps(warm_started)).set_params(n_estimators=6).fit(features, target)
    assert warm_started.fit(features, target).forest_.compute_hash() == single_fit.forest_.compute_hash()
    np.testing.assert_allclose(warm_started.feature_importances_, single_fit.feature_importances_)


def test_an_eval_set_is_scored_with_its_weights_and_not_trained_on():
    features, target = generate_mixed_table(1500, 2)
    names, weights = np.array(["no", "yes"])[target], np.arange(500) % 3
    model = create_estimator(2, early_stopping_rounds=3, learning_rate=0.8)
    model.fit(features[:1000], names[:1000], eval_set=[(features[1000:], names[1000:], weights)])
    probabilities = model.predict_proba(features[1000:])[range(500), target[1000:]]
    assert model.best_score == pytest.approx(np.average(-np.log(probabilities), weights=weights), rel=1e-5)
    assert len(model.validation_losses_) == model.best_iteration + 4 < 100
    without_eval_set = create_estimator(2, model.n_estimators_, learning_rate=0.8).fit(features[:1000], names[:1000])
    np.testing.assert_allclose(model.predict_proba(features[:1000]), without_eval_set.predict_proba(features[:1000]))
    with pytest.raises(ValueError, match="eval_set has the class maybe"):
        model.fit(features, names, eval_set=[(features[:1], ["maybe"])])


def test_a_class_with_one_row_keeps_its_column_and_its_prior():
    features, target = np.zeros((1000, 1)), np.array(["a"] * 989 + ["b"] + ["c"] * 10)
    np.testing.assert_allclose(
        create_estimator(3).fit(features, target).predict_proba([[0]]), [[0.989, 0.001, 0.01]], atol=1e-5
    )


def test_the_hash_covers_how_the_votes_are_combined():
    forest = create_estimator(0, 2).fit(*generate_mixed_table(300, 0)).forest_
    changes = {"link": "exp"}, {"start": (7.0,)}, {"float32": True}, {"cutoff": 0.1}, {"weights": (1.0,)}, {}
    hashes = [replace(forest, combination=replace(forest.combination, **change)).compute_hash() for change in changes]
    assert len(set(hashes)) == len(changes)
    assert hashes[-1] == forest.compute_hash()


@pytest.mark.parametrize("heavy_weight", [1e3, 1e7, 1e10])
def test_rows_with_small_weights_beside_one_large_weight_are_fitted_as_by_xgboost(heavy_weight):
    groups = np.append(np.arange(20_000) % 4, 4)[:, None]
    target, weights = np.array([1.0, 5, 2, 4, 3])[groups[:, 0]], np.append(np.full(20_000, 1.5), heavy_weight)
    actual = create_estimator(0, 20).fit(groups, target, weights)
    expected = XGBRegressor(n_estimators=20, n_jobs=1, tree_method="exact").fit(groups, target, sample_weight=weights)
    np.testing.assert_allclose(actual.predict(groups[-5:]), expected.predict(groups[-5:]), atol=0.02)


def test_weights_with_which_most_rows_would_round_to_zero_are_refused():
    features, target = generate_mixed_table(1000, 2)
    with pytest.raises(ValueError, match="most rows would round to 0"):
        create_estimator(2).fit(features, target, np.append(np.ones(999), 1e15))
