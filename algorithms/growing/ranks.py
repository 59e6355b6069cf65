"""ranger's in-memory representation: a matrix of ranks, each column's distinct values, and a vector of labels."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from algorithms.growing.job import Job
from algorithms.tables.encoding import MISSING
from algorithms.tables.sorting import sort_by_key
from algorithms.tables.table import Cells, ColumnViews, Matrix, Table, cell_at, set_cell
from sim import LOOKUP, STEP, Array, Machine, charge, inline, kernel, load, store, touch

MAX_RANKED_CELLS = 2**31 - 2**16


class RankedTable(NamedTuple):
    table: Table
    ranks: Matrix
    labels: Matrix
    distinct_values: Array

    @property
    def source(self) -> ColumnViews:
        return ColumnViews(self.table.data.cells, self.labels.cells, self.ranks.cells, self.distinct_values)


def build_ranked_table(job: Job) -> RankedTable:
    """Build the ranked table one column at a time. Its arrays are paged, like the table."""
    storage, shape = job.storage, job.shape
    if shape.rows * shape.features > MAX_RANKED_CELLS:
        raise ValueError(f"a rank matrix holds at most {MAX_RANKED_CELLS:,} cells; use the on-demand builder")

    def create_scratch(name: str, length: int) -> Any:
        return job.enter_context(storage.scratch(name, np.int32, length))

    with storage.phase("ranking"):
        file = job.enter_context(storage.as_memory("table", job.table.data.file))
        table = job.table._replace(data=job.table.data._replace(file=file))
    ranks = Matrix(create_scratch("ranks", shape.rows * shape.features), shape.rows, shape.features, shape.layout)
    labels = Matrix(
        create_scratch("labels", shape.rows * shape.label_cell_count), shape.rows, shape.label_cell_count, "rows"
    )
    distinct = create_scratch("distinct", (shape.rows + 1) * shape.features + 1).array
    ranked = RankedTable(table, ranks, labels, distinct)
    with storage.phase("ranking"), storage.scratch("scratch", np.int64, 2 * shape.rows) as scratch:
        storage.run(_rank_columns, ranked.source, shape.rows, shape.features, scratch.array, job.search.sort_stack)
        storage.run(_copy_labels, table.source.labels, labels.cells, shape.rows, shape.label_cell_count)
    return ranked


@inline
def _find_cell_index(machine: Machine | None, distinct: Array, start: int, stop: int, cell: int) -> int:
    """Return the index of `cell` in the sorted range [start, stop) of `distinct`."""
    step_count = 0
    while stop - start > 1:
        middle = (start + stop) // 2
        start, stop = (middle, stop) if load(machine, distinct, middle) <= cell else (start, middle)
        step_count += 6
    charge(machine, STEP, step_count)
    return start


@kernel
def _rank_columns(
    machine: Machine | None,
    source: ColumnViews,
    row_count: int,
    feature_count: int,
    scratch: Array,
    stack: NDArray[Any],
) -> None:
    distinct, stop = source.distinct_values, feature_count + 1
    for feature in range(feature_count):
        for row in range(row_count):
            store(machine, scratch, 2 * row, cell_at(machine, source.values, row, feature) - MISSING)
        sort_by_key(machine, scratch, row_count, 0, stack)

        start, previous = stop, MISSING
        touch(machine, scratch, 0, 2 * row_count, False)
        for row in range(row_count):
            if scratch.data[2 * row] + MISSING != previous:
                previous = scratch.data[2 * row] + MISSING
                store(machine, distinct, stop, previous)
                stop += 1
        store(machine, distinct, feature, start)
        store(machine, distinct, feature + 1, stop)

        for row in range(row_count):
            cell = cell_at(machine, source.values, row, feature)
            rank = MISSING if cell == MISSING else _find_cell_index(machine, distinct, start, stop, cell) - start
            set_cell(machine, source.keys, row, feature, rank)
        charge(machine, LOOKUP, 3 * row_count)


@kernel
def _copy_labels(machine: Machine | None, source: Cells, target: Cells, row_count: int, column_count: int) -> None:
    for row in range(row_count):
        for column in range(column_count):
            set_cell(machine, target, row, column, cell_at(machine, source, row, column))
    charge(machine, LOOKUP, row_count)
