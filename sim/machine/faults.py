"""The two entry points of the page cache: an access to a mapped array, and an explicit read or write."""

from sim.compiler.decorators import helper, inline, kernel
from sim.jit import call_void_hook
from sim.machine.clock import charge, get_counter_row, get_time_ns, wait_for_page
from sim.machine.events import USED, emit_event
from sim.machine.page_loading import (
    add_folio,
    compute_folio_order,
    get_folio_start,
    get_folio_stop,
    is_range_absent,
    load_page,
    load_window,
    plan_readahead,
    swap_in_window,
)
from sim.machine.state import (
    ABSENT,
    CACHED,
    COPIED_BYTE,
    FAULT_AROUND,
    FAULT_CACHED,
    FAULT_MARKER,
    FAULT_MISS,
    FAULT_RETRY,
    MAPPED,
    MAX_ORDER,
    MINOR_FAULT,
    READ_MARKER,
    READ_MISS,
    READABLE,
    SYSTEM_CALL,
    WRITABLE,
    WRITE_FAULT,
    Machine,
)
from sim.machine.swap import free_swap_slot
from sim.machine.writeback import balance_dirty_pages, mark_page_dirty

_FAULT_AROUND_PAGES = 16


@inline
def _record_reference(machine: Machine, address: int, size_bytes: int) -> None:
    """Record a reference to part of one page, before anything is loaded for it."""
    cache = machine.cache
    page = address >> cache["page_shift"]
    entry = machine.pages[page]
    if len(machine.next_uses):
        machine.policy["next_use"] = machine.next_uses[min(cache["references"], len(machine.next_uses) - 1)]
        cache["references"] += 1
    if entry["access"] == ABSENT:
        machine.counters[get_counter_row(machine, page)]["misses"] += 1
        return
    if entry["prefetched"]:
        entry["prefetched"] = 0
        machine.counters[entry["row"]]["prefetched_pages_used"] += 1
    if cache["hit_hook"]:
        call_void_hook(cache["hit_hook"], (machine.policy, machine.pages, page))


@inline
def _trigger_async_readahead(machine: Machine, page: int, event: int) -> bool:
    """If `page`'s folio is marked, start the next prefetch. Return whether it was."""
    first = machine.pages[get_folio_start(machine, page)]
    marked, first["marked"] = first["marked"] != 0, 0
    if marked:
        machine.policy["held"] = get_folio_start(machine, page)
        load_window(machine, page, page, event)
        machine.policy["held"] = 0
    return bool(marked)


@inline
def _ensure_page_loaded(machine: Machine, page: int) -> None:
    if machine.pages[page]["access"] == ABSENT:  # No window covered it, or the rest of its window evicted it.
        load_page(machine, page)
    wait_for_page(machine, page)


@inline
def _map_pages(machine: Machine, first: int, stop: int) -> None:
    for page in range(first, stop):
        entry = machine.pages[page]
        if entry["access"] == CACHED:
            entry["access"], entry["accessed"] = MAPPED, 1


@helper
def _map_surrounding_pages(machine: Machine, page: int, event: int) -> None:
    """Fault-around: map the cached, up-to-date, unmarked folios near `page`, which sets their accessed bits."""
    pages, now_ns = machine.pages, get_time_ns(machine)
    file = machine.files[pages[page]["file"]]
    neighbour, mapped_count, fresh_count = page & -_FAULT_AROUND_PAGES, 0, 0
    stop = min(neighbour + _FAULT_AROUND_PAGES, file["stop"])
    while neighbour < stop:
        first, end = get_folio_start(machine, neighbour), get_folio_stop(machine, neighbour)
        if (
            pages[neighbour]["access"] != ABSENT
            and pages[neighbour]["ready_ns"] <= now_ns
            and not pages[first]["marked"]
        ):
            _map_pages(machine, first, end)
            mapped_count += min(end, stop) - neighbour
            fresh_count += 0 if pages[first]["workingset"] else min(end, stop) - neighbour
        neighbour = end
    machine.window["neighbours"], machine.window["fresh"] = mapped_count, fresh_count
    plan_readahead(machine, file, page, page, event)


@inline
def _handle_file_fault(machine: Machine, page: int, write: bool) -> None:
    entry = machine.pages[page]
    file = machine.files[entry["file"]]
    if not write and file["unmapped"]:
        _map_surrounding_pages(machine, page, FAULT_AROUND)
        if entry["access"] == MAPPED:
            return
    if entry["access"] == ABSENT and not machine.cache["plan_hook"] and machine.cache["block_pages"] == 1:
        load_page(machine, page)
    elif entry["access"] == ABSENT:
        load_window(machine, page, page + 1, FAULT_MISS)
    elif not _trigger_async_readahead(machine, page, FAULT_MARKER) and entry["ready_ns"] <= get_time_ns(machine):
        plan_readahead(machine, file, page, page, FAULT_CACHED)
    _ensure_page_loaded(machine, page)
    if not write and file["unmapped"]:
        _map_surrounding_pages(machine, page, FAULT_RETRY)
    _map_pages(machine, get_folio_start(machine, page), get_folio_stop(machine, page))


