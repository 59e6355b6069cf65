"""Doubly linked lists of pages, for policies. List k is a ring through its head, which is page record k."""

from typing import Any

from numpy.typing import NDArray

from sim.compiler.decorators import inline
from sim.jit import Record

type Pages = NDArray[Any]


@inline
def _link_page(policy: Record, pages: Pages, list_index: int, page: int, older: int, newer: int) -> None:
    pages[page]["older"], pages[page]["newer"], pages[page]["list"] = older, newer, list_index
    pages[older]["newer"] = pages[newer]["older"] = page
    policy["sizes"][list_index] += 1


@inline
def push(policy: Record, pages: Pages, list_index: int, page: int) -> None:
    """Insert `page` at the newest end of list `list_index`."""
    _link_page(policy, pages, list_index, page, pages[list_index]["older"], list_index)


@inline
def push_oldest(policy: Record, pages: Pages, list_index: int, page: int) -> None:
    """Insert `page` at the oldest end of list `list_index`."""
    _link_page(policy, pages, list_index, page, list_index, pages[list_index]["newer"])


@inline
def unlink(policy: Record, pages: Pages, page: int) -> None:
    """Remove `page` from its list."""
    newer, older = pages[page]["newer"], pages[page]["older"]
    pages[newer]["older"] = older
    pages[older]["newer"] = newer
    policy["sizes"][pages[page]["list"]] -= 1


@inline
def move(policy: Record, pages: Pages, list_index: int, page: int) -> None:
    """Move `page` from its list to the newest end of list `list_index`."""
    unlink(policy, pages, page)
    push(policy, pages, list_index, page)


@inline
def oldest(pages: Pages, list_index: int) -> int:
    """Return the oldest page of list `list_index`."""
    return int(pages[list_index]["newer"])
