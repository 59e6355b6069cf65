"""Feature bundling: pack features into one-byte columns.

Features with few bins share a column while at most 256 combinations of their bins occur, as with one-hot flags. A
column whose most frequent code is in most rows is sparse, and stores only the other rows. A feature's bin histogram is
derived exactly from its column's code histogram, so bundling never changes a model.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from algorithms.boosting.intrinsics import CODE_COUNT
from sim import STEP, File, Machine, Storage, charge, kernel

_MAX_SPARSE_DENSITY = 0.2
_MAX_BUNDLED_CODES, _CHUNK_ROWS = 64, 2**19
_ROWS_PER_TERM, _FREE_TERMS = 25, 40
"""Removing a column saves as much time per tree as `row_count / _ROWS_PER_TERM + _FREE_TERMS` terms cost."""
MIN_BUNDLING_BYTES = 2 * CODE_COUNT * _MAX_BUNDLED_CODES


@dataclass
class FeatureBundle:
    features: list[int]
    """The column overwrites the first feature's codes in the file."""
    bins: NDArray[np.uint8]
    """For each code, each feature's bin."""
    base_bins: list[int]
    """For each feature, the bin that has the most codes. Its sum is derived by subtraction."""
    default_code: int = 0
    stored_row_count: int = 0
    """The number of rows whose code is not `default_code`."""
    is_sparse: bool = False

    @property
    def term_count(self) -> int:
        """The number of additions that derive the features' bin histograms."""
        return len(self.bins) + int(np.count_nonzero(self.bins != self.base_bins)) * (len(self.features) > 1)


def bundle_features(
    storage: Storage, file: File, row_count: int, code_counts: NDArray[np.int32]
) -> list[FeatureBundle]:
    """Return the bundles, dense ones first. `file` has feature-major codes, and is overwritten with the columns."""
    bundles: list[FeatureBundle] = []
    with (
        storage.buffer(np.uint8, CODE_COUNT * _MAX_BUNDLED_CODES) as table,
        storage.buffer(np.uint8, 2 * min(row_count, _CHUNK_ROWS, storage.free_bytes // 2)) as buffer,
    ):

        def iter_code_chunks(*features: int) -> Iterator[tuple[int, list[NDArray[np.uint8]]]]:
            buffers = buffer.data.reshape(2, -1)
            for start in range(0, row_count, buffers.shape[1]):
                chunks = [chunk_buffer[: row_count - start] for chunk_buffer in buffers[: len(features)]]
                for feature, chunk in zip(features, chunks, strict=True):
                    file.read(feature * row_count + start, chunk)
                yield start, chunks

        def try_add_feature(bundle: FeatureBundle, feature: int, code_count: int) -> FeatureBundle | None:
            seen = table.data[: len(bundle.bins) * code_count]
            seen[:] = 0
            for _, chunks in iter_code_chunks(bundle.features[0], feature):
                storage.run(_mark_code_pairs, *chunks, code_count, seen)
                if np.count_nonzero(seen) > CODE_COUNT:
                    return None
            codes, feature_bins = np.divmod(pairs := np.flatnonzero(seen), code_count)
            bins = np.column_stack([bundle.bins[codes], feature_bins.astype(np.uint8)])
            extended_bundle = FeatureBundle(
                [*bundle.features, feature], bins, [*bundle.base_bins, int(np.bincount(feature_bins).argmax())]
            )
            if extended_bundle.term_count - bundle.term_count > row_count // _ROWS_PER_TERM + _FREE_TERMS:
                return None
            seen[pairs] = np.arange(len(pairs))
            for start, chunks in iter_code_chunks(bundle.features[0], feature):
                storage.run(_merge_codes, *chunks, code_count, seen)
                file.write(bundle.features[0] * row_count + start, chunks[0])
            return extended_bundle

        for feature in np.argsort(code_counts, kind="stable").tolist():
            code_count = int(code_counts[feature])
            if (
                bundles
                and code_count <= _MAX_BUNDLED_CODES
                and (extended_bundle := try_add_feature(bundles[-1], feature, code_count))
            ):
                bundles[-1] = extended_bundle
            else:
                bundles.append(FeatureBundle([feature], np.arange(code_count, dtype=np.uint8)[:, None], [0]))

        for bundle in bundles:
            counts = np.zeros((4, CODE_COUNT), np.int64)
            for _, chunks in iter_code_chunks(bundle.features[0]):
                storage.run(_count_codes, chunks[0], counts)
            totals = counts.sum(axis=0)
            bundle.default_code, bundle.stored_row_count = int(totals.argmax()), row_count - int(totals.max())
            bundle.is_sparse = bundle.stored_row_count < _MAX_SPARSE_DENSITY * row_count
    return sorted(bundles, key=lambda bundle: bundle.is_sparse)


@kernel
def _mark_code_pairs(
    machine: Machine | None,
    codes: NDArray[np.uint8],
    feature_codes: NDArray[np.uint8],
    code_count: int,
    seen: NDArray[np.uint8],
) -> None:
    for row in range(len(codes)):
        seen[np.uint32(int(codes[row]) * code_count + int(feature_codes[row]))] = 1
    charge(machine, STEP, len(codes))


@kernel
def _merge_codes(
    machine: Machine | None,
    codes: NDArray[np.uint8],
    feature_codes: NDArray[np.uint8],
    code_count: int,
    merged_codes: NDArray[np.uint8],
) -> None:
    for row in range(len(codes)):
        codes[row] = merged_codes[np.uint32(int(codes[row]) * code_count + int(feature_codes[row]))]
    charge(machine, STEP, len(codes))


@kernel
def _count_codes(machine: Machine | None, codes: NDArray[np.uint8], counts: NDArray[np.int64]) -> None:
    """Count codes in four tables, so that a run of one code has no store-to-load dependency."""
    for row in range(len(codes)):
        counts[row & 3, codes[row]] += 1
    charge(machine, STEP, len(codes))
