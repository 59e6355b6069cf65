import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sim import BudgetError, Cpu, MachineSpec, SimulatedStorage
from sim.machine.state import ABSENT
from tests.sim.workloads import (
    PAGE_BYTES,
    WORDS_PER_PAGE,
    ZERO_COST_CPU,
    access_pages,
    count_pages_read,
    count_pages_written,
    create_data_file,
    create_storage,
)

FILE_PAGES = 40


class ReferenceCache:
    """A reference implementation: a list from the oldest page to the newest."""

    def __init__(self, policy, capacity, stored):
        self.policy, self.capacity = policy, capacity
        self.order, self.dirty, self.referenced = [], set(), set()
        self.stored = set(range(FILE_PAGES)) if stored else set()
        self.reads = self.writes = 0

    def shrink_to(self, size):
        while len(self.order) > size:
            page = self.order.pop(0)
            if page in self.referenced:
                self.referenced.remove(page)
                self.order.append(page)
                continue
            pending = [page]
            while pending:  # A dirty page takes its run of dirty neighbours with it.
                if (page := pending.pop()) in self.dirty:
                    self.dirty.remove(page)
                    self.stored.add(page)
                    self.writes += 1
                    pending += [page - 1, page + 1]

    def access_page(self, page, write, is_full_page=False):
        if page not in self.order:
            self.shrink_to(self.capacity - 1)
            self.order.append(page)
            self.reads += page in self.stored and not is_full_page
        elif self.policy == "lru":
            self.order.remove(page)
            self.order.append(page)
        elif self.policy == "clock":
            self.referenced.add(page)
        if write:
            self.dirty.add(page)


STEPS = st.lists(
    st.tuples(st.sampled_from(["load", "load", "store", "read", "write", "pin"]), st.integers(0, FILE_PAGES - 1)),
    min_size=30,
    max_size=300,
)


@given(policy=st.sampled_from(["lru", "fifo", "clock"]), stored=st.booleans(), steps=STEPS)
def test_the_cache_matches_the_reference_implementation(policy, stored, steps):
    storage, reference = create_storage(16, policy=policy), ReferenceCache(policy, 16, stored)
    file = (
        create_data_file(storage, FILE_PAGES)
        if stored
        else storage.create("data", np.int64, FILE_PAGES * WORDS_PER_PAGE)
    )
    first = file.array.address // PAGE_BYTES
    pinned = storage.buffer(np.int64, 0)
    for kind, page in steps:
        if kind == "pin":
            pinned.close()
            pinned = storage.buffer(np.int64, page % 9 * WORDS_PER_PAGE)
            reference.capacity = 16 - page % 9
            reference.shrink_to(reference.capacity)
        else:
            if kind in ("load", "store"):
                access_pages(storage, file, [page], write=kind == "store")
            else:
                getattr(file, kind)(page * WORDS_PER_PAGE, np.zeros(WORDS_PER_PAGE, np.int64))
            reference.access_page(page, write=kind in ("store", "write"), is_full_page=kind == "write")
        cached = np.flatnonzero(storage.machine.pages["access"][first : first + FILE_PAGES] != ABSENT)
        assert cached.tolist() == sorted(reference.order)
    assert (count_pages_read(storage), count_pages_written(storage)) == (reference.reads, reference.writes)
    assert storage.peak_bytes <= 16 * PAGE_BYTES


def test_the_clock_is_the_counted_work_plus_the_stalls():
    storage = create_storage(
        cpu=Cpu(**vars(ZERO_COST_CPU) | {"python_call_ns": 7, "minor_fault_ns": 1000, "request_ns": 30})
    )
    access_pages(storage, create_data_file(storage, 4), [0, 1, 0, 1, 0])
    assert storage.io_time_s == 2 * 104e-6
    assert storage.time_s == pytest.approx(2 * 104e-6 + 2 * 1030e-9 + 7e-9, abs=1e-12)


def test_one_explicit_read_is_one_request():
    storage = create_storage(64)
    create_data_file(storage, 10).read(0, np.zeros(10 * WORDS_PER_PAGE, np.int64))
    assert (storage.total("reads"), storage.io_time_s) == (1, 140e-6)


