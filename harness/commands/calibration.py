"""`underwood calibrate`: writes a machine file that describes this host."""

import re
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, median_low
from typing import Any

import psutil

from harness.configs.files import write_yaml
from harness.errors import InputError
from harness.execution.host import get_host_properties, lock_host
from harness.processes import get_core_count
from sim import Cpu, Device
from sim.host.disk import describe_disk
from sim.host.probes import probe_host, round_to_three_digits
from sim.system.atomic import write_atomically

_DIRTY_RATIO_PATH = Path("/proc/sys/vm/dirty_ratio")
_HEADER = "Measured by underwood calibrate."
_FIRST_KERNEL_WITH_NO_RECENCY = (6, 3)
_FIRST_KERNEL_WITH_FOLIOS = (6, 16)  # For ext4. Its rule for disabling read-around is older.


class Calibration:
    """A machine file, from several rounds of probes on the disk that holds it."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._path = path
        self._rounds: list[tuple[Device, Cpu]] = []

    def run_probes(self) -> None:
        """Run one more round of probes, and rewrite the file from all rounds."""
        with lock_host():
            self._rounds.append(probe_host(self._path.parent, describe_disk(self._path.parent)))
        devices, cpus = zip(*self._rounds, strict=True)
        _write_machine_file(self._path, _aggregate_probes(devices), _aggregate_probes(cpus))


def calibrate_host(path: Path, rounds: int = 3) -> None:
    """Write the machine file `path` from `rounds` rounds of probes."""
    calibration = Calibration(path)
    for _ in range(rounds):
        calibration.run_probes()


def is_calibration_file(path: Path) -> bool:
    """Return whether `path` is a machine file that a Calibration wrote."""
    return path.is_file() and path.read_bytes().startswith(f"# {_HEADER}\n".encode())


def _aggregate_probes(rounds: Sequence[Any]) -> dict[str, Any]:
    """Return the mean of each time and the median of other fields. A shared disk alternates between two latencies."""
    values = {name: [getattr(probe, name) for probe in rounds] for name in vars(rounds[0])}
    return {
        name: round_to_three_digits(fmean(samples)) if name.endswith(("_us", "_ns")) else median_low(samples)
        for name, samples in values.items()
    }


def _write_machine_file(path: Path, device: dict[str, Any], cpu: dict[str, Any]) -> None:
    disk, host_properties, memory = (
        describe_disk(path.parent),
        get_host_properties(path.parent),
        psutil.virtual_memory(),
    )
    release = tuple(int(number) for number in re.findall(r"\d+", host_properties["kernel"])[:2])
    machine = {
        "memory": memory.total,
        "os_memory": memory.total - memory.available,
        "cores": get_core_count(),
        "page_size": disk.page_size_bytes,
        "block_size": disk.block_size_bytes,
        "policy": "mglru" if host_properties["mglru"] == "on" else "linux",
        "prefetch": "on" if disk.readahead_bytes else "off",
        "prefetcher": "linux" if release >= _FIRST_KERNEL_WITH_FOLIOS else "linux-6-1",
        "random_hides_use": release >= _FIRST_KERNEL_WITH_NO_RECENCY,
        "readahead": max(disk.readahead_bytes, disk.page_size_bytes),
        "cgroup_version": host_properties.get("cgroup_version", 2),
        "dirty_percent": int(_DIRTY_RATIO_PATH.read_text()),
        "device": device,
        "cpu": cpu,
    }
    comment = f"{_HEADER}\n" + ", ".join(f"{key}: {value}" for key, value in host_properties.items())
    with write_atomically(path, InputError) as temporary_path:
        write_yaml(machine, temporary_path, comment)
