"""Estimates of an encoded table's disk usage, from a sample of its rows."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from algorithms.tables.encoding import Shape

_MAX_SAMPLE_CELLS = 2**18


class SizeEstimate(NamedTuple):
    dictionary_bytes: int
    """The dictionaries, which stay on disk until training ends."""
    temporary_bytes: int
    """The columns that float32 cannot represent, and their ranks. They are freed once the table is written."""
    packed_bytes: int
    """The streaming builder's copy of the table."""
    distinct_target_count: int
    """At most the number of distinct rows, since equal rows share a leaf."""


def estimate_sizes(shape: Shape, features: NDArray[Any], target: NDArray[Any], is_binned: bool) -> SizeEstimate:
    """Estimate the sizes for a table of `shape`, of which `features` and `target` are a sample."""
    step = -(-features.size // _MAX_SAMPLE_CELLS)
    sample = np.asarray(features[::step], np.float64)
    with np.errstate(over="ignore"):
        is_wide = ((sample != sample.astype(np.float32)) & ~np.isnan(sample)).any(axis=0)
    distinct_counts = np.array([_estimate_distinct_count(column, shape.rows) for column in sample.T])
    rank_bits = np.log2(distinct_counts)
    # A wide column is packed as its ranks. Any other keeps the gaps between its float32 values.
    row_bits = np.where(is_wide, np.ceil(rank_bits), np.minimum(32, 2 * rank_bits)).sum() + 32 * shape.label_cell_count
    distinct_row_count = 2 ** min(rank_bits.sum(), 62)
    return SizeEstimate(
        dictionary_bytes=0 if is_binned else 8 * int(distinct_counts[is_wide].sum()),
        temporary_bytes=(8 if is_binned else 12) * shape.rows * int(is_wide.sum()),
        packed_bytes=shape.rows * int(np.ceil(row_bits / 8)),
        distinct_target_count=int(min(_estimate_distinct_count(target[::step], shape.rows), distinct_row_count)),
    )


def _estimate_distinct_count(sample: NDArray[Any], row_count: int) -> int:
    """Extrapolate by Good-Turing: the fraction of singletons is the probability that a row has a new value."""
    counts = np.unique(sample, return_counts=True)[1]
    return len(counts) + int((counts == 1).sum() / len(sample) * (row_count - len(sample)))
