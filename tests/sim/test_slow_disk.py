"""A confined run whose page cache is full of reads in flight. It needs cgroup v1's memory and blkio controllers."""

import os
from pathlib import Path

import pytest

from sim.host.cgroup import generate_cgroup_name
from sim.host.confine import run_confined
from sim.host.disk import describe_disk, make_cold
from tests.sim.test_host_confine import MIB, build_confined_command

MEMORY_BYTES = 1280 * 1024


@pytest.fixture
def throttled_cgroup(tmp_path):
    """Yield the directory of a child of this process's blkio cgroup, which reads 20 MB/s from the test's disk."""
    membership = next(line for line in Path("/proc/self/cgroup").read_text().splitlines() if ":blkio:" in line)
    directory = Path("/sys/fs/cgroup/blkio", membership.partition(":/")[2], generate_cgroup_name())
    device_number = Path("/sys/block", describe_disk(tmp_path).name, "dev").read_text().strip()
    directory.mkdir()
    try:
        (directory / "blkio.throttle.read_bps_device").write_text(f"{device_number} 20000000")
        yield directory
    finally:
        directory.rmdir()


@pytest.mark.parametrize("access", ["mapping[offset]", "transfer_bytes(descriptor, offset, page, False, len(page))"])
def test_a_run_waits_for_readahead_that_fills_its_cache(access, throttled_cgroup, tmp_path):
    path = tmp_path / "table"
    path.write_bytes(os.urandom(16 * MIB))
    make_cold(path)
    setup_code = f"""
import numpy as np
from sim.host.streams import transfer_bytes
descriptor, page = os.open({str(path)!r}, os.O_RDONLY), np.ones(4096, np.uint8)
mapping = mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ)
Path({str(throttled_cgroup / "cgroup.procs")!r}).write_text(str(os.getpid()))
"""
    block = f"""buffer = b"x" * {MEMORY_BYTES // 2}
    for offset in range({3 * MIB // 2}, len(mapping), {2 * MIB}):
        os.posix_fadvise(descriptor, offset - {3 * MIB // 2}, {MIB}, os.POSIX_FADV_WILLNEED)
        {access}"""
    run = run_confined(build_confined_command(block, setup_code), MEMORY_BYTES)
    assert (run.status, run.error) == ("ok", "")
    assert run.peak_bytes <= run.limit_bytes == MEMORY_BYTES
