"""`import_model`: detect a model's library, convert the model, and check its predictions against the source."""

import os
import warnings
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from algorithms.converters import from_lightgbm, from_xgboost
from algorithms.converters.external_tree import ConvertedModel
from algorithms.converters.imported_model import ImportedModel
from algorithms.errors import ModelError
from algorithms.models.forest import Forest
from algorithms.models.model_file import MAGIC
from algorithms.tables.limits import MAX_CLASSES, MAX_FEATURES
from algorithms.trees.decision_tree import is_valid_tree

_TOLERANCE, _PARITY_ROW_COUNT, _PARITY_TREE_COUNT = 1e-5, 256, 32
_PICKLE_SIGNATURES = (b"\x80", b"\x78", b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x04\x22\x4d\x18", b"ccopy_reg", b"PK")
"""The magic bytes of a pickle, and of each of joblib's compression formats."""


def import_model(model_or_path: Any) -> ImportedModel:
    """Import a fitted scikit-learn, XGBoost or LightGBM model, or a file from the last two's `save_model`.

    The result's predictions match the source's to 1e-5. If they cannot, ModelError gives the reason.
    """
    if isinstance(model_or_path, str | os.PathLike):
        return _import_model_file(Path(model_or_path))
    packages = {base_class.__module__.partition(".")[0] for base_class in type(model_or_path).__mro__}
    library = next((name for name in ("xgboost", "lightgbm", "sklearn") if name in packages), None)
    if library is None or type(model_or_path).__name__ == "CVBooster":
        raise ModelError(f"a {type(model_or_path).__name__} is not one model of scikit-learn, XGBoost or LightGBM")
    imported = _build_imported_model(
        import_module(f"algorithms.converters.from_{library}").convert_model(model_or_path)
    )
    allows_missing = not hasattr(model_or_path, "fit") or model_or_path.__sklearn_tags__().input_tags.allow_nan
    for with_missing in {False, allows_missing}:  # One missing value can send all the rows down another path.
        _check_prediction_parity(model_or_path, imported, _generate_parity_rows(imported.forest, with_missing))
    return imported


def _import_model_file(path: Path) -> ImportedModel:
    with path.open("rb") as file:
        prefix = file.read(64).lstrip()
    if prefix.startswith(_PICKLE_SIGNATURES):
        raise ModelError(
            f"{path} is a pickle or an archive, and loading a pickle can run any code. If you trust it, load it "
            "yourself, as with joblib.load, and give import_model the object"
        )
    if prefix.startswith(MAGIC):
        raise ModelError(f"{path} is an Underwood model already; `underwood predict` takes it as it is")
    if not prefix.startswith((b"{", b"tree\n", b"tree\r\n")):
        raise ModelError(f"{path} is not XGBoost's JSON or UBJSON, nor LightGBM's text; write it with their save_model")
    try:
        return _build_imported_model(
            (from_xgboost if prefix.startswith(b"{") else from_lightgbm).parse_model(path.read_bytes())
        )
    except ModelError as error:
        raise ModelError(f"{path}: {error}") from None
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError) as error:
        raise ModelError(f"{path} is damaged, or was not written by save_model; save the model again") from error


def _build_imported_model(converted: ConvertedModel) -> ImportedModel:
    trees, feature_count, combination, labels, names, *_ = converted
    class_count = 0 if labels is None else len(labels)
    sum_count = combination.count_sums(class_count)
    if not 0 < feature_count <= MAX_FEATURES or sum_count > MAX_CLASSES:
        raise ModelError(f"a model may have {MAX_FEATURES:,} features and {MAX_CLASSES:,} outputs, and this has more")
    if not trees:
        raise ModelError("this model has no trees")
    if not combination.is_valid(class_count) or not all(
        is_valid_tree(tree, feature_count, sum_count) for tree in trees
    ):
        raise ModelError("the model's trees do not fit its classes, so it is damaged")
    return ImportedModel(
        Forest(trees.__getitem__, len(trees), feature_count, class_count, combination),
        labels,
        names,
        converted.rounds_integers,
        converted.rounds_to_float32,
        converted.absent_entries,
    )