@helper
def _handle_fault(machine: Machine, page: int, write: bool) -> None:
    entry = machine.pages[page]
    if entry["access"] <= CACHED:
        charge(machine, MINOR_FAULT, 1)
        balance_dirty_pages(machine, page)
        if not entry["anonymous"]:
            _handle_file_fault(machine, page, write)
        else:
            if entry["stored"]:
                swap_in_window(machine, page)
            _ensure_page_loaded(machine, page)
    entry["access"] = READABLE

    if write and entry["anonymous"]:
        free_swap_slot(machine, page)
        entry["access"], entry["dirty"] = WRITABLE, 1
    elif write:
        charge(machine, WRITE_FAULT, 1)
        balance_dirty_pages(machine, page)
        for folio_page in range(get_folio_start(machine, page), get_folio_stop(machine, page)):
            mark_page_dirty(machine, folio_page)
            if folio_page == page or not machine.pages[folio_page]["prefetched"]:
                machine.pages[folio_page]["access"] = WRITABLE


def handle_mapped_access(machine: Machine, address: int, size_bytes: int, required_access: int) -> None:
    """Handle a mapped access that faults, or that a policy or an observer watches."""
    page = address >> machine.cache["page_shift"]
    _record_reference(machine, address, size_bytes)
    if machine.pages[page]["access"] < required_access:
        _handle_fault(machine, page, required_access == WRITABLE)
    emit_event(machine, USED, address, size_bytes, 0)


@inline
def _read_page(machine: Machine, page: int, requested_stop: int) -> None:
    file = machine.files[machine.pages[page]["file"]]
    if machine.pages[page]["access"] == ABSENT:
        # The next use is known of this page alone.
        load_window(machine, page, page + 1 if len(machine.next_uses) else requested_stop, READ_MISS)
    if machine.pages[page]["access"] != ABSENT:
        machine.window["neighbours"] = requested_stop - page
        _trigger_async_readahead(machine, page, READ_MARKER)
    _ensure_page_loaded(machine, page)
    if machine.cache["read_hook"] and not get_folio_start(machine, page) <= file["last_read"] < get_folio_stop(
        machine, page
    ):
        call_void_hook(machine.cache["read_hook"], (machine.policy, machine.pages, page))
    file["last_read"] = page


@inline
def _write_page(machine: Machine, page: int, is_full_page: bool, full_page_stop: int) -> None:
    entry = machine.pages[page]
    if entry["access"] == ABSENT and (is_full_page or not entry["stored"]):
        order = compute_folio_order(machine, page, full_page_stop, MAX_ORDER)
        while order and not is_range_absent(machine, page, page + (1 << order)):
            order -= 1
        add_folio(machine, page, order, True)
    _ensure_page_loaded(machine, page)
    if not entry["dirty"]:
        charge(machine, WRITE_FAULT, 1)
        balance_dirty_pages(machine, page)
        for folio_page in range(get_folio_start(machine, page), get_folio_stop(machine, page)):
            mark_page_dirty(machine, folio_page)


@helper
def copy_bytes(machine: Machine, address: int, size_bytes: int, write: bool) -> None:
    """Copy bytes of a file out of the cache or into it, as read() and write() do."""
    shift = machine.cache["page_shift"]
    end = address + size_bytes
    stop = ((end - 1) >> shift) + 1
    charge(machine, SYSTEM_CALL, 1)
    machine.files[machine.pages[address >> shift]["file"]]["unmapped"] = 1
    for page in range(address >> shift, stop):
        start = max(address, page << shift)
        chunk_bytes = min(end, (page + 1) << shift) - start
        _record_reference(machine, start, chunk_bytes)
        if write:
            _write_page(machine, page, chunk_bytes == 1 << shift, end >> shift if chunk_bytes == 1 << shift else page)
        else:
            _read_page(machine, page, stop)
        charge(machine, COPIED_BYTE, chunk_bytes)
        emit_event(machine, USED, start, chunk_bytes, 0)


@kernel
def simulate_file_io(machine: Machine, address: int, size_bytes: int, write: bool) -> None:
    """Simulate one read() or write() of `size_bytes` at `address`."""
    copy_bytes(machine, address, size_bytes, write)
