"""The encoding of a table as 4-byte cells, and the conversion of cells to values and thresholds.

Cells are integers that sort as their values do, so builders need only their order. A column that float32 represents
exactly keeps its float32 bits. Any other column stores each value's index in a sorted dictionary of its distinct
values, so values that are equal as float32 stay distinct. A binned column's dictionary contains the bins' upper edges.
A row ends with its label: one cell for a class, or two for the bits of a float64.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sim import inline, kernel

Layout = Literal["rows", "columns"]
type Floats = NDArray[np.float64]

MISSING = -(2**31)
"""The cell of a missing value. It sorts first."""
MAX_CELL = 2**31 - 1
"""A sentinel above every cell. A split below it separates the missing values from the present ones."""


@dataclass(frozen=True)
class Shape:
    """The dimensions and the memory layout of a table."""

    rows: int
    features: int
    classes: int
    """Zero for regression."""
    layout: Layout = "rows"

    @property
    def label_cell_count(self) -> int:
        return 1 if self.classes else 2

    @property
    def nominal_bytes(self) -> int:
        """N, the data set's size, whatever its encoding."""
        return self.rows * (self.features + 1) * 4


class Dictionaries(NamedTuple):
    offsets: NDArray[np.int64]
    """The offset of each feature's dictionary in `values`, or -1 if it has none."""
    is_binned: NDArray[np.bool_]
    values: Floats


@dataclass(frozen=True)
class Encoding:
    """The shape and the dictionaries that decode a table's cells."""

    shape: Shape
    dictionaries: Dictionaries

    def decode_rows(self, cells: NDArray[np.int32]) -> tuple[Floats, Floats]:
        """Return the features and the target of complete rows. A binned value decodes to its bin's upper edge."""
        features = np.empty((len(cells), self.shape.features))
        _decode_features(self.dictionaries, cells, features)
        labels = cells[:, self.shape.features :].copy()
        return features, (labels.astype(np.float64) if self.shape.classes else labels.view("<f8"))[:, 0]


@inline
def decode_cell(dictionaries: Dictionaries, feature: int, cell: int) -> float:
    """Return the value of a `cell` of `feature`. The cell must not be MISSING."""
    if dictionaries.offsets[feature] >= 0:
        return float(dictionaries.values[dictionaries.offsets[feature] + cell])
    magnitude = np.float64(np.int32(abs(cell)).view(np.float32))
    return float(-magnitude if cell < 0 else magnitude)


@inline
def compute_threshold(dictionaries: Dictionaries, feature: int, low: int, high: int, fraction: float = 0.5) -> float:
    """Return the threshold at `fraction` of the interval between the values of cells `low` and `high`.

    If rounding puts it outside the interval, return the lower value. Every builder's thresholds come from here.
    """
    if high == MAX_CELL:
        return np.inf
    lower = decode_cell(dictionaries, feature, low)
    upper = decode_cell(dictionaries, feature, high - 1 if dictionaries.is_binned[feature] else high)
    threshold = lower * (1 - fraction) + upper * fraction
    return threshold if lower <= threshold < upper else lower


@kernel
def _decode_features(dictionaries: Dictionaries, cells: NDArray[np.int32], features: Floats) -> None:
    for row in range(len(cells)):
        for feature in range(features.shape[1]):
            cell = int(cells[row, feature])
            features[row, feature] = np.nan if cell == MISSING else decode_cell(dictionaries, feature, cell)
