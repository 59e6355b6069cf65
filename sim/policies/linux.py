"""Linux's two lists, with refault distance. This is not LRU: a hit only sets a bit, which reclaim looks at later.

File pages and anonymous pages each have an inactive list, where they start, and an active one. Reclaim frees at least
32 pages at a time, in rounds that scan ever larger shares of the lists. A folio moves as a whole.

An evicted page's `stamp` is the count of evictions and activations at that time. If it comes back before the count
has grown by the size of the lists that it competes with, it starts on the active list.
"""

import math

from sim.compiler.decorators import helper, inline
from sim.jit import Record
from sim.machine.lists import Pages, oldest, push, push_oldest, unlink
from sim.machine.state import MAX_ORDER
from sim.policies._folios import get_folio_range, move_folio, test_and_clear_accessed

FOLIO_ORDER = MAX_ORDER

# Lists. An anonymous page's list is the file list plus _ANONYMOUS.
_INACTIVE, _ACTIVE, _ANONYMOUS, _WRITEBACK, _VICTIMS = 0, 1, 2, 4, 5
# A page's `awaited`: reclaim found it dirty, or it has been written without that.
_RECLAIM_PENDING, _WRITTEN = 1, 2
# Indices into policy["own"]. For anonymous pages, add _ANONYMOUS to the last two.
_AGE, _REFAULTED, _COST = 0, 4, 5

_BATCH_PAGES = 32
_INITIAL_PRIORITY = 12
_SWAPPINESS = 60
_PAGES_PER_GIB = 2**18


@inline
def _record_cost(policy: Record, kind: int, cost: int) -> None:
    """Add to the recent reclaim cost of one `kind` of page, which shifts scanning to the other kind."""
    state = policy["own"]
    state[_COST + kind] += cost
    if state[_COST] + state[_COST + _ANONYMOUS] > policy["capacity"] // 4:
        state[_COST] //= 2
        state[_COST + _ANONYMOUS] //= 2


def insert(policy: Record, pages: Pages, page: int) -> None:
    entry, sizes, state = pages[page], policy["sizes"], policy["own"]
    kind, (first, _) = _ANONYMOUS * entry["anonymous"], get_folio_range(pages, page)
    entry["referenced"] = entry["awaited"] = 0
    if page != first:
        entry["workingset"] = pages[first]["workingset"]
        push(policy, pages, pages[first]["list"], page)
        return
    competing_count = (
        sizes[_ACTIVE] + sizes[_WRITEBACK] + sizes[_ANONYMOUS + _ACTIVE] + sizes[_INACTIVE if kind else _ANONYMOUS]
    )
    if entry["stamp"] and state[_AGE] - entry["stamp"] <= competing_count:
        state[_AGE] += 1 << int(entry["order"])
        state[_REFAULTED + kind] = 1
        _record_cost(policy, kind, _BATCH_PAGES * entry["workingset"] << int(entry["order"]))
        push(policy, pages, kind + _ACTIVE, page)
    else:
        entry["workingset"] = 0
        push(policy, pages, kind + _INACTIVE, page)


def read(policy: Record, pages: Pages, page: int) -> None:
    """The first explicit read is remembered, and the second activates."""
    first = pages[get_folio_range(pages, page)[0]]
    if not first["referenced"]:
        first["referenced"] = 1
    elif first["list"] == _INACTIVE:
        first["referenced"] = 0
        policy["own"][_AGE] += move_folio(policy, pages, _ACTIVE, page)


def cleaned(policy: Record, pages: Pages, page: int) -> None:
    if page == get_folio_range(pages, page)[0]:
        if pages[page]["awaited"] == _RECLAIM_PENDING and pages[page]["list"] != _VICTIMS:
            move_folio(policy, pages, _WRITEBACK, page)
        pages[page]["awaited"] = _WRITTEN


@inline
def _requeue_written_pages(policy: Record, pages: Pages) -> None:
    """Move the folios whose writeback has ended to the oldest end of the inactive list."""
    while policy["sizes"][_WRITEBACK] and pages[oldest(pages, _WRITEBACK)]["ready_ns"] <= policy["now_ns"]:
        page = oldest(pages, _WRITEBACK)
        unlink(policy, pages, page)
        push_oldest(policy, pages, _INACTIVE, page)


@inline
def _mark_for_eviction(policy: Record, pages: Pages, page: int) -> int:
    first, stop = get_folio_range(pages, page)
    policy["own"][_AGE] += stop - first
    for folio_page in range(first, stop):
        pages[folio_page]["stamp"] = policy["own"][_AGE]
    return move_folio(policy, pages, _VICTIMS, page)


@helper
def _shrink_inactive_list(policy: Record, pages: Pages, kind: int, count: int) -> None:
    count = min(count, policy["sizes"][kind])
    scanned_count = dirty_count = 0
    while scanned_count < count:
        page = oldest(pages, kind)
        first, stop = get_folio_range(pages, page)
        entry, size = pages[first], stop - first
        scanned_count += size
        dirty_count += size * entry["dirty"]
        in_flight = entry["ready_ns"] > policy["now_ns"]
        if in_flight and entry["awaited"] == _WRITTEN:
            policy["own"][_AGE] += move_folio(policy, pages, _WRITEBACK, page)
        elif in_flight or first == policy["held"]:
            move_folio(policy, pages, kind, page)
        elif test_and_clear_accessed(policy, pages, page):
            entry["awaited"] = 0
            move_folio(policy, pages, kind + (_ACTIVE if entry["referenced"] else _INACTIVE), page)
            policy["own"][_AGE] += size * entry["referenced"]
            entry["referenced"] = 1
            _record_cost(policy, kind, size)
        elif entry["dirty"] and not kind:  # Reclaim leaves the writing of files to the flusher.
            entry["referenced"], entry["awaited"] = 0, _RECLAIM_PENDING
            policy["own"][_AGE] += move_folio(policy, pages, _ACTIVE, page)
        else:
            _record_cost(policy, kind, _BATCH_PAGES * entry["dirty"])
            _mark_for_eviction(policy, pages, page)
    if not kind and 0 < scanned_count == dirty_count:
        policy["wants_flush"] = 1


