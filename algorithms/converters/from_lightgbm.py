"""LightGBM's saved models: a header and then trees, each as lines of `name=value`."""

import json
from typing import Any

import numpy as np
from numpy.typing import NDArray

from algorithms.converters.external_tree import ConvertedModel, ExternalTree, build_categorical_error
from algorithms.errors import ModelError
from algorithms.models.combination import Combination, Link

_OBJECTIVES: dict[Link, str] = {
    "identity": "regression regression_l1 huber fair quantile mape lambdarank rank_xendcg custom",
    "logistic": "binary",
    "sigmoid": "cross_entropy",
    "softmax": "multiclass",
    "exp": "poisson gamma tweedie",
}
_ZERO_THRESHOLD = float(np.float32(1e-35))
"""LightGBM reads any value up to this size as zero."""
_CATEGORICAL, _DEFAULT_LEFT = 1, 2
_NONE_MISSING, _ZERO_MISSING = 0, 1


def convert_model(model: Any) -> ConvertedModel:
    """Convert a LightGBM Booster or estimator, up to its best iteration, where LightGBM stops predicting."""
    is_estimator = hasattr(model, "fit")
    if is_estimator and not model.__sklearn_is_fitted__():
        raise ModelError(f"this {type(model).__name__} has not been fitted")
    is_classifier = hasattr(model, "classes_")
    text = (model.booster_ if is_estimator else model).model_to_string()
    converted = parse_model(text.encode(), is_regressor=is_estimator and not is_classifier)
    if not is_classifier:
        return converted
    if converted.class_labels is None or len(converted.class_labels) != len(model.classes_):
        raise ModelError("this LightGBM classifier's objective does not give a probability for each of its classes")
    return converted._replace(class_labels=model.classes_)


def parse_model(data: bytes, is_regressor: bool = False) -> ConvertedModel:
    """Convert a model's text, which does not record the estimator type.

    With `is_regressor`, a binary objective predicts its probability.
    """
    text, end_marker, trailer = data.decode().replace("\r\n", "\n").partition("\nend of trees")
    if not end_marker:
        raise ValueError("the line 'end of trees' is missing")
    header, *trees = (
        dict(line.partition("=")[::2] for line in section.split("\n")) for section in text.split("\nTree=")
    )
    objective, *options = header.get("objective", "custom").split()
    link = next((link for link, names in _OBJECTIVES.items() if objective in names.split()), None)
    feature_count, sum_count = int(header["max_feature_idx"]) + 1, int(header["num_tree_per_iteration"])
    if link is None or "sqrt" in options or (sum_count > 1 and link != "softmax"):
        raise ModelError(f"LightGBM's objective {header.get('objective', 'custom')!r} is not supported")
    if json.loads(trailer.partition("\npandas_categorical:")[2].strip() or "null"):
        raise build_categorical_error("LightGBM")
    if is_regressor and link == "softmax":
        raise ModelError(
            f"a LightGBM regressor with the objective {objective!r} predicts several values for a row; "
            "import its booster_, and call predict_proba"
        )
    link = "sigmoid" if is_regressor and link == "logistic" else link
    divisor = max(1, len(trees) // sum_count) if "average_output" in header else 1
    sigmoid = float(dict(option.partition(":")[::2] for option in options).get("sigmoid", 1))
    names = header["feature_names"].split(" ")
    return ConvertedModel(
        [_parse_tree(tree).to_decision_tree(feature_count, index % sum_count) for index, tree in enumerate(trees)],
        feature_count,
        Combination(link, divisor=divisor / sigmoid, tie_rule="float64_probability" if link == "logistic" else "first"),
        np.arange(max(2, sum_count)) if link in ("logistic", "softmax") else None,
        None if names == [f"Column_{feature}" for feature in range(feature_count)] else names,
        rounds_integers=True,
    )


def _parse_tree(tree_fields: dict[str, str]) -> ExternalTree:
    """Parse a tree, with its internal nodes first. LightGBM encodes leaf k as ~k."""

    def parse_array(name: str, dtype: Any = np.int64) -> NDArray[Any]:
        return np.array(tree_fields.get(name, "").split(), dtype)

    decision_types, thresholds, values = (
        parse_array("decision_type"),
        parse_array("threshold", float),
        parse_array("leaf_value", float),
    )
    if tree_fields.get("is_linear", "0") != "0":
        raise ModelError("this LightGBM model has linear leaves; only constant leaves are supported")
    if (decision_types & _CATEGORICAL).any():
        raise build_categorical_error("LightGBM")
    zero_left, missing_types = thresholds >= 0, decision_types >> 2 & 3
    missing_left = np.where(missing_types == _NONE_MISSING, zero_left, decision_types & _DEFAULT_LEFT > 0)
    if ((missing_types == _ZERO_MISSING) & (missing_left != zero_left)).any():
        raise ModelError("this LightGBM model treats zero as missing (zero_as_missing); only NaN is supported")
    thresholds = np.where(
        abs(thresholds) > _ZERO_THRESHOLD,
        thresholds,
        np.where(zero_left, _ZERO_THRESHOLD, np.nextafter(-_ZERO_THRESHOLD, -1)),
    )
    left, right = (
        np.where(children < 0, len(decision_types) + ~children, children)
        for children in map(parse_array, ("left_child", "right_child"))
    )
    leaf_counts = parse_array("leaf_count") if tree_fields.get("leaf_count") else np.ones(len(values))
    split_arrays = (left, right, parse_array("split_feature"), thresholds, missing_left)
    return ExternalTree._make(
        [np.concatenate([array, np.full(len(values), -1)]) for array in split_arrays]
        + [np.concatenate([np.zeros(len(decision_types)), array]) for array in (values, leaf_counts)]
    )
