"""How kernels reach data. Each function takes the machine first: given None, it is plain indexing."""

from typing import Any, NamedTuple

from numpy.typing import NDArray

from sim.compiler.decorators import inline, kernel
from sim.compiler.instructions import prefetch_cache_line
from sim.jit import call_void_hook
from sim.machine.clock import charge
from sim.machine.state import COPIED_BYTE, MAX_LEVELS, READABLE, WRITABLE, Machine

PINNED_ADDRESS = -1


class Array(NamedTuple):
    """A flat array: a mapped file at an address of the machine, or a buffer, whose address is PINNED_ADDRESS."""

    data: NDArray[Any]
    address: int = PINNED_ADDRESS


@inline
def _touch_bytes(machine: Machine, address: int, size_bytes: int, write: bool) -> None:
    """Record an access to `size_bytes` at `address`, which lie within one page."""
    entry = machine.pages[address >> machine.cache["page_shift"]]
    required_access = WRITABLE if write else READABLE
    if entry["access"] < required_access or machine.cache["watched"]:
        # Called by address: linked into every kernel, the page cache would take minutes to compile.
        call_void_hook(machine.cache["use_hook"], (machine, address, size_bytes, required_access))
    entry["accessed"] = 1


@inline
def _touch_element(machine: Machine | None, array: Array, index: int, write: bool) -> None:
    if machine is not None and array.address != PINNED_ADDRESS:
        _touch_bytes(machine, array.address + index * array.data.itemsize, array.data.itemsize, write)


@inline
def load(machine: Machine | None, array: Array, index: int) -> Any:
    """Return `array.data[index]`, and record the access."""
    _touch_element(machine, array, index, False)
    return array.data[index]


@inline
def store(machine: Machine | None, array: Array, index: int, value: Any) -> None:
    """Set `array.data[index]` to `value`, and record the access."""
    _touch_element(machine, array, index, True)
    array.data[index] = value


@inline
def prefetch_element(machine: Machine | None, array: Array, index: int) -> None:
    """Prefetch an element and its page record into the CPU cache. No simulated result changes."""
    if machine is not None and array.address != PINNED_ADDRESS:
        prefetch_cache_line(array.data, index)
        prefetch_cache_line(machine.pages, (array.address + index * array.data.itemsize) >> machine.cache["page_shift"])


@inline
def touch(machine: Machine | None, array: Array, start: int, stop: int, write: bool) -> None:
    """Use the pages of `array.data[start:stop]`, in order. The caller then indexes that range directly."""
    if machine is not None and array.address != PINNED_ADDRESS:
        address, end = array.address + start * array.data.itemsize, array.address + stop * array.data.itemsize
        while address < end:
            page_end = min(end, (address | ((1 << machine.cache["page_shift"]) - 1)) + 1)
            _touch_bytes(machine, address, page_end - address, write)
            address = page_end


@kernel
def copy_array(machine: Machine | None, array: Array, start: int, data: NDArray[Any], write: bool) -> None:
    """Copy `data` into `array` from index `start` if `write`, or else fill `data` from there."""
    touch(machine, array, start, start + len(data), write)
    for index in range(len(data)):
        if write:
            array.data[start + index] = data[index]
        else:
            data[index] = array.data[start + index]
    charge(machine, COPIED_BYTE, len(data) * data.itemsize)


@inline
def begin_step(machine: Machine | None, level: int) -> None:
    """Start one unit of work, such as a tree's node, and count it under a level, such as the node's depth."""
    if machine is not None:
        machine.cache["level"] = min(level, MAX_LEVELS - 1)
        machine.cache["step"] += 1
