"""External merge sort: sorted runs are spilled to a file, and merged as they are read back."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np
from numpy.typing import NDArray

from algorithms.tables.sorting import SORT_STACK_WORDS, sort_entries
from sim import STEP, Array, File, Machine, Storage, charge, kernel

_MAX_FAN_IN = 15
_FINISHED = -1

Run = tuple[int, int]
"""The start and stop offsets of a sorted run in the file, in words."""


class ExternalSorter(ExitStack):
    """Sorts (key, value) entries by key within `size_bytes` of memory.

    The caller writes entries into `entries`, from index `entry_count` on, and then calls `commit_entries`.
    """

    MIN_BYTES = 16 * 16 * (_MAX_FAN_IN + 1)

    def __init__(
        self, storage: Storage, max_entries: int, size_bytes: int, combine: Callable[[Array, int], int] | None = None
    ) -> None:
        """Allocate the buffer for a sort of at most `max_entries` entries.

        `combine(entries, count)` merges adjacent sorted entries in place, and returns the new count.
        """
        super().__init__()
        self._storage, self._max_entries, self._size_bytes, self._combine = storage, max_entries, size_bytes, combine
        self.capacity = min(max_entries, size_bytes // 16)
        self.entries = self.enter_context(storage.buffer(np.int64, 2 * self.capacity)).array
        self.entry_count = 0
        self._committed_count = self._pending_count = 0
        self._stack = np.empty(SORT_STACK_WORDS, np.int64)
        self._file: File | None = None
        self._runs: list[Run] = []

    @staticmethod
    def compute_disk_bytes(entry_count: int, size_bytes: int) -> int:
        """Return the peak size of the run files. A multi-pass merge needs two files at once."""
        return 16 * entry_count * ((16 * entry_count > size_bytes) + (16 * entry_count > _MAX_FAN_IN * size_bytes))

    @property
    def available_entry_count(self) -> int:
        """The free entries in the buffer: at least half of `capacity`, until `max_entries` have been committed."""
        return self.capacity - self.entry_count

    @property
    def load_factor(self) -> float:
        """The size of the entries so far divided by `size_bytes`. Above 1, they do not fit in memory."""
        return (8 * (self._runs[-1][1] if self._runs else 0) + 16 * self.entry_count) / self._size_bytes

    def commit_entries(self, count: int) -> None:
        """Sort `count` newly written entries into the buffer, and spill it if it is more than half full."""
        self._committed_count += count
        self.entry_count += count
        self._storage.run(sort_entries, self.entries, self.entry_count, self._stack)
        if self._combine:
            self.entry_count = self._combine(self.entries, self.entry_count)
        if self.entry_count > self.capacity // 2 and self._committed_count < self._max_entries:
            self._spill_buffer()

    def extend(self, keys: NDArray[Any], values: NDArray[Any]) -> None:
        """Copy entries into the buffer, and commit them whenever it is full."""
        while len(keys):
            chunk_length = min(len(keys), self.available_entry_count - self._pending_count)
            words = self.entries.data[2 * (self.entry_count + self._pending_count) :][: 2 * chunk_length]
            words[::2], words[1::2], keys, values = (
                keys[:chunk_length],
                values[:chunk_length],
                keys[chunk_length:],
                values[chunk_length:],
            )
            self._pending_count += chunk_length
            if self._pending_count == self.available_entry_count:
                self._commit_pending_entries()

    def _commit_pending_entries(self) -> None:
        count, self._pending_count = self._pending_count, 0
        if count:
            self.commit_entries(count)

    def iter_sorted_blocks(self) -> Iterator[NDArray[Any]]:
        """Yield all entries in key order, as blocks of words. Each block is overwritten by the next."""
        self._commit_pending_entries()
        if self._file is None:
            yield self.entries.data[: 2 * self.entry_count]
            return
        if self.entry_count:
            self._spill_buffer()
        fan_in = min(_MAX_FAN_IN, max(2, self.entries.data.nbytes // self._storage.block_bytes - 1))
        while len(self._runs) > fan_in:
            assert self._file is not None
            file, runs = self._file, self._runs
            self._file, self._runs = None, []
            with file:
                for first in range(0, len(runs), fan_in):
                    self._write_run(self._merge_runs(file, runs[first : first + fan_in]))
        assert self._file is not None
        yield from self._merge_runs(self._file, self._runs)

    def _spill_buffer(self) -> None:
        self._write_run(iter([self.entries.data[: 2 * self.entry_count]]))
        self.entry_count = 0

    def _write_run(self, blocks: Iterator[NDArray[Any]]) -> None:
        if self._file is None:
            self._file = self.enter_context(self._storage.create("runs", np.int64, 2 * self._max_entries))
        start = stop = self._runs[-1][1] if self._runs else 0
        for block in blocks:
            self._file.write(stop, block)
            stop += len(block)
        self._runs.append((start, stop))

    def _merge_runs(self, file: File, runs: list[Run]) -> Iterator[NDArray[Any]]:
        """Yield the merged `runs`. The buffer is divided into one segment per run and one for the output."""
        words = self.entries.data
        segment_words = self.capacity // (len(runs) + 1) * 2
        output = words[len(runs) * segment_words :]
        read_offsets = [start for start, _ in runs]
        heads, ends = np.zeros((2, len(runs)), np.int64)
        output_length = 0
        while (heads != _FINISHED).any():
            for run in np.flatnonzero(heads == ends).tolist():
                length = min(segment_words, runs[run][1] - read_offsets[run])
                file.read(read_offsets[run], words[run * segment_words : run * segment_words + length])
                read_offsets[run] += length
                heads[run], ends[run] = run * segment_words if length else _FINISHED, run * segment_words + length
            output_length = self._storage.run(_merge_until_refill, words, heads, ends, output, output_length)
            if output_length == len(output):
                yield output
                output_length = 0
        yield output[:output_length]


@kernel
def _merge_until_refill(
    machine: Machine | None,
    words: NDArray[Any],
    heads: NDArray[Any],
    ends: NDArray[Any],
    output: NDArray[Any],
    output_length: int,
) -> int:
    """Merge until `output` is full or a run's segment is exhausted. Return the new `output_length`."""
    initial_length = output_length
    while output_length < len(output):
        min_run = -1
        for run in range(len(heads)):
            if heads[run] != _FINISHED and (min_run < 0 or words[heads[run]] < words[heads[min_run]]):
                min_run = run
        if min_run < 0:
            break
        output[output_length], output[output_length + 1] = words[heads[min_run]], words[heads[min_run] + 1]
        output_length += 2
        heads[min_run] += 2
        if heads[min_run] == ends[min_run]:
            break
    charge(machine, STEP, (output_length - initial_length) // 2 * (4 + len(heads)))
    return output_length
