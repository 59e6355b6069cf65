import json
import pickle

import joblib
import lightgbm as lgb
import numpy as np
import pandas as pd
import pytest
import xgboost as xgb
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import ensemble as sk
from sklearn.base import clone, is_classifier
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline

from algorithms import import_model
from algorithms.converters.external_tree import adjust_thresholds_for_float32
from algorithms.errors import ModelError
from tests.algorithms.forest_generators import generate_threshold_rows

RNG = np.random.default_rng(0)
X = np.column_stack([RNG.normal(size=(400, 2)), RNG.integers(-1, 3, 400), 2**24 + RNG.integers(40, size=400) / 2])
X_WITH_NANS = np.where(RNG.random(X.shape) < [0.2, 0, 0.1, 0], np.nan, X)
SIGNAL = X[:, 0] + X[:, 1] * X[:, 2] + (X[:, 3] - 2**24) / 10 + 2 * np.isnan(X_WITH_NANS[:, 0])
TARGETS = {
    "large_offset": 3000 + 100 * SIGNAL,
    "fraction": 1 / (1 + np.exp(-SIGNAL)),
    "rare": (np.quantile(SIGNAL, 0.97) < SIGNAL).astype(int),
    "three": np.digitize(SIGNAL, [0, 2]),
    "named": np.array(["pine", "ash", "oak"])[np.digitize(SIGNAL, [0, 2])],
    "two": np.where(SIGNAL > 1, 7, -2),
}
SMALL_ENSEMBLE, LIGHTGBM_OPTIONS = {"n_estimators": 6}, {"n_estimators": 6, "n_jobs": 1, "verbose": -1}
XGBOOST_OPTIONS = SMALL_ENSEMBLE | {"n_jobs": 1}
MODELS = [
    (sk.RandomForestClassifier(**SMALL_ENSEMBLE, min_samples_leaf=3, class_weight="balanced"), "named"),
    (sk.RandomForestRegressor(**SMALL_ENSEMBLE), "large_offset"),
    (sk.ExtraTreesClassifier(**SMALL_ENSEMBLE), "two"),
    (sk.ExtraTreesRegressor(**SMALL_ENSEMBLE), "large_offset"),
    (sk.AdaBoostClassifier(**SMALL_ENSEMBLE), "named"),
    (sk.AdaBoostClassifier(**SMALL_ENSEMBLE, learning_rate=0.5), "two"),
    (sk.AdaBoostRegressor(**SMALL_ENSEMBLE), "large_offset"),
    (sk.GradientBoostingClassifier(**SMALL_ENSEMBLE), "named"),
    (sk.GradientBoostingClassifier(**SMALL_ENSEMBLE, loss="exponential"), "rare"),
    (sk.GradientBoostingClassifier(**SMALL_ENSEMBLE, init="zero"), "two"),
    (sk.GradientBoostingRegressor(**SMALL_ENSEMBLE, loss="huber"), "large_offset"),
    (sk.GradientBoostingRegressor(n_iter_no_change=1, tol=300), "large_offset"),
    (sk.HistGradientBoostingClassifier(max_iter=5), "named"),
    (sk.HistGradientBoostingClassifier(max_iter=5), "rare"),
    (sk.HistGradientBoostingRegressor(max_iter=5, loss="poisson"), "large_offset"),
    (xgb.XGBRegressor(**XGBOOST_OPTIONS), "large_offset"),
    (xgb.XGBRegressor(**XGBOOST_OPTIONS, tree_method="exact", gamma=3e4), "large_offset"),
    (xgb.XGBRegressor(**XGBOOST_OPTIONS, booster="dart", rate_drop=0.5), "large_offset"),
    (xgb.XGBRegressor(**XGBOOST_OPTIONS, objective="reg:gamma"), "large_offset"),
    (xgb.XGBRegressor(**XGBOOST_OPTIONS, objective="reg:logistic"), "fraction"),
    (xgb.XGBClassifier(**XGBOOST_OPTIONS), "rare"),
    (xgb.XGBClassifier(**XGBOOST_OPTIONS, objective="multi:softmax"), "three"),
    (xgb.XGBClassifier(**XGBOOST_OPTIONS, multi_strategy="multi_output_tree"), "three"),
    (xgb.XGBRFClassifier(**XGBOOST_OPTIONS), "three"),
    (lgb.LGBMRegressor(**LIGHTGBM_OPTIONS), "large_offset"),
    (lgb.LGBMRegressor(**LIGHTGBM_OPTIONS, objective="tweedie", use_missing=False), "large_offset"),
    (lgb.LGBMRegressor(**LIGHTGBM_OPTIONS, objective="cross_entropy"), "fraction"),
    (lgb.LGBMRegressor(**LIGHTGBM_OPTIONS, min_child_samples=400), "large_offset"),
    (lgb.LGBMClassifier(**LIGHTGBM_OPTIONS, sigmoid=0.7), "rare"),
    (lgb.LGBMClassifier(**LIGHTGBM_OPTIONS, boosting_type="dart"), "named"),
    (lgb.LGBMClassifier(**LIGHTGBM_OPTIONS, boosting_type="rf", subsample=0.5, subsample_freq=1), "two"),
]


