"""The virtual clock: counted work times the CPU's costs, plus stalls on the device. It is all integers."""

from dataclasses import astuple, dataclass

from sim.compiler.decorators import inline
from sim.jit import Record
from sim.machine.state import CLOCK, DIVIDE, MAX_ARRAYS, MAX_LEVELS, WORK_KIND_COUNT, Machine, create_record


@dataclass(frozen=True)
class Cpu:
    """What each kind of work costs. The defaults are estimates for one core of a recent laptop."""

    step_ns: float = 0.5
    """A few instructions on an element that is read in order: compare it, move it or add it up."""
    lookup_ns: float = 3.0
    """Reading one element at a scattered place."""
    divide_ns: float = 2.0
    """A short floating-point formula with a division."""
    copied_byte_ns: float = 0.1
    """Copying or zeroing one byte."""
    python_call_ns: float = 10_000
    """One call from Python to the storage or to a kernel."""
    system_call_ns: float = 500
    """Entering the kernel to read, write or map."""
    minor_fault_ns: float = 1_000
    """Mapping a page that is already cached."""
    write_fault_ns: float = 2_000
    """The first store to a clean page."""
    request_ns: float = 5_000
    """The kernel's work for one device request."""
    folio_ns: float = 1_000
    """Bringing one page, or one large folio, into the cache, and evicting it later."""
    buffer_page_ns: float = 500
    """Giving a buffer one zeroed page, and taking it back."""
    slowdown: float = 1.0
    """A factor on the costs of a program's own work: its steps, lookups and divisions."""

    def __post_init__(self) -> None:
        for name, cost_ns in vars(self).items():
            max_value = 1e4 if name == "slowdown" else 1e7
            if not 0 <= cost_ns <= max_value:
                raise ValueError(f"{name} must be between 0 and {max_value:,.0f}, not {cost_ns}")

    def create_clock(self) -> Record:
        """Return a CLOCK record at time zero, with these costs."""
        costs_ns = [cost * (self.slowdown if kind <= DIVIDE else 1) for kind, cost in enumerate(astuple(self))]
        return create_record(CLOCK, cost_ps=[round(cost_ns * 1000) for cost_ns in costs_ns[:WORK_KIND_COUNT]])


@inline
def charge(machine: Machine | None, kind: int, count: int) -> None:
    """Advance the clock by `count` operations of one `kind`."""
    if machine is not None:
        machine.clock["work"][kind] += count
        machine.clock["cpu_ps"] += count * machine.clock["cost_ps"][kind]


@inline
def get_time_ns(machine: Machine) -> int:
    """Return the virtual time: CPU time plus stalls."""
    return int(machine.clock["cpu_ps"] // 1000 + machine.clock["stall_ns"])


@inline
def get_counter_row(machine: Machine, page: int) -> int:
    """Return the index of the counters for the current phase and level, and `page`'s array."""
    array = machine.files[machine.pages[page]["file"]]["array"]
    return int((machine.cache["phase"] * MAX_LEVELS + machine.cache["level"]) * MAX_ARRAYS + array)


@inline
def wait_until(machine: Machine, time_ns: int, page: int) -> None:
    """Stall until `time_ns`, if it is in the future, and count the stall under `page`."""
    stall_ns = time_ns - get_time_ns(machine)
    if stall_ns > 0:
        machine.clock["stall_ns"] += stall_ns
        machine.counters[get_counter_row(machine, page)]["stall_ns"] += stall_ns


@inline
def wait_for_page(machine: Machine, page: int) -> None:
    """Stall until the page's transfer, if any, has ended."""
    wait_until(machine, machine.pages[page]["ready_ns"], page)
