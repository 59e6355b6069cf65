"""Fitting and scoring in YDF."""

import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import ydf
from numpy.typing import NDArray

_prepared_calls: dict[str, Any] = {}


def _split_columns(features: NDArray[Any]) -> dict[str, NDArray[Any]]:
    return {f"x{index:05}": np.ascontiguousarray(column) for index, column in enumerate(features.T)}


def _get_task(class_count: int) -> Any:
    return ydf.Task.CLASSIFICATION if class_count else ydf.Task.REGRESSION


def fit_forest(problem: SimpleNamespace) -> tuple[float, NDArray[Any]]:
    """Return the time to fit, and the predictions for the held-out rows."""
    learner = ydf.RandomForestLearner(
        label="y",
        task=_get_task(problem.classes),
        num_trees=problem.trees,
        max_depth=-1,
        min_examples=1,
        num_candidate_attributes=problem.candidates,
        compute_oob_performances=False,
        num_threads=problem.threads,
    )
    table, started_s = _split_columns(problem.features) | {"y": problem.target}, time.perf_counter()
    model = learner.train(table, verbose=0)
    time_s, held_out = time.perf_counter() - started_s, _split_columns(problem.held_out)
    return time_s, model.predict_class(held_out).astype(int) if problem.classes else model.predict(held_out)


def prepare_scoring(ensemble: SimpleNamespace, features: NDArray[Any], directory: str, threads: int) -> None:
    """Prepare the model and the rows for `score_rows`. `directory` keeps the converted model between runs."""
    columns = _split_columns(features)
    if not Path(directory).exists():
        _convert_ensemble(ensemble, columns).save(directory)
    model = ydf.load_model(directory)
    rows = ydf.create_vertical_dataset(columns, data_spec=model.data_spec(), required_columns=list(columns))
    assert model.num_trees() == len(ensemble.trees)
    _prepared_calls["score"] = partial(model.predict, rows, num_threads=threads)


def score_rows() -> NDArray[Any]:
    return _prepared_calls["score"]()


def _convert_ensemble(ensemble: SimpleNamespace, columns: dict[str, NDArray[Any]]) -> Any:
    """Train a model of the same type, and replace its trees. `ensemble.start` is None unless it is boosted."""
    start, is_boosted = ensemble.start, ensemble.start is not None
    options = {"validation_ratio": 0.0} if is_boosted else {"winner_take_all": False}
    learner_class = ydf.GradientBoostedTreesLearner if is_boosted else ydf.RandomForestLearner
    learner = learner_class(label="y", task=_get_task(ensemble.classes), num_trees=1, max_depth=2, **options)
    labels = np.arange(len(columns["x00000"])) % (ensemble.classes or 9)
    model = learner.train(columns | {"y": labels}, verbose=0)
    index_by_name = {feature.name: feature.column_idx for feature in model.input_features()}
    column_indices = [index_by_name[name] for name in columns]
    while model.num_trees():
        model.remove_tree(0)
    if is_boosted:
        model.set_initial_predictions(start if len(start) == 1 else [0.0] * len(start))
    for index, tree in enumerate(ensemble.trees):
        offset = start[index] if is_boosted and index < len(start) > 1 else 0  # YDF's softmax has no starting scores.
        nodes = {}
        for node in reversed(range(len(tree.votes))):
            if (feature := tree.feature[node]) >= 0:
                test = ydf.tree.NumericalHigherThanCondition(False, 0.0, column_indices[feature], tree.thresholds[node])
                children = {"neg_child": nodes.pop(tree.left[node]), "pos_child": nodes.pop(tree.left[node] + 1)}
                nodes[node] = ydf.tree.NonLeaf(condition=test, **children)
            elif ensemble.classes and not is_boosted:
                nodes[node] = ydf.tree.Leaf(ydf.tree.ProbabilityValue(1.0, tree.votes[node].tolist()))
            else:
                nodes[node] = ydf.tree.Leaf(ydf.tree.RegressionValue(1.0, offset + tree.votes[node].sum()))
        model.add_tree(ydf.tree.Tree(nodes[0]))
    return model