def fit_clone(model, target):
    allows_missing = model.__sklearn_tags__().input_tags.allow_nan
    return clone(model).set_params(random_state=0).fit(
        X_WITH_NANS if allows_missing else X, TARGETS[target]
    ), allows_missing


def generate_test_rows(imported, with_missing=True):
    """Return the training rows, and rows at and adjacent to each feature's thresholds."""
    columns = []
    for feature in range(4):
        thresholds = [0.0, *(value for tree in imported.forest for value in tree.threshold[tree.feature == feature])]
        columns.append(generate_threshold_rows(np.clip(thresholds, -1e30, 1e30), 600, 0.1 * with_missing, feature))
    return np.concatenate([X, np.column_stack(columns)])


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
@pytest.mark.parametrize(("model", "target"), MODELS, ids=lambda typed_rows: type(typed_rows).__name__)
def test_an_imported_model_predicts_as_its_source(model, target):
    source, allows_missing = fit_clone(model, target)
    imported = import_model(source)
    rows = generate_test_rows(imported, allows_missing)
    for typed_rows in (rows, rows.astype(np.float32), np.nan_to_num(rows).clip(-1e9, 1e9).astype(int)):
        if is_classifier(source):
            assert_allclose(imported.predict_proba(typed_rows), source.predict_proba(typed_rows), rtol=0, atol=1e-6)
            assert_array_equal(imported.predict(typed_rows), source.predict(typed_rows))
        else:
            assert_allclose(imported.predict(typed_rows), source.predict(typed_rows), rtol=2e-6)


def test_xgboosts_rounding_is_preserved_for_targets_far_from_zero():
    source = xgb.XGBRegressor(n_estimators=40, n_jobs=1).fit(X_WITH_NANS, TARGETS["large_offset"])
    assert_array_equal(import_model(source).predict(X_WITH_NANS), source.predict(X_WITH_NANS))


@pytest.mark.parametrize("options", [{}, {"max_features": 2, "contamination": 0.1}, {"max_samples": 1}])
def test_an_isolation_forest_keeps_its_scores_and_its_anomalies(options):
    source = sk.IsolationForest(n_estimators=8, random_state=0, **options).fit(X)
    imported = import_model(source)
    rows = generate_test_rows(imported)
    assert_allclose(imported.score_samples(rows), source.score_samples(rows), rtol=1e-12)
    assert_array_equal(imported.predict(rows), source.predict(rows))


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.floats(allow_nan=False) | st.floats(allow_nan=False, width=32))
def test_a_converted_threshold_is_the_last_value_that_goes_left(threshold):
    edge = adjust_thresholds_for_float32(np.array([threshold]))[0]
    with np.errstate(over="ignore"):
        assert float(np.float32(edge)) <= threshold
        assert edge == np.inf or float(np.float32(np.nextafter(edge, np.inf))) > threshold


@pytest.mark.parametrize("name", ["model.json", "model.ubj"])
def test_xgboost_stops_at_the_best_iteration_just_where_its_source_does(name, tmp_path):
    y = TARGETS["three"]
    source = xgb.XGBClassifier(early_stopping_rounds=4, learning_rate=1, n_jobs=1)
    source.fit(X_WITH_NANS[:200], y[:200], eval_set=[(X_WITH_NANS[200:], y[200:])], verbose=False)
    booster = source.get_booster()
    best_round, all_rounds = source.predict_proba(X_WITH_NANS), booster.inplace_predict(X_WITH_NANS)
    assert abs(best_round - all_rounds).max() > 0.01
    for saver, expected in ((source, best_round), (booster, all_rounds)):
        saver.save_model(tmp_path / name)
        for origin in (saver, tmp_path / name, str(tmp_path / name)):
            assert_allclose(import_model(origin).predict_proba(X_WITH_NANS), expected, atol=1e-6)


def test_lightgbm_stops_at_the_best_iteration_also_from_a_file_with_windows_line_ends(tmp_path):
    data, validation_data = (
        lgb.Dataset(X_WITH_NANS[part], TARGETS["rare"][part]) for part in (slice(250), slice(250, None))
    )
    parameters = {"objective": "binary", "verbose": -1, "num_threads": 1, "early_stopping_round": 3}
    source = lgb.train(parameters, data, valid_sets=[validation_data], keep_training_booster=True)
    assert source.best_iteration < source.num_trees()
    source.save_model(path := tmp_path / "model.txt")
    (tmp_path / "windows.txt").write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    for origin in (source, path, tmp_path / "windows.txt"):
        assert_allclose(import_model(origin).predict_proba(X_WITH_NANS)[:, 1], source.predict(X_WITH_NANS), atol=1e-12)


