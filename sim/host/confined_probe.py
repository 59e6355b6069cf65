"""The cost of a page fault under a memory limit, which is where runs meet theirs.

Each such fault is charged to a cgroup and has to evict a page, so it costs more than one on an idle machine.
"""

import mmap
import sys
from pathlib import Path

import numpy as np

from sim.errors import HostError
from sim.host.confine import Measurement, confined, run_confined
from sim.host.cpu_affinity import pin_to_one_core
from sim.host.disk import make_cold

_MEMORY_BYTES = 2 * 2**20


def measure_confined_faults(path: Path, fault_count: int) -> Measurement:
    """Measure faults on `fault_count` random pages of the file at `path`, which far exceeds the limit."""
    make_cold(path)
    measurement = run_confined([sys.executable, "-P", "-m", __name__, str(path), str(fault_count)], _MEMORY_BYTES)
    if measurement.status != "ok":
        raise HostError(f"the probe under a memory limit failed: {measurement.error}")
    return measurement


def _touch_random_pages(path: Path, fault_count: int) -> None:
    with path.open("rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    mapping.madvise(mmap.MADV_RANDOM)
    offsets = np.random.default_rng(0).integers(0, len(mapping), fault_count)
    with pin_to_one_core(), confined():
        np.frombuffer(mapping, np.uint8).take(offsets)


if __name__ == "__main__":
    _touch_random_pages(Path(sys.argv[1]), int(sys.argv[2]))
