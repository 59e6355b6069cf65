"""Count the cells of each batch into the profilers of their columns."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from harness.datasets.columns.token_cache import TokenCache
from harness.datasets.columns.type_inference import ColumnProfiler, TokenGroup
from harness.datasets.reader import Batch


class CellCounter:
    def __init__(self, profilers: Sequence[ColumnProfiler | None]) -> None:
        """`profilers` has one item for each column of the batches: None if the column needs no profiling."""
        self._profilers, self._token_cache = profilers, TokenCache()
        self._group_ids: dict[TokenGroup | None, int] = {None: 0}
        self._numeric_cell_counts = np.zeros(len(profilers), np.int64)
        self._text_profilers: dict[int, ColumnProfiler] = {}
        self.row_count = 0

    def add_batch(self, batch: Batch) -> dict[int, ColumnProfiler]:
        """Count `batch`. If it has a new token, return all profilers that have seen text, by column index."""
        has_grown = False

        def assign_group_id(index: int, code: int, cell: str) -> int:
            nonlocal has_grown
            if (profiler := self._profilers[index]) is None:
                return 0
            has_grown, self._text_profilers[index] = True, profiler
            group = profiler.classify_token(
                cell, lambda: self.row_count + int((batch.numbers[:, index] == code).argmax())
            )
            return self._group_ids.setdefault(group, len(self._group_ids))

        if len(batch.strings.column_indices):
            group_ids = self._token_cache.lookup_values(batch.strings, assign_group_id).astype(np.intp)
            counts = np.bincount(group_ids, batch.strings.cell_counts).astype(np.int64)
            for group, count in zip(self._group_ids, counts.tolist(), strict=False):
                if group:
                    group.cell_count += count
        for index, cells in batch.timestamps.items():
            if profiler := self._profilers[index]:
                profiler.add_timestamps(cells)
        self._numeric_cell_counts += _count_numeric_cells(batch)
        self.row_count += batch.row_count
        if has_grown:
            self.update_numeric_counts(self._text_profilers)
        return self._text_profilers if has_grown else {}

    def update_numeric_counts(self, indices: Iterable[int]) -> None:
        """Copy the numeric cell counts to the profilers of the columns at `indices`."""
        for index in indices:
            if profiler := self._profilers[index]:
                profiler.numeric_cell_count = int(self._numeric_cell_counts[index])


def _count_numeric_cells(batch: Batch) -> NDArray[np.int64]:
    """Return, for each column, the number of cells that the reader delivered as numbers."""
    counts = np.full(batch.numbers.shape[1], batch.row_count)
    if batch.numbers.dtype.kind == "f" and (is_missing := np.isnan(batch.numbers)).any():
        counts -= is_missing.sum(axis=0, dtype=np.int32)
    counts[batch.strings.column_indices] = counts[list(batch.timestamps)] = 0
    return counts
