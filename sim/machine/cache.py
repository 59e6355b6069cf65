"""The page cache's contents: one shared path for insertion and eviction. The policy chooses the victims.

Invariant: resident pages × page size + pinned bytes <= memory.
"""

from sim.compiler.decorators import helper, inline, kernel
from sim.jit import call_int_hook, call_void_hook
from sim.machine.block_io import submit_read
from sim.machine.clock import get_counter_row, get_time_ns, wait_for_page, wait_until
from sim.machine.events import DELETED, DROPPED, emit_event
from sim.machine.state import ABSENT, CACHED, LIST_COUNT, PAGES_PER_TABLE, UNSUBMITTED, Machine
from sim.machine.swap import free_swap_slot, submit_swap_out, swap_out_page
from sim.machine.writeback import start_writeback, wake_flusher, write_all_dirty_pages

MAX_RECLAIM_RETRIES = 100


@inline
def remove_page(machine: Machine, page: int) -> None:
    """Remove `page` from the cache without writing it."""
    call_void_hook(machine.cache["remove_hook"], (machine.policy, machine.pages, page))
    entry = machine.pages[page]
    entry["access"] = ABSENT
    entry["accessed"] = entry["marked"] = entry["prefetched"] = entry["order"] = 0
    machine.cache["resident"] -= 1
    emit_event(machine, DROPPED, page, 0, 0)


@inline
def insert_page(machine: Machine, page: int) -> None:
    """Insert an absent `page` without reading it. The cache must be below its capacity."""
    entry, cache = machine.pages[page], machine.cache
    entry["access"] = CACHED
    entry["ready_ns"] = 0
    entry["row"] = get_counter_row(machine, page)
    cache["resident"] += 1
    call_void_hook(cache["insert_hook"], (machine.policy, machine.pages, page))
    _update_peak_bytes(machine)


@helper
def _evict_pages(machine: Machine, page_count: int, may_block: bool) -> bool:
    cache, policy, pages = machine.cache, machine.policy, machine.pages
    written_ns, last_victim, retry_count = 0, 0, 0
    while cache["resident"] + page_count > cache["capacity"] or policy["owed"]:
        policy["now_ns"], policy["wanted"] = get_time_ns(machine), page_count
        page = call_int_hook(cache["victim_hook"], (policy, pages))
        if policy["wants_flush"]:
            policy["wants_flush"] = 0
            wake_flusher(machine, cache["last_dirty"])
            if page == -1 and retry_count < MAX_RECLAIM_RETRIES:
                retry_count += 1
                continue
        if page == -1 and not may_block:
            break
        if page == -1 and retry_count < MAX_RECLAIM_RETRIES:  # All pages are dirty or in flight, or were just used.
            retry_count += 1
            submit_read(machine)
            write_all_dirty_pages(machine)
            wait_until(machine, max(machine.device["bus_free_ns"], cache["flushed_ns"]), last_victim)
            continue
        if not LIST_COUNT <= page < len(pages) or pages[page]["access"] == ABSENT:
            cache["broken"], cache["resident"], policy["owed"] = 1, -(2**60), 0  # Stop evicting, and let Python raise.
            break

        entry, last_victim, retry_count = pages[page], page, 0
        if entry["ready_ns"] == UNSUBMITTED:
            submit_read(machine)
        if entry["dirty"] and entry["anonymous"]:
            written_ns = max(written_ns, swap_out_page(machine, page))
        elif entry["dirty"]:
            start_writeback(machine, page)
        wait_for_page(machine, page)
        remove_page(machine, page)
    if cache["swap_run"]:
        wait_until(machine, max(written_ns, submit_swap_out(machine)), last_victim)
    return bool(cache["resident"] + page_count <= cache["capacity"])


@inline
def reclaim_pages(machine: Machine, page_count: int, may_block: bool) -> bool:
    """Evict until `page_count` more pages fit, and return whether they do. Only clean, idle pages leave.

    It can fail only without `may_block`, when the policy finds no page that can be evicted at once.
    """
    return machine.cache["resident"] + page_count <= machine.cache["capacity"] or _evict_pages(
        machine, page_count, may_block
    )


@inline
def _compute_kernel_bytes(machine: Machine) -> int:
    """Return the size of the kernel's metadata, capped at a quarter of the cache, above which Linux frees some."""
    cache = machine.cache
    return int(min(cache["table_bytes"], (cache["memory_bytes"] - cache["pinned_bytes"]) // 4))


@inline
def _update_peak_bytes(machine: Machine) -> None:
    cache = machine.cache
    used_bytes = cache["pinned_bytes"] + _compute_kernel_bytes(machine) + (cache["resident"] << cache["page_shift"])
    cache["peak_bytes"] = max(cache["peak_bytes"], used_bytes)


@inline
def _update_capacity(machine: Machine) -> None:
    cache = machine.cache
    available_bytes = cache["memory_bytes"] - cache["pinned_bytes"] - _compute_kernel_bytes(machine)
    cache["capacity"] = machine.policy["capacity"] = available_bytes >> cache["page_shift"]


@inline
def charge_page_tables(machine: Machine, page: int) -> None:
    """Charge for the page tables and cache index of `page`'s group of PAGES_PER_TABLE, on its first load."""
    first = machine.pages[page & -PAGES_PER_TABLE]
    if machine.cache["bytes_per_table"] and not first["tabled"]:
        first["tabled"] = 1
        machine.cache["table_bytes"] += machine.cache["bytes_per_table"]
        _update_capacity(machine)


@kernel
def set_pinned_bytes(machine: Machine, pinned_bytes: int) -> None:
    """Set the bytes pinned by buffers. They grow one page at a time, evicting cached pages."""
    cache = machine.cache
    while True:
        cache["pinned_bytes"] = min(pinned_bytes, cache["pinned_bytes"] + (1 << cache["page_shift"]))
        _update_capacity(machine)
        reclaim_pages(machine, 0, True)
        if cache["pinned_bytes"] == pinned_bytes:
            break
    _update_peak_bytes(machine)


@kernel
def flush_pages(machine: Machine, first: int, stop: int) -> None:
    """Write the dirty pages in [first, stop), and wait for their I/O."""
    for page in range(first, stop):
        if machine.pages[page]["dirty"]:
            start_writeback(machine, page)
    for page in range(first, stop):
        if machine.pages[page]["access"] != ABSENT:
            wait_for_page(machine, page)


@kernel
def discard_pages(machine: Machine, first: int, stop: int) -> None:
    """Drop the pages in [first, stop) without writing them."""
    cache = machine.cache
    for page in range(first, stop):
        entry = machine.pages[page]
        if entry["access"] != ABSENT:
            remove_page(machine, page)
        if entry["anonymous"]:
            free_swap_slot(machine, page)
        else:
            cache["dirty"] -= entry["dirty"]
        cache["table_bytes"] -= entry["tabled"] * cache["bytes_per_table"]
        entry["dirty"] = entry["stored"] = entry["anonymous"] = entry["tabled"] = 0
        entry["workingset"] = entry["stamp"] = 0
    _update_capacity(machine)
    emit_event(machine, DELETED, first, stop, 0)
