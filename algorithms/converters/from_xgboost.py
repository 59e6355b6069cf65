"""XGBoost's saved models. It rounds its input to float32, goes left below a threshold, and adds in float32."""

import json
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from algorithms.converters.external_tree import (
    ConvertedModel,
    ExternalTree,
    adjust_thresholds_for_float32,
    build_categorical_error,
)
from algorithms.converters.ubjson import read_ubjson
from algorithms.errors import ModelError
from algorithms.models.combination import Combination, Link, TieRule
from algorithms.trees.decision_tree import DecisionTree, allocate_tree

_OBJECTIVES: dict[Link, str] = {
    "identity": "reg:squarederror reg:linear reg:squaredlogerror reg:pseudohubererror reg:absoluteerror "
    "reg:quantileerror rank:pairwise rank:ndcg rank:map",
    "logistic": "binary:logistic",
    "sigmoid": "reg:logistic",
    "softmax": "multi:softprob multi:softmax",
    "exp": "count:poisson reg:gamma reg:tweedie survival:cox survival:aft",
}
_MIN_PROBABILITY = np.float32(1e-6)


def convert_model(model: Any) -> ConvertedModel:
    """Convert an XGBoost Booster with all its trees, or an estimator up to its best iteration."""
    is_estimator = hasattr(model, "get_booster")
    if is_estimator and not model.__sklearn_is_fitted__():
        raise ModelError(f"this {type(model).__name__} has not been fitted")
    if is_estimator and model.missing is not None and not math.isnan(model.missing):
        raise ModelError(f"this model has missing={model.missing}; only NaN is supported as the missing value")
    learner = read_ubjson(bytes((model.get_booster() if is_estimator else model).save_raw("ubj")))["learner"]
    return _convert_learner(learner, is_estimator, hasattr(model, "predict_proba"))


def parse_model(data: bytes) -> ConvertedModel:
    """Convert a JSON or UBJSON file's bytes. The result predicts like the type of object that saved it."""
    learner = (read_ubjson(data) if data.startswith(b"{L") else json.loads(data))["learner"]
    saved_by = learner["attributes"].get("scikit_learn")
    return _convert_learner(learner, saved_by is not None, "classifier" in (saved_by or "").lower())


def _convert_learner(learner: Any, is_estimator: bool, is_classifier: bool) -> ConvertedModel:
    booster, parameters, objective = learner["gradient_booster"], learner["learner_model_param"], learner["objective"]
    link = next((link for link, names in _OBJECTIVES.items() if objective["name"] in names.split()), None)
    if is_estimator and link in ("logistic", "sigmoid"):  # The estimator's type decides between a class and a value.
        link = "logistic" if is_classifier else "sigmoid"
    if booster["name"] == "gblinear":
        raise ModelError("this XGBoost model is linear, and has no trees")
    if link is None or (is_classifier and link not in ("logistic", "softmax")):
        raise ModelError(f"XGBoost's objective {objective['name']} is not supported")
    if is_estimator and not is_classifier and objective["name"] == "multi:softprob":
        raise ModelError(
            "an XGBoost regressor with the objective multi:softprob predicts several values for a row; "
            "import its get_booster(), and call predict_proba"
        )
    if int(parameters.get("num_target", 1)) > 1:
        raise ModelError(f"this XGBoost model has {parameters['num_target']} targets, and only one is supported")
    if "c" in learner.get("feature_types", ()):
        raise build_categorical_error("XGBoost")

    feature_count, class_count = (
        int(parameters["num_feature"]),
        {"logistic": 2, "softmax": int(parameters["num_class"])}.get(link),
    )
    model, sum_count = booster.get("gbtree", booster)["model"], class_count if class_count and link == "softmax" else 1
    tree_count = len(model["trees"])
    if is_estimator and "best_iteration" in learner["attributes"]:
        round_count = int(learner["attributes"]["best_iteration"]) + 1
        trees_per_round = sum_count * int(model["gbtree_model_param"].get("num_parallel_tree", 1))
        tree_count = min(
            tree_count,
            model["iteration_indptr"][round_count] if "iteration_indptr" in model else round_count * trees_per_round,
        )
    # The location of weight_drop depends on the XGBoost version.
    scales = np.asarray((booster | model).get("weight_drop", np.ones(tree_count)), np.float32)
    trees = [
        _parse_tree(model["trees"][index], scales[index]).to_decision_tree(feature_count, model["tree_info"][index])
        for index in range(tree_count)
    ]

    base_score = np.broadcast_to(np.array(parameters["base_score"].strip("[]").split(","), np.float32), sum_count)
    # The float32 sums round as XGBoost's do only if the base margin is added first.
    trees.insert(0, _build_constant_tree(_compute_base_margin(base_score, link)))
    tie_rule: TieRule = "score" if objective["name"] == "multi:softmax" else "float32_probability"
    return ConvertedModel(
        trees,
        feature_count,
        Combination(link, float32=True, tie_rule=tie_rule if class_count else "first"),
        np.arange(class_count) if class_count else None,
        learner.get("feature_names") or None,
        rounds_to_float32=True,
        absent_entries="missing",
    )


def _compute_base_margin(base_score: NDArray[np.float32], link: Link) -> NDArray[np.float32]:
    """Apply the inverse of `link`, rounding each step to float32 as XGBoost does."""
    if link in ("logistic", "sigmoid"):
        probability = base_score.clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
        return np.asarray(-np.log(1 / probability - 1, dtype=np.float64), np.float32)
    return np.asarray(np.log(base_score, dtype=np.float64), np.float32) if link == "exp" else base_score


def _parse_tree(tree_fields: Any, scale: np.float32) -> ExternalTree:
    if np.any(tree_fields.get("split_type", 0)):
        raise build_categorical_error("XGBoost")
    left, right = np.asarray(tree_fields["left_children"]), np.asarray(tree_fields["right_children"])
    values = conditions = np.asarray(tree_fields["split_conditions"], np.float32)
    if (output_count := int(tree_fields["tree_param"]["size_leaf_vector"])) > 1:
        if "leaf_weights" not in tree_fields:
            raise ModelError("this model's vector leaves are in an early format; save it with XGBoost 3.2 or later")
        values = np.asarray(tree_fields["leaf_weights"], np.float32).reshape(-1, output_count)[
            np.where(left < 0, right, 0)
        ]
    with np.errstate(over="ignore"):
        thresholds = adjust_thresholds_for_float32(np.nextafter(conditions, np.float32(-np.inf)))
    feature, missing_left, weight = (
        np.asarray(tree_fields[key]) for key in ("split_indices", "default_left", "sum_hessian")
    )
    return ExternalTree(left, right, feature, thresholds, missing_left, scale * values, weight)


def _build_constant_tree(values: NDArray[np.float32]) -> DecisionTree:
    """Return one leaf that votes `values[output]` for each output."""
    tree = allocate_tree(1, len(values))
    tree.feature[0], tree.first_vote[1], tree.weight[0] = -1, len(values), 1
    tree.vote_output[:], tree.vote_value[:] = np.arange(len(values)), values
    return tree
