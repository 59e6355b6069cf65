"""Binning: map each value to a one-byte bin, in two passes over the table.

A feature with at most `max_bin` distinct values gets one bin per value. Any other is cut at the quantiles of a sample
of its values that are neither missing nor zero. Neither depends on the memory budget or the thread count.
Missing values get the bin after the feature's last.
"""

from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from algorithms.boosting.intrinsics import CODE_COUNT, write_bit_indices
from algorithms.boosting.targets import Targets, compute_chunk_rows, iter_chunks
from algorithms.growing.hashing import draw_random
from algorithms.tables.encoding import MAX_CELL, MISSING, Dictionaries, Floats, compute_threshold, decode_cell
from algorithms.tables.table import Cells, Table
from sim import STEP, File, Machine, Storage, charge, helper, inline, kernel
from sim.arena import Arena, ArrayShapes, compute_arrays_bytes
from sim.compiler.instructions import compute_bit_length, count_ones
from sim.compiler.simd import LANE_COUNT, WORD_LANE_COUNT, load_lanes, load_word_lanes, pack_mask
from sim.jit import Record
from sim.machine.state import declare_fields
from sim.system.threads import WorkerPool

_MAX_SAMPLE_SIZE, _HASH_SLOT_COUNT, _TILE_ROWS = 2**14, 1024, 128
_VALIDATION_LEVEL = -1
"""The sampling level of a validation row. The padding after a chunk has a lower level."""
_FEATURE_STATS_DTYPE = np.dtype(
    [*declare_fields("i8", "distinct_count has_missing zero_count sample_size min_level"), ("padding", "i8", 3)]
)


class Bins(NamedTuple):
    counts: NDArray[np.int32]
    """Row 0 has each feature's bin count. Row 1 has its code count, which is 1 more if it has missing values."""
    thresholds: Floats
    """The inclusive upper bound of each feature's bins."""


class _FeatureSketches(NamedTuple):
    """The distinct values and a quantile sample of each feature in a batch."""

    stats: NDArray[Any]
    distinct_cells: NDArray[np.int32]
    """A hash table of cells."""
    sampled_cells: NDArray[np.int32]
    column_buffer: NDArray[np.int32]
    """This and `row_indices` are scratch space for the thread whose first feature has this index."""
    row_indices: NDArray[np.uint16]
    sample_levels: NDArray[np.int8]
    """A row has level k or more with probability 1 in 2^k. A full sample drops its lowest level."""


def get_bin_shapes(feature_count: int) -> ArrayShapes:
    """Return the dtypes and shapes of the arrays in `Bins`."""
    return {"counts": (np.int32, (2, feature_count)), "thresholds": (np.float64, (feature_count, CODE_COUNT))}


def _get_sketch_shapes(feature_count: int, row_count: int) -> ArrayShapes:
    size = feature_count, min(_MAX_SAMPLE_SIZE, row_count + 1)
    shapes: ArrayShapes = {
        "stats": (_FEATURE_STATS_DTYPE, (feature_count,)),
        "distinct_cells": (np.int32, (feature_count, _HASH_SLOT_COUNT)),
    }
    scratch: ArrayShapes = {
        "column_buffer": (np.int32, (feature_count, WORD_LANE_COUNT)),
        "row_indices": (np.uint16, (feature_count, 2 * WORD_LANE_COUNT)),
    }
    return {**shapes, **scratch, "sampled_cells": (np.int32, size), "sample_levels": (np.int8, size)}


def compute_min_binning_bytes(feature_count: int, row_count: int) -> int:
    """Return the minimum buffer size that `bin_table` needs."""
    return (
        4 * (CODE_COUNT + LANE_COUNT) * feature_count
        + compute_arrays_bytes(_get_sketch_shapes(1, row_count)) * 4 // 3
        + 64 * (feature_count + 64)
    )


