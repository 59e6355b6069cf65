"""The models and pickles of each release still open, and predict what that release predicted."""

import json
import pickle
import pickletools
import subprocess
import sys
from pathlib import Path

import joblib
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal

import algorithms
from algorithms.errors import ModelError
from algorithms.models import model_file
from harness.commands.predict import predict_file
from tests.released_models import ESTIMATOR_PARAMETERS, MODEL_TYPES, NUMERIC_COLUMNS, TARGET_BY_TASK, compute_outputs

RELEASE_DIRECTORY = Path(__file__).with_name("formats") / "release-1"
PICKLE_NAMES = [*ESTIMATOR_PARAMETERS, "ImportedModel"]


def load_pickle(name):
    return pickle.loads((RELEASE_DIRECTORY / f"{name}.pickle").read_bytes())


@pytest.mark.parametrize("task", TARGET_BY_TASK)
@pytest.mark.parametrize("model_type", [*MODEL_TYPES, "imported"])
def test_a_released_model_file_gives_its_stored_predictions(model_type, task, tmp_path):
    model_path = RELEASE_DIRECTORY / f"{model_type}-{task}.model"
    predict_file(model_path, RELEASE_DIRECTORY / "test.csv", tmp_path / "out.csv", task == "classification", None, 1)
    expected = pd.read_csv(model_path.with_suffix(".csv"))
    assert_frame_equal(pd.read_csv(tmp_path / "out.csv"), expected, rtol=1e-12)


def test_each_public_estimator_has_a_released_pickle():
    assert set(ESTIMATOR_PARAMETERS) == {
        name for name in algorithms.__all__ if name.endswith(("Classifier", "Regressor"))
    }


def assert_released_predictions(model, name):
    outputs = compute_outputs(model, pd.read_csv(RELEASE_DIRECTORY / "test.csv"))
    expected = json.loads((RELEASE_DIRECTORY / f"{name}.json").read_text())
    assert outputs.keys() == expected.keys()
    if "predict_proba" in expected:
        assert outputs.pop("predict") == expected["predict"]
    for method, values in outputs.items():
        assert_allclose(values, expected[method], rtol=1e-12)


@pytest.mark.parametrize("name", PICKLE_NAMES)
def test_a_released_pickle_gives_its_stored_predictions(name):
    model = load_pickle(name)
    assert_released_predictions(model, name)
    if name in ESTIMATOR_PARAMETERS:
        assert model.get_params().items() >= ESTIMATOR_PARAMETERS[name].items()


def test_a_released_imported_model_unpickles_before_the_package_is_imported():
    script = "import pickle, sys; print(type(pickle.load(open(sys.argv[1], 'rb'))).__module__)"
    command = [sys.executable, "-c", script, RELEASE_DIRECTORY / "ImportedModel.pickle"]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[1], text=True)
    assert output == "algorithms.converters.imported_model\n"


@pytest.mark.parametrize("name", PICKLE_NAMES)
def test_a_new_pickle_names_no_project_module_but_that_of_its_class(name):
    model = load_pickle(name)
    data = pickle.dumps(model)
    strings = {argument for _, argument, _ in pickletools.genops(data) if isinstance(argument, str)}
    assert {text for text in strings if text.startswith(("algorithms.", "sim."))} == {type(model).__module__}
    assert_released_predictions(pickle.loads(data), name)


@pytest.mark.parametrize("name", ["RandomForestRegressor", "GradientBoostingClassifier"])
def test_a_pickle_contains_a_model_file(name, tmp_path):
    estimator = load_pickle(name)
    (tmp_path / "model").write_bytes(b"".join(estimator.__getstate__()["model_file"]))
    with (tmp_path / "model").open("rb") as file:
        assert model_file.read_model(file)[0].compute_hash() == estimator.forest_.compute_hash()


def test_a_pickle_in_a_newer_format_asks_for_an_upgrade(monkeypatch):
    estimator = load_pickle("RandomForestRegressor")
    with monkeypatch.context() as patch:
        patch.setattr(model_file, "VERSION", 99)
        data = pickle.dumps(estimator)
    with pytest.raises(ModelError, match="format 99, which is newer"):
        pickle.loads(data)


@pytest.mark.parametrize("name", ["RandomForestClassifier", "GradientBoostingRegressor"])
def test_trees_that_joblib_maps_read_only_become_writable(name, tmp_path):
    joblib.dump(load_pickle(name), tmp_path / "estimator")
    estimator = joblib.load(tmp_path / "estimator", mmap_mode="r")
    assert all(array.flags.writeable for tree in estimator.forest_ for array in tree)
    assert_released_predictions(estimator, name)


@pytest.mark.parametrize("name", ESTIMATOR_PARAMETERS)
def test_a_released_pickle_can_be_fitted_again(name):
    rows = pd.read_csv(RELEASE_DIRECTORY / "train.csv")
    target = rows[TARGET_BY_TASK["classification" if name.endswith("Classifier") else "regression"]]
    estimator = load_pickle(name)
    fit = getattr(estimator, "partial_fit", estimator.set_params(n_estimators=3).fit)
    assert fit(rows[NUMERIC_COLUMNS], target).score(rows[NUMERIC_COLUMNS], target) > 0.4
