import numpy as np
import pytest

from sim import MachineSpec, SimulatedArray, SimulatedStorage, begin_step, simulate
from sim.machine.events import USED
from sim.observers.read_amplification import ReadAmplification
from tests.sim.workloads import PAGE_BYTES, access_pages, count_pages_read, create_data_file, create_storage


def measure_amplification(run_workload):
    observer = ReadAmplification()
    storage = simulate(MachineSpec(16 * PAGE_BYTES, policy="lru", kernel_bytes_per_page=0), run_workload, [observer])
    return storage.get_counter_rows(observer.compute_counters())


def test_each_byte_read_is_used_over_read_or_untouched():
    def run_workload(storage):
        table = SimulatedArray(storage, np.zeros((1000, 25), np.int32))  # Row 40 has 96 bytes on page 0, 4 on page 1.
        table[[3, 5], :2], table[3, 0], table[40, 0], table[40, 24]

    (row,) = measure_amplification(run_workload)
    assert (row["bytes_read"], row["used_bytes"], row["over_read_bytes"]) == (2 * PAGE_BYTES, 6 * 4, 300 - 24)
    assert row["untouched_bytes"] == 2 * PAGE_BYTES - 300


def test_a_load_is_repeated_only_within_one_step():
    def run_workload(storage):
        file = create_data_file(storage, 20)
        for level, scan_count in [(1, 3), (2, 1)]:
            begin_step(storage.machine, level)
            access_pages(storage, file, [*range(20)] * scan_count)

    counts = [
        (row["level"], row["bytes_read"] // PAGE_BYTES, row["repeated_bytes"] // PAGE_BYTES)
        for row in measure_amplification(run_workload)
    ]
    assert counts == [(1, 60, 40), (2, 20, 0)]


def test_an_observers_error_reaches_the_caller_from_inside_a_kernel():
    class Failing:
        kinds = USED

        def observe(self, events, machine):
            if len(events):
                raise OSError("disk full")

    with pytest.raises(OSError, match="disk full"):
        simulate(
            MachineSpec(2**20),
            lambda storage: access_pages(storage, create_data_file(storage, 1), [0] * 10**5),
            [Failing()],
        )


@pytest.mark.parametrize(
    "index",
    [
        5,
        -1,
        (2, 3),
        slice(None, None, -7),
        (Ellipsis, 0),
        ([1, 40, 1], [0, 5, 9]),
        np.arange(64) % 9 == 0,
        (None, 7),
        [],
    ],
    ids=str,
)
def test_a_simulated_array_is_indexed_like_numpy_and_reads_just_those_pages(index):
    data = np.arange(64 * 512).reshape(64, 512)  # A row to a page.
    storage = create_storage(128)
    array = SimulatedArray(storage, data)
    assert np.array_equal(array[index], data[index])
    assert count_pages_read(storage) == len(np.unique(data[index] // 512))


def test_a_simulated_array_takes_writes_and_gives_no_view():
    storage = SimulatedStorage(MachineSpec(2**20))
    array = SimulatedArray(storage, np.zeros((4, 3)))
    array[1] = 7
    array[2][0] = 9
    assert np.asarray(array).sum() == 21
    assert (len(array), array.shape, int(storage.machine.cache["dirty"])) == (4, (4, 3), 1)
