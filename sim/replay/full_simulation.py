"""A trace on the full simulator: each volume is a file, and each record a read() or a write().

The simulator keeps a record for every page of a file, so ranges far from any reference are omitted.
`machine.device_offsets` has the original offsets of the rest, so a disk's seeks span the real distances.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from sim.compiler.decorators import kernel
from sim.machine.cache import flush_pages
from sim.machine.faults import copy_bytes
from sim.machine.spec import MachineSpec
from sim.machine.state import ABSENT, MAX_ORDER, Machine
from sim.replay.page_index import FIRST_PAGE_ID, ReferenceBatch
from sim.replay.records import EXTENT, OBJECT, Batch
from sim.simulated import SimulatedStorage


class FullSimulation:
    """Replays a trace on a `SimulatedStorage`, with prefetch, writeback and device timing."""

    def __init__(self, spec: MachineSpec, touched: NDArray[Any], future: NDArray[np.int32] | None) -> None:
        """`touched` has a SLOT for each page of the trace."""
        self.storage = SimulatedStorage(spec, future=future)
        self.miss_count = self.missed_record_count = 0
        self._page_by_id = np.zeros(FIRST_PAGE_ID + len(touched), np.int64)
        touched = touched[np.lexsort((touched["page"], touched["volume"]))]
        volumes = np.split(touched, np.flatnonzero(np.diff(touched["volume"])) + 1) if len(touched) else []
        files = [self._add_file(volume) for volume in volumes]

        device_offsets = np.zeros(len(self.storage.machine.pages), np.int64)
        end = np.zeros(1, np.int64)
        for first, pages in files:  # The volumes lie end to end. Only differences count, so the sums may wrap.
            device_offsets[first : first + len(pages)] = end + pages.view(np.int64) * spec.page_bytes
            end = device_offsets[first + len(pages) - 1 :][:1] + spec.page_bytes
        self.storage.machine = self.storage.machine._replace(device_offsets=device_offsets)

    def _add_file(self, volume: NDArray[Any]) -> tuple[int, NDArray[np.uint64]]:
        """Return the file's first page, and for each of its pages the volume's page that it stands for."""
        spec, touched = self.storage.spec, np.ascontiguousarray(volume["page"])
        window = -(-spec.effective_readahead_bytes // spec.page_bytes)
        max_window = max(window, int(self.storage.machine.cache["max_request_pages"])) if window else 0
        offsets, length = _compact_pages(touched, window, max_window)
        file = self.storage.wrap_array("trace", np.broadcast_to(np.uint8(0), length * spec.page_bytes))
        first = file.array.address // spec.page_bytes
        self._page_by_id[volume["number"]] = first + offsets
        repeats = np.diff(offsets[1:], prepend=0, append=length)
        return first, np.repeat(touched - offsets.astype(np.uint64), repeats) + np.arange(length, dtype=np.uint64)

    def replay_batch(self, batch: ReferenceBatch) -> None:
        """Replay the records of `batch`, and update the miss counts."""
        extents = batch.records
        if extents.dtype == OBJECT:
            extents = np.zeros(len(batch.page_ids), EXTENT)
            extents["size"] = self.storage.spec.page_bytes
        misses, missed_records = _copy_extents(self.storage.machine, extents, self._page_by_id[batch.page_ids])
        self.miss_count, self.missed_record_count = self.miss_count + misses, self.missed_record_count + missed_records
        self.storage.drain()

    def flush_dirty_pages(self) -> None:
        """Write what is still dirty."""
        flush_pages(self.storage.machine, FIRST_PAGE_ID, len(self.storage.machine.pages))


def _compact_pages(touched: NDArray[np.uint64], window: int, max_window: int) -> tuple[NDArray[np.int64], int]:
    """Return compact offsets for the sorted pages, and their file's length. A large read can use `max_window`."""
    starts = np.flatnonzero(np.diff(touched) > 2 * max_window + 1) + 1
    offsets = np.zeros(len(touched), np.int64)
    return offsets, _assign_page_offsets(
        touched, np.concatenate([[0], starts, [len(touched)]]), window, max_window, offsets
    )


@kernel
def _assign_page_offsets(
    touched: NDArray[Any], starts: NDArray[Any], window: int, max_window: int, offsets: NDArray[Any]
) -> int:
    """Align each range for the largest folio that fits in it, and leave two readahead windows after it."""
    next_offset = 0
    for range_index in range(len(starts) - 1):
        start, stop = starts[range_index], starts[range_index + 1]
        length = int(np.int64(touched[stop - 1] - touched[start])) + 1
        margin = 2 * max(window, min(4 * length, max_window))
        alignment = 1
        while 2 * alignment <= min(length + margin, 1 << MAX_ORDER):
            alignment *= 2
        next_offset += start == 0 and touched[0] != 0  # Readahead treats a read of a file's first page as a stream.
        next_offset += int(np.int64(touched[start] & np.uint64(alignment - 1)) - next_offset) & (alignment - 1)
        for index in range(start, stop):
            offsets[index] = next_offset + np.int64(touched[index] - touched[start])
        next_offset += length + margin + 1
    return next_offset


@kernel
def _copy_extents(machine: Machine, extents: Batch, pages: NDArray[np.int64]) -> tuple[int, int]:
    """Return the pages that were absent when their record came, and the records that had any."""
    shift = machine.cache["page_shift"]
    index = misses = missed_records = 0
    for extent in extents:
        if extent["size"] == 0:
            continue
        address = (pages[index] << shift) + np.int64(extent["offset"] & np.uint64((1 << shift) - 1))
        end, previous_misses = address + extent["size"], misses
        for page in range(pages[index], ((end - 1) >> shift) + 1):
            misses += machine.pages[page]["access"] == ABSENT
            index += 1
        missed_records += misses > previous_misses
        while address < end:  # A policy that needs next uses gets one page at a time.
            stop = min(end, (address | ((1 << shift) - 1)) + 1) if len(machine.next_uses) else end
            copy_bytes(machine, address, stop - address, extent["write"] != 0)
            address = stop
    return misses, missed_records
