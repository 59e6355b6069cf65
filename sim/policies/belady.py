"""Evict the page whose next use is furthest away. No policy misses less often.

The cached pages form a binary heap on their next use, which is in `stamp`. The heap needs no extra memory:
its k-th entry is `pages[k]["newer"]`, and a page's heap index is its `older`.
"""

from sim.compiler.decorators import inline
from sim.jit import Record
from sim.machine.lists import Pages

NEEDS_FUTURE = True


@inline
def _set_heap_entry(pages: Pages, index: int, page: int) -> None:
    pages[index]["newer"], pages[page]["older"] = page, index


@inline
def _get_next_use(pages: Pages, index: int) -> int:
    return int(pages[pages[index]["newer"]]["stamp"])


@inline
def _sift_page(policy: Record, pages: Pages, index: int, page: int) -> None:
    """Sift `page` up or down from the vacant `index` to its position in the heap."""
    size, next_use = policy["sizes"][0], pages[page]["stamp"]
    while index > 0 and _get_next_use(pages, (index - 1) // 2) < next_use:
        _set_heap_entry(pages, index, pages[(index - 1) // 2]["newer"])
        index = (index - 1) // 2
    while 2 * index + 1 < size:
        child = 2 * index + 1
        if child + 1 < size and _get_next_use(pages, child + 1) > _get_next_use(pages, child):
            child += 1
        if _get_next_use(pages, child) <= next_use:
            break
        _set_heap_entry(pages, index, pages[child]["newer"])
        index = child
    _set_heap_entry(pages, index, page)


def insert(policy: Record, pages: Pages, page: int) -> None:
    pages[page]["stamp"] = policy["next_use"]
    policy["sizes"][0] += 1
    _sift_page(policy, pages, policy["sizes"][0] - 1, page)


def hit(policy: Record, pages: Pages, page: int) -> None:
    pages[page]["stamp"] = policy["next_use"]
    _sift_page(policy, pages, int(pages[page]["older"]), page)


def victim(policy: Record, pages: Pages) -> int:
    return int(pages[0]["newer"])


def remove(policy: Record, pages: Pages, page: int) -> None:
    policy["sizes"][0] -= 1
    last = pages[policy["sizes"][0]]["newer"]
    if last != page:
        _sift_page(policy, pages, int(pages[page]["older"]), last)