@helper
def _shrink_active_list(policy: Record, pages: Pages, kind: int, count: int) -> None:
    """Demotion ignores recent use."""
    count = min(count, policy["sizes"][kind + _ACTIVE])
    while count > 0:
        page = oldest(pages, kind + _ACTIVE)
        test_and_clear_accessed(policy, pages, page)
        first, stop = get_folio_range(pages, page)
        for folio_page in range(first, stop):
            pages[folio_page]["workingset"] = 1
        count -= move_folio(policy, pages, kind, page)


@inline
def _is_inactive_low(policy: Record, kind: int) -> bool:
    inactive, active = policy["sizes"][kind], policy["sizes"][kind + _ACTIVE]
    size_gib = (inactive + active) // _PAGES_PER_GIB
    return bool(inactive * (int(math.sqrt(10 * size_gib)) if size_gib else 1) < active)


@inline
def _compute_anonymous_fraction(policy: Record, priority: int, demote_files: bool) -> float:
    """Return the fraction of the scanning that goes to anonymous pages."""
    sizes, state = policy["sizes"], policy["own"]
    if sizes[_ANONYMOUS] + sizes[_ANONYMOUS + _ACTIVE] == 0 or (sizes[_INACTIVE] >> priority and not demote_files):
        return 0.0
    total = state[_COST] + state[_COST + _ANONYMOUS]
    anonymous_weight = _SWAPPINESS / (total + state[_COST + _ANONYMOUS] + 1)
    return float(anonymous_weight / (anonymous_weight + (200 - _SWAPPINESS) / (total + state[_COST] + 1)))


@helper
def _shrink_lists(policy: Record, pages: Pages, priority: int, target: int, force: bool) -> None:
    sizes, state = policy["sizes"], policy["own"]
    demote_files = force or state[_REFAULTED] != 0 or _is_inactive_low(policy, 0)
    demote_anonymous = force or state[_REFAULTED + _ANONYMOUS] != 0 or _is_inactive_low(policy, _ANONYMOUS)
    anonymous_fraction = _compute_anonymous_fraction(policy, priority, demote_files) if priority else 1.0
    file_fraction = 1.0 - anonymous_fraction if priority else 1.0
    inactive_count, active_count = (
        int((sizes[_INACTIVE] >> priority) * file_fraction),
        int((sizes[_ACTIVE] >> priority) * file_fraction),
    )
    inactive_anonymous_count = int((sizes[_ANONYMOUS] >> priority) * anonymous_fraction)
    active_anonymous_count = int((sizes[_ANONYMOUS + _ACTIVE] >> priority) * anonymous_fraction)

    target += sizes[_VICTIMS]  # A round does not count what the earlier ones freed.
    for scanned_count in range(0, max(inactive_count, active_count, inactive_anonymous_count), _BATCH_PAGES):
        if inactive_anonymous_count > scanned_count:
            _shrink_inactive_list(
                policy, pages, _ANONYMOUS, min(_BATCH_PAGES, inactive_anonymous_count - scanned_count)
            )
        if active_anonymous_count > scanned_count and demote_anonymous:
            _shrink_active_list(policy, pages, _ANONYMOUS, min(_BATCH_PAGES, active_anonymous_count - scanned_count))
        if inactive_count > scanned_count:
            _shrink_inactive_list(policy, pages, 0, min(_BATCH_PAGES, inactive_count - scanned_count))
        if active_count > scanned_count and demote_files:
            _shrink_active_list(policy, pages, 0, min(_BATCH_PAGES, active_count - scanned_count))
        if sizes[_VICTIMS] >= target:
            break
    if _is_inactive_low(policy, _ANONYMOUS):
        _shrink_active_list(policy, pages, _ANONYMOUS, _BATCH_PAGES)


def victim(policy: Record, pages: Pages) -> int:
    sizes = policy["sizes"]
    if sizes[_VICTIMS] == 0:
        _requeue_written_pages(policy, pages)
        target = max(policy["wanted"], min(_BATCH_PAGES, policy["capacity"] // 4))
        for force in (False, True):
            for priority in range(_INITIAL_PRIORITY, -1, -1):
                if sizes[_VICTIMS] < target and policy["capacity"] >> priority and not policy["wants_flush"]:
                    _shrink_lists(policy, pages, priority, target, force)
            if sizes[_VICTIMS] or policy["wants_flush"]:
                break
        policy["own"][_REFAULTED] = policy["own"][_REFAULTED + _ANONYMOUS] = 0
    policy["owed"] = max(0, sizes[_VICTIMS] - 1)
    return oldest(pages, _VICTIMS) if sizes[_VICTIMS] else -1
