"""From `--class-weight` and `--positive-class` to the weights of an encoded table. No array grows with the rows."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from algorithms.tables.class_weights import compute_balanced_weights
from algorithms.tables.encoding import Floats, Shape
from algorithms.tables.table import Weighting
from harness.commands.train import TrainingRequest
from harness.errors import InputError

_CHUNK_BYTES = 2**21
_MAX_LISTED_LABELS = 10


def get_class_weights(request: TrainingRequest, labels: Sequence[str]) -> Floats:
    """Return the weight that `--class-weight` gives each of `labels` by name, or else 1."""
    if request.class_weight and not labels:
        raise InputError(f"--class-weight needs a target with classes, but {request.target} is a regression target")
    weight_by_label = request.class_weight if isinstance(request.class_weight, dict) else {}
    if unknown_labels := sorted(weight_by_label.keys() - set(labels)):
        label_list = ", ".join(map(repr, labels[:_MAX_LISTED_LABELS])) + ", ..." * (len(labels) > _MAX_LISTED_LABELS)
        raise InputError(f"--class-weight names the class {unknown_labels[0]!r}, but the classes are {label_list}")
    weights = np.array([weight_by_label.get(label, 1.0) for label in labels], np.float64)
    if labels and not weights.any():
        raise InputError("--class-weight gives every class the weight 0, so there is nothing to train on")
    return weights


def _count_class_rows(table_path: Path, shape: Shape) -> NDArray[np.int64]:
    """Return each class's row count, from one sequential pass over the table."""
    column_count, counts = shape.features + 1, np.zeros(shape.classes, np.int64)
    chunk_cells = column_count * max(1, _CHUNK_BYTES // (4 * column_count))
    with table_path.open("rb") as file:
        while len(cells := np.fromfile(file, np.int32, chunk_cells)):
            counts += np.bincount(cells[shape.features :: column_count], minlength=shape.classes)
    return counts


def create_weighting(table_path: Path, shape: Shape, class_weights: Floats, is_balanced: bool) -> Weighting | None:
    """Return None if all rows weigh 1. With `is_balanced`, `class_weights` multiply the balanced weights."""
    if not is_balanced and (class_weights == 1).all():
        return None
    row_counts = _count_class_rows(table_path, shape)
    scaled_weights = class_weights * compute_balanced_weights(row_counts) if is_balanced else class_weights
    if (scaled_weights == 1).all():
        return None
    cells: NDArray[Any] = np.memmap(table_path, np.int32, "r", shape=(shape.rows, shape.features + 1))
    return Weighting(cells[:, shape.features], float(scaled_weights @ row_counts), class_weights=scaled_weights)
