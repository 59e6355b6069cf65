"""In-place sorting of entries. An entry is two adjacent int64 words: a non-negative key and a value."""

from typing import Any

from numpy.typing import NDArray

from sim import STEP, Array, Machine, charge, helper, inline, kernel, touch

SORT_STACK_WORDS = 4 * 64
"""Each partition halves the key range, so the stack has at most 63 frames of four words."""

_MAX_INSERTION_SORT_ENTRIES = 12
_ENTRIES_PER_TOUCH = 32  # The granularity of page accesses: the smallest page contains this many entries.


@inline
def _sort_by_insertion(words: NDArray[Any], start: int, stop: int, shift: int) -> None:
    for index in range(start + 1, stop):
        key, value = words[2 * index], words[2 * index + 1]
        hole = index
        while hole > start and words[2 * hole - 2] >> shift > key >> shift:
            words[2 * hole], words[2 * hole + 1] = words[2 * hole - 2], words[2 * hole - 1]
            hole -= 1
        words[2 * hole], words[2 * hole + 1] = key, value


@inline
def _partition_entries(
    machine: Machine | None, entries: Array, start: int, stop: int, shift: int, low: int, high: int
) -> tuple[int, int, int]:
    """Partition without branches at the midpoint of [low, high]. Return the boundary and the keys beside it."""
    words, pivot = entries.data, low + (high - low) // 2
    middle, left_max, right_min = start, low, high
    for block_start in range(start, stop, _ENTRIES_PER_TOUCH):
        block_stop, previous_middle = min(block_start + _ENTRIES_PER_TOUCH, stop), middle
        for index in range(block_start, block_stop):
            word, value = words[2 * index], words[2 * index + 1]
            words[2 * index], words[2 * index + 1] = words[2 * middle], words[2 * middle + 1]
            words[2 * middle], words[2 * middle + 1] = word, value
            key = word >> shift
            middle += key <= pivot
            left_max = max(left_max, key if key <= pivot else low)
            right_min = min(right_min, high if key <= pivot else key)
        touch(machine, entries, 2 * block_start, 2 * block_stop, True)
        touch(machine, entries, 2 * previous_middle, 2 * min(middle + 1, block_stop), True)
    return middle, left_max, right_min


@helper
def sort_by_key(machine: Machine | None, entries: Array, count: int, shift: int, stack: NDArray[Any]) -> None:
    """Sort the first `count` entries by `key >> shift`, in at most one pass per key bit."""
    words = entries.data
    if count < 2:
        return
    touch(machine, entries, 0, 2 * count, False)
    low = high = words[0] >> shift
    for index in range(1, count):
        low, high = min(low, words[2 * index] >> shift), max(high, words[2 * index] >> shift)

    start, stop, stack_size, step_count = 0, count, 0, count
    while True:
        if low < high and stop - start > _MAX_INSERTION_SORT_ENTRIES:
            step_count += 3 * (stop - start) + 40
            middle, left_max, right_min = _partition_entries(machine, entries, start, stop, shift, low, high)
            stack[stack_size], stack[stack_size + 1], stack[stack_size + 2], stack[stack_size + 3] = (
                middle,
                stop,
                right_min,
                high,
            )
            stack_size += 4
            stop, high = middle, left_max
            continue
        if low < high:
            step_count += 20 * (stop - start)
            touch(machine, entries, 2 * start, 2 * stop, True)
            _sort_by_insertion(words, start, stop, shift)
        if stack_size == 0:
            break
        stack_size -= 4
        start, stop, low, high = stack[stack_size], stack[stack_size + 1], stack[stack_size + 2], stack[stack_size + 3]
    charge(machine, STEP, step_count)


@kernel
def sort_entries(machine: Machine | None, entries: Array, count: int, stack: NDArray[Any]) -> None:
    """Sort the first `count` entries by key."""
    sort_by_key(machine, entries, count, 0, stack)
