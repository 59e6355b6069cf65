"""Reordering a table so that rows in the same or adjacent leaves of a tree are contiguous."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from algorithms.growing.job import Growth, Job
from algorithms.growing.samples import is_routed_left
from algorithms.growing.tree import Tree, get_node
from algorithms.tables.external_sort import ExternalSorter
from algorithms.tables.sorting import sort_entries
from algorithms.tables.table import Cells, Matrix, Table, cell_at, create_cell_view, gather_cells
from sim import LOOKUP, STEP, Array, File, Machine, charge, kernel, load, store

FileFactory = Callable[[str, type, int], File]
"""Creates the copy: `storage.create` for a file, or `storage.scratch` for a builder's paged memory."""


def order_by_leaf(growth: Growth) -> Array:
    """Route every row through the grown tree, and return the row ids from the leftmost leaf to the rightmost."""
    storage, cells = growth.job.storage, growth.table.data.cells
    return order_by_key(growth.job, lambda start, keys: storage.run(_find_leaves, growth.tree, cells, start, keys))


def order_by_key(job: Job, find_keys: Callable[[int, NDArray[np.int64]], object]) -> Array:
    """Return the row ids sorted by key, within the budget. `find_keys(start, keys)` fills keys from row `start` on."""
    storage, row_count = job.storage, job.shape.rows
    order = job.enter_context(storage.scratch("origins", np.int32, row_count)).array
    # Finding the keys needs pages cached, such as a tree's, so the sorter leaves them half of the memory.
    size_bytes = max(ExternalSorter.MIN_BYTES, storage.free_bytes // 2)
    with storage.phase("rewrite"), ExternalSorter(storage, row_count, size_bytes) as sorter:
        start = 0
        while start < row_count:
            count = min(sorter.available_entry_count, row_count - start)
            entries = sorter.entries.data[2 * sorter.entry_count : 2 * (sorter.entry_count + count)]
            find_keys(start, entries[count:])
            storage.run(_add_row_ids, start, entries)
            sorter.commit_entries(count)
            start += count
        start = 0
        for words in sorter.iter_sorted_blocks():
            storage.run(_store_row_ids, words, order, start)
            start += len(words) // 2
    return order


def rewrite_table(job: Job, table: Table, order: Array, create_file: FileFactory) -> Table:
    """Return a copy of `table` with its rows in `order`, and close the original."""
    return table._replace(data=rewrite_matrix(job, "copy", table.data, order, create_file), original_row_ids=order)


def rewrite_matrix(job: Job, name: str, source: Matrix, order: Array, create_file: FileFactory) -> Matrix:
    """Write a copy of a matrix with its rows in `order`, and close the original.

    The copy is written sequentially. Each chunk that fits in memory is gathered in one forward pass.
    """
    storage, (_, row_count, column_count, layout) = job.storage, source
    copy = job.enter_context(create_file(name, np.int32, row_count * column_count))
    chunk_width = column_count if layout == "rows" else 1
    column_pairs = Array(np.arange(chunk_width).repeat(2))
    chunk_rows = max(1, min(row_count, storage.free_bytes // (4 * chunk_width + 16)))
    with (
        storage.phase("rewrite"),
        storage.buffer(np.int32, chunk_rows * chunk_width) as chunk,
        storage.buffer(np.int64, 2 * chunk_rows) as row_pairs,
    ):
        target = create_cell_view(chunk.array, chunk_rows, chunk_width, "rows")
        for column in range(0, column_count, chunk_width):
            for start in range(0, row_count, chunk_rows):
                count = min(chunk_rows, row_count - start)
                if column == 0 or chunk_rows < row_count:
                    storage.run(_fill_row_pairs, order, start, row_pairs.data[: 2 * count])
                    storage.run(sort_entries, row_pairs.array, count, job.search.sort_stack)
                storage.run(
                    gather_cells, source.cells.slice_from_column(column), target, row_pairs.array, count, column_pairs
                )
                copy.write(column * row_count + start * chunk_width, chunk.data[: count * chunk_width])
    source.file.close()
    return source._replace(file=copy)


@kernel
def _find_leaves(machine: Machine | None, tree: Tree, values: Cells, start: int, keys: NDArray[Any]) -> None:
    visit_count = 0
    for index in range(len(keys)):
        row = start + index
        node = get_node(machine, tree, 0, False)
        while node["feature"] >= 0:
            left = is_routed_left(node, cell_at(machine, values, row, node["feature"]))
            node = get_node(machine, tree, node["left"] + (0 if left else 1), False)
            visit_count += 1
        keys[index] = node["left"]
    charge(machine, LOOKUP, 2 * visit_count)


@kernel
def _add_row_ids(machine: Machine | None, start: int, entries: NDArray[Any]) -> None:
    """Expand the keys in the second half of `entries` to (key, row id) entries. Row ids break ties."""
    count = len(entries) // 2
    for index in range(count):
        key = entries[count + index]
        if not 0 <= key < 2**31:
            raise ValueError("a row's key must be from 0 to 2**31 - 1")
        entries[2 * index], entries[2 * index + 1] = (key << 32) | (start + index), start + index
    charge(machine, STEP, count)


@kernel
def _store_row_ids(machine: Machine | None, entries: NDArray[Any], order: Array, start: int) -> None:
    for index in range(len(entries) // 2):
        store(machine, order, start + index, entries[2 * index + 1])
    charge(machine, STEP, len(entries) // 2)


@kernel
def _fill_row_pairs(machine: Machine | None, order: Array, start: int, row_pairs: NDArray[Any]) -> None:
    for index in range(len(row_pairs) // 2):
        row_pairs[2 * index], row_pairs[2 * index + 1] = load(machine, order, start + index), index
    charge(machine, STEP, len(row_pairs) // 2)
