"""Class weights, shared by the estimators and the command line."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from algorithms.tables.encoding import Floats


def compute_balanced_weights(class_totals: NDArray[Any]) -> Floats:
    """Return scikit-learn's "balanced" weights, which equalize `class_totals` and keep their sum.

    A class whose total is 0 has no influence, and its weight is 0.
    """
    mean_total = class_totals.sum() / max(1, np.count_nonzero(class_totals))
    return np.asarray(np.divide(mean_total, class_totals, out=np.zeros(len(class_totals)), where=class_totals > 0))
