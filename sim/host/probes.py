"""Measuring this host's device and CPU costs, with small probes that know nothing of any workload.

Each probe is timed several times, and its median counts. A time is split into the CPU's part and the wait.
"""

import mmap
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sim.access import Array
from sim.compiler.decorators import kernel
from sim.errors import HostError
from sim.host.confined_probe import measure_confined_faults
from sim.host.cpu_affinity import pin_to_one_core
from sim.host.disk import Disk, make_cold
from sim.host.storage import HostStorage
from sim.machine.clock import Cpu
from sim.machine.device import Device
from sim.machine.state import MAX_CHANNELS
from sim.system.scratch import open_scratch_directory, require_disk_space

_FILE_BYTES = 128 * 2**20
_LARGE_TRANSFER_BYTES = 8 * 2**20
_REPEAT_COUNT = 7
_PAGE_BYTES = mmap.PAGESIZE
_PROBE_DURATION_S = 0.3
"""A slow device gets fewer requests, so that no probe takes much longer than this."""


class OperationCost(NamedTuple):
    """The CPU time and the wait of one operation."""

    cpu_ns: float
    wait_ns: float

    @property
    def total_ns(self) -> float:
        return self.cpu_ns + self.wait_ns


class DeviceCosts(NamedTuple):
    random_fault: OperationCost
    """A fault that reads one page, at a random offset."""
    sequential_fault: OperationCost
    queued_fault: OperationCost
    """With many requests waiting."""
    read_byte: OperationCost
    written_byte: OperationCost
    written_page: OperationCost
    confined_fault: OperationCost | None = None
    """At a random offset, under a memory limit."""


def _measure_cost(
    operation: Callable[[], object], count: int, prepare: Callable[[], object] = lambda: None
) -> OperationCost:
    samples = []
    for _ in range(_REPEAT_COUNT + 1):
        prepare()
        started_ns, started_cpu_ns = time.perf_counter_ns(), time.thread_time_ns()
        operation()
        cpu_ns = time.thread_time_ns() - started_cpu_ns
        samples.append((cpu_ns, max(0, time.perf_counter_ns() - started_ns - cpu_ns)))
    return OperationCost(*(np.median(samples[1:], axis=0) / count).tolist())  # The first round loads kernels.


def probe_host(directory: Path, disk: Disk) -> tuple[Device, Cpu]:
    """Measure the disk under `directory` and the CPU, with a scratch file of 128 MiB."""
    with open_scratch_directory(directory) as scratch:
        require_disk_space(scratch, _FILE_BYTES + _LARGE_TRANSFER_BYTES, "calibrating")
        path = scratch / "probe"
        path.write_bytes(np.random.default_rng(0).bytes(_FILE_BYTES))
        make_cold(path)
        with pin_to_one_core(), path.open("r+b", buffering=0) as file:
            costs = _measure_arithmetic_costs() | _measure_call_costs(scratch) | _measure_fault_costs(file.fileno())
            device = _probe_device(path, file.fileno(), disk)
        with suppress(HostError):  # Where no limit can be set, use the cost of an unconfined fault.
            device = device._replace(confined_fault=_measure_confined_fault_cost(path, device.random_fault))
    fault = device.confined_fault or device.random_fault
    costs["request_ns"] = max(0.0, fault.cpu_ns - costs["minor_fault_ns"] - costs["folio_ns"])
    return fit_device(disk, device), Cpu(**{name: round_to_three_digits(cost) for name, cost in costs.items()})


def _measure_confined_fault_cost(path: Path, idle: OperationCost) -> OperationCost:
    measurement = measure_confined_faults(path, max(64, int(4 * _PROBE_DURATION_S * 1e9 / idle.total_ns)))
    fault_count = max(1, measurement.major_faults)
    return OperationCost(
        1e9 * measurement.cpu_time_s / fault_count,
        1e9 * max(0.0, measurement.time_s - measurement.cpu_time_s) / fault_count,
    )


def round_to_three_digits(value: float) -> float:
    return float(f"{value:.3g}")


