"""Dense ids for the pages of a trace, in order of first use, so that arrays need be no longer than the pages touched.

The table is open addressing with linear probing. A slot whose number is zero is empty.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sim.compiler.decorators import inline, kernel
from sim.compiler.instructions import PREFETCH_DISTANCE, prefetch_cache_line
from sim.errors import BudgetError
from sim.machine.state import LIST_COUNT, allocate_aligned_zeros
from sim.replay.records import OBJECT, Batch

SLOT = np.dtype([("page", "u8"), ("volume", "i4"), ("number", "u4")])
FIRST_PAGE_ID = LIST_COUNT

_FIBONACCI_MULTIPLIER, _VOLUME_STRIDE = np.uint64(0x9E3779B97F4A7C15), np.uint64(0x2545F4914F6CDD1D)
_BATCH_PAGES = 2**15
_MAX_PAGES = 2**30
_MAX_SPARSE_SLOT_COUNT = 2**20
"""Up to this size the table is at most a quarter full, for short probes. Beyond it, half."""


class ReferenceBatch(NamedTuple):
    """A batch's references to pages, or part of them. It never splits a record."""

    records: Batch
    page_ids: NDArray[np.uint32]
    record_indices: NDArray[np.uint32]
    """Each reference's record. Empty for objects, which make one reference each."""


class PageIndex:
    """A hash table from (volume, page) to a dense page id."""

    def __init__(self, page_bytes: int) -> None:
        self.next_id = FIRST_PAGE_ID
        """All ids so far are below this."""
        self._page_shift = page_bytes.bit_length() - 1
        self._slots = np.zeros(2**10, SLOT)

    def get_entries(self) -> NDArray[Any]:
        """Return a SLOT for each page so far, in no order."""
        return self._slots.compress(self._slots["number"] != 0)

    def iter_batches(self, batch: Batch) -> Iterator[ReferenceBatch]:
        """Yield the page references of `batch`, and assign ids to new pages."""
        if batch.dtype == OBJECT:
            yield ReferenceBatch(batch, self.assign_object_ids(batch), np.zeros(0, np.uint32))
            return
        while len(batch):
            record_count, count = _compute_batch_size(batch, self._page_shift)
            self._reserve_slots(count)
            references = ReferenceBatch(batch[:record_count], np.empty(count, np.uint32), np.empty(count, np.uint32))
            self.next_id = _assign_extent_ids(self._slots, self._hash_shift, self.next_id, references, self._page_shift)
            yield references
            batch = batch[record_count:]

    def assign_object_ids(self, objects: Batch) -> NDArray[np.uint32]:
        """Return the page id of each non-empty object."""
        self._reserve_slots(len(objects))
        page_ids = np.empty(len(objects), np.uint32)
        self.next_id, count = _assign_object_ids(self._slots, self._hash_shift, self.next_id, objects, page_ids)
        return page_ids[:count]

    @property
    def _hash_shift(self) -> int:
        return 65 - len(self._slots).bit_length()

    def _reserve_slots(self, count: int) -> None:
        if self.next_id + count > _MAX_PAGES:
            raise BudgetError(f"the trace touches more than {_MAX_PAGES:,} pages; use larger pages")
        length = len(self._slots)
        while (self.next_id + count) * (4 if length < _MAX_SPARSE_SLOT_COUNT else 2) > length:
            length *= 4 if 4 * length <= _MAX_SPARSE_SLOT_COUNT else 2
        if length > len(self._slots):
            old_slots, self._slots = self._slots, allocate_aligned_zeros(length, SLOT)
            _rehash_slots(old_slots, self._slots, self._hash_shift)


@inline
def _hash_page(page: np.uint64, volume: int, hash_shift: int) -> int:
    """Fibonacci hashing spreads neighbouring pages evenly, and keeps the slots in order when the table grows."""
    mixed = np.multiply(np.add(page, np.multiply(np.uint64(volume), _VOLUME_STRIDE)), _FIBONACCI_MULTIPLIER)
    return int(np.int64(mixed >> np.uint64(hash_shift)))


