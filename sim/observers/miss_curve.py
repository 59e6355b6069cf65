"""LRU's misses at every size of the cache, from one pass.

LRU's caches nest, so a reference hits in every cache larger than its page's depth in the stack of recent pages.
Each stack entry is a set bit at the timestamp of its last use, and a depth is a count of later bits. A 16-ary tree
over the words stores for each node the bits under its later siblings, excluding the current word.
When the timestamps run out, the stack is renumbered from zero.

A deleted page leaves a hole in the stack, since the caches that contained it now have a free frame. A reference
to a deeper page fills the topmost hole and leaves a new one.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sim.compiler.decorators import helper, inline, kernel
from sim.compiler.instructions import PREFETCH_DISTANCE, count_ones, prefetch_cache_line
from sim.compiler.simd import LANE_COUNT, add_to_prefix
from sim.jit import Record
from sim.machine.events import DELETED, USED
from sim.machine.state import Machine, allocate_aligned_zeros, create_record, declare_fields, ensure_capacity

_STACK_STATE = np.dtype(declare_fields("i8", "now references holes stop"))
_WORD_SHIFT = 5
_BIT_INDEX_MASK = (1 << _WORD_SHIFT) - 1
_TIMESTAMPS_PER_PAGE = 4


class _LruStack(NamedTuple):
    timestamps: NDArray[np.int64]
    """One more than each page's timestamp, or zero."""
    bitmap: NDArray[np.uint32]
    tree: NDArray[np.int32]
    holes: NDArray[np.int64]
    """A max-heap of timestamps."""
    hit_counts: NDArray[np.int64]
    """Indexed by stack distance."""
    state: Record