def _measure_arithmetic_costs() -> dict[str, float]:
    generator, count = np.random.default_rng(0), 2**20
    numbers = generator.integers(1, 2**30, count)
    cells = np.frombuffer(mmap.mmap(-1, 4 * _LARGE_TRANSFER_BYTES), np.int32)  # Small pages, as a mapped file has.
    cells[:] = 1
    indices, out = generator.integers(0, len(cells), count), np.empty(count, np.int64)
    return {
        "step_ns": _measure_cost(lambda: _filter_numbers(numbers, out), count).cpu_ns,
        "lookup_ns": _measure_cost(lambda: _gather_elements(cells, indices), count).cpu_ns,
        "divide_ns": _measure_cost(lambda: _compute_max_ratio(numbers), count).cpu_ns,
    }


def _measure_call_costs(directory: Path) -> dict[str, float]:
    storage, count, page_count = HostStorage(directory, 2**30, reserve=False), 500, 16 * 2**20 // _PAGE_BYTES
    # A call's cost is in its arguments, and kernels take about this many.
    arrays = (Array(np.zeros(1, np.int64)),) * 12

    def allocate_buffers() -> None:
        for _ in range(16):
            storage.buffer(np.uint8, 2**20).close()

    with storage.create("probe", np.uint8, _LARGE_TRANSFER_BYTES) as file:
        large, small = np.ones(_LARGE_TRANSFER_BYTES, np.uint8), np.ones(1, np.uint8)
        file.write(0, large)
        return {
            "buffer_page_ns": _measure_cost(allocate_buffers, page_count).cpu_ns,
            "python_call_ns": _measure_cost(
                lambda: [storage.run(_count_arguments, arrays) for _ in range(count)], count
            ).cpu_ns,
            "system_call_ns": _measure_cost(
                lambda: [*map(file.read, [0] * count, [small] * count, strict=True)], count
            ).cpu_ns,
            "copied_byte_ns": _measure_cost(lambda: file.read(0, large), _LARGE_TRANSFER_BYTES).cpu_ns,
        }


def _drop_cached_pages(descriptor: int, mapping: mmap.mmap) -> None:
    mapping.madvise(mmap.MADV_DONTNEED)
    os.fsync(descriptor)
    os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


def _measure_fault_costs(descriptor: int) -> dict[str, float]:
    mapping = mmap.mmap(descriptor, _LARGE_TRANSFER_BYTES)
    mapping.madvise(mmap.MADV_RANDOM)
    data, pages = np.frombuffer(mapping, np.uint8), np.arange(0, _LARGE_TRANSFER_BYTES, _PAGE_BYTES)

    def load_small_pages() -> None:
        """Large requests for pages that are no larger than usual, then their eviction."""
        for offset in range(0, _LARGE_TRANSFER_BYTES, 2**17):
            os.posix_fadvise(descriptor, offset, 2**17, os.POSIX_FADV_WILLNEED)
        _gather_elements(data, pages)

    def load_and_evict_pages() -> None:
        load_small_pages()
        _drop_cached_pages(descriptor, mapping)

    def sync_and_map_pages() -> None:
        os.fsync(descriptor)
        _gather_elements(data, pages)

    folio = _measure_cost(load_and_evict_pages, len(pages))
    load_small_pages()
    minor = _measure_cost(
        lambda: _gather_elements(data, pages[::16].copy()),
        len(pages) // 16,
        lambda: mapping.madvise(mmap.MADV_DONTNEED),
    )
    write = _measure_cost(lambda: _scatter_ones(data, pages), len(pages), sync_and_map_pages)
    _drop_cached_pages(descriptor, mapping)
    return {"folio_ns": folio.cpu_ns, "minor_fault_ns": minor.cpu_ns, "write_fault_ns": write.cpu_ns}


