"""Evict the page that was used least recently."""

from sim.jit import Record
from sim.machine.lists import Pages, move


def hit(policy: Record, pages: Pages, page: int) -> None:
    move(policy, pages, 0, page)
