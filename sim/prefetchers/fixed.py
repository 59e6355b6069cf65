"""A window of constant size: a miss that continues a run of cached pages loads it, and each window starts the next."""

from sim.jit import Record
from sim.machine.lists import Pages
from sim.machine.state import ABSENT
from sim.plugins import FAULT_MARKER, FAULT_MISS, READ_MARKER, READ_MISS, SWAP_MISS

_SWAP_CLUSTER_PAGES = 8


def plan(window: Record, file: Record, pages: Pages, page: int, event: int) -> None:
    size = window["max_pages"]
    if event == SWAP_MISS:
        window["first"] = page & -_SWAP_CLUSTER_PAGES
        window["stop"] = window["first"] + _SWAP_CLUSTER_PAGES
    elif event in (READ_MISS, FAULT_MISS) and (page == file["first"] or pages[page - 1]["access"] != ABSENT):
        window["stop"] = max(window["stop"], page + size)
        window["marker"] = window["stop"] - size // 2
    elif event in (READ_MARKER, FAULT_MARKER):
        window["first"] = page + size // 2
        window["stop"] = window["first"] + size
        window["marker"] = window["stop"] - size // 2
