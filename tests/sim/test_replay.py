import tracemalloc
from collections import OrderedDict
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sim import Device, MachineSpec, PluginError, simulate
from sim.observers.miss_curve import MissCurve
from sim.replay.engine import replay_trace
from sim.replay.records import EXTENT, OBJECT

PAGE_BYTES = 4096
POLICIES = ["linux", "lru", "clock", "fifo", "belady"]


def create_extent_trace(*rows):
    """Return a trace of (offset, size, volume, write) `rows`."""
    return lambda: [np.array([(*row, 0, 0)[:4] for row in rows], EXTENT)]


def create_object_trace(ids, batch=1000):
    records = np.ones(len(ids), OBJECT)
    records["id"] = ids
    return lambda: [records[start : start + batch] for start in range(0, len(ids), batch)]


def create_spec(pages, policy="lru", **settings):
    return MachineSpec(pages * PAGE_BYTES, policy=policy, kernel_bytes_per_page=0, **settings)


def generate_skewed_ids(count, pages):
    return (pages * np.random.default_rng(1).random(count) ** 3).astype(np.uint64)


def count_reference_misses(policy, pages, capacity):
    cached, misses = OrderedDict(), 0
    for page in pages:
        if page not in cached:
            misses += 1
            while len(cached) == capacity:
                oldest, used = cached.popitem(last=False)
                if used:
                    cached[oldest] = False
            cached[page] = False
        elif policy == "lru":
            cached.move_to_end(page)
        elif policy == "clock":
            cached[page] = True
    return misses


def count_optimal_misses(pages, capacity):
    @cache
    def count_min_misses(index, cached):
        if index == len(pages):
            return 0
        if pages[index] in cached:
            return count_min_misses(index + 1, cached)
        choices = [cached] if len(cached) < capacity else [cached - {page} for page in cached]
        return 1 + min(count_min_misses(index + 1, remaining | {pages[index]}) for remaining in choices)

    return count_min_misses(0, frozenset())


nearby_offsets = st.tuples(
    st.sampled_from([0, 2**44, 2**63, 2**64 - 12 * PAGE_BYTES]), st.integers(0, 8 * PAGE_BYTES)
).map(sum)


