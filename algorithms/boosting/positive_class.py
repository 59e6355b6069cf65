"""Which of two classes `scale_pos_weight` and `base_score` refer to. The trainer itself always means the second."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from algorithms.boosting.spec import BoostingSpec
from algorithms.tables.encoding import Floats

_BOOLEAN_VALUES = {"false": 0.0, "true": 1.0}


def _find_greater_label(labels: Sequence[Any]) -> int | None:
    """Return the index of the greater of two numbers or booleans, or None if `labels` are other text."""
    try:
        first, second = (float(_BOOLEAN_VALUES.get(str(leaf_id).lower(), str(leaf_id))) for leaf_id in labels)
    except ValueError:
        return None
    return 1 if first < second else 0 if second < first else None


def find_positive_index(spec: BoostingSpec, labels: Sequence[Any], positive_class: Any, option_name: str) -> int:
    """Return the index of the positive class in `labels`, which is empty for regression.

    Raise ValueError if `spec` depends on it and neither `positive_class` nor the labels' values determine it.
    `option_name` is the caller's name for `positive_class`.
    """
    if positive_class is not None:
        if len(labels) != 2:
            raise ValueError(f"{option_name} needs a target with two classes, not {len(labels) or 'a regression'}")
        if positive_class not in labels:
            raise ValueError(
                f"{option_name} is {positive_class!r}, but the classes are {labels[0]!r} and {labels[1]!r}"
            )
        return labels.index(positive_class)
    if len(labels) != 2 or (spec.scale_pos_weight == 1 and spec.base_score in (None, 0.5)):
        return 1
    if (index := _find_greater_label(labels)) is None:
        parameter = "scale_pos_weight" if spec.scale_pos_weight != 1 else "base_score"
        raise ValueError(
            f"{parameter} applies to the positive class, which could be {labels[0]!r} or {labels[1]!r}; "
            f"name it with {option_name}"
        )
    return index


def apply_positive_index(spec: BoostingSpec, positive_index: int) -> tuple[BoostingSpec, Floats | None]:
    """Return the equivalent spec whose positive class is the second, and the class weights that it needs, if any."""
    if positive_index == 1:
        return spec, None
    base_score = spec.base_score
    if base_score is not None and 0 < base_score < 1:  # The trainer refuses other values, and quotes them.
        base_score = 1 - base_score
    return replace(spec, scale_pos_weight=1.0, base_score=base_score), np.array([spec.scale_pos_weight, 1], np.float64)
