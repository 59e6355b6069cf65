"""The requests that a run makes of its device."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sim.machine.events import READ, WRITTEN
from sim.machine.state import Machine

REQUEST = np.dtype([("time_ns", "i8"), ("write", "?"), ("offset_bytes", "i8"), ("size_bytes", "i8")])


class BlockTrace:
    """An observer that passes the requests to `on_requests`, in order, as arrays of REQUEST. It stores none."""

    kinds = READ | WRITTEN

    def __init__(self, on_requests: Callable[[NDArray[Any]], object]) -> None:
        self._on_requests = on_requests

    def observe(self, events: NDArray[Any], machine: Machine) -> None:
        kinds, offsets, sizes, times = events[events[:, 0] & self.kinds != 0].T
        if len(kinds):
            requests = np.empty(len(kinds), REQUEST)
            requests["time_ns"], requests["write"] = times, kinds == WRITTEN
            requests["offset_bytes"], requests["size_bytes"] = offsets, sizes
            self._on_requests(requests)
