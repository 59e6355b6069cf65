"""Setting up a simulated machine, and laying out its address space."""

import numba
import numpy as np

from sim.jit import compile_hook
from sim.machine import state
from sim.machine.faults import handle_mapped_access
from sim.machine.spec import MachineSpec
from sim.machine.state import Machine, create_record, ensure_capacity

_MAX_REQUEST_BYTES = 2**20


def create_machine(spec: MachineSpec, plan_hook: int, policy_fields: dict[str, int]) -> Machine:
    """Return a machine with no files. Its capacity is zero until `set_pinned_bytes` is called.

    `plan_hook` and `policy_fields` are the results of `compile_prefetcher` and `compile_policy` in `sim.plugins`.
    """
    max_request_pages = max(_MAX_REQUEST_BYTES, spec.block_bytes, spec.page_bytes) // spec.page_bytes
    cache = create_record(
        state.CACHE,
        page_shift=spec.page_bytes.bit_length() - 1,
        block_pages=max(1, spec.block_bytes // spec.page_bytes),
        max_request_pages=max_request_pages,
        memory_bytes=spec.memory_bytes,
        bytes_per_table=spec.kernel_bytes_per_page * state.PAGES_PER_TABLE,
        dirty_percent=spec.dirty_percent if spec.cgroup_version == 2 else 0,
        reclaim_sleeps=spec.cgroup_version == 1,
        plan_hook=plan_hook,
        **policy_fields,
    )
    cache["watched"] = cache["hit_hook"] != 0
    machine = Machine(
        pages=state.create_list_heads(state.PAGE),
        files=np.zeros(1, state.FILE),
        counters=np.zeros(state.MAX_PHASES * state.MAX_LEVELS * state.MAX_ARRAYS, state.COUNTERS),
        next_uses=np.zeros(0, np.int32),
        device_offsets=np.zeros(0, np.int64),
        cache=cache,
        policy=create_record(state.POLICY, blind=spec.random_hides_use and spec.prefetch == "off"),
        window=create_record(
            state.WINDOW, max_pages=max(1, spec.readahead_bytes // spec.page_bytes), max_request_pages=max_request_pages
        ),
        device=spec.device.create_state(),
        clock=spec.cpu.create_clock(),
        log=create_record(state.LOG),
    )
    cache["use_hook"] = compile_hook(
        handle_mapped_access, numba.void(numba.typeof(machine), numba.int64, numba.int64, numba.int64)
    )
    return machine


class AddressSpace:
    """A first-fit allocator of page ranges for files."""

    def __init__(self, machine: Machine) -> None:
        self.extents: dict[int, tuple[int, int]] = {}
        self._alignment = max(1 << state.MAX_ORDER, int(machine.cache["block_pages"]))

    def allocate_extent(self, machine: Machine, page_count: int, **fields: int) -> tuple[Machine, int]:
        """Add a file of `page_count` pages. Return the machine, whose arrays may have grown, and the file's id."""
        first = self._alignment
        for extent_first, extent_stop in sorted(self.extents.values()):
            if first + page_count <= extent_first:
                break
            first = max(first, -(-extent_stop // self._alignment) * self._alignment)
        file_id = min(set(range(len(self.extents) + 1)) - set(self.extents))
        self.extents[file_id] = (first, first + page_count)

        pages, files = (
            ensure_capacity(machine.pages, first + page_count + self._alignment),
            ensure_capacity(machine.files, file_id + 1),
        )
        files[file_id] = create_record(state.FILE, first=first, stop=first + page_count, last_read=-2, **fields)
        pages["file"][first : first + page_count] = file_id
        return machine._replace(pages=pages, files=files), file_id
