"""Imported models against their source libraries: input containers, objectives, and classes at ties."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from lightgbm import LGBMClassifier, LGBMRegressor
from numpy.testing import assert_allclose, assert_array_equal
from onnx.reference import ReferenceEvaluator
from scipy import sparse
from sklearn import ensemble
from sklearn.base import clone
from sklearn.tree import DecisionTreeClassifier
from xgboost import XGBClassifier, XGBRegressor

from algorithms import import_model
from algorithms.converters import inputs
from algorithms.converters.imported_model import ImportedModel
from algorithms.converters.to_onnx import to_onnx
from algorithms.errors import ModelError
from algorithms.models.model_file import read_model
from harness.commands.predict import predict_file

pytestmark = pytest.mark.filterwarnings("ignore:X does not have valid feature names")

XGBOOST_OPTIONS = {"n_estimators": 8, "n_jobs": 1}
LIGHTGBM_OPTIONS = {"n_estimators": 8, "n_jobs": 1, "verbose": -1, "min_child_samples": 1, "min_data_in_bin": 1}
REGRESSORS = [
    ensemble.RandomForestRegressor(4, random_state=0),
    XGBRegressor(**XGBOOST_OPTIONS),
    LGBMRegressor(**LIGHTGBM_OPTIONS),
]
HISTOGRAM_REGRESSOR = ensemble.HistGradientBoostingRegressor(max_iter=8, min_samples_leaf=1)
CLASSIFIERS = [
    ensemble.RandomForestClassifier(6, min_samples_leaf=3, random_state=0),
    ensemble.AdaBoostClassifier(DecisionTreeClassifier(max_depth=2), n_estimators=12, random_state=0),
    ensemble.GradientBoostingClassifier(n_estimators=25, learning_rate=0.9, random_state=0),
    ensemble.HistGradientBoostingClassifier(max_iter=25, learning_rate=0.9, min_samples_leaf=1),
    XGBClassifier(n_estimators=40, learning_rate=0.9, min_child_weight=0, reg_lambda=0, n_jobs=1),
    LGBMClassifier(**LIGHTGBM_OPTIONS | {"n_estimators": 40, "learning_rate": 0.9}),
]


def get_type_name(value):
    return type(value).__name__


def make_frame():
    """Return a polars frame with nulls and with integers that float32 merges, and a target that depends on them."""
    rng = np.random.default_rng(0)
    offsets, sizes, flags = rng.integers(40, size=300), rng.normal(size=300), rng.random(300) < 0.5
    is_null = rng.random(300) < 0.2
    frame = pl.DataFrame(
        {
            "time": 2**26 + offsets,
            "leaf size": sizes,
            "flag": flags,
            "count": [None if null else int(offset % 5) for offset, null in zip(offsets, is_null, strict=True)],
        }
    )
    return frame, offsets % 7 + sizes + 2 * flags + 3 * is_null


def make_tied_table(seed, class_count):
    """Return rows of a few distinct values, for most of which two classes are equally frequent."""
    rng = np.random.default_rng(seed)
    rows, labels = [[4, 0]], [0]  # AdaBoost cannot be fitted if every value is tied.
    for cell in range(8):
        counts = rng.integers(1, 4, class_count)
        if cell % 4:
            counts[rng.choice(class_count, 2, replace=False)] = counts.max()
        rows += [[cell % 4, cell // 4]] * counts.sum()
        labels += np.repeat(np.arange(class_count), counts).tolist()
    return np.array(rows, float), np.array(labels)


def make_sparse_table():
    rng = np.random.default_rng(0)
    matrix = sparse.random_array((300, 6), density=0.5, format="csr", rng=rng, data_sampler=rng.normal)
    target = 3 * (matrix[:, 0].toarray() == 0) + matrix[:, 1].toarray()
    matrix.data[::9] = 0  # XGBoost distinguishes a stored zero from an absent entry.
    return sparse.csr_matrix(matrix), target


def predict_from_saved_file(imported, rows, directory):
    names = [f"x{index}" for index in range(rows.shape[1])]
    imported.save(directory / "model", names)
    pd.DataFrame(rows, columns=names).to_csv(directory / "rows.csv", index=False)
    predict_file(directory / "model", directory / "rows.csv", directory / "out.csv", False, None, 1)
    return pd.read_csv(directory / "out.csv").iloc[:, 0].to_numpy()


@pytest.mark.parametrize("model", [*REGRESSORS, HISTOGRAM_REGRESSOR], ids=get_type_name)
def test_frames_are_matched_by_name_and_rounded_as_in_the_source(model):
    frame, target = make_frame()
    source = clone(model).fit(frame, target)
    imported, expected = import_model(source), source.predict(frame)
    shuffled = frame.select(reversed(frame.columns)).with_columns(note=pl.lit("text", pl.Categorical))
    table = shuffled.to_arrow()
    for rows in (frame, shuffled, shuffled.lazy(), table, table.to_batches()[0], shuffled.to_pandas()):
        assert_allclose(imported.predict(rows), expected, rtol=1e-12)


@pytest.mark.parametrize("model", [*REGRESSORS, HISTOGRAM_REGRESSOR], ids=get_type_name)
@pytest.mark.parametrize("base", [2**26, 2**60])
def test_integers_are_rounded_as_in_the_source(model, base):
    float32_ulp = base >> 23
    values = np.repeat([base + step * float32_ulp // 2 + offset for step in range(8) for offset in (-1, 0, 1)], 4)
    frame = pl.DataFrame({"time": values})
    source = clone(model).fit(frame, np.arange(len(values)))
    imported = import_model(source)
    for rows in (frame, frame.to_arrow(), frame.to_pandas(), values[:, None]):
        assert_allclose(imported.predict(rows), source.predict(rows), rtol=1e-12, err_msg=get_type_name(rows))


def test_a_frame_with_a_missing_or_non_numeric_column_is_refused():
    frame, target = make_frame()
    imported = import_model(LGBMRegressor(**LIGHTGBM_OPTIONS).fit(frame, target))
    for convert in (pl.DataFrame, pl.DataFrame.to_arrow):
        with pytest.raises(ValueError, match="one column named 'flag', and have 0"):
            imported.predict(convert(frame.drop("flag")))
        for dtype in (pl.String, pl.Categorical):
            with pytest.raises(ValueError, match="column 'time' contains values of type"):
                imported.predict(convert(frame.with_columns(pl.col("time").cast(pl.String).cast(dtype))))
    with pytest.raises(ValueError, match="one column named 'leaf_size', and have 2"):
        imported.predict(frame.to_pandas().iloc[:, [0, 1, 1, 2, 3]])


def test_null_booleans_and_columns_of_nulls_are_missing_values():
    frame, target = make_frame()
    imported = import_model(XGBRegressor(**XGBOOST_OPTIONS).fit(frame, target))
    table = pa.table({"time": [2**26] * 2, "leaf size": [0.5] * 2, "flag": [True, None], "count": [None] * 2})
    expected = imported.predict(np.array([[2**26, 0.5, 1, np.nan], [2**26, 0.5, np.nan, np.nan]]))
    for rows in (table, pl.from_arrow(table)):
        assert_array_equal(imported.predict(rows), expected)


@pytest.mark.parametrize("model", REGRESSORS, ids=get_type_name)
def test_a_sparse_matrix_is_read_as_in_the_source(model, monkeypatch):
    monkeypatch.setattr(inputs, "_BLOCK_BYTES", 8 * 6 * 70)
    matrix, target = make_sparse_table()
    source = clone(model).fit(matrix, target)
    imported = import_model(source)
    for rows in (matrix, matrix.tocsc(), sparse.coo_array(matrix), matrix.astype(np.float32)):
        assert_allclose(imported.predict(rows), source.predict(sparse.csr_matrix(rows)), rtol=1e-12)
    assert imported.predict(matrix[:0]).shape == (0,)
    with pytest.raises(ValueError, match=r"6 features, not a sparse matrix of \(300, 5\)"):
        imported.predict(matrix[:, :5])


def test_a_sparse_matrix_is_refused_if_the_meaning_of_absent_entries_is_not_recorded():
    matrix, target = make_sparse_table()
    forest = import_model(XGBRegressor(**XGBOOST_OPTIONS).fit(matrix, target)).forest
    with pytest.raises(ValueError, match="call import_model again"):
        ImportedModel(forest, None, None, False).predict(matrix)


@pytest.mark.parametrize(("model", "expected"), list(zip(REGRESSORS, ["zero", "missing", "zero"], strict=True)))
def test_a_saved_model_records_the_meaning_of_absent_entries(model, expected, tmp_path):
    import_model(clone(model).fit(*make_sparse_table())).save(tmp_path / "model", list("abcdef"))
    with (tmp_path / "model").open("rb") as file:
        assert read_model(file)[1]["imported"]["absent_entries"] == expected


@pytest.mark.parametrize(
    "model",
    [
        XGBRegressor(**XGBOOST_OPTIONS, objective="binary:logistic"),
        LGBMRegressor(**LIGHTGBM_OPTIONS, objective="binary", sigmoid=0.7),
    ],
    ids=get_type_name,
)
def test_a_regressor_with_a_binary_objective_predicts_its_value(model, tmp_path):
    rows, labels = make_tied_table(0, 2)
    source = clone(model).fit(rows, labels)
    origins = [source]
    if isinstance(source, XGBRegressor):
        origins += [tmp_path / "model.json", tmp_path / "model.ubj"]
        for path in origins[1:]:
            source.save_model(path)
    for imported in map(import_model, origins):
        assert imported.classes_ is None
        assert_allclose(imported.predict(rows), source.predict(rows), atol=1e-6)
        assert_allclose(predict_from_saved_file(imported, rows, tmp_path), source.predict(rows), atol=1e-6)


@pytest.mark.parametrize(
    "model",
    [
        XGBRegressor(**XGBOOST_OPTIONS, objective="multi:softprob", num_class=3),
        LGBMRegressor(**LIGHTGBM_OPTIONS, objective="multiclass", num_class=3),
    ],
    ids=get_type_name,
)
def test_a_regressor_with_a_value_for_each_class_is_refused(model):
    with pytest.raises(ModelError, match="several values for a row"):
        import_model(clone(model).fit(*make_tied_table(0, 3)))


def test_the_self_check_compares_predict_and_predict_proba(monkeypatch):
    class ThresholdClassifier(ensemble.RandomForestClassifier):
        def predict(self, X):
            return (self.predict_proba(X)[:, 1] > 0.1).astype(int)

    rows, labels = make_tied_table(0, 2)
    with pytest.raises(ModelError, match="predict gives another class"):
        import_model(ThresholdClassifier(4, random_state=0).fit(rows, labels))
    for method, model in (("predict", REGRESSORS[0]), ("predict_proba", CLASSIFIERS[0])):
        original = getattr(ImportedModel, method)
        monkeypatch.setattr(ImportedModel, method, lambda self, X, original=original: original(self, X) + 1)
        with pytest.raises(ModelError, match=f"'s {method} differs by up to 1 "):
            import_model(clone(model).fit(rows, labels))


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (ensemble.GradientBoostingClassifier(n_estimators=2), 1),
        (ensemble.GradientBoostingClassifier(n_estimators=2, loss="exponential"), 1),
        (ensemble.HistGradientBoostingClassifier(max_iter=2), 0),
        (ensemble.ExtraTreesClassifier(2), 0),
        (XGBClassifier(**XGBOOST_OPTIONS), 0),
        (LGBMClassifier(**LIGHTGBM_OPTIONS), 0),
    ],
    ids=get_type_name,
)
def test_a_score_of_zero_gives_the_sources_class_also_when_saved_and_exported(model, expected, tmp_path):
    rows = np.array([[0.0], [0.0], [1.0], [1.0]])
    source = clone(model).fit(rows, [0, 1, 0, 1])
    imported = import_model(source)
    assert source.predict(rows).tolist() == imported.predict(rows).tolist() == [expected] * 4
    assert_allclose(imported.predict_proba(rows), 0.5, rtol=1e-15)
    assert predict_from_saved_file(imported, rows, tmp_path).tolist() == [expected] * 4
    with (tmp_path / "model").open("rb") as file:
        exported = to_onnx(read_model(file)[0], {})
    classes, probabilities = ReferenceEvaluator(exported).run(None, {"features": rows})
    assert classes.tolist() == [expected] * 4
    assert_allclose(probabilities, 0.5)


@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize("model", CLASSIFIERS, ids=get_type_name)
def test_scores_that_converge_to_a_tie_give_the_sources_class(model, class_count):
    for seed in range(6):
        rows, labels = make_tied_table(seed, class_count)
        source = clone(model).fit(rows, labels)
        imported = import_model(source)
        assert_array_equal(imported.predict(rows), source.predict(rows), err_msg=f"seed {seed}")
        assert_allclose(imported.predict_proba(rows), source.predict_proba(rows), atol=1e-6)


@pytest.mark.parametrize("base_score", [5e-8, 8.9e-8, 9e-8, 2e-7])
@pytest.mark.parametrize("objective", ["multi:softprob", "multi:softmax"])
def test_xgboost_scores_that_float32_probabilities_merge_give_the_sources_class(objective, base_score):
    rows = np.zeros((3, 1))
    options = {"objective": objective, "base_score": [0, base_score / 4, base_score / 2], "learning_rate": 0}
    source = XGBClassifier(**XGBOOST_OPTIONS, **options).fit(rows, [0, 1, 2])
    assert_array_equal(import_model(source).predict(rows), source.predict(rows))


@pytest.mark.parametrize("contamination", ["auto", 0.1, 0.3])
def test_an_isolation_score_at_the_cutoff_gives_the_sources_class(contamination):
    for seed in range(6):
        rows = make_tied_table(seed, 2)[0] * (contamination != "auto")  # Constant rows score 0.5, up to rounding.
        source = ensemble.IsolationForest(n_estimators=7 + seed, contamination=contamination, random_state=seed)
        assert_array_equal(import_model(source.fit(rows)).predict(rows), source.predict(rows), err_msg=f"seed {seed}")


@pytest.mark.parametrize("class_count", [2, 3])
def test_an_export_applies_the_divisor(class_count):
    rows, labels = make_tied_table(0, class_count)
    source = ensemble.AdaBoostClassifier(n_estimators=5, random_state=0).fit(rows, labels)
    classes, probabilities = ReferenceEvaluator(to_onnx(import_model(source).forest, {})).run(None, {"features": rows})
    assert_array_equal(classes, source.predict(rows))
    assert_allclose(probabilities, source.predict_proba(rows), rtol=1e-12)