@inline
def _get_or_insert_id(slots: NDArray[Any], hash_shift: int, page: np.uint64, volume: int, next_id: int) -> int:
    """Return the id of `page`, after inserting it as `next_id` if it is new."""
    index = _hash_page(page, volume, hash_shift)
    while True:
        slot = slots[np.uint64(index)]
        if slot["number"] == 0:
            slot["page"], slot["volume"], slot["number"] = page, volume, next_id
            return next_id
        if slot["page"] == page and slot["volume"] == volume:
            return int(slot["number"])
        index = (index + 1) & (len(slots) - 1)


@kernel
def _rehash_slots(old_slots: NDArray[Any], slots: NDArray[Any], hash_shift: int) -> None:
    occupied_count = 0
    for index in range(len(old_slots)):  # Packing them first saves a branch that cannot be predicted.
        old_slots[occupied_count] = old_slots[index]
        occupied_count += old_slots[index]["number"] != 0
    for index in range(occupied_count):
        _get_or_insert_id(
            slots, hash_shift, old_slots[index]["page"], old_slots[index]["volume"], int(old_slots[index]["number"])
        )


@kernel
def _assign_object_ids(
    slots: NDArray[Any], hash_shift: int, next_id: int, objects: Batch, page_ids: NDArray[np.uint32]
) -> tuple[int, int]:
    count = 0
    for index in range(len(objects)):
        if index + PREFETCH_DISTANCE < len(objects):
            home_index = _hash_page(objects[index + PREFETCH_DISTANCE]["id"], 0, hash_shift)
            prefetch_cache_line(slots, home_index)
            prefetch_cache_line(slots, home_index + 2)  # A probe may run on into the next line.
        if objects[index]["size"]:
            page_id = _get_or_insert_id(slots, hash_shift, objects[index]["id"], 0, next_id)
            page_ids[np.uint64(count)] = page_id
            next_id += page_id == next_id
            count += 1
    return next_id, count


@inline
def _compute_page_range(extent: Any, page_shift: int) -> tuple[int, int]:
    """Return `extent`'s first page, and the page after its last."""
    first = int(np.int64(extent["offset"] >> np.uint64(page_shift)))
    end = int(np.int64(extent["offset"] & np.uint64((1 << page_shift) - 1))) + int(extent["size"])
    return first, first + ((end - 1) >> page_shift) + 1 if extent["size"] else first


@kernel
def _compute_batch_size(extents: Batch, page_shift: int) -> tuple[int, int]:
    """Return the record count and the reference count of the next ReferenceBatch."""
    record_count = count = 0
    while record_count < len(extents) and count < _BATCH_PAGES:
        first, stop = _compute_page_range(extents[record_count], page_shift)
        record_count, count = record_count + 1, count + stop - first
    return record_count, count


@kernel
def _assign_extent_ids(
    slots: NDArray[Any], hash_shift: int, next_id: int, references: ReferenceBatch, page_shift: int
) -> int:
    count, extents = 0, references.records
    for index in range(len(extents)):
        upcoming_extent = extents[min(index + PREFETCH_DISTANCE // 4, len(extents) - 1)]
        first, end = _compute_page_range(upcoming_extent, page_shift)
        for page in range(first, min(end, first + PREFETCH_DISTANCE)):
            prefetch_cache_line(slots, _hash_page(np.uint64(page), upcoming_extent["volume"], hash_shift))
        first, end = _compute_page_range(extents[index], page_shift)
        for page in range(first, end):
            page_id = _get_or_insert_id(slots, hash_shift, np.uint64(page), extents[index]["volume"], next_id)
            references.page_ids[count], references.record_indices[count] = page_id, index
            next_id += page_id == next_id
            count += 1
    return next_id
