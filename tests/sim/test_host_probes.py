import mmap

import pytest

from sim.host.disk import Disk
from sim.host.probes import DeviceCosts, OperationCost, fit_device

BYTE = OperationCost(0, 10)  # 100 MB/s


def fit_test_device(rotational, random_us, sequential_us, queued_us, confined=None):
    disk = Disk("sda", rotational, "ext4", 4096, 131072, 4096)
    random, sequential, queued = (OperationCost(0, us * 1000) for us in (random_us, sequential_us, queued_us))
    return fit_device(disk, DeviceCosts(random, sequential, queued, BYTE, BYTE, OperationCost(0, 200_000), confined))


@pytest.mark.parametrize("claims_to_rotate", [False, True])
def test_flash_gets_a_latency_and_channels(claims_to_rotate):
    device = fit_test_device(claims_to_rotate, 400, 400, 100)
    assert (device.read_mb_per_s, device.channels, device.rpm) == (100, 4, 0)
    assert device.read_latency_us == pytest.approx(400 - 0.01 * mmap.PAGESIZE, abs=1)


def test_a_disk_gets_the_rotation_that_explains_its_random_reads():
    device = fit_test_device(True, 5200, 200, 2000)
    assert (device.rpm, device.channels) == (6000, 1)


def test_the_latency_is_that_of_a_fault_under_a_limit_where_one_could_be_set():
    device = fit_test_device(False, 400, 400, 100, confined=OperationCost(0, 500_000))
    assert device.read_latency_us == pytest.approx(500 - 0.01 * mmap.PAGESIZE, abs=1)
    assert "under a memory limit" in device.source
