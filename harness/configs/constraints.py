"""Rules for settings that overrides and the command line need too. This imports nothing heavy."""

from dataclasses import fields
from typing import Any

from harness.datasets.options import Reading

MUTUALLY_EXCLUSIVE_KEYS = [
    ("dataset.path", "dataset.name", "dataset.generate"),
    ("machine.memory", "machine.n_over_m"),
]
"""Groups of keys of which exactly one is set. An override or a sweep of one clears the others."""
FILE_KEYS = ("target", "task", "ignore", *(field.name for field in fields(Reading)))
"""The keys of `dataset` that require `path`."""


def check_max_features(value: Any) -> Any:
    """Return `value` if it is a valid `max_features`, and raise ValueError otherwise."""
    if value in ("sqrt", "all") or (type(value) is int and value >= 1) or (type(value) is float and 0 < value <= 1):
        return value
    raise ValueError("must be sqrt, all, an integer of at least 1, or a fraction above 0.0 and at most 1.0")
