"""For policies that treat a folio as one page. Its pages stand together in a list, and its first has its flags."""

from sim.compiler.decorators import inline
from sim.jit import Record
from sim.machine.lists import Pages, move


@inline
def get_folio_range(pages: Pages, page: int) -> tuple[int, int]:
    """Return the first page of `page`'s folio, and the page after its last."""
    size = 1 << int(pages[page]["order"])
    return page & -size, (page & -size) + size


@inline
def move_folio(policy: Record, pages: Pages, list_index: int, page: int) -> int:
    """Move `page`'s folio to the newest end of list `list_index`, and return its page count."""
    first, stop = get_folio_range(pages, page)
    for folio_page in range(first, stop):
        move(policy, pages, list_index, folio_page)
    return stop - first


@inline
def test_and_clear_accessed(policy: Record, pages: Pages, page: int) -> bool:
    """Test and clear the accessed bits of the page's folio."""
    first, stop = get_folio_range(pages, page)
    accessed = 0
    for folio_page in range(first, stop):
        accessed |= pages[folio_page]["accessed"]
        pages[folio_page]["accessed"] = 0
    return bool(accessed != 0 and (pages[page]["anonymous"] or not policy["blind"]))