@pytest.mark.parametrize("policy", ["lru", "fifo", "clock"])
@given(
    st.lists(st.tuples(nearby_offsets, st.integers(0, 4 * PAGE_BYTES), st.integers(0, 1)), max_size=60),
    st.integers(1, 20),
)
def test_extents_miss_as_in_a_reference_cache(policy, rows, capacity):
    pages = [
        (volume, page)
        for offset, size, volume in rows
        if size
        for page in range(offset // PAGE_BYTES, (offset + size - 1) // PAGE_BYTES + 1)
    ]
    result = replay_trace(create_extent_trace(*rows), create_spec(capacity, policy))
    assert (result.requests, result.pages) == (len(pages), len(set(pages)))
    assert result.misses == count_reference_misses(policy, pages, capacity)


@pytest.mark.parametrize("policy", ["lru", "fifo", "clock"])
def test_counts_stay_right_while_the_tables_grow(policy):
    ids = generate_skewed_ids(60_000, 40_000) * np.uint64(2**48 + 1)
    assert replay_trace(create_object_trace(ids), create_spec(3000, policy)).misses == count_reference_misses(
        policy, ids.tolist(), 3000
    )


@given(st.lists(st.integers(0, 6), max_size=25), st.integers(1, 4))
def test_belady_misses_no_more_than_any_choice_of_victims(pages, capacity):
    assert replay_trace(create_object_trace(pages, 7), create_spec(capacity, "belady")).misses == count_optimal_misses(
        pages, capacity
    )


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("capacity", [16, 300])
def test_the_cache_only_simulation_matches_the_full_simulator(policy, capacity):
    pages = generate_skewed_ids(5000, 1000)

    def read_pages(storage):
        file, out = storage.wrap_array("trace", np.zeros(1000 * PAGE_BYTES, np.uint8)), np.zeros(PAGE_BYTES, np.uint8)
        for page in pages.tolist():
            file.read(page * PAGE_BYTES, out)

    result = replay_trace(create_object_trace(pages), create_spec(capacity, policy), timed=True)
    assert result.misses == simulate(create_spec(capacity, policy), read_pages).total("misses")
    assert result.storage.total("bytes_read") == result.misses * PAGE_BYTES


def test_a_record_misses_if_any_of_its_pages_does():
    result = replay_trace(
        create_extent_trace((0, 2 * PAGE_BYTES), (PAGE_BYTES - 1, 2), (5, 0), (PAGE_BYTES, PAGE_BYTES + 1)),
        create_spec(8),
    )
    assert (result.requests, result.misses, result.records, result.missed_records) == (6, 3, 3, 2)


def test_two_policy_files_with_the_same_name_are_distinct(tmp_path):
    counts = []
    for directory, victim in ("old", 'pages[0]["newer"]'), ("new", 'pages[0]["older"]'):
        path = tmp_path / directory / "mine.py"
        path.parent.mkdir()
        path.write_text(f"def victim(policy, pages):\n    return {victim}\n")
        counts.append(replay_trace(create_object_trace([1, 2, 3] * 3), create_spec(2, str(path))).misses)
    assert counts == [9, 7]


def test_a_victim_that_is_not_cached_is_refused(tmp_path):
    (tmp_path / "bad.py").write_text("def victim(policy, pages):\n    return 10**9\n")
    with pytest.raises(PluginError, match="not in the cache"):
        replay_trace(create_object_trace([1, 2, 3]), create_spec(2, str(tmp_path / "bad.py")))


def test_a_disk_seeks_over_the_real_distance_between_pages():
    disk = Device.named("hdd")
    result = replay_trace(
        create_extent_trace((0, PAGE_BYTES), (10**12 + PAGE_BYTES, PAGE_BYTES)),
        create_spec(16, device=disk),
        timed=True,
    )
    seek_s = (disk.track_seek_ms + disk.stroke_seek_ms * 0.25**0.5) / 1e3 + 30 / disk.rpm
    assert result.storage.io_time_s == pytest.approx(seek_s + 2 * PAGE_BYTES / 174e6, rel=1e-3)


def test_only_partly_written_pages_are_read_and_all_are_written_in_the_end():
    trace = create_extent_trace((0, 3 * PAGE_BYTES, 0, 1), (2**64 - 512, 512, 1, 1))
    storage = replay_trace(trace, create_spec(64), timed=True).storage
    assert (storage.total("bytes_read"), storage.total("bytes_written")) == (PAGE_BYTES, 4 * PAGE_BYTES)


def test_readahead_reads_as_much_as_in_a_file_that_keeps_its_gaps():
    starts = [start + step for start in (3000, 901, 7003) for step in range(200)]
    spec = create_spec(4096, "linux", prefetch="linux")

    def read_pages(storage):
        file, out = storage.wrap_array("trace", np.zeros(8000 * PAGE_BYTES, np.uint8)), np.zeros(PAGE_BYTES, np.uint8)
        for page in starts:
            file.read(page * PAGE_BYTES, out)

    uncompacted, result = (
        simulate(spec, read_pages),
        replay_trace(create_extent_trace(*((page * PAGE_BYTES, PAGE_BYTES) for page in starts)), spec),
    )
    assert result.misses == uncompacted.total("misses") < 10
    assert result.storage.total("bytes_read") == uncompacted.total("bytes_read")


def test_the_curve_of_a_replay_holds_the_misses_of_each_size():
    trace, curve = create_object_trace(generate_skewed_ids(20_000, 3000)), MissCurve()
    replay_trace(trace, create_spec(1, "fifo"), curve=curve)
    assert curve.compute_miss_counts()[[1, 50, 900]].tolist() == [
        replay_trace(trace, create_spec(size)).misses for size in (1, 50, 900)
    ]


@pytest.mark.parametrize("timed", [False, True])
def test_memory_follows_neither_the_length_nor_the_offsets(timed):
    def measure_peak_bytes(trace):
        tracemalloc.start()
        replay_trace(trace, replace(create_spec(100), policy="linux"), timed)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    ids = np.arange(0, 2000, 2, dtype=np.uint64)
    replay_trace(create_object_trace(ids), create_spec(100, "linux"), timed)
    assert measure_peak_bytes(lambda: create_object_trace(ids << np.uint64(40))() * 300) < 1.1 * measure_peak_bytes(
        lambda: create_object_trace(ids)() * 3
    )
