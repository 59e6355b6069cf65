import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sim import MachineSpec, PluginError, SimulatedStorage, simulate
from tests.sim.workloads import (
    PAGE_BYTES,
    WORDS_PER_PAGE,
    access_pages,
    count_pages_read,
    create_data_file,
    create_storage,
)

NEWEST = "def victim(policy, pages):\n    return pages[0]['older']\n"
NEXT_PAGE = "def plan(window, file, pages, page, event):\n    window['stop'] += 1\n"


def write_plugin(directory, text):
    directory.mkdir(exist_ok=True)
    (directory / "mine.py").write_text(text)
    return str(directory / "mine.py")


def count_loop_reads(**settings):
    storage = create_storage(16, **settings)
    access_pages(storage, create_data_file(storage, 17), [*range(17)] * 3)
    return count_pages_read(storage)


def test_a_policy_is_one_small_file_and_two_with_the_same_name_are_distinct(tmp_path):
    assert count_loop_reads(policy=write_plugin(tmp_path / "a", NEWEST)) == 17 + 2 + 2
    assert count_loop_reads(policy=write_plugin(tmp_path / "b", NEWEST.replace("older", "newer"))) == 3 * 17
    assert count_loop_reads(policy=write_plugin(tmp_path / "b", NEWEST)) == 17 + 2 + 2


def test_a_prefetcher_is_one_small_file(tmp_path):
    storage = create_storage(64, prefetch=write_plugin(tmp_path, NEXT_PAGE))
    access_pages(storage, create_data_file(storage, 40), [0, 1, 10, 20])
    assert [storage.total(name) for name in ("misses", "prefetched_pages", "prefetched_pages_used")] == [3, 3, 1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("def victim(:", "mine.py cannot be loaded: SyntaxError"),
        ("x = 1", "mine.py defines none of insert"),
        ("def victim(policy, pages):\n    return open('x')\n", "mine.py: numba cannot compile victim"),
        ("def victim(policy):\n    return 9\n", "mine.py: numba cannot compile victim"),
        ("def victim(policy, pages):\n    return 10**9\n", "mine.py chose a victim that is not in the cache"),
        ("def victim(policy, pages):\n    return -1\n", "mine.py chose a victim that is not in the cache"),
    ],
)
def test_a_faulty_policy_is_named(tmp_path, text, message):
    with pytest.raises(PluginError, match=message):
        count_loop_reads(policy=write_plugin(tmp_path, text))


def count_optimal_misses(pages, capacity):
    cached, misses = set(), 0
    for index, page in enumerate(pages):
        if page not in cached:
            misses += 1
            if len(cached) == capacity:
                cached.remove(max(cached, key=[*pages[index:], *cached].index))
            cached.add(page)
    return misses


@given(pages=st.lists(st.integers(0, 29), min_size=50, max_size=200), explicit=st.booleans())
def test_belady_gives_the_optimum_and_no_policy_beats_it(pages, explicit):
    def run_workload(storage):
        file = create_data_file(storage, 31)
        for page in pages if explicit else ():
            file.read(page * WORDS_PER_PAGE, np.zeros(2 * WORDS_PER_PAGE, np.int64))
        access_pages(storage, file, [] if explicit else pages)

    def count_reads(policy):
        return count_pages_read(
            simulate(MachineSpec(16 * PAGE_BYTES, policy=policy, kernel_bytes_per_page=0), run_workload)
        )

    references = [page + step for page in pages for step in range(1 + explicit)]
    assert (
        count_reads("belady")
        == count_optimal_misses(references, 16)
        <= min(map(count_reads, ["lru", "clock", "fifo", "linux", "mglru"]))
    )


def test_belady_reports_its_requirements():
    with pytest.raises(PluginError, match=r"run the workload with sim\.simulate"):
        SimulatedStorage(MachineSpec(2**20, policy="belady"))
    with pytest.raises(PluginError, match="needs prefetch off"):
        simulate(MachineSpec(2**20, policy="belady", prefetch="linux"), print)
