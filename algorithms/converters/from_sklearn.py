"""scikit-learn's ensembles. All but the histogram boosters round their input to float32.

Each conversion keeps scikit-learn's operands and order of addition, since rounding decides the class at a tie.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn import dummy, ensemble
from sklearn.ensemble._iforest import _average_path_length
from sklearn.tree import BaseDecisionTree

from algorithms.converters.external_tree import (
    ConvertedModel,
    ExternalTree,
    adjust_thresholds_for_float32,
    build_categorical_error,
)
from algorithms.errors import ModelError
from algorithms.models.combination import Combination, Link, TieRule
from algorithms.trees.decision_tree import DecisionTree

_TreesAndCombination = tuple[list[DecisionTree], Combination]
_LINKS: dict[str, tuple[Link, float]] = {
    "IdentityLink": ("identity", 1),
    "LogLink": ("exp", 1),
    "LogitLink": ("logistic", 1),
    "HalfLogitLink": ("logistic", 0.5),
    "MultinomialLogit": ("softmax", 1),
}
"""The equivalent link and divisor for each link class of scikit-learn's boosters."""
_ISOLATION_CUTOFF_TOLERANCE = 1e-14
"""A fitted cutoff can be a training row's score, which is an inlier's however the power function rounds it."""
_HISTOGRAM_BOOSTERS = ensemble.HistGradientBoostingClassifier, ensemble.HistGradientBoostingRegressor


def convert_model(model: Any) -> ConvertedModel:
    """Convert a fitted scikit-learn tree or tree ensemble."""
    name, convert_trees = (
        type(model).__name__,
        next((converter for model_types, converter in _CONVERTERS if isinstance(model, model_types)), None),
    )
    if convert_trees is None:
        advice = "; import its last step, and transform the rows with the others" if name == "Pipeline" else ""
        raise ModelError(f"a {name} is not a tree ensemble that can be imported{advice}")
    if not hasattr(model, "n_features_in_"):
        raise ModelError(f"this {name} has not been fitted")
    if getattr(model, "n_outputs_", 1) > 1:
        raise ModelError(f"this {name} has {model.n_outputs_} targets, and only one is supported")
    trees, combination = convert_trees(model)
    classes = np.array([-1, 1]) if combination.link == "isolation" else getattr(model, "classes_", None)
    names = model.feature_names_in_.tolist() if hasattr(model, "feature_names_in_") else None
    rounds_to_float32 = not isinstance(model, _HISTOGRAM_BOOSTERS)
    return ConvertedModel(trees, model.n_features_in_, combination, classes, names, rounds_to_float32=rounds_to_float32)


def _convert_tree(
    estimator: Any, values: NDArray[Any], model: Any, output: int = 0, feature_indices: Any = None
) -> DecisionTree:
    """Convert one tree. `feature_indices` are the features that it was trained on, if not all."""
    if getattr(estimator, "is_categorical_", None) is not None and np.any(estimator.is_categorical_):
        raise build_categorical_error("scikit-learn")
    tree = estimator.tree_
    return ExternalTree(
        tree.children_left,
        tree.children_right,
        tree.feature if feature_indices is None else feature_indices[tree.feature.clip(0)],
        adjust_thresholds_for_float32(tree.threshold),
        tree.missing_go_to_left,
        values,
        tree.n_node_samples,
    ).to_decision_tree(model.n_features_in_, output)


def _convert_forest(model: Any) -> _TreesAndCombination:
    trees = []
    for estimator in getattr(model, "estimators_", [model]):
        values = estimator.tree_.value[:, 0]
        trees.append(_convert_tree(estimator, values if hasattr(model, "classes_") else values[:, 0], model))
    return trees, Combination()


def _convert_isolation_forest(model: Any) -> _TreesAndCombination:
    divisor, trees = len(model.estimators_) * float(_average_path_length([model.max_samples_])[0]), []
    for estimator, columns in zip(model.estimators_, model.estimators_features_, strict=True):
        depths = estimator.tree_.compute_node_depths() + _average_path_length(estimator.tree_.n_node_samples) - 1.0
        values = depths if divisor else np.ones_like(depths)
        trees.append(
            _convert_tree(
                estimator, values, model, feature_indices=columns if len(columns) < model.n_features_in_ else None
            )
        )
    cutoff = -float(model.offset_) * (1 if model.contamination == "auto" else 1 + _ISOLATION_CUTOFF_TOLERANCE)
    return trees, Combination("isolation", cutoff=cutoff, divisor=divisor or float(len(trees)))


