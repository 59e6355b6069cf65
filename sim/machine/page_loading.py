"""Loading pages: the requested ones, and those that the prefetcher adds."""

from sim.compiler.decorators import helper, inline
from sim.jit import Record, call_void_hook
from sim.machine.block_io import queue_read, round_down_to_block, round_up_to_block, submit_read
from sim.machine.cache import charge_page_tables, insert_page, reclaim_pages
from sim.machine.clock import charge
from sim.machine.events import LOADED, emit_event
from sim.machine.state import ABSENT, COPIED_BYTE, FOLIO, SWAP_HIT, SWAP_MISS, Machine


@inline
def get_folio_start(machine: Machine, page: int) -> int:
    """Return the first page of `page`'s folio."""
    return page & -(1 << int(machine.pages[page]["order"]))


@inline
def get_folio_stop(machine: Machine, page: int) -> int:
    """Return the page after the last of `page`'s folio."""
    return get_folio_start(machine, page) + (1 << int(machine.pages[page]["order"]))


@inline
def compute_folio_order(machine: Machine, page: int, stop: int, order: int) -> int:
    """Return the largest order, up to `order`, of a folio at `page`: aligned, before `stop`, at most half the cache."""
    order = min(order, machine.cache["max_order"])
    while order and (page & ((1 << order) - 1) or page + (1 << order) > stop or 2 << order > machine.cache["capacity"]):
        order -= 1
    return order


@inline
def is_range_absent(machine: Machine, first: int, stop: int) -> bool:
    """Return whether no page in [first, stop) is cached."""
    while first < stop and machine.pages[first]["access"] == ABSENT:
        first += 1
    return first == stop


@helper
def add_folio(machine: Machine, first: int, order: int, may_block: bool) -> bool:
    """Reclaim memory for a folio and insert it, without reading it. Return whether reclaim succeeded."""
    stop = first + (1 << order)
    charge_page_tables(machine, first)
    if not reclaim_pages(machine, stop - first, may_block):
        return False
    for page in range(first, stop):
        machine.pages[page]["order"] = order
        insert_page(machine, page)
    charge(machine, FOLIO, 1)
    return True


@inline
def _populate_page(machine: Machine, page: int, is_requested: bool) -> None:
    """Read a page that was just admitted, or zero it if the device does not hold it."""
    entry = machine.pages[page]
    if not entry["stored"]:
        charge(machine, COPIED_BYTE, 1 << machine.cache["page_shift"])
        return
    if not is_requested:
        entry["prefetched"] = 1
        machine.counters[entry["row"]]["prefetched_pages"] += 1
    emit_event(machine, LOADED, page, entry["row"], machine.cache["step"])
    queue_read(machine, page, entry["slot"] if entry["anonymous"] else page)


@helper
def load_page(machine: Machine, page: int) -> None:
    """Start loading one absent page."""
    add_folio(machine, page, 0, True)
    _populate_page(machine, page, True)
    submit_read(machine)


@inline
def plan_readahead(machine: Machine, file: Record, page: int, requested_stop: int, event: int) -> None:
    """Set the window to [page, requested_stop), and let the prefetcher change it."""
    window = machine.window
    window["first"], window["stop"], window["marker"], window["order"] = page, requested_stop, -1, 0
    if machine.cache["plan_hook"]:
        call_void_hook(machine.cache["plan_hook"], (window, file, machine.pages, page, event))


@helper
def load_window(machine: Machine, page: int, requested_stop: int, event: int) -> None:
    """Start loading the window planned for `event`. It ends early if reclaim would have to block."""
    cache, window = machine.cache, machine.window
    file = machine.files[machine.pages[page]["file"]]
    plan_readahead(machine, file, page, requested_stop, event)
    first, stop, order = max(window["first"], file["first"]), min(window["stop"], file["stop"]), window["order"]
    if first >= stop:
        return
    max_pages = max(1, cache["capacity"] // 2)
    if not cache["max_order"] and stop - first > max_pages:  # The window would evict its first pages.
        first = max(first, min(page, stop - max_pages))
        stop = first + max_pages
    first, stop = round_down_to_block(machine, first), min(round_up_to_block(machine, stop), file["stop"])
    file["unmapped"] |= stop - first > 1 or first != page

    while first < stop:
        folio_order = compute_folio_order(machine, first, stop, order)
        end = first + (1 << folio_order)
        if not is_range_absent(machine, first, end):  # As in Linux, the rest of the window goes page by page.
            first += folio_order == 0
            order = 0
            continue
        if not add_folio(machine, first, folio_order, page < requested_stop and first == page):
            break
        machine.pages[first]["marked"] = first <= window["marker"] < end
        for window_page in range(first, end):
            _populate_page(machine, window_page, page <= window_page < requested_stop)
        first = end
    submit_read(machine)


@helper
def swap_in_window(machine: Machine, page: int) -> None:
    """Notify the prefetcher of a fault on a `page` with a swap slot. If it is absent, start loading its window.

    The window covers adjacent slots on a rotating disk, and otherwise adjacent pages of the array.
    """
    pages, window, is_by_slot = machine.pages, machine.window, machine.device["half_turn_ns"] > 0
    position = int(pages[page]["slot"]) if is_by_slot else page
    file = machine.files[pages[position]["file"]]
    window["neighbours"] = is_by_slot
    if pages[page]["access"] != ABSENT:
        plan_readahead(machine, file, position, position, SWAP_HIT)
        return
    plan_readahead(machine, file, position, position + 1, SWAP_MISS)
    for window_page in range(max(window["first"], file["first"]), min(window["stop"], file["stop"])):
        owner = int(pages[window_page]["slot"]) if is_by_slot else window_page
        if (
            owner
            and pages[owner]["access"] == ABSENT
            and pages[owner]["stored"]
            and add_folio(machine, owner, 0, False)
        ):
            _populate_page(machine, owner, owner == page)
    submit_read(machine)
