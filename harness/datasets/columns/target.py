"""Encode the target column as class indices or regression values."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from algorithms.tables.limits import MAX_CLASSES, MAX_TARGET
from harness.datasets.columns.codes import MAX_LOW_CARDINALITY
from harness.datasets.columns.type_inference import ColumnProfiler
from harness.datasets.dataset import Floats, Task
from harness.datasets.reader import CellError, ColumnChunk, DictionaryColumn
from harness.datasets.schema import Column
from harness.errors import InputError

_MAX_TRACKED_CLASSES = 2 * MAX_CLASSES


class TargetEncoding(NamedTuple):
    classes: tuple[str, ...]
    """Numbered classes are in numeric order, and named ones in text order. Empty for regression."""
    class_values: Floats
    """The column's value for each class."""
    row_count: int
    column: Column

    def encode_values(self, values: Floats) -> Floats:
        """Return the class index of each of `values`, or `values` itself for regression."""
        if not self.classes:
            return values
        if np.array_equal(self.class_values, np.arange(len(self.class_values))):
            return np.abs(values)  # Each value equals its index, but 0 may be written -0.
        return np.searchsorted(self.class_values, values).astype(np.float64)


class ClassLimitChecker:
    """Rejects a target with far too many classes while the file is still being read."""

    def __init__(self, task: Task | None, location: str, get_profiler: Callable[[], ColumnProfiler]) -> None:
        self._task, self._location, self._get_profiler = task, location, get_profiler
        self._distinct_labels: set[str | float] = set()

    def __call__(self, cells: ColumnChunk) -> None:
        if len(self._distinct_labels) > _MAX_TRACKED_CLASSES:
            return
        if isinstance(cells, DictionaryColumn):
            self._distinct_labels.update(cells.tokens)
        elif isinstance(cells, np.ndarray) and self._task:
            self._distinct_labels.update(np.unique(cells[~np.isnan(cells)]).tolist())
        if len(self._distinct_labels) > _MAX_TRACKED_CLASSES and (self._task or self._get_profiler().is_text):
            raise _create_class_limit_error(self._location, len(self._distinct_labels))


def infer_target(
    blocks: Iterable[Floats], column: Column, profiler: ColumnProfiler, task: Task | None, location: str
) -> TargetEncoding:
    """Validate the target's values in `blocks`, and infer the classes, and the task if `task` is None."""
    distinct_values, row_count, is_fractional, overflow_row = np.empty(0), 0, False, None
    for block in blocks:
        missing_cause = "marks a missing target; fill it in or delete the row, or rename it if it is a class"
        _reject_rows(np.isnan(block), row_count, missing_cause)
        _reject_rows(np.isinf(block), row_count, "is not finite, and a target must be")
        if overflow_row is None and (is_too_large := np.abs(block, dtype=np.float64) > MAX_TARGET).any():
            overflow_row = row_count + int(is_too_large.argmax())
        is_fractional = is_fractional or bool((block != np.floor(block)).any())
        if task != "regression" and len(distinct_values) <= _MAX_TRACKED_CLASSES:
            distinct_values = np.union1d(distinct_values, block)
        if task == "classification" and len(distinct_values) > _MAX_TRACKED_CLASSES:
            raise _create_class_limit_error(location, len(distinct_values))
        row_count += len(block)

    if task is None and column.kind != "text" and not is_fractional and len(distinct_values) > MAX_LOW_CARDINALITY:
        raise InputError(
            f"{location}: {_format_class_count(len(distinct_values))} distinct integers could be classes or "
            "regression values; set dataset.task or --task to classification or regression"
        )
    if task == "regression" or (task is None and is_fractional):
        if column.kind == "text":
            raise CellError(0, "is text, and regression needs numbers; set dataset.task or --task to classification")
        if column.labels:
            raise InputError(f"{location}: some values differ by less than float64 can represent; subtract a constant")
        if overflow_row is not None:
            raise CellError(overflow_row, f"is beyond {MAX_TARGET:g}, the limit for a target; rescale the column")
        return TargetEncoding((), np.empty(0), row_count, column)

    if len(distinct_values) > MAX_CLASSES:
        raise _create_class_limit_error(location, len(distinct_values))
    classes = profiler.list_exact_values(column) or tuple(
        repr(value + 0.0).removesuffix(".0") for value in distinct_values.tolist()
    )
    if len(classes) == 1:
        raise InputError(f"{location}: every row has the class {classes[0]!r}, and classification needs two or more")
    return TargetEncoding(classes, distinct_values, row_count, column)


def _format_class_count(class_count: int) -> str:
    return f"{class_count:,}" if class_count <= _MAX_TRACKED_CLASSES else f"over {_MAX_TRACKED_CLASSES:,}"


def _create_class_limit_error(location: str, class_count: int) -> InputError:
    return InputError(
        f"{location}: {_format_class_count(class_count)} classes are more than the limit of {MAX_CLASSES:,}"
    )


def _reject_rows(is_invalid: NDArray[np.bool_], first_row: int, cause: str) -> None:
    if is_invalid.any():
        raise CellError(first_row + int(is_invalid.argmax()), cause)
