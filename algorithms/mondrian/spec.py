"""The parameters of a Mondrian forest."""

import math
from dataclasses import dataclass

REGRESSION_MIN_SAMPLES_SPLIT = 5
"""The default `min_samples_split` for regression."""


@dataclass(frozen=True)
class MondrianSpec:
    trees: int = 100
    seed: int = 0
    lifetime: float = math.inf
    """No split comes after this time. A feature's full range is split about once per unit of time."""
    min_samples_split: int | None = None
    """A leaf with fewer rows is paused. By default 2, or for regression REGRESSION_MIN_SAMPLES_SPLIT."""
    online: bool = False
    """Whether rows are inserted one by one. The trees have the same distribution either way."""

    def __post_init__(self) -> None:
        for name, minimum in {"trees": 1, "seed": 0, "lifetime": 0, "min_samples_split": 2}.items():
            if (value := getattr(self, name)) is not None and not value >= minimum:
                raise ValueError(f"{name} is {value}, but must be at least {minimum}")
        if self.seed >= 2**63:
            raise ValueError(f"seed is {self.seed}, but must be below 2^63")

    def get_min_samples_split(self, class_count: int) -> int:
        """Return `min_samples_split`, or its default for this `class_count`, which is 0 for regression."""
        return min(int(self.min_samples_split or (2 if class_count else REGRESSION_MIN_SAMPLES_SPLIT)), 2**31)
