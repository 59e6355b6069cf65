"""Compressed column blocks, and the tables that map their codes to bins.

A block has each dense column's codes for its rows, padded by one cache line. The sparse columns follow: each one's
first entry (int32), all entries' rows (uint16), and their codes. A sparse column stores each code XOR its default
code, so a row without an entry has 0.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from algorithms.boosting.binning import Bins
from algorithms.boosting.block_cache import BlockCache
from algorithms.boosting.feature_bundling import FeatureBundle
from algorithms.boosting.intrinsics import CODE_COUNT, HISTOGRAM_STRIDE
from algorithms.tables.encoding import Floats
from sim import STEP, File, Machine, Storage, charge, inline, kernel
from sim.arena import CACHE_LINE_BYTES, Arena, ArrayShapes, round_up
from sim.compiler.simd import LANE_COUNT
from sim.machine.state import COPIED_BYTE, declare_fields

COLUMN_DTYPE = np.dtype(declare_fields("i4", "width default_code first_member stop_member first_term stop_term"))
MEMBER_DTYPE = np.dtype(declare_fields("i4", "feature column bin_count base_bin start width"))
"""A feature in its column. It has `width` words of a node's bin histogram from `start`, a multiple of LANE_COUNT."""
TERM_DTYPE = np.dtype(declare_fields("u2", "code offset"))
"""A code's sum is added to the bin at `offset`, relative to the start of the column's first member."""
_READ_BUFFER_BYTES = 2**23


class ColumnLayout(NamedTuple):
    columns: NDArray[Any]
    members: NDArray[Any]
    terms: NDArray[Any]
    code_to_bin: NDArray[np.uint8]
    """For each member, the bin of each stored code."""
    thresholds: Floats
    dense_count: int


class ColumnSizes(NamedTuple):
    """The sizes that determine the memory needed to grow trees."""

    dense_count: int
    sparse_count: int
    sparse_entry_count: int
    code_histogram_words: int
    """The length of a node's code histogram."""
    bin_histogram_words: int
    """The length of a node's bin histogram."""

    def compute_block_bytes(self, row_count: int) -> int:
        """Return an upper bound on the size of one block of `row_count` rows."""
        return self._compute_fixed_bytes(row_count) + round_up(
            3 * min(self.sparse_entry_count, self.sparse_count * row_count), CACHE_LINE_BYTES
        )

    def compute_total_bytes(self, row_count: int, block_count: int) -> int:
        """Return an upper bound on the size of `block_count` blocks of `row_count` rows each."""
        return block_count * (self._compute_fixed_bytes(row_count) + CACHE_LINE_BYTES) + round_up(
            3 * self.sparse_entry_count, CACHE_LINE_BYTES
        )

    def _compute_fixed_bytes(self, row_count: int) -> int:
        return self.dense_count * (row_count + CACHE_LINE_BYTES) + round_up(
            4 * (self.sparse_count + 1), CACHE_LINE_BYTES
        )


def get_column_shapes(column_count: int, feature_count: int, term_count: int) -> ArrayShapes:
    """Return the dtypes and shapes of the arrays that `ColumnLayout` owns."""
    shapes: ArrayShapes = {
        "columns": (COLUMN_DTYPE, (column_count,)),
        "members": (MEMBER_DTYPE, (feature_count,)),
        "terms": (TERM_DTYPE, (term_count,)),
    }
    return {**shapes, "code_to_bin": (np.uint8, (feature_count, CODE_COUNT))}


def build_column_layout(arena: Arena, bundles: list[FeatureBundle], bins: Bins) -> tuple[ColumnLayout, ColumnSizes]:
    """Allocate and fill the tables that describe `bundles` as columns."""
    shapes = get_column_shapes(
        len(bundles), len(bins.thresholds), sum(each.term_count - len(each.bins) for each in bundles)
    )
    dense_count = sum(not bundle.is_sparse for bundle in bundles)
    layout = ColumnLayout(**arena.allocate_arrays(shapes), thresholds=bins.thresholds, dense_count=dense_count)
    member = term = start = 0
    for column, bundle in enumerate(bundles):
        first_member, first_term, first_start = member, term, start
        stored_codes = np.arange(len(bundle.bins)) ^ (bundle.default_code * bundle.is_sparse)
        for feature, feature_bins, base_bin in zip(bundle.features, bundle.bins.T, bundle.base_bins, strict=True):
            width = round_up(int(bins.counts[1, feature]), LANE_COUNT)
            layout.members[member] = feature, column, bins.counts[0, feature], base_bin, start, width
            layout.code_to_bin[member, stored_codes] = feature_bins
            if len(bundle.features) > 1:
                codes = np.flatnonzero(feature_bins != base_bin)
                terms, term = layout.terms[term : term + len(codes)], term + len(codes)
                terms["code"], terms["offset"] = codes, feature_bins[codes].astype(np.int64) + start - first_start
            member, start = member + 1, start + width
        layout.terms[first_term:term].sort(order="code")  # Consecutive additions to one bin would stall.
        layout.columns[column] = (
            round_up(len(bundle.bins), LANE_COUNT),
            bundle.default_code,
            first_member,
            member,
            first_term,
            term,
        )
    entry_count = sum(bundle.stored_row_count for bundle in bundles[dense_count:])
    return layout, ColumnSizes(
        dense_count,
        len(bundles) - dense_count,
        entry_count,
        dense_count * HISTOGRAM_STRIDE + int(layout.columns["width"][dense_count:].sum()),
        start,
    )