def _check_prediction_parity(source: Any, imported: ImportedModel, rows: NDArray[Any]) -> None:
    """Compare the public methods: a subclass, an option or a later version may predict in an unknown way."""
    is_booster, link = not hasattr(source, "fit"), imported.forest.combination.link

    def call_source(method: str) -> NDArray[Any]:
        with warnings.catch_warnings(action="ignore"):  # The rows have no names.
            if is_booster and hasattr(source, "inplace_predict"):
                return np.asarray(source.inplace_predict(rows, validate_features=False))
            return np.asarray(getattr(source, method)(rows))

    def require_close(method: str, actual: NDArray[Any], expected: NDArray[Any]) -> None:
        if actual.size != expected.size:
            difference = f"has the shape {expected.shape} and not the {actual.shape} of"
        elif not np.allclose(actual.ravel(), expected.ravel(), _TOLERANCE, _TOLERANCE):
            difference = f"differs by up to {np.abs(actual.ravel() - expected.ravel()).max():.2g} from"
        else:
            return
        raise ModelError(
            f"on test rows, this {type(source).__name__}'s {method} {difference} its converted trees, "
            "so it predicts in a way that is not supported"
        )

    expected = call_source("predict")
    if imported.classes_ is None:
        require_close("predict", imported.predict(rows), expected)
        return
    probabilities = imported.predict_proba(rows)
    if is_booster and (link == "logistic" or expected.ndim == 2):  # Its predict returns probabilities.
        require_close("predict", probabilities[:, 1] if link == "logistic" else probabilities, expected)
        return
    if link == "isolation":
        require_close("score_samples", imported.score_samples(rows), call_source("score_samples"))
    elif hasattr(source, "predict_proba"):
        require_close("predict_proba", probabilities, call_source("predict_proba"))
    if expected.ndim == 2:  # XGBClassifier's multi:softprob returns an indicator matrix for two classes.
        expected = imported.classes_[expected.argmax(axis=1)]
    if mismatch_count := ((imported.predict(rows) != expected) & ~_find_ties(imported, probabilities)).sum():
        raise ModelError(
            f"on {mismatch_count} of {len(rows)} test rows, this {type(source).__name__}'s predict gives another "
            "class than its converted trees, so it predicts in a way that is not supported"
        )


def _find_ties(imported: ImportedModel, probabilities: NDArray[Any]) -> NDArray[np.bool_]:
    """Mark the rows whose class depends on rounding, which can differ between the source's builds and thread counts."""
    combination = imported.forest.combination
    if combination.link == "isolation":
        return np.asarray(abs(probabilities[:, 0] - combination.cutoff) <= _TOLERANCE)
    return np.asarray((probabilities >= probabilities.max(axis=1, keepdims=True) - _TOLERANCE).sum(axis=1) > 1)


def _generate_parity_rows(forest: Forest, with_missing: bool) -> NDArray[Any]:
    """Return test rows in which each value is at, or just above, one of its feature's thresholds."""
    rng, rows = np.random.default_rng(0), np.zeros((_PARITY_ROW_COUNT, forest.features))
    trees = [forest.tree(index) for index in range(0, forest.trees, 1 + forest.trees // _PARITY_TREE_COUNT)]
    features = np.concatenate([tree.feature for tree in trees])
    thresholds = np.concatenate([tree.threshold for tree in trees]).clip(-1e30, 1e30)
    order = np.argsort(features, kind="stable")
    used_features, first_indexes, counts = np.unique(features[order], return_index=True, return_counts=True)
    sampled_thresholds = thresholds[order[first_indexes + rng.integers(counts, size=(len(rows), len(used_features)))]]
    rows[:, used_features[used_features >= 0]] = sampled_thresholds[:, used_features >= 0]
    rows = np.where(rng.random(rows.shape) < 0.5, rows, np.nextafter(rows, np.inf))
    return np.where(rng.random(rows.shape) < 0.05 * with_missing, np.nan, rows)
