"""Dirty pages of files: when they are written, and when their writer has to wait.

All are written when half of the dirty limit is reached, when the oldest is 30 s old, or when the policy finds too
many in its way. A writer that dirties another half before that has ended waits for it.
"""

from sim.compiler.decorators import helper, inline
from sim.jit import call_void_hook
from sim.machine.block_io import round_down_to_block, round_up_to_block, submit_request
from sim.machine.clock import get_time_ns, wait_until
from sim.machine.state import ABSENT, FOLIO, MINOR_FAULT, READABLE, UNSUBMITTED, WRITE_FAULT, Machine

_DIRTY_EXPIRE_NS = 30 * 10**9
_RECLAIM_THROTTLE_NS = 10**8
_WAKEUP_PAGE_COUNT = 54
"""Throttled reclaim wakes after 32 more pages are written. A core adds to that count in steps of this size."""


@helper
def start_writeback(machine: Machine, page: int) -> None:
    """Start writing a dirty page, in one request with the run of dirty pages around it."""
    pages, max_pages = machine.pages, machine.cache["max_request_pages"]
    file = machine.files[pages[page]["file"]]
    first, stop = page, page + 1
    while stop < file["stop"] and stop - first < max_pages and pages[stop]["dirty"]:
        stop += 1
    while first > file["first"] and stop - first < max_pages and pages[first - 1]["dirty"]:
        first -= 1
    first, stop = round_down_to_block(machine, first), min(round_up_to_block(machine, stop), file["stop"])

    is_partial, folio_count = False, 0
    for run_page in range(first, stop):
        folio_count += run_page & ((1 << int(pages[run_page]["order"])) - 1) == 0
        is_partial |= pages[run_page]["stored"] != 0 and pages[run_page]["access"] == ABSENT
    if is_partial:  # A block larger than a page has lost some of its pages, and has to be read before it is written.
        submit_request(machine, first, stop, False, page)
    # The flusher runs beside the workload. Protecting a folio again costs about what its faults did.
    costs, cache = machine.clock["cost_ps"], machine.cache
    busy_ns = folio_count * (costs[MINOR_FAULT] + costs[WRITE_FAULT] + costs[FOLIO]) // 1000
    flushed_ns = max(cache["flushed_ns"], get_time_ns(machine)) + busy_ns
    ready_ns = cache["flushed_ns"] = max(submit_request(machine, first, stop, True, page), flushed_ns)
    for run_page in range(first, stop):
        entry = pages[run_page]
        entry["stored"] = 1
        if entry["dirty"]:
            machine.cache["dirty"] -= 1
            entry["dirty"], entry["ready_ns"], entry["access"] = 0, ready_ns, min(entry["access"], READABLE)
            if machine.cache["cleaned_hook"]:
                call_void_hook(machine.cache["cleaned_hook"], (machine.policy, pages, run_page))


@helper
def write_all_dirty_pages(machine: Machine) -> int:
    """Start writing every dirty page. Return the time that wakes throttled reclaim, or UNSUBMITTED if none does."""
    cache, wakeup_ns, dirty_count = machine.cache, UNSUBMITTED, machine.cache["dirty"] + machine.cache["uncounted"]
    while cache["last_dirty"]:
        page = cache["last_dirty"]
        entry = machine.pages[page]
        cache["last_dirty"], entry["queued"] = entry["next_dirty"], 0
        if entry["dirty"] and not entry["anonymous"]:
            start_writeback(machine, page)
            wakeup_ns = (
                min(wakeup_ns, entry["ready_ns"]) if dirty_count - cache["dirty"] >= _WAKEUP_PAGE_COUNT else wakeup_ns
            )
    cache["uncounted"] = (dirty_count - cache["dirty"]) % _WAKEUP_PAGE_COUNT
    return wakeup_ns


@inline
def wake_flusher(machine: Machine, page: int) -> None:
    """Flush after reclaim found only dirty pages. On v1, reclaim sleeps until enough are written or a timeout."""
    wakeup_ns = write_all_dirty_pages(machine)
    if machine.cache["reclaim_sleeps"]:
        wait_until(machine, min(wakeup_ns, get_time_ns(machine) + _RECLAIM_THROTTLE_NS), page)


@inline
def mark_page_dirty(machine: Machine, page: int) -> None:
    """Mark `page` dirty, and queue it for writeback."""
    entry, cache = machine.pages[page], machine.cache
    if entry["dirty"]:
        return
    if cache["dirty"] == 0:
        cache["dirty_since_ns"] = get_time_ns(machine)
    entry["dirty"] = 1
    cache["dirty"] += 1
    if not entry["queued"]:
        entry["queued"], entry["next_dirty"], cache["last_dirty"] = 1, cache["last_dirty"], page


@inline
def balance_dirty_pages(machine: Machine, page: int) -> None:
    """Apply the dirty limit and the expiry, before `page` is used."""
    cache = machine.cache
    if cache["dirty"] and cache["dirty_percent"] and 200 * cache["dirty"] > cache["dirty_percent"] * cache["capacity"]:
        wait_until(machine, cache["flushed_ns"], page)
        write_all_dirty_pages(machine)
    elif cache["dirty"] and get_time_ns(machine) > cache["dirty_since_ns"] + _DIRTY_EXPIRE_NS:
        write_all_dirty_pages(machine)