def _probe_device(path: Path, descriptor: int, disk: Disk) -> DeviceCosts:
    mapping = mmap.mmap(descriptor, 0)
    mapping.madvise(mmap.MADV_RANDOM)
    data = np.frombuffer(mapping, np.uint8)
    scattered = np.random.default_rng(0).permutation(_FILE_BYTES // _PAGE_BYTES // 2) * 2 * _PAGE_BYTES

    def drop_pages() -> None:
        _drop_cached_pages(descriptor, mapping)

    def measure_faults(pages: NDArray[Any]) -> OperationCost:
        return _measure_cost(lambda: _gather_elements(data, pages), len(pages), drop_pages)

    def queue_all_reads() -> None:
        for offset in pages.tolist():
            os.posix_fadvise(descriptor, offset, _PAGE_BYTES, os.POSIX_FADV_WILLNEED)
        _gather_elements(data, pages)

    pages = scattered[: max(16, int(_PROBE_DURATION_S * 1e9 / measure_faults(scattered[:8]).total_ns))]
    random, sequential = measure_faults(pages), measure_faults(np.arange(len(pages)) * _PAGE_BYTES)
    queued = _measure_cost(queue_all_reads, len(pages), drop_pages)
    drop_pages()

    direct_descriptor, block = os.open(path, os.O_RDWR | os.O_DIRECT), memoryview(mmap.mmap(-1, _LARGE_TRANSFER_BYTES))
    try:
        read = _measure_cost(lambda: os.preadv(direct_descriptor, [block], 0), _LARGE_TRANSFER_BYTES)
        written = _measure_cost(lambda: os.pwritev(direct_descriptor, [block], 0), _LARGE_TRANSFER_BYTES)
        offsets = (
            np.arange(len(pages) // 4) * _PAGE_BYTES
            if _has_seek_latency(disk, random, sequential)
            else pages[: len(pages) // 4]
        )
        small = _measure_cost(
            lambda: [
                os.pwritev(direct_descriptor, [block[:_PAGE_BYTES]], page_offset) for page_offset in offsets.tolist()
            ],
            len(offsets),
        )
    finally:
        os.close(direct_descriptor)
    return DeviceCosts(random, sequential, queued, read, written, small)


def _has_seek_latency(disk: Disk, random: OperationCost, sequential: OperationCost) -> bool:
    """Virtual disks often claim to rotate, so the times have to agree."""
    return disk.rotational and random.wait_ns > 1e6 + 4 * sequential.wait_ns


def fit_device(disk: Disk, costs: DeviceCosts) -> Device:
    """Return the Device parameters that explain the measured `costs` of `disk`."""
    random, sequential, queued, read_byte, written_byte, written_page, confined = costs
    is_rotational = _has_seek_latency(disk, random, sequential)
    latency_ns = (sequential if is_rotational else confined or random).wait_ns - _PAGE_BYTES * read_byte.total_ns
    parameters = {
        "read_latency_us": max(0.0, latency_ns / 1e3),
        "write_latency_us": max(0.0, written_page.wait_ns - _PAGE_BYTES * written_byte.total_ns) / 1e3,
        "read_mb_per_s": 1e3 / read_byte.total_ns,
        "write_mb_per_s": 1e3 / written_byte.total_ns,
    }
    if is_rotational:  # Within one small file, rotation is most of the wait. Seek time by distance is not measurable.
        parameters |= {
            "rpm": 30e9 / (random.wait_ns - sequential.wait_ns),
            "stroke_seek_ms": Device.named("hdd").stroke_seek_ms,
        }
    channels = 1 if is_rotational else min(MAX_CHANNELS, max(1, round(random.total_ns / queued.total_ns)))
    rounded: dict[str, Any] = {name: round_to_three_digits(value) for name, value in parameters.items()}
    source = f"measured by underwood calibrate, {'under a' if confined else 'with no'} memory limit"
    return Device(disk.name, channels=channels, source=source, **rounded)


@kernel
def _filter_numbers(numbers: NDArray[Any], out: NDArray[Any]) -> int:
    odd_count = 0
    for number in numbers:
        out[odd_count] = out[odd_count // 2] ^ number
        odd_count += number & 1
    return odd_count


@kernel
def _gather_elements(cells: NDArray[Any], indices: NDArray[Any]) -> int:
    total = 0
    for index in indices:
        total += cells[index]
    return total


@kernel
def _scatter_ones(cells: NDArray[Any], indices: NDArray[Any]) -> None:
    for index in indices:
        cells[index] = 1


@kernel
def _compute_max_ratio(numbers: NDArray[Any]) -> float:
    max_ratio = 0.0
    for index in range(1, len(numbers)):
        max_ratio = max(max_ratio, float(numbers[index]) / float(index) + float(index) / float(numbers[index - 1]))
    return max_ratio


@kernel
def _count_arguments(machine: None, arrays: tuple[Array, ...]) -> int:
    return len(arrays)
