"""Detect columns that look like ids.

An id has no predictive value, but leaks the target if the file is sorted by it. The model then scores well in
validation and predicts badly.
"""

import re
from collections.abc import Callable, Sequence

import numpy as np

from harness.datasets.dataset import Floats
from harness.datasets.schema import Schema

ID_SAMPLE_ROWS = 1000
_ID_NAME = re.compile(r"id$|^id[^a-z]|^(?:index|idx|row|key|no\.?|#|unnamed: 0)$", re.IGNORECASE)
_MIN_ROWS_WITH_ID_NAME, _MIN_ROWS, _MIN_DISTINCT_FRACTION = 20, 100, 0.95


def find_id_columns(schema: Schema, row_count: int, read_sample: Callable[[Sequence[int]], Floats]) -> list[str]:
    """Return the names of id-like features. `read_sample` returns the first rows of the features at given indices."""
    id_indices, candidate_indices = [], []
    for index, (name, column) in enumerate(zip(schema.feature_names, schema.columns, strict=True)):
        has_id_name = bool(_ID_NAME.search(name))
        if column.kind == "text":
            if len(column.labels) >= max(
                _MIN_DISTINCT_FRACTION * row_count, _MIN_ROWS_WITH_ID_NAME if has_id_name else _MIN_ROWS
            ):
                id_indices.append(index)
        elif column.kind == "number" and (has_id_name or (not schema.has_header and name == schema.order[0])):
            candidate_indices.append(index)
    if candidate_indices and row_count >= _MIN_ROWS_WITH_ID_NAME:
        for index, values in zip(candidate_indices, read_sample(candidate_indices).T, strict=True):
            if schema.has_header:
                is_id = (values == np.floor(values)).all() and len(np.unique(values)) == len(values)
            else:
                is_id = np.array_equal(values, values[0] + np.arange(len(values)))
            id_indices += [index] * bool(is_id)
    return [schema.feature_names[index] for index in sorted(id_indices)]
