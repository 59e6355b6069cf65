"""The rules that Linux's readahead has had for years. A file's stream is its last window: `start` and `size`,
with the marker `lookahead` pages before the end.
"""

from sim.compiler.decorators import helper, inline
from sim.jit import Record
from sim.machine.lists import Pages
from sim.machine.state import ABSENT
from sim.plugins import (
    FAULT_AROUND,
    FAULT_CACHED,
    FAULT_MARKER,
    FAULT_MISS,
    FAULT_RETRY,
    READ_MARKER,
    READ_MISS,
    SWAP_HIT,
    SWAP_MISS,
)

_MMAP_MISS_THRESHOLD, _MAX_MMAP_MISS_COUNT = 100, 1000
_SWAP_CLUSTER_PAGES = 8


@inline
def _round_up_to_power_of_two(value: int) -> int:
    power = 1
    while power < value:
        power *= 2
    return power


@inline
def _compute_initial_size(requested_pages: int, max_pages: int) -> int:
    size = _round_up_to_power_of_two(requested_pages)
    return 4 * size if size <= max_pages // 32 else 2 * size if size <= max_pages // 4 else max_pages


@inline
def _compute_next_size(size: int, max_pages: int) -> int:
    return 4 * size if size < max_pages // 16 else 2 * size if size <= max_pages // 2 else max_pages


@inline
def _set_window(window: Record, file: Record, start: int, size: int, lookahead: int, order: int) -> None:
    file["start"], file["size"], file["lookahead"], file["order"] = start, size, lookahead, order
    window["first"], window["stop"], window["marker"] = start, start + size, start + size - lookahead
    window["order"] = order


@inline
def _compute_max_size(window: Record, requested_pages: int) -> int:
    """A large read may raise the window to the device's largest request."""
    return int(max(window["max_pages"], min(requested_pages, window["max_request_pages"])))


@inline
def _plan_sync_readahead(window: Record, file: Record, pages: Pages, page: int) -> None:
    requested_pages = window["stop"] - page
    max_pages = _compute_max_size(window, requested_pages)
    if page == file["first"] or requested_pages > max_pages or 0 <= page - file["last_read"] <= 1:
        size = _compute_initial_size(requested_pages, max_pages)
        _set_window(window, file, page, size, size - requested_pages if size > requested_pages else size // 2, 0)
        return
    cached_count = 0
    while (
        cached_count < max_pages
        and page - cached_count > file["first"]
        and pages[page - cached_count - 1]["access"] != ABSENT
    ):
        cached_count += 1
    if cached_count > requested_pages:  # Enough cached pages lead up to this one to look like a stream.
        cached_count *= 2 if page - cached_count == file["first"] else 1
        _set_window(window, file, page, min(cached_count + requested_pages, max_pages), 1, 0)


@inline
def _plan_async_readahead(
    window: Record, file: Record, pages: Pages, page: int, requested_pages: int, use_folios: bool
) -> None:
    max_pages, folio_pages = _compute_max_size(window, requested_pages), 1 << int(pages[page]["order"])
    page &= -folio_pages
    if page == (file["start"] + file["size"] - file["lookahead"]) & -folio_pages:
        start, size = file["start"] + file["size"], max(file["size"], _compute_next_size(file["size"], max_pages))
    else:  # The marker is another stream's: continue from the first hole after it.
        start = page + 1
        while start - page <= max_pages and start < file["stop"] and pages[start]["access"] != ABSENT:
            start += 1
        if start - page > max_pages:
            return
        size = _compute_next_size(start - page + requested_pages, max_pages)
    order = file["order"] + 2 if use_folios else 0
    aligned_stop = (start + size) & -min(1 << order, max_pages & -max_pages)
    size = aligned_stop - start if aligned_stop > start else size
    while 1 << order > size:
        order -= 1
    _set_window(window, file, start, size, size, order)


@inline
def _plan_swap_readahead(window: Record, file: Record, page: int) -> None:
    """The window follows how many pages of the last one were used. `start` is where the last fault was."""
    step, hits = page - file["start"], file["hits"]
    size = max(4, _round_up_to_power_of_two(hits + 2)) if hits else 2 if abs(step) == 1 else 1
    size = max(min(size, _SWAP_CLUSTER_PAGES), file["size"] // 2)
    file["start"], file["size"], file["hits"] = page, size, 0
    if window["neighbours"]:  # The neighbours are slots, which are read in aligned groups.
        window["first"] = page & -size
    else:
        window["first"] = page if step == 1 else page - size + 1 if step == -1 else page - (size - 1) // 2
    window["stop"] = window["first"] + size


@helper
def plan_window(
    window: Record, file: Record, pages: Pages, page: int, event: int, hit_count: int, use_folios: bool
) -> None:
    """Plan the window for `event`. A fault-around subtracts `hit_count` from the file's miss count."""
    max_pages = window["max_pages"]
    if event in (FAULT_AROUND, FAULT_RETRY):
        file["misses"] = max(0, file["misses"] - hit_count)
    elif event in (FAULT_CACHED, FAULT_MARKER):
        file["misses"] = max(0, file["misses"] - 1)

    if event == FAULT_MISS:  # Read around the page, unless the miss count is too high.
        file["misses"] = min(file["misses"] + 1, _MAX_MMAP_MISS_COUNT)
        if file["misses"] <= _MMAP_MISS_THRESHOLD:
            _set_window(window, file, max(file["first"], page - max_pages // 2), max_pages, max_pages // 4, 0)
    elif event == FAULT_MARKER:
        _plan_async_readahead(window, file, pages, page, max_pages, use_folios)
    elif event == READ_MISS:
        _plan_sync_readahead(window, file, pages, page)
    elif event == READ_MARKER:
        _plan_async_readahead(window, file, pages, page, window["neighbours"], use_folios)
    elif event == SWAP_MISS:
        _plan_swap_readahead(window, file, page)
    elif event == SWAP_HIT:
        file["start"], file["hits"] = page, file["hits"] + 1
