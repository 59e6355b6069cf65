"""Columns of one node's rows, loaded into buffers that the node's descendants reuse."""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import numpy as np
from numpy.typing import NDArray

from algorithms.growing.custom_split_search import run_custom_search
from algorithms.growing.feature_search import SCRATCH_PADDING_WORDS, search_feature
from algorithms.growing.job import Growth, Node
from algorithms.growing.samples import partition_stably, row_of, sample_of, weight_of
from algorithms.growing.split_search import SearchState
from algorithms.growing.subtree import count_queue_words, grow_subtree
from algorithms.tables.encoding import Shape
from algorithms.tables.table import ColumnViews, create_cell_view, gather_cells
from sim import STEP, Array, Machine, charge, kernel, load, store


class LoadedRows(ExitStack):
    """Buffers for the labels and `slots` features of a node's rows, which are renumbered from 0.

    Nodes have disjoint rows, so each descendant can load different features into the slots.
    """

    @staticmethod
    def size_bytes(shape: Shape, count: int, slots: int) -> int:
        """Return the memory for `count` rows: their cells, table positions, samples and scratch words."""
        return count * (4 * (slots + shape.label_cell_count + 1) + 8 + 16) + 8 * SCRATCH_PADDING_WORDS

    @staticmethod
    def subtree_bytes(shape: Shape, count: int) -> int:
        """Return the memory that `finish_subtree` needs for `count` rows."""
        return LoadedRows.size_bytes(shape, count, shape.features) + 8 * count_queue_words(shape, count)

    def __init__(self, growth: Growth, node: Node, slots: int) -> None:
        super().__init__()
        self._growth, self._storage, self._shape = growth, growth.job.storage, growth.job.shape
        self._offset, self._slot_count = node.start, slots
        self._slot_features: dict[int, list[int | None]] = {}

        column_count = slots + self._shape.label_cell_count
        self._cells = create_cell_view(
            self._allocate_buffer(np.int32, node.count * column_count), node.count, column_count, "columns"
        )
        self._source = ColumnViews(self._cells, self._cells.slice_from_column(slots), self._cells)
        self._positions = self._allocate_buffer(np.int32, node.count).data
        self._samples = self._allocate_buffer(np.int64, node.count)
        self._scratch = self._allocate_buffer(np.int64, 2 * node.count + SCRATCH_PADDING_WORDS)
        growth.select_node(node, self._offset)
        self._storage.run(_load_samples, growth.samples, node.start, self._samples.data, self._positions)

    def finish_subtree(self, node: Node) -> None:
        """Load every feature of `node`, and grow its subtree with no further reads."""
        growth, search = self._growth, self._growth.job.search
        self._load_columns(node, [(column, column) for column in range(growth.table.data.columns)])
        if growth.job.search_split is None:
            queue = self._allocate_buffer(np.int64, count_queue_words(self._shape, node.count))
            arrays = self._samples, self._scratch, queue
            self._storage.run(grow_subtree, search, self._source, *arrays, growth.tree, self._offset)
            return
        stack, self._slot_features[node.node_id] = [node], list(range(self._slot_count))
        while stack:
            node = stack.pop()
            if growth.must_be_leaf(node):
                self._slot_features.pop(node.node_id)
                growth.select_node(node, self._offset)
                growth.sum_labels(self._source.labels, self._samples)
                growth.job.write_node(growth.tree, self._offset)
            else:
                stack += self.split(node)

    def has_node(self, node: Node) -> bool:
        """Return whether `node` is a child of a node that was split in these buffers."""
        return node.node_id in self._slot_features

    def split(self, node: Node) -> list[Node]:
        """Split `node`, loading the candidates that are not in a slot yet. Return its children, if any."""
        growth, search = self._growth, self._growth.job.search
        growth.select_node(node, self._offset)
        has_labels = self.has_node(node)
        slot_features = self._slot_features.pop(node.node_id, [None] * self._slot_count)
        varying: set[int] = set()
        for batch_index, batch in enumerate(growth.job.iter_candidate_batches()):
            free_slots = [slot for slot, feature in enumerate(slot_features) if feature not in varying.union(batch)]
            columns = list(
                zip([feature for feature in batch if feature not in slot_features], free_slots, strict=False)
            )
            for feature, slot in columns:
                slot_features[slot] = feature
            if batch_index == 0 and not has_labels:  # The labels come in the same pass over the table.
                columns += [
                    (self._shape.features + k, self._slot_count + k) for k in range(self._shape.label_cell_count)
                ]
            self._load_columns(node, columns)
            if batch_index == 0 and not growth.sum_labels(self._source.labels, self._samples):
                break
            varying.update(
                feature for feature in batch if self._search_candidate(feature, slot_features.index(feature))
            )
        if not growth.job.write_node(growth.tree, self._offset):
            return []

        start, stop = node.start - self._offset, node.stop - self._offset
        column = self._cells.slice_from_column(slot_features.index(int(search.split["feature"])))
        middle = self._storage.run(partition_stably, column, search.split, self._samples, start, stop, self._scratch)
        self._storage.run(_store_samples, growth.samples, node.start, self._samples.data[start:stop], self._positions)
        children = growth.create_children(node, self._offset + middle)
        self._slot_features.update({child.node_id: slot_features.copy() for child in children})
        return children

    def close(self) -> None:
        self._slot_features.clear()
        super().close()

    def _search_candidate(self, feature: int, slot: int) -> bool:
        """Search one candidate, and return whether it is non-constant."""
        job = self._growth.job
        arguments = job.search, self._source, feature, slot, self._samples, self._scratch
        if job.search_split:
            return run_custom_search(job.search_split, self._storage, *arguments)
        return self._storage.run(_search_feature, *arguments)

    def _allocate_buffer(self, dtype: type, length: int) -> Array:
        return self.enter_context(self._storage.buffer(dtype, length)).array

    def _load_columns(self, node: Node, columns: Iterable[tuple[int, int]]) -> None:
        """For each (column, slot) pair, copy the node's rows of the table's column into the slot."""
        pairs = Array(np.array(sorted(columns), np.int64).reshape(-1))
        if len(pairs.data):
            samples = self._samples.data[node.start - self._offset : node.stop - self._offset]
            self._storage.run(_fill_row_pairs, samples, self._positions, self._scratch.data)
            self._storage.run(
                gather_cells, self._growth.table.data.cells, self._cells, self._scratch, node.count, pairs
            )


