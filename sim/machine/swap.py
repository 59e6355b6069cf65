"""The swap area. Anonymous pages get its slots in the order of their eviction, and keep them until they change."""

from sim.compiler.decorators import helper, inline
from sim.machine.block_io import submit_request
from sim.machine.state import Machine


@inline
def free_swap_slot(machine: Machine, page: int) -> None:
    """Release `page`'s swap slot, if it has one."""
    entry = machine.pages[page]
    if entry["slot"]:
        machine.pages[entry["slot"]]["slot"] = 0
    entry["slot"] = entry["stored"] = 0


@helper
def submit_swap_out(machine: Machine) -> int:
    """Write the slots that were just filled, as one request. Return its end time, or 0 if there are none."""
    cache, page_count = machine.cache, machine.cache["swap_run"]
    cache["swap_run"] = 0
    return (
        submit_request(machine, cache["swap_cursor"] - page_count, cache["swap_cursor"], True, cache["swap_page"])
        if page_count
        else 0
    )


@helper
def swap_out_page(machine: Machine, page: int) -> int:
    """Assign the next free slot to a dirty `page`. Return the end time of any write that this submitted, or 0.

    The area has two slots for each anonymous page, so the search is short.
    """
    cache = machine.cache
    area = machine.files[cache["swap_file"]]
    slot = cache["swap_cursor"]
    while not area["first"] <= slot < area["stop"] or machine.pages[slot]["slot"]:
        slot = slot + 1 if area["first"] <= slot < area["stop"] else area["first"]
    ready_ns = 0
    if slot != cache["swap_cursor"] or cache["swap_run"] == cache["max_request_pages"]:
        ready_ns = submit_swap_out(machine)
    cache["swap_cursor"], cache["swap_page"] = slot + 1, page
    cache["swap_run"] += 1
    entry = machine.pages[page]
    entry["slot"], entry["stored"], entry["dirty"] = slot, 1, 0
    machine.pages[slot]["slot"] = page
    return ready_ns
