"""Readahead, fault read-around and swap readahead as in Linux 6.1 on ext4, which has no large folios.

Each cached page near a fault makes up for a miss. So read-around stays on even when a run thrashes.
"""

from sim.jit import Record
from sim.machine.lists import Pages
from sim.prefetchers._readahead import plan_window


def plan(window: Record, file: Record, pages: Pages, page: int, event: int) -> None:
    plan_window(window, file, pages, page, event, window["neighbours"], False)
