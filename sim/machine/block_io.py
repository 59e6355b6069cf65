"""Block requests to the device. Submitting one never waits for its completion."""

from sim.compiler.decorators import helper, inline
from sim.machine.clock import charge, get_counter_row, get_time_ns
from sim.machine.device import schedule_request
from sim.machine.events import READ, WRITTEN, emit_event
from sim.machine.state import REQUEST, UNSUBMITTED, Machine


@inline
def round_down_to_block(machine: Machine, page: int) -> int:
    """Return the first page of the block that contains `page`."""
    return int(page & -machine.cache["block_pages"])


@inline
def round_up_to_block(machine: Machine, stop: int) -> int:
    """Return `stop` rounded up to a block boundary."""
    return round_down_to_block(machine, stop + machine.cache["block_pages"] - 1)


@helper
def submit_request(machine: Machine, first: int, stop: int, write: bool, charged_page: int) -> int:
    """Submit a request for the blocks of pages [first, stop), counted under `charged_page`. Return its end time."""
    shift = machine.cache["page_shift"]
    start_byte = round_down_to_block(machine, first) << shift
    size_bytes = (round_up_to_block(machine, stop) << shift) - start_byte
    if len(machine.device_offsets):
        start_byte = machine.device_offsets[round_down_to_block(machine, first)]
    charge(machine, REQUEST, 1)
    emit_event(machine, WRITTEN if write else READ, start_byte, size_bytes, get_time_ns(machine))
    counters = machine.counters[get_counter_row(machine, charged_page)]
    if write:
        counters["writes"] += 1
        counters["bytes_written"] += size_bytes
    else:
        counters["reads"] += 1
        counters["bytes_read"] += size_bytes
    return schedule_request(machine.device, get_time_ns(machine), start_byte, size_bytes, write)


@inline
def _resolve_device_page(machine: Machine, device_page: int) -> int:
    """Return the page whose data is at `device_page`: itself, or for a swap slot, the slot's owner."""
    entry = machine.pages[device_page]
    return int(entry["slot"] if entry["slot"] and not entry["anonymous"] else device_page)


@inline
def submit_read(machine: Machine) -> None:
    """Submit the read that `queue_read` has accumulated, if any."""
    cache = machine.cache
    first, stop = cache["run_first"], cache["run_stop"]
    if first < stop:
        ready_ns = submit_request(machine, first, stop, False, _resolve_device_page(machine, first))
        for device_page in range(first, stop):
            entry = machine.pages[_resolve_device_page(machine, device_page)]
            if entry["ready_ns"] == UNSUBMITTED:
                entry["ready_ns"] = ready_ns
        cache["run_stop"] = first


@inline
def queue_read(machine: Machine, page: int, device_page: int) -> None:
    """Queue a read of `page` from `device_page`, merged with the pending request if their blocks are adjacent."""
    cache = machine.cache
    is_adjacent = cache["run_stop"] <= device_page and round_down_to_block(machine, device_page) <= round_up_to_block(
        machine, cache["run_stop"]
    )
    if not is_adjacent or device_page - cache["run_first"] >= cache["max_request_pages"]:
        submit_read(machine)
    if cache["run_first"] == cache["run_stop"]:
        cache["run_first"] = device_page
    cache["run_stop"] = device_page + 1
    machine.pages[page]["ready_ns"] = UNSUBMITTED
