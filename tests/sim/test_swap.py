from dataclasses import replace

import numpy as np
import pytest

from tests.sim.workloads import (
    TEST_DEVICE,
    WORDS_PER_PAGE,
    access_pages,
    count_pages_read,
    count_pages_written,
    create_data_file,
    create_storage,
)


def test_fresh_memory_costs_no_read_and_is_written_only_when_evicted():
    storage = create_storage(16, backing="swap", dirty_percent=20)
    memory = storage.scratch("memory", np.int64, 40 * WORDS_PER_PAGE)
    access_pages(storage, memory, range(16), write=True)
    assert (count_pages_read(storage), count_pages_written(storage)) == (0, 0)
    access_pages(storage, memory, range(16, 40), write=True)
    assert (count_pages_read(storage), count_pages_written(storage)) == (0, 24)


def test_a_page_keeps_its_slot_until_it_changes():
    storage = create_storage(16, backing="swap")
    memory = storage.scratch("memory", np.int64, 40 * WORDS_PER_PAGE)
    access_pages(storage, memory, range(40), write=True)
    assert access_pages(storage, memory, [*range(40)] * 5) == 5 * sum(range(1, 41))
    assert (count_pages_read(storage), count_pages_written(storage)) == (200, 40)
    access_pages(storage, memory, [*range(40)] * 5, write=True)
    assert count_pages_written(storage) == 40 + 200 - 16


def test_a_file_used_as_memory_is_loaded_once_and_then_swaps():
    storage = create_storage(16, backing="swap")
    memory = storage.as_memory("table", storage.wrap_array("file", np.arange(40 * WORDS_PER_PAGE)))
    assert access_pages(storage, memory, range(40)) == sum(range(40)) * WORDS_PER_PAGE
    read = {row["array"]: row["bytes_read"] // 4096 for row in storage.get_counter_rows()}
    assert read == {"file": 40, "table": 40}


def test_with_mapped_backing_a_file_stays_itself():
    storage = create_storage(16)
    file = create_data_file(storage, 4)
    assert storage.as_memory("table", file) is file


def create_swapped_memory(order, **settings):
    storage = create_storage(64, backing="swap", prefetch="linux", **settings)
    memory = storage.scratch("memory", np.int64, 1000 * WORDS_PER_PAGE)
    access_pages(storage, memory, order, write=True)
    return storage, memory, storage.total("misses")


def test_swap_readahead_grows_to_eight_pages_in_a_scan_and_is_off_for_random_access():
    storage, memory, initial_misses = create_swapped_memory(range(1000))
    access_pages(storage, memory, range(800))
    assert 100 <= storage.total("misses") - initial_misses <= 103
    storage, memory, _ = create_swapped_memory(range(1000))
    access_pages(storage, memory, range(5, 800, 7))
    assert storage.total("prefetched_pages") == 0


@pytest.mark.parametrize(("rpm", "helps"), [(0, False), (7200, True)])
def test_on_a_disk_the_neighbours_are_those_that_were_evicted_together(rpm, helps):
    order = np.random.default_rng(0).permutation(1000)
    storage, memory, initial_misses = create_swapped_memory(order, device=replace(TEST_DEVICE, rpm=rpm))
    access_pages(storage, memory, order[:800])
    assert (storage.total("misses") - initial_misses < 200) == helps


@pytest.mark.parametrize("policy", ["linux", "mglru", "clock"])
def test_memory_files_and_buffers_share_the_budget(policy):
    storage = create_storage(64, backing="swap", policy=policy, prefetch="linux")
    random, file = np.random.default_rng(1), create_data_file(storage, 300)
    for pages in (30, 500, 100):
        with (
            storage.scratch("memory", np.int64, pages * WORDS_PER_PAGE) as memory,
            storage.buffer(np.int64, 20 * WORDS_PER_PAGE),
        ):
            for _ in range(20):
                access_pages(storage, memory, random.integers(pages, size=50), write=random.random() < 0.5)
                access_pages(storage, file, random.integers(300, size=20))
    assert 60 * 4096 < storage.peak_bytes <= 64 * 4096
    assert not storage.machine.pages["slot"].any()
