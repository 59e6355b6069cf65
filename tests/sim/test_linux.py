"""The Linux model, against its rules worked by hand and against a trace of the real kernel."""

import numpy as np
import pytest

from sim.machine.state import ABSENT
from tests.sim.workloads import (
    PAGE_BYTES,
    WORDS_PER_PAGE,
    access_pages,
    count_pages_read,
    count_pages_written,
    create_data_file,
    create_storage,
)


def list_cached_ranges(storage, file):
    """Return the file's cached pages as (first, stop) ranges."""
    present = storage.machine.pages["access"][file.first_page : file.stop_page] != ABSENT
    return [tuple(run) for run in np.flatnonzero(np.diff(np.r_[0, present, 0])).reshape(-1, 2).tolist()]


def read_pages(file, pages):
    for page in pages:
        file.read(page * WORDS_PER_PAGE, np.zeros(WORDS_PER_PAGE, np.int64))


def measure_window_sizes(storage, access, pages):
    """Return the size of each window that is loaded while `pages` are accessed in order."""
    totals = [0]
    for page in pages:
        access([page])
        totals.append(count_pages_read(storage))
    return [size for size in np.diff(totals).tolist() if size]


@pytest.mark.parametrize(("max_pages", "sizes"), [(32, [4, 8, 16, 32, 32]), (128, [4, 16, 32, 64, 128])])
def test_readahead_grows_during_sequential_reads(max_pages, sizes):
    storage = create_storage(4096, prefetch="linux-6-1", readahead_bytes=max_pages * PAGE_BYTES)
    file = create_data_file(storage, 1000)
    assert measure_window_sizes(storage, lambda pages: read_pages(file, pages), range(200))[:5] == sizes


def test_a_read_at_random_loads_only_itself():
    storage = create_storage(4096, prefetch="linux")
    read_pages(create_data_file(storage, 1000), [500, 100, 700])
    assert count_pages_read(storage) == 3


def test_a_fault_reads_around_itself_and_a_quarter_on_starts_the_next_window():
    storage = create_storage(4096, prefetch="linux-6-1", readahead_bytes=32 * PAGE_BYTES)
    file = create_data_file(storage, 1000)
    access_pages(storage, file, range(100, 108))
    assert list_cached_ranges(storage, file) == [(84, 116)]
    access_pages(storage, file, [108])
    assert list_cached_ranges(storage, file) == [(84, 148)]


def test_read_around_stops_after_a_hundred_misses_with_no_hit():
    storage = create_storage(8192, prefetch="linux", readahead_bytes=32 * PAGE_BYTES)
    access_pages(storage, create_data_file(storage, 20_000), range(50, 15_050, 100), write=True)
    assert count_pages_read(storage) == 100 * 32 + 50


def test_a_scan_in_little_memory_caches_the_same_pages_as_the_real_kernel():
    """The runs are mincore's, on Linux 7.3 with ext4 under a v1 limit of 2.5 MiB, with a pause after each page."""
    expected = {
        384: [(64, 448), (512, 640)],
        448: [(64, 640)],
        768: [(448, 832), (896, 1024)],
        896: [(448, 512), (640, 1152)],
        1024: [(656, 1280)],
        1920: [(1600, 1984), (2048, 2176)],
    }
    cpu = type(create_storage().spec.cpu)(python_call_ns=1e6)
    settings = {"readahead_bytes": 128 * PAGE_BYTES, "kernel_bytes_per_page": 17, "cgroup_version": 1}
    storage = create_storage(640, policy="linux", prefetch="linux", cpu=cpu, **settings)
    file, actual = create_data_file(storage, 10_000), {}
    for page in range(2000):
        access_pages(storage, file, [page])
        actual[page] = list_cached_ranges(storage, file)
    assert {page: actual[page] for page in expected} == expected
    assert count_pages_read(storage) == 2496


@pytest.mark.parametrize(("policy", "misses"), [("lru", 50), ("linux", 0)])
def test_pages_read_twice_outlast_a_long_scan(policy, misses):
    storage = create_storage(256, policy=policy)
    hot, cold = create_data_file(storage, 50), create_data_file(storage, 2000)
    read_pages(hot, [*range(50), *range(50)])
    read_pages(cold, range(2000))
    before = count_pages_read(storage)
    read_pages(hot, range(50))
    assert count_pages_read(storage) - before == misses


