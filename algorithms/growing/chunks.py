"""Splitting a node of any size: its rows are read in chunks, and the chunks' split statistics are merged.

A chunk's statistics are sorted entries, one for each candidate, cell and class. They are sorted externally
if they do not fit in memory.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from algorithms.growing.job import Growth, Job, Node
from algorithms.growing.labels import add_label, compute_label_contribution, init_label_sums, is_splittable
from algorithms.growing.samples import partition_stably, row_of
from algorithms.growing.split_scoring import (
    MAX_TAG,
    SLOT_SHIFT,
    TAG_BITS,
    encode_entry_key,
    finish_scan,
    scan_entry,
    start_scan,
)
from algorithms.growing.split_search import SearchState
from algorithms.tables.external_sort import ExternalSorter
from algorithms.tables.table import Cells, ColumnViews, cell_at
from sim import LOOKUP, STEP, Array, Machine, charge, kernel, load


def compute_min_chunk_bytes(candidate_count: int) -> int:
    """Return the minimum size of the sorter, whose free half must fit the entries of a few rows."""
    return max(ExternalSorter.MIN_BYTES, 8 * 16 * candidate_count)


def create_statistics_sorter(job: Job, max_entries: int, reserved_bytes: int = 0) -> ExternalSorter:
    """Return a sorter for split statistics that uses all free memory but `reserved_bytes`."""

    def combine_entries(entries: Array, count: int) -> int:
        return job.storage.run(_combine_entries, entries.data, count, job.shape.classes == 0) if count else 0

    # With weights, the scan counts rows by their entries, so those must stay separate.
    size_bytes = job.storage.free_bytes - reserved_bytes
    return ExternalSorter(job.storage, max_entries, size_bytes, None if job.table.weighting else combine_entries)


def split_in_chunks(growth: Growth, node: Node) -> list[Node]:
    """Split one node, and return its children, if it has any."""
    storage, search, source = growth.job.storage, growth.job.search, growth.table.source
    growth.select_node(node)
    storage.run(_init_label_sums, search, source.labels, growth.samples)
    for batch_index, batch in enumerate(growth.job.iter_candidate_batches()):
        if not _search_batch(growth, node, np.array(batch), add_labels=batch_index == 0):
            break
    if not growth.job.write_node(growth.tree):
        return []
    column = source.values.slice_from_column(int(search.split["feature"]))
    with storage.scratch("samples", np.int64, node.count) as scratch:
        middle = storage.run(
            partition_stably, column, search.split, growth.samples, node.start, node.stop, scratch.array
        )
    return growth.create_children(node, middle)


def _search_batch(growth: Growth, node: Node, features: NDArray[Any], add_labels: bool) -> bool:
    """Search `features` in one pass over the rows. Return False if the labels show that the node is a leaf."""
    storage, search, source = growth.job.storage, growth.job.search, growth.table.source
    with create_statistics_sorter(growth.job, node.count * len(features)) as sorter:
        start = node.start
        while start < node.stop:
            stop = min(node.stop, start + sorter.available_entry_count // len(features))
            entries = sorter.entries.data[2 * sorter.entry_count :]
            storage.run(_read_chunk, search, source, growth.samples, start, stop, features, entries, add_labels)
            sorter.commit_entries((stop - start) * len(features))
            start = stop
        if not is_splittable(search):
            return False
        slot = -1
        for words in sorter.iter_sorted_blocks():
            slot = storage.run(_scan_block, search, words, features, slot)
    storage.run(_finish_scan, search)
    return True


@kernel
def _init_label_sums(machine: Machine | None, search: SearchState, labels: Cells, samples: Array) -> None:
    init_label_sums(machine, search, labels, samples)


@kernel
def _read_chunk(
    machine: Machine | None,
    search: SearchState,
    source: ColumnViews,
    samples: Array,
    start: int,
    stop: int,
    features: NDArray[Any],
    entries: NDArray[Any],
    add_labels: bool,
) -> None:
    """Write one entry for each sample and candidate, reading the table in the order that it is stored."""
    candidate_count, count = len(features), stop - start
    is_row_major = source.keys.row_stride > source.keys.column_stride
    for index in range(count):
        sample = load(machine, samples, start + index)
        if add_labels:
            add_label(machine, search, source.labels, sample)
        tag, weighted_sum = compute_label_contribution(machine, search, source.labels, sample)
        for slot in range(candidate_count):
            offset = 2 * (slot * count + index)
            if is_row_major:
                entries[offset] = encode_entry_key(
                    slot, cell_at(machine, source.keys, row_of(sample), features[slot]), tag
                )
            else:  # The entry stores the row until its column is read.
                entries[offset] = (row_of(sample) << TAG_BITS) | tag
            entries[offset + 1] = weighted_sum
    for slot in range(0 if is_row_major else candidate_count):
        for offset in range(2 * slot * count, 2 * (slot + 1) * count, 2):
            cell = cell_at(machine, source.keys, entries[offset] >> TAG_BITS, features[slot])
            entries[offset] = encode_entry_key(slot, cell, entries[offset] & MAX_TAG)
    charge(machine, LOOKUP, count)
    charge(machine, STEP, 4 * count * candidate_count)


@kernel
def _combine_entries(machine: Machine | None, words: NDArray[Any], count: int, is_regression: bool) -> int:
    """Merge adjacent entries that are equivalent for the scan, and return the new entry count."""
    last = 0
    for offset in range(2, 2 * count, 2):
        key, tag = words[offset], words[offset] & MAX_TAG
        if is_regression and key >> TAG_BITS == words[last] >> TAG_BITS and (words[last] & MAX_TAG) + tag <= MAX_TAG:
            words[last] += tag
            words[last + 1] += words[offset + 1]
        elif not is_regression and key == words[last]:
            words[last + 1] += words[offset + 1]
        else:
            last += 2
            words[last], words[last + 1] = key, words[offset + 1]
    charge(machine, STEP, 4 * count)
    return last // 2 + 1


@kernel
def _scan_block(
    machine: Machine | None, search: SearchState, words: NDArray[Any], features: NDArray[Any], slot: int
) -> int:
    """Scan sorted entries, continuing with the candidate at `slot`. Return the last slot scanned."""
    for offset in range(0, len(words), 2):
        if words[offset] >> SLOT_SHIFT != slot:
            if slot >= 0:
                finish_scan(machine, search)
            slot = words[offset] >> SLOT_SHIFT
            start_scan(search, features[slot])
        scan_entry(search, words[offset], words[offset + 1])
    charge(machine, STEP, 3 * len(words))
    return slot


@kernel
def _finish_scan(machine: Machine | None, search: SearchState) -> None:
    finish_scan(machine, search)
