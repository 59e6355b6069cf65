"""Open a model file together with the schema of its input columns."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from algorithms.errors import ModelError
from algorithms.models.forest import Forest
from algorithms.models.model_file import read_model
from harness.datasets.schema import AbsentEntries, Column, Schema

_NON_BOOSTING_LINKS = ("mean", "isolation", "median")


def open_model(exit_stack: ExitStack, path: Path) -> tuple[Forest, Schema]:
    """Return the model at `path` and its schema. The file stays open until `exit_stack` closes."""
    forest, metadata = read_model(exit_stack.enter_context(path.open("rb")))
    try:
        is_imported = "imported" in metadata
        schema = (
            _build_imported_schema(metadata["imported"], forest)
            if is_imported
            else Schema.from_json(metadata["schema"])
        )
    except KeyError, ValueError, TypeError:
        schema = None
    if schema is None or (len(schema.feature_names), len(schema.classes)) != (forest.features, forest.classes):
        raise ModelError(f"{path} does not describe its columns; train the model again")
    return forest, schema


def _build_imported_schema(metadata: Mapping[str, Any], forest: Forest) -> Schema:
    """Build an all-numeric schema from `ImportedModel.save`'s `metadata`. Raise KeyError or ValueError if malformed."""
    if "absent_entries" not in metadata:
        absent_entries = _infer_absent_entries(forest)
    elif (absent_entries := metadata["absent_entries"]) not in ("zero", "missing"):
        raise ValueError(f"absent_entries must be 'zero' or 'missing', not {absent_entries!r}")
    feature_names, classes = (tuple(map(str, metadata[key])) for key in ("features", "classes"))
    columns = (Column("number", "."),) * len(feature_names)
    return Schema(feature_names, str(metadata["target"]), classes, columns, absent_entries=absent_entries)


def _infer_absent_entries(forest: Forest) -> AbsentEntries:
    """Return "unknown" if `forest` may come from XGBoost and some split routes 0 and NaN differently, else "zero".

    The first release did not record the source library. XGBoost only boosts, and its leaf values are all float32.
    """
    if forest.combination.link in _NON_BOOSTING_LINKS:
        return "zero"
    separates_zero_from_nan = False
    for tree in forest:
        is_split = tree.feature >= 0
        # A tree with no split can be the starting score, which is float64.
        if is_split.any() and not np.array_equal(tree.vote_value, tree.vote_value.astype(np.float32)):
            return "zero"
        separates_zero_from_nan |= bool((is_split & ((tree.threshold >= 0) != tree.missing_left)).any())
    return "unknown" if separates_zero_from_nan else "zero"
