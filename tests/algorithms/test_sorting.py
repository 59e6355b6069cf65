import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from algorithms.tables.external_sort import ExternalSorter
from algorithms.tables.sorting import SORT_STACK_WORDS, sort_entries
from sim import Array
from tests.algorithms.training_helpers import create_simulated_storage

KEYS = st.one_of(st.integers(0, 3), st.integers(0, 2**63 - 1), st.integers(0, 62).map(lambda bit: 2**bit))


@given(st.lists(KEYS, min_size=0, max_size=400))
def test_entries_are_sorted_by_key_and_keep_their_values(keys):
    entries = np.array([(key, index) for index, key in enumerate(keys)], np.int64).reshape(-1, 2)
    sort_entries(None, Array(entries.reshape(-1)), len(keys), np.empty(SORT_STACK_WORDS, np.int64))
    assert entries[:, 0].tolist() == sorted(keys) == [keys[index] for index in entries[:, 1]]
    assert sorted(entries[:, 1]) == list(range(len(keys)))


@given(
    seed=st.integers(0, 99),
    entry_count=st.sampled_from([1, 255, 256, 257, 513, 9000]),
    key_limit=st.sampled_from([1, 50, 2**62]),
    presorted=st.booleans(),
)
def test_the_external_sort_gives_the_sorted_entries_in_any_number_of_merge_passes(
    seed, entry_count, key_limit, presorted
):
    keys = np.random.default_rng(seed).integers(key_limit, size=entry_count)
    keys = np.sort(keys) if presorted else keys
    with ExternalSorter(create_simulated_storage(16_000), entry_count, ExternalSorter.MIN_BYTES) as sorter:
        start = 0
        while start < entry_count:
            stop = min(entry_count, start + sorter.available_entry_count)
            new_entries = np.column_stack([keys[start:stop], np.arange(start, stop)])
            sorter.entries.data[2 * sorter.entry_count :][: new_entries.size] = new_entries.reshape(-1)
            sorter.commit_entries(stop - start)
            start = stop
        entries = np.concatenate([block.copy() for block in sorter.iter_sorted_blocks()]).reshape(-1, 2)
    assert entries[:, 0].tolist() == sorted(keys) == keys[entries[:, 1]].tolist()
    assert len(set(entries[:, 1])) == entry_count
