"""Evict the page that was loaded first. Other policies fall back on these functions."""

from sim.jit import Record
from sim.machine.lists import Pages, oldest, push, unlink


def insert(policy: Record, pages: Pages, page: int) -> None:
    push(policy, pages, 0, page)


def victim(policy: Record, pages: Pages) -> int:
    return oldest(pages, 0)


def remove(policy: Record, pages: Pages, page: int) -> None:
    unlink(policy, pages, page)
