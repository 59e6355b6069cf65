"""The search of one candidate in one pass over a node's rows: by a histogram of ranks if it is small, else by sorting.

The scratch array has two words per row of the node, plus SCRATCH_PADDING_WORDS.
"""

from algorithms.growing.labels import compute_label_contribution
from algorithms.growing.samples import PREFETCH_DISTANCE, prefetch_cell, row_of
from algorithms.growing.split_scoring import TAG_BITS, encode_entry_key, finish_scan, scan_cell, scan_entry, start_scan
from algorithms.growing.split_search import SearchState
from algorithms.tables.encoding import MAX_CELL, MISSING
from algorithms.tables.sorting import sort_by_key
from algorithms.tables.table import ColumnViews, cell_at
from sim import LOOKUP, STEP, Array, Machine, charge, helper, inline, load, store, touch

SCRATCH_PADDING_WORDS = 32


@inline
def _scan_sorted_rows(
    machine: Machine | None, search: SearchState, source: ColumnViews, column: int, samples: Array, scratch: Array
) -> None:
    start, count = search.node["start"], search.node["stop"] - search.node["start"]
    for index in range(count):
        sample = load(machine, samples, start + index)
        prefetch_cell(machine, source.keys, samples, start + index + PREFETCH_DISTANCE, column)
        cell = cell_at(machine, source.keys, row_of(sample), column)
        tag, weighted_sum = compute_label_contribution(machine, search, source.labels, sample)
        store(machine, scratch, 2 * index, encode_entry_key(0, cell, tag))
        scratch.data[2 * index + 1] = weighted_sum
    sort_by_key(machine, scratch, count, TAG_BITS, search.sort_stack)
    touch(machine, scratch, 0, 2 * count, False)
    for index in range(count):
        scan_entry(search, scratch.data[2 * index], scratch.data[2 * index + 1])
    charge(machine, STEP, 6 * count)


@inline
def _scan_rank_histogram(
    machine: Machine | None,
    search: SearchState,
    source: ColumnViews,
    column: int,
    samples: Array,
    scratch: Array,
    level_count: int,
) -> None:
    """Level 0 counts the missing values, and level r + 1 those of rank r."""
    class_count, counts = search.node["classes"], scratch.data
    level_width = class_count if class_count else 2
    touch(machine, scratch, 0, level_count * level_width, True)
    for index in range(level_count * level_width):
        counts[index] = 0
    for index in range(search.node["start"], search.node["stop"]):
        sample = load(machine, samples, index)
        prefetch_cell(machine, source.keys, samples, index + PREFETCH_DISTANCE, column)
        offset = level_width * max(0, cell_at(machine, source.keys, row_of(sample), column) + 1)
        tag, weighted_sum = compute_label_contribution(machine, search, source.labels, sample)
        if class_count:
            store(machine, scratch, offset + tag, counts[offset + tag] + weighted_sum)
        else:
            store(machine, scratch, offset, counts[offset] + tag)
            counts[offset + 1] += weighted_sum

    touch(machine, scratch, 0, level_count * level_width, False)
    for level in range(level_count):
        cell, offset = level - 1 if level else MISSING, level * level_width
        for class_index in range(class_count):
            if counts[offset + class_index]:
                scan_cell(search, cell, class_index, counts[offset + class_index])
        if not class_count and counts[offset]:
            scan_cell(search, cell, counts[offset], counts[offset + 1])
    charge(machine, STEP, 3 * level_count * level_width + 4 * (search.node["stop"] - search.node["start"]))


@helper
def search_feature(
    machine: Machine | None,
    search: SearchState,
    source: ColumnViews,
    feature: int,
    column: int,
    samples: Array,
    scratch: Array,
) -> None:
    """Update the best split with the candidate `feature`, whose keys are in `column`."""
    count = search.node["stop"] - search.node["start"]
    level_count = 0
    if len(source.distinct_values.data):
        level_count = (
            1 + load(machine, source.distinct_values, feature + 1) - load(machine, source.distinct_values, feature)
        )
    start_scan(search, feature)
    if 0 < level_count * max(2, search.node["classes"]) <= 2 * count + SCRATCH_PADDING_WORDS:
        _scan_rank_histogram(machine, search, source, column, samples, scratch, level_count)
    else:
        _scan_sorted_rows(machine, search, source, column, samples, scratch)
    charge(machine, LOOKUP, count)
    finish_scan(machine, search)


@inline
def convert_ranks_to_cells(machine: Machine | None, search: SearchState, source: ColumnViews) -> None:
    """Convert the bounds of the best split to table cells, if the search ran on ranks."""
    split = search.split
    if len(source.distinct_values.data) and split["feature"] >= 0:
        first = load(machine, source.distinct_values, split["feature"])
        split["low"] = load(machine, source.distinct_values, first + split["low"])
        if split["high"] != MAX_CELL:
            split["high"] = load(machine, source.distinct_values, first + split["high"])