def _convert_ada_boost(model: Any) -> _TreesAndCombination:
    estimators, weights = model.estimators_, model.estimator_weights_[: len(model.estimators_)]
    if not isinstance(estimators[0], BaseDecisionTree):
        raise ModelError(f"this AdaBoost model is made of {type(estimators[0]).__name__}s, and not of decision trees")
    if not hasattr(model, "classes_"):
        trees = [
            _convert_tree(estimator, estimator.tree_.value[:, 0, 0], model, index)
            for index, estimator in enumerate(estimators)
        ]
        return trees, Combination("median", weights=tuple(weights.tolist()))
    # A tree gives its class w and each other class -w / (K - 1). Of two classes, the second one's sum is enough.
    class_count, trees = len(model.classes_), []
    other_class_count, total_weight = max(1, class_count - 1), float(model.estimator_weights_.sum())
    for estimator, weight in zip(estimators, weights, strict=True):
        is_predicted = estimator.tree_.value[:, 0].argmax(axis=1)[:, None] == np.arange(class_count)
        votes = np.where(is_predicted, weight, -1 / other_class_count * weight)
        trees.append(_convert_tree(estimator, votes[:, 1] if class_count == 2 else votes, model))
    if class_count == 2:
        return trees, Combination("logistic", divisor=total_weight / 2, tie_rule="score")
    return trees, Combination("softmax", divisor=total_weight * other_class_count, tie_rule="score")


def _build_boosting_combination(model: Any, tie_rule: TieRule) -> Combination:
    """Return the combination without the base score, which goes into the first round's leaves to be added first."""
    if (name := type(model._loss.link).__name__) not in _LINKS:
        raise ModelError(f"this model's loss has the link {name}, which is not supported")
    link, divisor = _LINKS[name]
    return Combination(link, divisor=divisor, tie_rule=tie_rule if hasattr(model, "classes_") else "first")


def _convert_gradient_boosting(model: Any) -> _TreesAndCombination:
    is_constant = isinstance(model.init_, str | dummy.DummyRegressor | dummy.DummyClassifier)
    if not is_constant or getattr(model.init_, "strategy", "") == "stratified":
        raise ModelError(f"this booster starts from a {type(model.init_).__name__}, and not from a constant")
    base_score, trees = model._raw_predict_init(np.zeros((1, model.n_features_in_), np.float32))[0], []
    for round_index, estimators in enumerate(model.estimators_):
        for output, estimator in enumerate(estimators):
            values = model.learning_rate * estimator.tree_.value[:, 0, 0]
            trees.append(
                _convert_tree(estimator, values if round_index else base_score[output] + values, model, output)
            )
    return trees, _build_boosting_combination(model, "nonnegative_score")


def _convert_histogram_boosting(model: Any) -> _TreesAndCombination:
    if model.is_categorical_ is not None:
        raise build_categorical_error("scikit-learn")
    base_score, trees = model._baseline_prediction.ravel(), []
    for round_index, estimators in enumerate(model._predictors):
        for output, nodes in enumerate(estimator.nodes for estimator in estimators):
            left = np.where(nodes["is_leaf"], -1, nodes["left"].astype(np.int64))
            split_arrays = (nodes[field] for field in ("right", "feature_idx", "num_threshold", "missing_go_to_left"))
            values = nodes["value"] if round_index else base_score[output] + nodes["value"]
            tree = ExternalTree._make([left, *split_arrays, values, nodes["count"]])
            trees.append(tree.to_decision_tree(model.n_features_in_, output))
    return trees, _build_boosting_combination(model, "score")


_CONVERTERS = [
    ((ensemble.RandomForestClassifier, ensemble.RandomForestRegressor), _convert_forest),
    ((ensemble.ExtraTreesClassifier, ensemble.ExtraTreesRegressor, BaseDecisionTree), _convert_forest),
    ((ensemble.IsolationForest,), _convert_isolation_forest),
    ((ensemble.AdaBoostClassifier, ensemble.AdaBoostRegressor), _convert_ada_boost),
    ((ensemble.GradientBoostingClassifier, ensemble.GradientBoostingRegressor), _convert_gradient_boosting),
    (_HISTOGRAM_BOOSTERS, _convert_histogram_boosting),
]
