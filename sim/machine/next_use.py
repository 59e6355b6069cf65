"""Next uses for Belady's policy: a first run records every reference, and a second receives each one's next use."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sim.compiler.decorators import kernel
from sim.errors import PluginError
from sim.machine.events import DELETED, USED
from sim.machine.spec import MachineSpec
from sim.machine.state import Machine

NO_NEXT_USE = 2**31 - 1
MAX_REFERENCE_COUNT = 2**30


class NextUseRecorder:
    """An observer that links each reference to the next one to the same page, in 4 bytes per reference."""

    kinds = USED | DELETED

    def __init__(self, spec: MachineSpec) -> None:
        self.spec = replace(spec, policy="fifo")
        self._next_uses = np.zeros(0, np.int32)
        self._last_uses = np.zeros(0, np.int32)
        self._reference_count = 0

    def observe(self, events: NDArray[Any], machine: Machine) -> None:
        if self._reference_count + len(events) > MAX_REFERENCE_COUNT:
            raise PluginError(f"belady can look ahead over {MAX_REFERENCE_COUNT:,} references, and this run makes more")
        if len(self._next_uses) < self._reference_count + len(events):
            self._next_uses.resize(min(MAX_REFERENCE_COUNT, 2 * (self._reference_count + len(events))), refcheck=False)
        if len(self._last_uses) < len(machine.pages):
            self._last_uses.resize(len(machine.pages), refcheck=False)
        self._reference_count = _link_next_uses(
            events, int(machine.cache["page_shift"]), self._last_uses, self._next_uses, self._reference_count
        )

    def get_next_uses(self) -> NDArray[np.int32]:
        """Return for each reference the index of the next one to its page, or NO_NEXT_USE."""
        return self._next_uses[: self._reference_count]


@kernel
def _link_next_uses(
    events: NDArray[Any],
    page_shift: int,
    last_uses: NDArray[np.int32],
    next_uses: NDArray[np.int32],
    reference_count: int,
) -> int:
    """Return the new reference count. `last_uses` has each page's latest reference plus one, or zero."""
    for index in range(len(events)):
        if events[index, 0] == USED:
            page = events[index, 1] >> page_shift
            if last_uses[page]:
                next_uses[last_uses[page] - 1] = reference_count
            next_uses[reference_count] = NO_NEXT_USE
            reference_count += 1
            last_uses[page] = reference_count
        elif events[index, 0] == DELETED:
            for page in range(events[index, 1], events[index, 2]):
                last_uses[page] = 0
    return reference_count
