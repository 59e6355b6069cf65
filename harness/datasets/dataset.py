"""A table in memory, ready to train on."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Task = Literal["classification", "regression"]
Floats = NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class Dataset:
    """An in-memory table, with rows in the order of their source."""

    features: Floats
    """Rows × features. NaN is a missing cell; infinity is a value."""
    target: Floats
    """For each row, an index into `classes`, or the value to regress on."""
    feature_names: tuple[str, ...]
    classes: tuple[str, ...]
    """Empty for regression."""
    source: dict[str, str]
    """Provenance that can be published: it contains no directory path."""