class ShiftedRegressor(sk.RandomForestRegressor):
    def predict(self, X):
        return super().predict(X) + 1


CATEGORICAL_FRAME = pd.DataFrame({"kind": pd.Categorical(X[:, 2].astype(int)), "size": X[:, 0]})


@pytest.mark.parametrize(
    ("model", "rows", "reason"),
    [
        (sk.RandomForestRegressor(), None, "not been fitted"),
        (xgb.XGBRegressor(), None, "not been fitted"),
        (lgb.LGBMRegressor(), None, "not been fitted"),
        ({}, None, "a dict is not one model"),
        (make_pipeline(sk.RandomForestRegressor(2)), X, "its last step"),
        (sk.AdaBoostClassifier(LogisticRegression(), n_estimators=1), X[:, 2:3] % 2, "not of decision trees"),
        (sk.GradientBoostingRegressor(**SMALL_ENSEMBLE, init=LinearRegression()), X, "not from a constant"),
        (sk.HistGradientBoostingRegressor(max_iter=2), CATEGORICAL_FRAME, "has categorical splits"),
        (xgb.XGBRegressor(**XGBOOST_OPTIONS, enable_categorical=True), CATEGORICAL_FRAME, "has categorical splits"),
        (lgb.LGBMRegressor(**LIGHTGBM_OPTIONS), CATEGORICAL_FRAME, "has categorical splits"),
        (xgb.XGBRegressor(**XGBOOST_OPTIONS, missing=-1), X, "has missing=-1; only NaN"),
        (xgb.XGBRegressor(**XGBOOST_OPTIONS, booster="gblinear"), X, "is linear"),
        (xgb.XGBClassifier(**XGBOOST_OPTIONS, objective="binary:hinge"), X, "binary:hinge is not supported"),
        (lgb.LGBMRegressor(**LIGHTGBM_OPTIONS, linear_tree=True), X, "linear leaves"),
        (lgb.LGBMRegressor(**LIGHTGBM_OPTIONS, zero_as_missing=True), X, "treats zero as missing"),
        (lgb.LGBMRegressor(**LIGHTGBM_OPTIONS, reg_sqrt=True), X, "sqrt"),
        (ShiftedRegressor(2), X, "differs by up to 1 "),
    ],
)
def test_a_model_that_cannot_be_matched_is_refused_with_the_reason(model, rows, reason):
    if rows is not None:
        model.fit(rows, ((X[:, 2] == 0) | (X[:, 2] == 2)).astype(int))
    with pytest.raises(ModelError, match=reason):
        import_model(model)


def test_several_targets_are_refused():
    for model in (sk.RandomForestRegressor(2), xgb.XGBRegressor(**XGBOOST_OPTIONS)):
        with pytest.raises(ModelError, match="2 targets"):
            import_model(model.fit(X, X[:, :2]))


def test_a_pickle_is_refused_with_instructions(tmp_path):
    model = sk.RandomForestRegressor(1).fit(X, SIGNAL)
    for name in ("plain.joblib", "model.z", "model.gz", "model.bz2", "model.xz"):
        joblib.dump(model, tmp_path / name)
    for protocol in (0, pickle.HIGHEST_PROTOCOL):
        (tmp_path / f"{protocol}.pkl").write_bytes(pickle.dumps(model, protocol))
    for path in tmp_path.iterdir():
        with pytest.raises(ModelError, match=r"pickle.*give import_model the object"):
            import_model(path)


def test_a_damaged_file_is_refused(tmp_path):
    booster, path = xgb.XGBRegressor(**XGBOOST_OPTIONS).fit(X, SIGNAL).get_booster(), tmp_path / "model"
    text = lgb.LGBMRegressor(**LIGHTGBM_OPTIONS).fit(X, SIGNAL).booster_.model_to_string().partition("end of trees")[0]
    files = [
        content[: len(content) * tenths // 10]
        for content in (booster.save_raw("ubj"), booster.save_raw("json"), text.encode())
        for tenths in range(1, 10)
    ]
    for key, value in (("left_children", 0), ("right_children", 10**6), ("split_indices", 4)):
        document = json.loads(booster.save_raw("json"))
        document["learner"]["gradient_booster"]["model"]["trees"][0][key][0] = value
        files.append(json.dumps(document).encode())
    for data in [*files, b"{}"]:
        path.write_bytes(data)
        with pytest.raises(ModelError, match="damaged"):
            import_model(path)


def test_a_frames_columns_are_found_by_name_and_a_missing_column_is_refused():
    frame = pd.DataFrame(X_WITH_NANS, columns=["a", "leaf size", "c", "d"])
    source = lgb.LGBMRegressor(**LIGHTGBM_OPTIONS).fit(frame, SIGNAL)
    imported = import_model(source)
    assert_allclose(imported.predict(frame.iloc[:, ::-1].assign(more=1).astype("Float64")), source.predict(frame))
    with pytest.raises(ValueError, match="one column named 'c'"):
        imported.predict(frame.drop(columns="c"))
