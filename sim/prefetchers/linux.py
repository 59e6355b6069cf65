"""Readahead, fault read-around and swap readahead as in recent Linux, where streams get large folios.

Each cached page near a fault makes up for a miss, unless it was in the working set. So read-around stops only when
the same pages keep being evicted and brought back.
"""

from sim.jit import Record
from sim.machine.lists import Pages
from sim.prefetchers._readahead import plan_window


def plan(window: Record, file: Record, pages: Pages, page: int, event: int) -> None:
    plan_window(window, file, pages, page, event, window["fresh"], True)
