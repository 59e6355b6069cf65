"""An example builder, with an idea that the paper lacks: a node's rows are compacted into a separate file.

The paper reorganizes the table once, for all trees, so a node's rows still share their blocks with others. Here,
whenever a node has shrunk to 1/`shrink` of the rows in its file, they are copied into a new one. Its descendants then
read dense blocks, at the cost of the writes. It replaces the loading stage, and grows the exact forest.
"""

from contextlib import ExitStack
from dataclasses import replace

import numpy as np

from algorithms.builders import on_demand
from algorithms.growing.chunks import split_in_chunks
from algorithms.growing.job import Growth, Node
from algorithms.growing.loaded import LoadedRows
from algorithms.growing.samples import row_of, sample_of, weight_of
from algorithms.tables.table import Cells, Table, cell_at, set_cell
from sim import STEP, Array, Machine, charge, kernel, load, store

order_rows = None


def grow(growth: Growth, *, shrink: float = 4.0) -> None:
    """Grow the subtree of `growth.root`, compacting each node that has under 1/`shrink` of its file's rows."""
    storage, shape = growth.job.storage, growth.job.shape
    with ExitStack() as exit_stack:
        stack = [growth.root]
        while stack:
            node = stack.pop()
            if growth.must_be_leaf(node) or storage.fits(LoadedRows.subtree_bytes(shape, node.count)):
                on_demand.grow(replace(growth, root=node))
            elif node.count * shrink < growth.table.shape.rows:
                grow(replace(growth, root=node, table=compact_rows(growth, node, exit_stack)), shrink=shrink)
                exit_stack.close()
            else:
                stack += split_node(growth, node)


def split_node(growth: Growth, node: Node) -> list[Node]:
    """Split `node` in memory if its candidates fit, or else in chunks. Return its children."""
    job = growth.job
    slot_count = job.spec.candidate_count(job.shape.features)
    if not job.storage.fits(LoadedRows.size_bytes(job.shape, node.count, slot_count)):
        return split_in_chunks(growth, node)
    with LoadedRows(growth, node, slot_count) as rows:
        return rows.split(node)


def compact_rows(growth: Growth, node: Node, exit_stack: ExitStack) -> Table:
    """Copy the node's rows into a new table, and point its samples there."""
    storage, source = growth.job.storage, growth.table.data
    file = exit_stack.enter_context(storage.create("copy", np.int32, node.count * source.columns))
    target = Table.over(file, replace(growth.table.shape, rows=node.count, layout="rows"))
    storage.run(move_rows, source.cells, target.data.cells, source.columns, growth.samples, node.start, node.stop)
    return target


@kernel
def move_rows(
    machine: Machine | None, source: Cells, target: Cells, column_count: int, samples: Array, start: int, stop: int
) -> None:
    """Copy the rows. `load`, `store`, `cell_at` and `set_cell` trace page accesses, and `charge` adds CPU time."""
    for row in range(stop - start):
        sample = load(machine, samples, start + row)
        for column in range(column_count):
            set_cell(machine, target, row, column, cell_at(machine, source, row_of(sample), column))
        store(machine, samples, start + row, sample_of(row, weight_of(sample)))
    charge(machine, STEP, 3 * column_count * (stop - start))