def bin_table(
    storage: Storage,
    worker_pool: WorkerPool,
    table: Table,
    dictionaries: Dictionaries,
    max_bin: int,
    targets: Targets,
    bins: Bins,
) -> File:
    """Fill `bins`, and return a file with the table's codes in feature-major order."""
    row_count, feature_count = table.shape.rows, table.shape.features
    with Arena(storage) as arena:
        cuts = arena.allocate_arrays({"cuts": (np.int32, (feature_count, CODE_COUNT + LANE_COUNT))})["cuts"]
        batch_size = min(
            feature_count, storage.free_bytes * 3 // 4 // compute_arrays_bytes(_get_sketch_shapes(1, row_count))
        )
        for first in range(0, feature_count, batch_size):
            with Arena(storage) as sketch_arena:
                sketches = _FeatureSketches(
                    **sketch_arena.allocate_arrays(
                        _get_sketch_shapes(min(batch_size, feature_count - first), row_count)
                    )
                )
                _sketch_table(storage, worker_pool, table, targets, sketches, first, max_bin)
                for index, stats in enumerate(sketches.stats):
                    sketches.distinct_cells[index].sort()
                    sketches.sampled_cells[index, : stats["sample_size"] * (stats["distinct_count"] > max_bin)].sort()
                storage.run(_compute_bin_thresholds, sketches, first, max_bin, dictionaries, bins, cuts)

        chunk_rows = compute_chunk_rows(table, storage.free_bytes // 2)
        codes = arena.allocate_arrays({"codes": (np.uint8, (feature_count, chunk_rows))})["codes"]
        with ExitStack() as on_failure:
            file = on_failure.enter_context(storage.create("codes", np.uint8, feature_count * row_count))
            for first, chunk_length, cells in iter_chunks(storage, table, chunk_rows):
                worker_pool.run_workers(
                    lambda thread_index, cells=cells, chunk_length=chunk_length: storage.run(  # type: ignore[misc]
                        _map_to_bins,
                        cells,
                        chunk_length,
                        bins.counts,
                        cuts,
                        codes,
                        thread_index,
                        worker_pool.thread_count,
                    )
                )
                for feature in range(feature_count):
                    file.write(feature * row_count + first, codes[feature, :chunk_length])
            on_failure.pop_all()
        return file


def _sketch_table(
    storage: Storage,
    worker_pool: WorkerPool,
    table: Table,
    targets: Targets,
    sketches: _FeatureSketches,
    first_feature: int,
    max_bin: int,
) -> None:
    sketches.distinct_cells[:] = MAX_CELL
    chunk_rows = compute_chunk_rows(table, storage.free_bytes - WORD_LANE_COUNT)
    with storage.buffer(np.int8, chunk_rows + WORD_LANE_COUNT) as levels:
        for first_row, row_count, cells in iter_chunks(storage, table, chunk_rows):
            if first_feature == 0:
                targets.add_chunk(first_row, row_count, cells)
            _draw_sample_levels(first_row, row_count, targets.training_row_stop, levels.data)
            arguments = cells.slice_from_column(first_feature), row_count, levels.data, sketches, max_bin
            worker_pool.run_workers(
                lambda thread_index: storage.run(_sketch_chunk, *arguments, thread_index, worker_pool.thread_count)  # noqa: B023
            )


@kernel
def _draw_sample_levels(first_row: int, row_count: int, training_row_stop: int, levels: NDArray[np.int8]) -> None:
    for row in range(len(levels)):
        level = (
            62 - compute_bit_length(draw_random(0, first_row + row))
            if first_row + row < training_row_stop
            else _VALIDATION_LEVEL
        )
        levels[row] = level if row < row_count else _VALIDATION_LEVEL - 1


@inline
def _insert_distinct_cell(stats: Record, slots: NDArray[np.int32], cell: int) -> None:
    slot = (cell * 0x61C88647 >> 22) & (_HASH_SLOT_COUNT - 1)
    while slots[slot] != cell:
        if slots[slot] == MAX_CELL:
            slots[slot], stats["distinct_count"] = cell, stats["distinct_count"] + 1
        else:
            slot = (slot + 1) & (_HASH_SLOT_COUNT - 1)


@inline
def _add_to_sample(stats: Record, sample: NDArray[np.int32], levels: NDArray[np.int8], cell: int, level: int) -> None:
    sample_size = stats["sample_size"]
    sample[sample_size], levels[sample_size] = cell, level
    sample_size += level >= stats["min_level"]
    while sample_size == _MAX_SAMPLE_SIZE:
        sample_size, stats["min_level"] = 0, stats["min_level"] + 1
        for index in range(_MAX_SAMPLE_SIZE):
            sample[sample_size], levels[sample_size] = sample[index], levels[index]
            sample_size += levels[index] >= stats["min_level"]
    stats["sample_size"] = sample_size


@kernel
def _sketch_chunk(
    machine: Machine | None,
    cells: Cells,
    row_count: int,
    levels: NDArray[np.int8],
    sketches: _FeatureSketches,
    max_bin: int,
    thread_index: int,
    thread_count: int,
) -> None:
    """Add a chunk to this thread's sketches. Rows are filtered 64 at a time by bit masks."""
    data, stride, feature_count, step_count = cells.array.data, cells.row_stride, len(sketches.stats), 0
    column, row_indices = (
        sketches.column_buffer[feature_count * thread_index // thread_count],
        sketches.row_indices[feature_count * thread_index // thread_count],
    )
    for start in range(0, row_count, WORD_LANE_COUNT):
        word_levels = load_word_lanes(levels, start)
        training_mask = pack_mask(word_levels >= 0)
        for index in range(
            feature_count * thread_index // thread_count, feature_count * (thread_index + 1) // thread_count
        ):
            stats, slots, sample, sample_levels = (
                sketches.stats[index],
                sketches.distinct_cells[index],
                sketches.sampled_cells[index],
                sketches.sample_levels[index],
            )
            offset = cells.offset + start * stride + index * cells.column_stride
            for row in range(min(WORD_LANE_COUNT, row_count - start)):
                column[row] = data[np.uint64(offset + row * stride)]
            zero_mask, missing_mask = (
                pack_mask(load_word_lanes(column, 0) == 0) & training_mask,
                pack_mask(load_word_lanes(column, 0) == MISSING),
            )
            stats["has_missing"] |= (missing_mask & pack_mask(word_levels >= _VALIDATION_LEVEL)) != 0
            stats["zero_count"] += count_ones(zero_mask)
            if stats["distinct_count"] <= max_bin and zero_mask:
                _insert_distinct_cell(stats, slots, 0)
            nonzero_count = (
                write_bit_indices(training_mask & ~(zero_mask | missing_mask), 0, row_indices, 0)
                if stats["distinct_count"] <= max_bin
                else 0
            )
            for row in range(nonzero_count):
                _insert_distinct_cell(stats, slots, int(column[row_indices[row]]))
            sampled_count = write_bit_indices(
                pack_mask(word_levels >= int(stats["min_level"])) & ~(zero_mask | missing_mask), 0, row_indices, 0
            )
            for row in range(sampled_count):
                _add_to_sample(
                    stats, sample, sample_levels, column[row_indices[row]], levels[start + int(row_indices[row])]
                )
            step_count += WORD_LANE_COUNT + nonzero_count + 2 * sampled_count
    charge(machine, STEP, step_count)


@helper
def compute_cut_point(dictionaries: Dictionaries, feature: int, low: int, high: int) -> tuple[int, float]:
    """Return the greatest cell that goes left, and the threshold, for a split between cells `low` and `high`."""
    threshold = compute_threshold(dictionaries, feature, low, high)
    while high - low > 1 and threshold < np.inf:
        middle = (low + high) >> 1
        low, high = (middle, high) if decode_cell(dictionaries, feature, middle) <= threshold else (low, middle)
    if high == MAX_CELL or not dictionaries.is_binned[feature]:
        return high - 1, threshold
    return low, decode_cell(dictionaries, feature, low)


@inline
def _find_next_run(values: NDArray[np.int32], start: int, zero_count: int) -> tuple[int, int, int]:
    """Return the next value of a sorted sample, its run length and its end. `zero_count` implicit zeros remain."""
    if zero_count and (start == len(values) or values[start] > 0):
        return 0, zero_count, start
    stop = start + 1
    while stop < len(values) and values[stop] == values[start]:
        stop += 1
    return int(values[start]), stop - start, stop


@helper
def _find_quantile_cuts(
    values: NDArray[np.int32], zero_count: int, cap: int, total: int, max_bins: int, cut_neighbors: NDArray[Any]
) -> tuple[int, int]:
    """Cut a sample into at most `max_bins` equal shares of `total`, counting each value at most `cap` times.

    Return the cut count and the actual capped total. `cut_neighbors` receives the two cells around each cut.
    """
    start = cut_count = cumulative_count = bin_size = last_cell = 0
    while start < len(values) or zero_count:
        cell, run_length, start = _find_next_run(values, start, zero_count)
        zero_count, run_length = zero_count * (cell != 0), min(run_length, cap)
        if (
            bin_size
            and cut_count < max_bins - 1
            and (2 * bin_size + run_length) * (max_bins - cut_count) > 2 * (total - cumulative_count + bin_size)
        ):
            cut_neighbors[2 * cut_count], cut_neighbors[2 * cut_count + 1], cut_count, bin_size = (
                last_cell,
                cell,
                cut_count + 1,
                0,
            )
        cumulative_count, bin_size, last_cell = cumulative_count + run_length, bin_size + run_length, cell
    return cut_count, cumulative_count


@kernel
def _compute_bin_thresholds(
    machine: Machine | None,
    sketches: _FeatureSketches,
    first_feature: int,
    max_bin: int,
    dictionaries: Dictionaries,
    bins: Bins,
    cuts: NDArray[np.int32],
) -> None:
    for index in range(len(sketches.stats)):
        stats, feature, cut_neighbors = (
            sketches.stats[index],
            first_feature + index,
            sketches.distinct_cells[index, _HASH_SLOT_COUNT // 2 :],
        )
        values, zero_count = sketches.distinct_cells[index, : stats["distinct_count"]], 0
        if stats["distinct_count"] > max_bin:
            values, zero_count = (
                sketches.sampled_cells[index, : stats["sample_size"]],
                -(-stats["zero_count"] >> stats["min_level"]),
            )
        missing = int(stats["has_missing"])
        max_bins, cap, total = min(max_bin, CODE_COUNT - missing), len(values) + zero_count, 0
        while True:  # Cap a frequent value at one bin's share, so that it does not use up the other bins.
            cut_count, capped_total = _find_quantile_cuts(values, zero_count, cap, total, max_bins, cut_neighbors)
            charge(machine, STEP, 3 * len(values))
            if capped_total == total:
                break
            cap, total = min(cap, -(-capped_total // max_bins)), capped_total
        for cut in range(CODE_COUNT):
            cuts[feature, cut], bins.thresholds[feature, cut] = MAX_CELL, np.inf
        for cut in range(cut_count):
            cut_point = compute_cut_point(
                dictionaries, feature, int(cut_neighbors[2 * cut]), int(cut_neighbors[2 * cut + 1])
            )
            cuts[feature, cut], bins.thresholds[feature, cut] = cut_point
        for part in range(LANE_COUNT):
            cuts[feature, CODE_COUNT + part] = cuts[feature, part * LANE_COUNT + LANE_COUNT - 1]
        bins.counts[0, feature], bins.counts[1, feature] = cut_count + 1, cut_count + 1 + missing
        charge(machine, STEP, 100 * cut_count + 10 * len(values))


@kernel
def _map_to_bins(
    machine: Machine | None,
    cells: Cells,
    row_count: int,
    bin_counts: NDArray[np.int32],
    cuts: NDArray[np.int32],
    codes: NDArray[np.uint8],
    thread_index: int,
    thread_count: int,
) -> None:
    """Write this thread's rows' codes. The cuts are 16 vectors plus one of their maxima: two comparisons per search."""
    data, stride, stop = cells.array.data, cells.row_stride, row_count * (thread_index + 1) // thread_count
    for start in range(row_count * thread_index // thread_count, stop, _TILE_ROWS):
        for feature in range(len(cuts)):
            feature_cuts, out, bin_count = (
                cuts[feature],
                codes[feature, start : min(stop, start + _TILE_ROWS)],
                bin_counts[0, feature],
            )
            offset, vector_maxima = (
                cells.offset + start * stride + feature * cells.column_stride,
                load_lanes(feature_cuts, CODE_COUNT),
            )
            for row in range(len(out)):
                cell = data[np.uint64(offset + row * stride)]
                first_cut = LANE_COUNT * count_ones(pack_mask(vector_maxima < cell)) if bin_count > LANE_COUNT else 0
                out[row] = (
                    bin_count
                    if cell == MISSING
                    else first_cut + count_ones(pack_mask(load_lanes(feature_cuts, first_cut) < cell))
                )
            charge(machine, STEP, 2 * len(out))
