"""`underwood export`, and imported models in the commands."""

import json
from dataclasses import replace

import numpy as np
import onnx
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.ensemble import AdaBoostRegressor, GradientBoostingClassifier, IsolationForest

from algorithms import import_model
from algorithms.converters.to_onnx import to_onnx
from algorithms.errors import ModelError
from algorithms.models.combination import Combination
from benchmarks.peer_process import call_peer
from harness.commands.export import export_model
from harness.commands.predict import predict_file
from harness.commands.train import TrainingRequest, train_model
from harness.errors import InputError
from tests.algorithms.forest_generators import compute_reference_outputs, generate_forest, generate_forest_rows
from tests.harness.cli_helpers import run_underwood


def run_onnx_model(model, rows):
    onnx.checker.check_model(model, full_check=True)
    return call_peer("with_onnxruntime.run_model", model.SerializeToString(), rows)


@pytest.mark.parametrize(
    ("kind", "classes", "combination"),
    [
        ("regression", 0, Combination()),
        ("regression", 0, Combination("identity", (1.7e9,))),
        ("regression", 0, Combination("exp", (1.0,))),
        ("regression", 0, Combination("sigmoid")),
        ("regression", 2, Combination("logistic", (-4.6,))),
        ("regression", 2, Combination("isolation", (1.0,), cutoff=0.3)),
        ("classes", 4, Combination()),
        ("boosted", 4, Combination("softmax", (0.5, 0, -1, 2))),
    ],
)
def test_onnxruntime_matches_the_reference_at_and_near_thresholds(kind, classes, combination):
    forest = replace(generate_forest([1, 2, 1, 1, 40, 1, 200, 3], kind), classes=classes, combination=combination)
    rows = generate_forest_rows(forest, 300)
    expected, results = compute_reference_outputs(forest, rows), run_onnx_model(to_onnx(forest, {}), rows)
    assert_allclose(results[-1].reshape(expected.shape), expected, rtol=1e-12, atol=1e-15)
    if classes:
        assert_array_equal(results[0], forest.decode_outputs(expected))


def test_an_exported_file_describes_its_columns_and_predicts_as_the_model_does(tmp_path):
    generator = np.random.default_rng(0)
    table = pd.DataFrame(
        {"time": 1_700_000_000 + generator.permutation(300), "soil": generator.choice(["sand", "clay"], 300)}
    )
    table["kind"] = np.where((table["time"] % 100 < 50) ^ (table["soil"] == "sand"), "fern", "moss")
    table.to_csv(data_path := tmp_path / "plants.csv", index=False)
    train_model(TrainingRequest(data_path, "kind", None, [], {"trees": 5}, None, 1), tmp_path / "model", None)
    result = run_underwood("export", tmp_path / "model", "--onnx", tmp_path / "model.onnx")
    assert result.returncode == 0, result.stderr
    model = onnx.load(tmp_path / "model.onnx")
    metadata = {item.key: json.loads(item.value) for item in model.metadata_props}
    assert ([item["name"] for item in metadata["features"]], metadata["target"]) == (["time", "soil"], "kind")
    codes = table["soil"].map(metadata["features"][1]["labels"].index)
    classes, probabilities = run_onnx_model(model, np.column_stack([table["time"], codes]).astype(float))
    predict_file(tmp_path / "model", data_path, tmp_path / "out.csv", True, None, 1)
    predictions = pd.read_csv(tmp_path / "out.csv")
    assert_array_equal(np.array(metadata["classes"])[classes], predictions["kind"])
    assert_allclose(probabilities, predictions.iloc[:, 1:], atol=1e-12)
    with pytest.raises(InputError, match="also an input"):
        export_model(tmp_path / "model", tmp_path / "model")


def test_models_that_onnx_cannot_represent_are_rejected():
    forest = generate_forest([3])
    with pytest.raises(ModelError, match="Mondrian"):
        to_onnx(replace(forest, appendix=lambda index: memoryview(b"boxes")), {})
    with pytest.raises(ModelError, match="weighted median"):
        to_onnx(replace(forest, combination=Combination("median", weights=(1,))), {})


@pytest.mark.parametrize("estimator_class", [GradientBoostingClassifier, AdaBoostRegressor, IsolationForest])
def test_a_saved_import_works_with_the_predict_command(estimator_class, tmp_path):
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 3)), columns=["a", "prediction", "c"])
    target = (
        np.where(table["a"] > table["c"], "oak", "ash") if estimator_class is GradientBoostingClassifier else table["a"]
    )
    source = estimator_class(n_estimators=5, random_state=0).fit(table, target)
    import_model(source).save(tmp_path / "model")
    table.iloc[:, ::-1].to_csv(tmp_path / "rows.csv", index=False)
    predict_file(tmp_path / "model", tmp_path / "rows.csv", tmp_path / "out.csv", False, None, 1)
    predictions = pd.read_csv(tmp_path / "out.csv", dtype=str).iloc[:, 0]
    assert predictions.tolist() == [str(item) for item in source.predict(table).tolist()]


def test_an_import_without_names_is_saved_only_with_them(tmp_path):
    imported = import_model(IsolationForest(n_estimators=1).fit(np.eye(2)))
    for names in (None, ["a", "a"], ["a"]):
        with pytest.raises(ValueError, match="2 different names"):
            imported.save(tmp_path / "model", names)
    imported.save(tmp_path / "model", ["a", "b"])
    export_model(tmp_path / "model", tmp_path / "model.onnx")
    assert '"name": "b"' in onnx.load(tmp_path / "model.onnx").metadata_props[0].value