@kernel
def _load_samples(
    machine: Machine | None, samples: Array, start: int, local_samples: NDArray[Any], positions: NDArray[Any]
) -> None:
    for index in range(len(local_samples)):
        sample = load(machine, samples, start + index)
        local_samples[index], positions[index] = sample_of(index, weight_of(sample)), row_of(sample)
    charge(machine, STEP, len(local_samples))


@kernel
def _store_samples(
    machine: Machine | None, samples: Array, start: int, local_samples: NDArray[Any], positions: NDArray[Any]
) -> None:
    for index in range(len(local_samples)):
        store(
            machine,
            samples,
            start + index,
            sample_of(int(positions[row_of(local_samples[index])]), weight_of(local_samples[index])),
        )
    charge(machine, STEP, len(local_samples))


@kernel
def _fill_row_pairs(
    machine: Machine | None, local_samples: NDArray[Any], positions: NDArray[Any], pairs: NDArray[Any]
) -> None:
    for index in range(len(local_samples)):
        pairs[2 * index], pairs[2 * index + 1] = positions[row_of(local_samples[index])], row_of(local_samples[index])
    charge(machine, STEP, len(local_samples))


@kernel
def _search_feature(
    machine: Machine | None,
    search: SearchState,
    source: ColumnViews,
    feature: int,
    slot: int,
    samples: Array,
    scratch: Array,
) -> bool:
    search_feature(machine, search, source, feature, slot, samples, scratch)
    return bool(search.scan["distinct"] > 1)
