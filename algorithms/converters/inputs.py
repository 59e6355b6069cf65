"""Data frames and sparse matrices, as the dense rows that an imported model's source library would read."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
lazy import narwhals

type AbsentEntries = Literal["missing", "zero"]
"""The meaning of an entry that a sparse matrix does not store."""

_BLOCK_BYTES = 2**23


def is_frame(X: Any) -> bool:
    """Return whether `X` is a table with named columns, such as pandas', polars' or Arrow's."""
    return _is_pandas_frame(X) or hasattr(type(X), "schema")


def convert_frame(X: Any, feature_names: Sequence[str] | None, dtype: type[np.floating]) -> NDArray[Any]:
    """Return the columns `feature_names` of `X`, or all if that is None, as an array of `dtype` with NaN for null."""
    with np.errstate(over="ignore"):
        return (_convert_pandas_frame if _is_pandas_frame(X) else _convert_other_frame)(X, feature_names, dtype)


def iter_dense_blocks(
    X: Any, feature_count: int, absent_entries: AbsentEntries, round_values: Callable[[NDArray[Any]], NDArray[Any]]
) -> Iterator[NDArray[np.float64]]:
    """Yield the rows of the sparse matrix `X` in at least one block. Each block is overwritten by the next.

    A stored zero stays zero, and `round_values` is applied to the stored values.
    """
    if X.ndim != 2 or X.shape[1] != feature_count:
        raise ValueError(f"the model takes rows of {feature_count} features, not a sparse matrix of {X.shape}")
    matrix, row_count = X.tocsr(), X.shape[0]
    fill_value = np.nan if absent_entries == "missing" else 0.0
    block_row_count = max(1, min(row_count, _BLOCK_BYTES // (8 * feature_count)))
    block = np.full((block_row_count, feature_count), fill_value)
    for start in range(0, max(1, row_count), block_row_count):
        offsets = matrix.indptr[start : start + block_row_count + 1]
        entries = slice(offsets[0], offsets[-1])
        cells = np.repeat(np.arange(len(offsets) - 1), np.diff(offsets)), matrix.indices[entries]
        block[cells] = round_values(matrix.data[entries])
        yield block[: len(offsets) - 1]
        block[cells] = fill_value  # Resetting only these keeps the cost proportional to the stored entries.


def _is_pandas_frame(X: Any) -> bool:
    return hasattr(X, "iloc") and X.ndim == 2


def _convert_pandas_frame(X: Any, feature_names: Sequence[str] | None, dtype: type[np.floating]) -> NDArray[Any]:
    """pandas allows duplicate and non-string names, and numbers in object columns, which narwhals does not."""
    if feature_names:
        X = X.iloc[:, _find_columns(feature_names, [str(name) for name in X.columns])]
    for name, column_dtype in zip(X.columns, X.dtypes, strict=True):
        if column_dtype.name == "category":
            raise _build_column_type_error(name, "categories")
    return np.asarray(X.to_numpy(dtype, na_value=np.nan))


def _convert_other_frame(X: Any, feature_names: Sequence[str] | None, dtype: type[np.floating]) -> NDArray[Any]:
    frame = narwhals.from_native(X, pass_through=True)
    if frame is X:  # An Arrow record batch, or a stream of them.
        frame = narwhals.from_arrow(X, backend="pyarrow")
    names = frame.collect_schema().names()
    if feature_names:
        names = [names[index] for index in _find_columns(feature_names, names)]
    frame = frame.select(names)
    frame = frame.collect() if isinstance(frame, narwhals.LazyFrame) else frame
    rows = np.empty((len(frame), len(names)), dtype)
    for index, column in enumerate(frame.iter_columns()):
        if not (column.dtype.is_numeric() or column.dtype == narwhals.Boolean or column.null_count() == len(column)):
            raise _build_column_type_error(column.name, f"values of type {column.dtype}")
        rows[:, index] = column.to_numpy()
    return rows


def _build_column_type_error(name: object, content: str) -> ValueError:
    return ValueError(f"the column {name!r} contains {content}; pass the numeric values that the model was trained on")


def _find_columns(feature_names: Sequence[str], column_names: Sequence[str]) -> list[int]:
    """Return each feature's column index. LightGBM stores a name with underscores for its spaces."""
    exact_indices, underscored_indices = defaultdict(list), defaultdict(list)
    for index, name in enumerate(column_names):
        exact_indices[name].append(index)
        underscored_indices[name.replace(" ", "_")].append(index)
    column_indices = []
    for name in feature_names:
        indices = exact_indices[name] or underscored_indices[name]
        if len(indices) != 1:
            raise ValueError(f"the rows need one column named {name!r}, and have {len(indices)}")
        column_indices.append(indices[0])
    return column_indices