def test_a_write_of_part_of_a_stored_page_reads_it_first():
    storage = create_storage()
    create_data_file(storage, 4).write(WORDS_PER_PAGE // 2, np.ones(2 * WORDS_PER_PAGE, np.int64))
    assert count_pages_read(storage) == 2


def test_saving_waits_for_the_dirty_pages_and_deleting_never_writes_them(tmp_path):
    storage = create_storage(64)
    with storage.create("scratch", np.int64, 3 * WORDS_PER_PAGE) as file:
        access_pages(storage, file, range(3), write=True)
    assert (count_pages_read(storage), count_pages_written(storage)) == (0, 0)
    file = storage.create("saved", np.int64, 3 * WORDS_PER_PAGE)
    access_pages(storage, file, range(3), write=True)
    file.save(tmp_path / "saved", 2 * WORDS_PER_PAGE + 1)
    assert (count_pages_written(storage), storage.total("writes"), storage.io_time_s) == (3, 1, 224e-6)
    assert np.fromfile(tmp_path / "saved", np.int64)[::WORDS_PER_PAGE].tolist() == [1, 2, 3]


def test_a_miss_loads_its_entire_block():
    storage = create_storage(64, block_bytes=4 * PAGE_BYTES)
    access_pages(storage, create_data_file(storage, 16), [5, 4, 7, 6, 8])
    assert (storage.total("misses"), storage.total("reads"), count_pages_read(storage)) == (2, 2, 8)


def test_blocks_smaller_than_a_page_still_load_full_pages():
    storage = create_storage(block_bytes=512)
    access_pages(storage, create_data_file(storage, 4), [2])
    assert storage.total("bytes_read") == PAGE_BYTES


def test_larger_pages_hold_more_of_the_file():
    storage = create_storage(64, page_bytes=4 * PAGE_BYTES)
    access_pages(storage, create_data_file(storage, 16), [0, 1, 2, 3, 4])
    assert (storage.total("misses"), count_pages_read(storage)) == (2, 8)


def test_readahead_turns_a_scan_into_one_miss_and_reads_nothing_twice():
    off, on = create_storage(256), create_storage(256, prefetch="fixed", readahead_bytes=16 * PAGE_BYTES)
    for storage in (off, on):
        access_pages(storage, create_data_file(storage, 1000), range(1000))
    assert (off.total("misses"), on.total("misses")) == (1000, 1)
    assert count_pages_read(on) == 1000
    assert on.total("prefetched_pages") == on.total("prefetched_pages_used") == 999
    assert on.time_s < off.time_s / 8


@given(
    policy=st.sampled_from(["linux", "mglru", "lru", "clock"]),
    prefetch=st.sampled_from(["off", "fixed", "linux", "linux-6-1"]),
    block_pages=st.sampled_from([1, 4]),
    readahead_pages=st.sampled_from([1, 8, 512]),
    steps=st.lists(st.tuples(st.integers(0, 290), st.integers(1, 9), st.booleans()), max_size=60),
)
def test_no_setting_lets_the_cache_outgrow_the_budget(policy, prefetch, block_pages, readahead_pages, steps):
    storage = create_storage(
        64,
        policy=policy,
        prefetch=prefetch,
        block_bytes=block_pages * PAGE_BYTES,
        readahead_bytes=readahead_pages * PAGE_BYTES,
    )
    file = create_data_file(storage, 301)
    with storage.buffer(np.uint8, storage.free_bytes):
        for first, count, write in steps:
            access_pages(storage, file, range(first, first + count), write)
        resident = np.count_nonzero(storage.machine.pages["access"] != ABSENT)
        assert resident * PAGE_BYTES + storage.pinned_bytes <= storage.peak_bytes <= 64 * PAGE_BYTES


def test_counters_are_grouped_by_phase_and_array():
    storage = create_storage(64)
    left, right = create_data_file(storage, 4, "left"), create_data_file(storage, 4, "right")
    with storage.phase("outer"):
        access_pages(storage, left, [0, 1])
        with storage.phase("inner"):
            access_pages(storage, right, [0])
    misses = {(row["phase"], row["array"]): row["misses"] for row in storage.get_counter_rows()}
    assert misses == {("outer", "left"): 2, ("inner", "right"): 1}
    assert storage.phase_times_s["outer"] == pytest.approx(208e-6)
    assert storage.phase_times_s["inner"] == pytest.approx(104e-6)


def test_a_budget_below_the_minimum_is_rejected():
    with pytest.raises(BudgetError, match="the minimum here is 65,536"):
        SimulatedStorage(MachineSpec(16 * PAGE_BYTES - 1))
