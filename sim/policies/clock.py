"""Evict the oldest page that was not used since the hand last passed it."""

from sim.jit import Record
from sim.machine.lists import Pages, move, oldest, push


def insert(policy: Record, pages: Pages, page: int) -> None:
    pages[page]["referenced"] = 0
    push(policy, pages, 0, page)


def hit(policy: Record, pages: Pages, page: int) -> None:
    pages[page]["referenced"] = 1


def victim(policy: Record, pages: Pages) -> int:
    page = oldest(pages, 0)
    while pages[page]["referenced"]:
        pages[page]["referenced"] = 0
        move(policy, pages, 0, page)
        page = oldest(pages, 0)
    return page
