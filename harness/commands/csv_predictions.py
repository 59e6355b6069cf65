"""Write predictions as CSV."""

import csv
from collections.abc import Sequence
from typing import Any, TextIO

import numpy as np
from numpy.typing import NDArray

from harness.output.spreadsheet import escape_cell, escape_formula

_CELLS_PER_WRITE = 2**16


class CsvPredictionWriter:
    """The first column holds labels, or values if `classes` is empty."""

    def __init__(self, file: TextIO, column_names: Sequence[str], classes: Sequence[str]) -> None:
        labels = list(map(escape_formula, classes))
        if len(set(labels)) < len(labels):  # Both =x and '=x are classes, so only the reversible escape separates them.
            labels = list(map(escape_cell, classes))
        self._labels = np.array(labels, object)
        self._writer = csv.writer(file, lineterminator="\n")
        self._writer.writerow(map(escape_formula, column_names))

    def write_rows(self, predictions: NDArray[Any], extra_columns: NDArray[np.float64]) -> None:
        """Append `predictions` (class indices or values) beside `extra_columns` (rows × columns)."""
        step = 1 + _CELLS_PER_WRITE // (1 + extra_columns.shape[1])
        for start in range(0, len(predictions), step):
            rows = slice(start, start + step)
            first_column = self._labels[predictions[rows]] if len(self._labels) else predictions[rows]
            self._writer.writerows(zip(first_column.tolist(), *extra_columns[rows].T.tolist(), strict=True))
