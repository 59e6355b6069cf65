"""A spin barrier and an atomic counter, which synchronize threads inside a kernel."""

import os
import threading
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numpy.typing import NDArray

from sim import helper
from sim.compiler.intrinsics import CallSite, instruction

_MAX_SPIN_COUNT, _INT64 = 2**12, ir.IntType(64)
_INCREMENT_LOCK = threading.Lock()


def _emit_atomic_increment(call: CallSite) -> Any:
    return call.builder.atomic_rmw("add", call.get_element_pointer(0, call.get_int64_argument(1)), _INT64(1), "seq_cst")


@instruction(lambda *_: types.int64, _emit_atomic_increment)
def atomic_increment(counters: NDArray[np.int64], index: int) -> int:
    """Atomically add 1 to `counters[index]` and return its previous value."""
    with _INCREMENT_LOCK:
        counters[index] += 1
        return int(counters[index]) - 1


@instruction(
    lambda *_: types.int64, lambda call: call.builder.load_atomic(call.get_element_pointer(0, _INT64(0)), "acquire", 8)
)
def _load_arrival_count(counters: NDArray[np.int64]) -> int:
    return int(counters[0])


@instruction(lambda: types.int32, lambda call: call.emit_call("sched_yield", cgutils.int32_t))
def _yield_cpu() -> None:
    os.sched_yield()


@helper
def wait_at_barrier(counters: NDArray[np.int64], thread_count: int) -> None:
    """Spin until `thread_count` threads have arrived. `counters[0]` counts the arrivals."""
    if thread_count > 1:
        target_count, spin_count = (atomic_increment(counters, 0) // thread_count + 1) * thread_count, 0
        while _load_arrival_count(counters) < target_count:
            spin_count += 1
            if spin_count > _MAX_SPIN_COUNT:
                _yield_cpu()
