"""Small workloads for the simulator's tests."""

import numpy as np

from sim import Cpu, Device, MachineSpec, SimulatedStorage, kernel, load, store

PAGE_BYTES = 4096
WORDS_PER_PAGE = PAGE_BYTES // 8
ZERO_COST_CPU = Cpu(**dict.fromkeys(vars(Cpu()), 0))
# A page takes 100 us + 4 us to read, and 200 us + 8 us to write.
TEST_DEVICE = Device("plain", read_latency_us=100, write_latency_us=200, read_mb_per_s=1024, write_mb_per_s=512)


@kernel
def access_elements(machine, array, indices, writes):
    total = 0
    for step in range(len(indices)):
        if writes[step]:
            store(machine, array, indices[step], step + 1)
        else:
            total += load(machine, array, indices[step])
    return total


def create_storage(page_count=16, **settings):
    defaults = {"device": TEST_DEVICE, "cpu": ZERO_COST_CPU, "policy": "lru", "prefetch": "off"}
    defaults |= {"dirty_percent": 0, "kernel_bytes_per_page": 0}
    return SimulatedStorage(MachineSpec(page_count * PAGE_BYTES, **defaults | settings))


def create_data_file(storage, page_count, name="data"):
    return storage.wrap_array(name, np.zeros(page_count * WORDS_PER_PAGE, np.int64))


def access_pages(storage, file, pages, write=False):
    indices = np.array(list(pages), np.int64) * WORDS_PER_PAGE
    return storage.run(access_elements, file.array, indices, np.full(len(indices), write))


def count_pages_read(storage):
    return storage.total("bytes_read") // PAGE_BYTES


def count_pages_written(storage):
    return storage.total("bytes_written") // PAGE_BYTES