@pytest.mark.parametrize(("policy", "hidden"), [("linux", False), ("linux", True), ("mglru", False)])
def test_a_mapped_page_in_constant_use_stays_unless_its_use_is_hidden(policy, hidden):
    storage = create_storage(256, policy=policy, random_hides_use=hidden)
    hot, cold = create_data_file(storage, 1, "hot"), create_data_file(storage, 3000)
    for page in range(0, 3000, 10):
        access_pages(storage, hot, [0])
        read_pages(cold, range(page, page + 10))
    (misses,) = (row["misses"] for row in storage.get_counter_rows() if row["array"] == "hot")
    assert misses > 5 if hidden else misses == 1


def test_reclaim_frees_a_batch_at_a_time():
    storage = create_storage(256, policy="linux")
    file = create_data_file(storage, 300)
    read_pages(file, range(257))
    ((first, stop),) = list_cached_ranges(storage, file)
    assert (32 <= first <= 64, stop) == (True, 257)


@pytest.mark.parametrize(("delay", "is_protected"), [(0, True), (1000, False)])
def test_a_page_with_a_short_refault_distance_is_protected(delay, is_protected):
    storage = create_storage(256, policy="linux")
    hot, cold = create_data_file(storage, 100), create_data_file(storage, 5000)
    read_pages(hot, [*range(100), *range(100)])
    read_pages(cold, range(160 + delay))
    assert list_cached_ranges(storage, cold)[0][0] > 0
    read_pages(cold, [0, *range(2000, 3000)])
    assert (list_cached_ranges(storage, cold)[0] == (0, 1)) == is_protected


def test_prefetch_overlaps_with_computing():
    cpu = type(create_storage().spec.cpu)(
        **dict.fromkeys(vars(create_storage().spec.cpu), 0) | {"python_call_ns": 50_000}
    )
    storage = create_storage(1024, prefetch="linux", cpu=cpu)
    file = create_data_file(storage, 500)
    for page in range(500):
        access_pages(storage, file, [page])
    assert storage.io_time_s == 100e-6 + 32 * 4e-6  # Only the first window is waited for.


def test_v2_writes_dirty_pages_back_at_half_the_limit():
    storage = create_storage(1000, dirty_percent=20)
    file = storage.create("data", np.int64, 500 * WORDS_PER_PAGE)
    access_pages(storage, file, range(101), write=True)
    assert count_pages_written(storage) == 0
    access_pages(storage, file, [101], write=True)
    assert (count_pages_written(storage), storage.io_time_s) == (101, 0)
    access_pages(storage, file, range(102, 203), write=True)
    assert storage.io_time_s == pytest.approx(200e-6 + 101 * 8e-6)  # The writer outran the device, and waited.


@pytest.mark.parametrize(("version", "min_s", "max_s"), [(1, 0.1, 1), (2, 0, 0.1)])
def test_only_on_v1_does_reclaim_sleep_when_it_finds_a_few_dirty_pages(version, min_s, max_s):
    storage = create_storage(64, policy="linux", cgroup_version=version)
    storage.create("data", np.int64, 4 * WORDS_PER_PAGE).write(0, np.ones(4 * WORDS_PER_PAGE, np.int64))
    access_pages(storage, create_data_file(storage, 100), range(100))
    assert min_s <= storage.io_time_s < max_s


def test_dirty_pages_expire_after_thirty_seconds():
    storage = create_storage(64)
    access_pages(storage, storage.create("data", np.int64, WORDS_PER_PAGE), [0], write=True)
    file = create_data_file(storage, 2)
    access_pages(storage, file, [0])
    assert count_pages_written(storage) == 0
    storage.machine.clock["stall_ns"] += 31 * 10**9
    access_pages(storage, file, [1])
    assert count_pages_written(storage) == 1


def test_kernel_metadata_reduces_the_cache_capacity():
    storage = create_storage(1000, kernel_bytes_per_page=64)
    file = create_data_file(storage, 6400)
    access_pages(storage, file, range(6400))
    assert list_cached_ranges(storage, file) == [(5500, 6400)]