class MissCurve:
    """An observer. Its sizes are of the cache alone, with no prefetch: buffers and the kernel's records are extra."""

    kinds = USED | DELETED

    def __init__(self, page_bytes: int = 4096) -> None:
        self.page_bytes = page_bytes
        """`observe` replaces it with the machine's page size."""
        timestamps, holes, hits = (np.zeros(0, np.int64) for _ in range(3))
        self._stack = _LruStack(
            timestamps, np.zeros(0, np.uint32), np.zeros(0, np.int32), holes, hits, create_record(_STACK_STATE)
        )

    def observe(self, events: NDArray[Any], machine: Machine) -> None:
        page_shift = int(machine.cache["page_shift"])
        self.page_bytes = 1 << page_shift
        self._reserve_pages(len(machine.pages))
        _process_events(self._stack, events, page_shift)

    def record_references(self, pages: NDArray[np.uint32], stop: int) -> None:
        """Record references to `pages` without a machine. Every page id is below `stop`."""
        self._reserve_pages(stop)
        _process_references(self._stack, pages)

    @property
    def reference_count(self) -> int:
        return int(self._stack.state["references"])

    def compute_miss_counts(self) -> NDArray[np.int64]:
        """Return the misses of a cache of k pages at index k. The last element applies to all larger caches too."""
        hits = np.trim_zeros(self._stack.hit_counts[: self._stack.state["stop"]], "b")
        return np.cumsum(np.concatenate([[self.reference_count], -hits]), dtype=np.int64)

    def compute_miss_ratio(self, memory_bytes: int) -> float:
        """Return the miss ratio of an LRU cache of `memory_bytes`."""
        misses = self.compute_miss_counts()
        return int(misses[min(memory_bytes // self.page_bytes, len(misses) - 1)]) / max(1, self.reference_count)

    def _reserve_pages(self, stop: int) -> None:
        old_stack = self._stack
        if stop <= old_stack.state["stop"]:
            return
        old_stack.state["stop"] = stop
        timestamps, holes, hits = (
            ensure_capacity(array, stop) for array in (old_stack.timestamps, old_stack.holes, old_stack.hit_counts)
        )
        self._stack = old_stack._replace(timestamps=timestamps, holes=holes, hit_counts=hits)
        length = max(LANE_COUNT, 1 << (_TIMESTAMPS_PER_PAGE * stop >> _WORD_SHIFT).bit_length())
        if length > len(old_stack.bitmap):
            words = np.pad(old_stack.bitmap, (0, length - len(old_stack.bitmap)))
            self._stack = self._stack._replace(
                bitmap=words, tree=allocate_aligned_zeros(2 * length, np.dtype(np.int32))
            )
            _run_compaction(self._stack)


@inline
def _update_word_count(stack: _LruStack, word: int, change: int) -> int:
    """Add `change` to a committed word's bit count. Return the bits in the committed words after it."""
    later_count, level, width = 0, 0, len(stack.bitmap)
    while width > 1:
        later_count += int(stack.tree[np.uint64(level + word)])
        add_to_prefix(stack.tree, level + word, change)
        level, width, word = level + max(width, LANE_COUNT), width // LANE_COUNT, word // LANE_COUNT
    return later_count


@inline
def _commit_word(stack: _LruStack, word: int) -> None:
    _update_word_count(stack, word, count_ones(stack.bitmap[word]))


@inline
def _compute_rank(stack: _LruStack, timestamp: int) -> int:
    word = timestamp >> _WORD_SHIFT
    return int(stack.tree[word]) + count_ones(int(stack.bitmap[word]) & ((1 << (timestamp & _BIT_INDEX_MASK)) - 1))


@helper
def _compact_timestamps(stack: _LruStack) -> None:
    size = 0
    for word in range(len(stack.bitmap)):  # The tree is about to be rebuilt, so it can hold the ranks.
        stack.tree[word] = size
        size += count_ones(stack.bitmap[word])
    for page in range(stack.state["stop"]):
        if stack.timestamps[page]:
            stack.timestamps[page] = _compute_rank(stack, stack.timestamps[page] - 1) + 1
    for index in range(stack.state["holes"]):
        stack.holes[index] = _compute_rank(stack, stack.holes[index])
    for word in range(len(stack.bitmap)):
        stack.bitmap[word] = (1 << max(0, min(_BIT_INDEX_MASK + 1, size - (word << _WORD_SHIFT)))) - 1
    for node in range(len(stack.tree)):
        stack.tree[node] = 0
    for word in range(size >> _WORD_SHIFT):
        _commit_word(stack, word)
    stack.state["now"] = size


@kernel
def _run_compaction(stack: _LruStack) -> None:
    _compact_timestamps(stack)


@inline
def _compute_stack_distance(stack: _LruStack, timestamp: int, removed: int) -> int:
    """Return the number of entries above `timestamp`'s. If `removed` is 1, remove that entry too."""
    words, word, current_word = stack.bitmap, timestamp >> _WORD_SHIFT, stack.state["now"] >> _WORD_SHIFT
    depth = count_ones(int(words[word]) >> (timestamp & _BIT_INDEX_MASK)) - 1
    words[word] -= removed << (timestamp & _BIT_INDEX_MASK)
    if word != current_word:
        depth += count_ones(words[current_word]) + _update_word_count(stack, word, -removed)
    return depth


@helper
def _add_hole(stack: _LruStack, timestamp: int) -> None:
    index = stack.state["holes"]
    stack.state["holes"] += 1
    while index and stack.holes[(index - 1) // 2] < timestamp:
        stack.holes[index] = stack.holes[(index - 1) // 2]
        index = (index - 1) // 2
    stack.holes[index] = timestamp


@helper
def _fill_top_hole(stack: _LruStack) -> None:
    holes = stack.holes
    _compute_stack_distance(stack, holes[0], 1)
    stack.state["holes"] -= 1
    size, index = stack.state["holes"], 0
    while 2 * index + 1 < size:
        child = 2 * index + 1 + (2 * index + 2 < size and holes[2 * index + 2] > holes[2 * index + 1])
        if holes[child] < holes[size]:
            break
        holes[index], index = holes[child], child
    holes[index] = holes[size]


@inline
def _record_reference(stack: _LruStack, page: int) -> None:
    state = stack.state
    timestamp, now = stack.timestamps[page] - 1, state["now"]
    state["references"] += 1
    if timestamp >= 0 and timestamp == now - 1:
        stack.hit_counts[0] += 1
        return
    if state["holes"] and stack.holes[0] > timestamp:
        if timestamp >= 0:
            stack.hit_counts[_compute_stack_distance(stack, timestamp, 0)] += 1
            _add_hole(stack, timestamp)
        _fill_top_hole(stack)
    elif timestamp >= 0:
        stack.hit_counts[_compute_stack_distance(stack, timestamp, 1)] += 1
    stack.bitmap[now >> _WORD_SHIFT] |= 1 << (now & _BIT_INDEX_MASK)
    stack.timestamps[page] = state["now"] = now + 1
    if now + 1 == len(stack.bitmap) << _WORD_SHIFT:
        _compact_timestamps(stack)
    elif now & _BIT_INDEX_MASK == _BIT_INDEX_MASK:
        _commit_word(stack, now >> _WORD_SHIFT)


@kernel
def _process_events(stack: _LruStack, events: NDArray[Any], page_shift: int) -> None:
    for index in range(len(events)):
        if events[index, 0] == USED:
            _record_reference(stack, events[index, 1] >> page_shift)
        elif events[index, 0] == DELETED:
            for page in range(events[index, 1], events[index, 2]):
                if stack.timestamps[page]:
                    _add_hole(stack, stack.timestamps[page] - 1)
                    stack.timestamps[page] = 0


@kernel
def _process_references(stack: _LruStack, pages: NDArray[np.uint32]) -> None:
    for index in range(len(pages)):
        if index + PREFETCH_DISTANCE < len(pages):
            prefetch_cache_line(stack.timestamps, pages[index + PREFETCH_DISTANCE])
        _record_reference(stack, pages[index])
