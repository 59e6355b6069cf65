"""`underwood train --class-weight` and `--positive-class`, and the default of `--max-features`."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.utils import compute_sample_weight
from typer.testing import CliRunner
from xgboost import XGBClassifier

import algorithms
import harness
from algorithms.boosting import BoostingSpec
from algorithms.boosting.positive_class import find_positive_index
from harness.cli.application import app
from harness.commands.predict import predict_file
from harness.commands.train import TrainingRequest, train_model
from harness.errors import InputError
from tests.harness.cli_helpers import run_underwood

FEATURE_NAMES = list("abcd")


@pytest.fixture(scope="module")
def payments(tmp_path_factory):
    path, random = tmp_path_factory.mktemp("data") / "payments.csv", np.random.default_rng(0)
    table = pd.DataFrame(random.integers(0, 40, (2000, 4)) / 8, columns=FEATURE_NAMES)
    risk = table["a"] + table["b"] + random.normal(size=len(table))
    table = table.assign(risk=risk.round(2), label=np.where(risk > 8.5, "fraud", "legit"))
    table.to_csv(path, index=False)
    return path, table


def create_request(path, model, parameters=frozendict(), target="label", **options):
    ignored = ["risk" if target == "label" else "label"]
    return TrainingRequest(
        path, target, None, ignored, {"trees": 5, "seed": 1, **parameters}, None, 2, model=model, **options
    )


def predict_probabilities(model_path, data_path):
    output_path = model_path.with_suffix(".csv")
    predict_file(model_path, data_path, output_path, True, None, 1)
    return pd.read_csv(output_path).iloc[:, 1:].to_numpy()


@pytest.mark.parametrize("class_weight", ["balanced", {"fraud": 20.5}], ids=str)
@pytest.mark.parametrize(
    ("model", "name"), [("forest", "RandomForest"), ("extra-trees", "ExtraTrees"), ("boosting", "GradientBoosting")]
)
def test_class_weights_give_the_estimators_model(payments, model, name, class_weight, tmp_path):
    path, table = payments
    summary = train_model(
        create_request(path, model, {"max_depth": 4}, class_weight=class_weight), tmp_path / "model", None
    )
    features, labels = table[FEATURE_NAMES], table["label"]
    estimator = getattr(algorithms, f"{name}Classifier")(5, max_depth=4, random_state=1)
    estimator.fit(features, labels, compute_sample_weight(class_weight, labels))
    assert_allclose(predict_probabilities(tmp_path / "model", path), estimator.predict_proba(features), atol=1e-6)
    if model == "forest":
        with pytest.warns(UserWarning, match="no out-of-bag score"):
            estimator.set_params(oob_score=True, class_weight=class_weight).fit(features, labels)
        assert summary["oob_score"] == pytest.approx(estimator.oob_score_)


def test_a_class_with_the_weight_0_is_never_predicted(payments, tmp_path):
    train_model(create_request(payments[0], "forest", class_weight={"legit": 0}), tmp_path / "model", None)
    assert (predict_probabilities(tmp_path / "model", payments[0]) == [1, 0]).all()


@pytest.mark.parametrize(("positive_class", "column"), [("fraud", 0), ("legit", 1)])
def test_the_positive_class_is_xgboosts_class_1(payments, positive_class, column, tmp_path):
    path, table = payments
    features, labels = table[FEATURE_NAMES], table["label"]
    parameters = {"scale_pos_weight": 20, "base_score": 0.3, "max_depth": 2}
    expected = XGBClassifier(n_estimators=5, n_jobs=1, **parameters).fit(features, labels == positive_class)
    train_model(create_request(path, "boosting", parameters, positive_class=positive_class), tmp_path / "model", None)
    estimator = algorithms.GradientBoostingClassifier(5, positive_class=positive_class, **parameters)
    estimator.fit(features, labels)
    for actual in (predict_probabilities(tmp_path / "model", path), estimator.predict_proba(features)):
        assert_allclose(actual[:, column], expected.predict_proba(features)[:, 1], atol=1e-4)


@pytest.mark.parametrize("parameters", [{"scale_pos_weight": 20}, {"base_score": 0.1}], ids=str)
def test_the_positive_class_is_not_guessed_from_text(payments, parameters, tmp_path):
    path, table = payments
    with pytest.raises(InputError, match="could be 'fraud' or 'legit'; name it with --positive-class"):
        train_model(create_request(path, "boosting", parameters), tmp_path / "model", None)
    with pytest.raises(ValueError, match="could be 'fraud' or 'legit'; name it with positive_class"):
        algorithms.GradientBoostingClassifier(**parameters).fit(table[FEATURE_NAMES], table["label"])


def test_an_experiment_needs_the_positive_class_of_text_labels(payments):
    dataset = {"path": str(payments[0]), "target": "label", "ignore": ["risk"]}
    config = {"dataset": dataset, "model": "boosting", "forest": {"trees": 3}, "machine": {"memory": "8MiB"}}
    config |= {"boosting": {"scale_pos_weight": 1000}}
    with pytest.raises(InputError, match=r"name it with boosting\.positive_class"):
        harness.run(config)
    runs = harness.run(config | {"sweep": {"boosting.positive_class": ["fraud", "legit"]}})
    assert runs["accuracy"][0] < runs["accuracy"][1] - 0.05  # Only weighting the rare class causes false alarms.


@pytest.mark.parametrize(
    ("labels", "expected"),
    [([0, 1], 1), ([False, True], 1), (["+1", "-1"], 0), (["10", "9"], 0), (["TRUE", "false"], 0)],
)
def test_the_default_positive_class_is_the_greater_number_or_true(labels, expected):
    assert find_positive_index(BoostingSpec(scale_pos_weight=2), labels, None, "positive_class") == expected


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("mondrian", {"class_weight": "balanced"}, "--model mondrian takes no --class-weight"),
        ("forest", {"class_weight": "balanced", "target": "risk"}, "risk is a regression target"),
        ("forest", {"class_weight": {"Fraud": 2}}, "names the class 'Fraud', but the classes are 'fraud', 'legit'"),
        ("boosting", {"class_weight": {"fraud": 0, "legit": 0}}, "gives every class the weight 0"),
        ("forest", {"positive_class": "fraud"}, "--model forest takes no --positive-class"),
        ("boosting", {"positive_class": "spam"}, "is 'spam', but the classes are 'fraud' and 'legit'"),
        ("boosting", {"positive_class": "1", "target": "risk"}, "needs a target with two classes"),
    ],
)
def test_options_that_cannot_apply_are_refused(payments, model, options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        train_model(create_request(payments[0], model, **options), tmp_path / "model", None)


@pytest.mark.parametrize("values", [["fraud"], ["fraud=-1"], ["fraud=nan"], ["balanced", "a=2"], ["a=1", "a=2"]])
def test_a_malformed_class_weight_is_a_usage_error(payments, values, tmp_path):
    arguments = ["train", str(payments[0]), "--target=label", f"--out={tmp_path / 'model'}"]
    result = CliRunner().invoke(app, [*arguments, *(f"--class-weight={value}" for value in values)])
    assert result.exit_code == 2
    assert "--class-weight" in result.output


def test_the_command_applies_class_weights_in_the_minimum_memory(payments, tmp_path):
    path, class_weight = payments[0], {"fraud": 30.0, "legit": 0.5}
    options = "--class-weight=fraud=30", "--class-weight=legit=0.5", "--memory=256MiB", "--trees=5", "--seed=1"
    result = run_underwood(
        "train", path, "--target=label", "--ignore=risk", "--out", tmp_path / "a", "--json", *options
    )
    expected = train_model(create_request(path, "forest", class_weight=class_weight), tmp_path / "b", None)
    assert json.loads(result.stdout)["forest_hash"] == expected["forest_hash"]


@pytest.mark.parametrize(("model", "name"), [("forest", "RandomForest"), ("extra-trees", "ExtraTrees")])
def test_a_regression_tries_all_features_by_default_as_the_estimator_does(payments, model, name, tmp_path):
    path, table = payments
    summary = train_model(create_request(path, model, target="risk"), tmp_path / "model", None)
    estimator = getattr(algorithms, f"{name}Regressor")(5, random_state=1).fit(table[FEATURE_NAMES], table["risk"])
    assert summary["forest_hash"] == estimator.forest_.compute_hash()
