"""Models and pickled estimators as a release stored them, with that release's predictions.

`python -m tests.released_models DIRECTORY` writes them with the Underwood that Python imports. Run it once for each
format version, with the release's own code.
"""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.ensemble import GradientBoostingClassifier, RandomForestRegressor

import algorithms

MODEL_TYPES = ("forest", "extra-trees", "boosting", "mondrian")
TARGET_BY_TASK = {"classification": "species", "regression": "mass"}
NUMERIC_COLUMNS = ["length", "count"]
ESTIMATOR_PARAMETERS = {
    "RandomForestClassifier": {"oob_score": True, "class_weight": "balanced"},
    "RandomForestRegressor": {"memory": "64MiB"},
    "ExtraTreesClassifier": {},
    "ExtraTreesRegressor": {"max_leaf_nodes": 6},
    "GradientBoostingClassifier": {},
    "GradientBoostingRegressor": {},
    "MondrianForestClassifier": {},
    "MondrianForestRegressor": {},
}


def generate_rows(row_count, seed):
    """Return a frame with a float, an integer, a text and a date column, and both targets."""
    random = np.random.default_rng(seed)
    rows = pd.DataFrame(
        {
            "length": random.normal(size=row_count).round(2),
            "count": random.integers(0, 9, row_count),
            "soil": random.choice(["clay", "loam", "sand"], row_count),
            "day": np.datetime64("2024-01-01") + random.integers(0, 300, row_count).astype("timedelta64[D]"),
        }
    )
    rows["mass"] = (3000 + 5 * rows["length"] + rows["count"] + 4 * (rows["soil"] == "clay")).round(2)
    rows["species"] = pd.qcut(rows["mass"], 3, labels=["ash", "elm", "oak"]).astype(str)
    rows.loc[::11, "length"] = np.nan
    return rows


def run_underwood(*arguments):
    command = [sys.executable, "-P", "-c", "from harness.cli import main; main()", *map(str, arguments)]
    subprocess.run(command, check=True)


def write_predictions(model_path, is_classifier):
    options = ["--out", model_path.with_suffix(".csv"), *["--proba"] * is_classifier]
    run_underwood("predict", model_path, model_path.with_name("test.csv"), *options)


def write_trained_models(directory):
    for model_type in MODEL_TYPES:
        for task, target in TARGET_BY_TASK.items():
            path = directory / f"{model_type}-{task}.model"
            (other_target,) = set(TARGET_BY_TASK.values()) - {target}
            options = ["--target", target, "--ignore", other_target, "--model", model_type, "--trees", 2]
            run_underwood("train", directory / "train.csv", *options, "--out", path)
            write_predictions(path, task == "classification")


def import_scikit_learn_model(task, rows):
    source_class = {"classification": GradientBoostingClassifier, "regression": RandomForestRegressor}[task]
    source = source_class(n_estimators=2, max_depth=3, random_state=0)
    return algorithms.import_model(source.fit(rows[NUMERIC_COLUMNS].fillna(0), rows[TARGET_BY_TASK[task]]))


def write_imported_models(directory, rows):
    for task in TARGET_BY_TASK:
        path = directory / f"imported-{task}.model"
        import_scikit_learn_model(task, rows).save(path)
        write_predictions(path, task == "classification")


def compute_outputs(estimator, rows):
    """Return the result of each prediction method that the estimator has."""
    methods = [name for name in ("predict", "predict_proba") if hasattr(estimator, name)]
    return {name: getattr(estimator, name)(rows[NUMERIC_COLUMNS]).tolist() for name in methods}


def write_pickle(directory, name, model, test_rows):
    (directory / f"{name}.pickle").write_bytes(pickle.dumps(model))
    (directory / f"{name}.json").write_text(json.dumps(compute_outputs(model, test_rows)) + "\n")


def write_pickles(directory, train_rows, test_rows):
    for name, parameters in ESTIMATOR_PARAMETERS.items():
        target = TARGET_BY_TASK["classification" if name.endswith("Classifier") else "regression"]
        estimator = getattr(algorithms, name)(n_estimators=3, random_state=0, **parameters)
        estimator.fit(train_rows[NUMERIC_COLUMNS], train_rows[target])
        write_pickle(directory, name, estimator, test_rows)
    write_pickle(directory, "ImportedModel", import_scikit_learn_model("classification", train_rows), test_rows)


def write_released_models(directory):
    directory.mkdir()
    train_rows, test_rows = generate_rows(45, seed=0), generate_rows(12, seed=1)
    train_rows.to_csv(directory / "train.csv", index=False)
    test_rows.to_csv(directory / "test.csv", index=False)
    write_trained_models(directory)
    write_imported_models(directory, train_rows)
    write_pickles(directory, train_rows, test_rows)


if __name__ == "__main__":
    write_released_models(Path(sys.argv[1]))
