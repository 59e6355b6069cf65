"""Extra trees, boosting and Mondrian forests through `train`, `predict` and experiments."""

import json

import numpy as np
import pandas as pd
import pytest

import algorithms
import harness
from algorithms.models.checkpoint import CheckpointWriter
from harness.commands.predict import predict_file
from harness.commands.train import TrainingRequest, train_model
from harness.errors import InputError
from tests.harness.cli_helpers import require_cgroups, run_underwood

ESTIMATORS = {"extra-trees": "ExtraTrees", "boosting": "GradientBoosting", "mondrian": "MondrianForest"}
CONFIG = {"dataset": {"generate": {"features": 8, "classes": 3}, "rows": 30_000}, "forest": {"trees": 2}}


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    path, random = tmp_path_factory.mktemp("data") / "data.csv", np.random.default_rng(0)
    table = pd.DataFrame(random.integers(0, 400, (1500, 3)) / 8, columns=list("abc"))
    table = table.assign(size=table["a"] + table["b"] / 16, kind=(table["a"] // 20).map({0: "x", 1: "y", 2: "z"}))
    table.to_csv(path, index=False)
    return path, table


def create_request(path, model, target="kind", **parameters):
    ignored_column = "size" if target == "kind" else "kind"
    return TrainingRequest(
        path, target, None, [ignored_column], {"trees": 4, "seed": 1} | parameters, None, 2, model=model
    )


@pytest.mark.parametrize("model", ESTIMATORS)
@pytest.mark.parametrize("target", ["kind", "size"])
def test_the_command_predicts_as_the_estimator_does(dataset, model, target, tmp_path):
    path, table = dataset
    parameters = {"max_features": 2} if model == "extra-trees" else {}
    train_model(create_request(path, model, target, **parameters), tmp_path / "model", None)
    with_std = (model, target) == ("mondrian", "size")
    predict_file(tmp_path / "model", path, tmp_path / "out.csv", target == "kind", None, 2, with_std=with_std)
    predictions, features = pd.read_csv(tmp_path / "out.csv"), table[list("abc")]
    estimator_class = getattr(algorithms, ESTIMATORS[model] + ("Classifier" if target == "kind" else "Regressor"))
    estimator = estimator_class(n_estimators=4, random_state=1, **parameters).fit(features, table[target])
    if target == "kind":
        assert predictions.iloc[:, 1:].to_numpy() == pytest.approx(estimator.predict_proba(features))
    else:
        expected = estimator.predict(features, return_std=True) if with_std else [estimator.predict(features)]
        assert pytest.approx(np.array(expected)) == predictions.to_numpy().T


@pytest.mark.parametrize("model", ESTIMATORS)
def test_each_model_resumes_to_the_same_hash(dataset, model, tmp_path, monkeypatch):
    uninterrupted, register_tree = (
        train_model(create_request(dataset[0], model), tmp_path / "uninterrupted", None),
        CheckpointWriter._register_tree,
    )

    def register_or_interrupt(self, index, entry):
        if index == 2:  # The warm-up's boosting has more trees, but no name.
            assert isinstance(self._file.name, int), "stopped"
        register_tree(self, index, entry)

    with monkeypatch.context() as patch:
        patch.setattr(CheckpointWriter, "_register_tree", register_or_interrupt)
        with pytest.raises(AssertionError, match="stopped"):
            train_model(create_request(dataset[0], model), tmp_path / "model", None)
    resumed = train_model(create_request(dataset[0], model), tmp_path / "model", None)
    assert (resumed["resumed_trees"], resumed["forest_hash"]) == (2, uninterrupted["forest_hash"])


def test_parameters_are_set_by_name_and_an_invalid_one_is_rejected(dataset, tmp_path):
    arguments = (
        "train",
        dataset[0],
        "--target",
        "size",
        "--ignore",
        "kind",
        "--out",
        tmp_path / "model",
        "--trees",
        "500",
    )
    result = run_underwood(
        *arguments, "--model=boosting", "--set=learning-rate=1", "--set=early_stopping_rounds=2", "--json"
    )
    assert 1 < json.loads(result.stdout)["trees"] < 500
    for model, parameters, message in [
        ("mondrian", {"max_depth": 3}, "has no parameter max_depth; it has lifetime"),
        ("boosting", {"subsample": 2}, "subsample must be above 0 and at most 1, not 2"),
        ("boosting", {"scale_pos_weight": 2}, "needs a target with two classes"),
    ]:
        with pytest.raises(InputError, match=message):
            train_model(create_request(dataset[0], model, **parameters), tmp_path / "other", None)


@pytest.mark.parametrize("mode", ["simulated", "measured"])
def test_an_experiment_grows_the_same_model_at_any_memory_size(mode, tmp_path):
    if mode == "measured":
        require_cgroups(tmp_path)
    sweep = {"model": list(ESTIMATORS), "machine.memory": ["2MiB", "64MiB"]}
    runs = harness.run(CONFIG | {"mode": mode, "sweep": sweep, "mondrian": {"lifetime": 1}})
    assert runs["status"].eq("ok").all(), runs["error"].tolist()
    assert runs.groupby("builder")["forest_hash"].nunique().to_dict() == dict.fromkeys(ESTIMATORS, 1)
    assert (runs["accuracy"] > 0.5).all()
    assert (runs["bytes_written"] > 0).all()
    assert (runs["peak_bytes"] <= runs["memory_bytes"]).all()


def test_a_scoring_run_is_fast_once_warm_only_if_the_model_fits():
    sweep = {"machine.memory": ["128KiB", "32MiB"]}
    runs = harness.run(CONFIG | {"forest": {"trees": 20}, "scoring": {"engine": "walker", "rows": 50}, "sweep": sweep})
    small_memory_run, large_memory_run = runs.to_dict("records")
    assert small_memory_run["memory_bytes"] < small_memory_run["model_bytes"] < large_memory_run["memory_bytes"]
    assert (
        small_memory_run["warm_latency_s"]
        > 20 * large_memory_run["warm_latency_s"]
        < large_memory_run["cold_latency_s"]
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"boosting": {"gamma": 1}}, "boosting.gamma: has no effect without `model: boosting`"),
        ({"model": "boosting", "forest": {"max_depth": 3}}, "forest.max_depth: has no effect without"),
        ({"model": "boosting", "boosting": {"gama": 1}}, "did you mean gamma"),
        ({"model": "mondrian", "builder": "combined"}, "`builder` is for `model: forest`"),
    ],
)
def test_a_setting_that_no_run_would_use_is_rejected(settings, message):
    with pytest.raises(InputError, match=message):
        harness.run(CONFIG | {"machine": {"memory": "8MiB"}} | settings)