def write_blocks(
    storage: Storage,
    file: File,
    bundles: list[FeatureBundle],
    layout: ColumnLayout,
    sizes: ColumnSizes,
    row_count: int,
    block_rows: int,
    cache: BlockCache,
) -> None:
    """Pack the columns that `bundle_features` left in `file` into blocks, and append them to `cache`."""
    with Arena(storage) as arena:
        block = arena.allocate_buffer(np.uint8, sizes.compute_block_bytes(block_rows) + CACHE_LINE_BYTES)
        chunk_rows = block_rows * max(
            1, min(len(cache.offsets), min(_READ_BUFFER_BYTES, storage.free_bytes) // (block_rows * len(bundles)))
        )
        slab = arena.allocate_arrays({"slab": (np.uint8, (len(bundles), chunk_rows))})["slab"]
        for first_row in range(0, row_count, chunk_rows):
            for bundle, column_codes in zip(bundles, slab, strict=True):
                file.read(bundle.features[0] * row_count + first_row, column_codes[: row_count - first_row])
            for start in range(0, min(chunk_rows, row_count - first_row), block_rows):
                stop = min(start + block_rows, row_count - first_row)
                cache.append(
                    block[
                        : round_up(
                            storage.run(_pack_block, layout, slab, start, stop, block_rows, block), CACHE_LINE_BYTES
                        )
                    ]
                )


@inline
def compute_dense_offset(column: int, block_rows: int) -> int:
    """Return the byte offset of a dense column in a block."""
    return column * (block_rows + CACHE_LINE_BYTES)


@inline
def get_sparse_arrays(
    layout: ColumnLayout, block: NDArray[np.uint8], block_rows: int
) -> tuple[NDArray[np.int32], NDArray[np.uint16], NDArray[np.uint8]]:
    """Return views of a block's sparse columns: entry offsets, rows and codes."""
    first = compute_dense_offset(layout.dense_count, block_rows)
    stop = first + 4 * (len(layout.columns) - layout.dense_count + 1)
    starts = block[first:stop].view(np.int32)
    return starts, block[stop : stop + 2 * starts[-1]].view(np.uint16), block[stop + 2 * starts[-1] :]


@kernel
def _pack_block(
    machine: Machine | None,
    layout: ColumnLayout,
    slab: NDArray[np.uint8],
    start: int,
    stop: int,
    block_rows: int,
    block: NDArray[np.uint8],
) -> int:
    """Pack rows `start` to `stop` of `slab` into `block`, and return its length in bytes."""
    starts, entry_count = get_sparse_arrays(layout, block, block_rows)[0], 0
    for column in range(len(slab)):
        column_codes, default_code = slab[column, start:stop], layout.columns[column]["default_code"]
        if column < layout.dense_count:
            out = block[compute_dense_offset(column, block_rows) :]
            for row in range(len(column_codes)):
                out[row] = column_codes[row]
        else:
            for row in range(len(column_codes)):
                entry_count += column_codes[row] != default_code
            starts[column - layout.dense_count + 1] = entry_count
    _, rows, codes = get_sparse_arrays(layout, block, block_rows)
    for column in range(layout.dense_count, len(slab)):
        column_codes, default_code = slab[column, start:stop], layout.columns[column]["default_code"]
        entry, end = starts[column - layout.dense_count], starts[column - layout.dense_count + 1]
        for row in range(len(column_codes)):
            if entry == end:
                break
            rows[np.uint32(entry)], codes[np.uint32(entry)] = row, column_codes[row] ^ default_code
            entry += column_codes[row] != default_code
    charge(machine, COPIED_BYTE, len(slab) * (stop - start))
    charge(machine, STEP, (len(slab) - layout.dense_count) * (stop - start))
    return int(compute_dense_offset(layout.dense_count, block_rows) + 4 * len(starts) + 3 * entry_count)
