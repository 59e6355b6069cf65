"""Linux's multi-generational LRU, as far as one process that maps its data can tell.

Pages are in two to four generations. A page that a fault brings in joins the youngest, and one that an explicit
read brings in joins the oldest. Eviction takes batches from the oldest. A page found used there moves to the youngest,
and so do the used pages around it. When only two generations are left, a walk of the page tables moves every used page
to the youngest, and a new generation starts.

Left out: the tiers that protect pages which are read often, and the choice between file and anonymous pages.
"""

from sim.compiler.decorators import helper, inline
from sim.jit import Record
from sim.machine.lists import Pages, move, oldest, push
from sim.machine.state import ABSENT, MAX_ORDER
from sim.policies._folios import get_folio_range, move_folio, test_and_clear_accessed

FOLIO_ORDER = MAX_ORDER

_GENERATION_COUNT = _VICTIMS = 4  # Generation g is list g % _GENERATION_COUNT.
_OLDEST, _YOUNGEST = 0, 1  # Indices into policy["own"]. The second is counted from 1, so that two exist at the start.
_BATCH_PAGES, _RECLAIM_TARGET_PAGES, _LOOK_AROUND_PAGES = 64, 32, 64


@inline
def _get_youngest_generation(policy: Record) -> int:
    return int((policy["own"][_YOUNGEST] + 1) % _GENERATION_COUNT)


@inline
def _get_oldest_generation(policy: Record) -> int:
    return int(policy["own"][_OLDEST] % _GENERATION_COUNT)


def insert(policy: Record, pages: Pages, page: int) -> None:
    pages[page]["referenced"] = 0
    push(policy, pages, _get_youngest_generation(policy), page)


def read(policy: Record, pages: Pages, page: int) -> None:
    first = pages[get_folio_range(pages, page)[0]]
    if not first["referenced"] and not first["accessed"]:
        move_folio(policy, pages, _get_oldest_generation(policy), page)
    first["referenced"] = 1


@inline
def _promote_if_accessed(policy: Record, pages: Pages, page: int) -> bool:
    was_accessed = test_and_clear_accessed(policy, pages, page)
    if was_accessed:
        move_folio(policy, pages, _get_youngest_generation(policy), page)
    return was_accessed


@helper
def _age_generations(policy: Record, pages: Pages) -> None:
    for generation in (_get_youngest_generation(policy), _get_oldest_generation(policy)):
        for _ in range(policy["sizes"][generation]):
            page = oldest(pages, generation)
            if policy["sizes"][generation] and not _promote_if_accessed(policy, pages, page):
                move(policy, pages, generation, page)
    policy["own"][_YOUNGEST] += 1


@helper
def _scan_oldest_generation(policy: Record, pages: Pages) -> None:
    generation, scanned_count, dirty_count = _get_oldest_generation(policy), 0, 0
    while scanned_count < _BATCH_PAGES and policy["sizes"][generation]:
        page = oldest(pages, generation)
        first, stop = get_folio_range(pages, page)
        entry, needs_writeback = pages[first], pages[first]["dirty"] and not pages[first]["anonymous"]
        scanned_count += stop - first
        dirty_count += (stop - first) * needs_writeback
        if _promote_if_accessed(policy, pages, page):
            for neighbour in range(
                max(page - _LOOK_AROUND_PAGES // 2, 0), min(page + _LOOK_AROUND_PAGES // 2, len(pages))
            ):
                if (
                    pages[neighbour]["access"] != ABSENT
                    and pages[neighbour]["accessed"]
                    and pages[neighbour]["list"] != _VICTIMS
                ):
                    _promote_if_accessed(policy, pages, neighbour)
        elif needs_writeback or entry["ready_ns"] > policy["now_ns"] or first == policy["held"]:
            move_folio(policy, pages, (generation + 1) % _GENERATION_COUNT, page)
        else:
            move_folio(policy, pages, _VICTIMS, page)
    policy["wants_flush"] |= 0 < scanned_count == dirty_count


def victim(policy: Record, pages: Pages) -> int:
    sizes, state = policy["sizes"], policy["own"]
    if sizes[_VICTIMS] == 0:
        target, aging_count = max(policy["wanted"], min(_RECLAIM_TARGET_PAGES, policy["capacity"] // 4)), 0
        while sizes[_VICTIMS] < target and aging_count < _GENERATION_COUNT and not policy["wants_flush"]:
            if state[_YOUNGEST] == state[_OLDEST]:
                _age_generations(policy, pages)
                aging_count += 1
            _scan_oldest_generation(policy, pages)
            state[_OLDEST] += sizes[_get_oldest_generation(policy)] == 0
    policy["owed"] = max(0, sizes[_VICTIMS] - 1)
    return oldest(pages, _VICTIMS) if sizes[_VICTIMS] else -1
