"""What both back ends promise."""

import signal
import subprocess
import sys

import numpy as np
import pytest

from sim import BudgetError, HostStorage, MachineSpec, SimulatedStorage
from tests.sim.workloads import access_elements

MEMORY_BYTES = 8 * 2**20


@pytest.fixture(params=["simulated", "host"])
def storage(request, tmp_path):
    return (
        SimulatedStorage(MachineSpec(MEMORY_BYTES))
        if request.param == "simulated"
        else HostStorage(tmp_path, MEMORY_BYTES, 0)
    )


def test_mapped_and_explicit_access_see_the_same_data(storage):
    with storage.create("data", np.int64, 5000) as file:
        file.write(1000, np.array([7, 8, 9]))
        assert storage.run(access_elements, file.array, np.array([1002, 0, 1001]), np.array([False, False, True])) == 9
        out = np.empty(4, np.int64)
        file.read(999, out)
        assert out.tolist() == [0, 7, 3, 9]


def test_only_saved_files_are_left(storage, tmp_path):
    with storage.create("scratch", np.int32, 10) as scratch, storage.create("saved", np.int32, 10) as saved:
        scratch.write(0, np.ones(10, np.int32))
        saved.write(0, np.arange(10, dtype=np.int32))
        saved.save(tmp_path / "saved", 3)
    assert [path.name for path in tmp_path.iterdir()] == ["saved"]
    with storage.open("saved", tmp_path / "saved", np.int32) as file:
        assert file.array.data.tolist() == [0, 1, 2]


@pytest.mark.parametrize("constructor", ["SimulatedStorage(MachineSpec(2**23))", "HostStorage(Path(), 2**23, 0)"])
def test_an_opened_file_never_changes(constructor, tmp_path):
    """Its mapping is write-protected, so a store kills the process. That needs a child process."""
    np.arange(3).tofile(tmp_path / "table")
    code = f"""
import resource
from pathlib import Path
from sim import HostStorage, MachineSpec, SimulatedStorage, store
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
file = {constructor}.open("table", Path("table"), "int64")
print(file.array.data[2], flush=True)
store(None, file.array, 2, 7)
"""
    child = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert child.stdout == "2\n"
    assert -child.returncode in (signal.SIGSEGV, signal.SIGBUS)
    assert np.fromfile(tmp_path / "table", np.int64).tolist() == [0, 1, 2]


def test_buffers_are_charged_to_the_budget_until_closed(storage):
    assert storage.free_bytes == 7 * 2**20
    with storage.buffer(np.int64, 2**19) as buffer:
        assert not buffer.data.any()
        assert storage.free_bytes == 3 * 2**20
        with pytest.raises(BudgetError, match="4,194,304 bytes does not fit in the 3,145,728"):
            storage.buffer(np.int64, 2**19)
    buffer.close()
    assert storage.free_bytes == 7 * 2**20


def test_no_single_write_can_fill_the_page_cache(storage, monkeypatch):
    values, sizes = np.arange(100_000), []
    with storage.create("data", np.int64, 100_001) as file:
        transfer = file._transfer_data
        monkeypatch.setattr(file, "_transfer_data", lambda *call: sizes.append(call[1].nbytes) or transfer(*call))
        file.write(1, values)
        assert np.array_equal(file.array.data[1:], values)
    assert sizes == [2**18] * 3 + [800_000 - 3 * 2**18]


def test_access_past_the_end_is_an_error(storage):
    with storage.create("data", np.int64, 10) as file, pytest.raises(IndexError):
        file.read(8, np.empty(3, np.int64))


def test_offsets_past_4_gib_work(storage, tmp_path):
    storage = (
        storage if isinstance(storage, SimulatedStorage) else HostStorage(tmp_path, MEMORY_BYTES, 0, reserve=False)
    )
    far = 2**32 // 8 + 5
    with storage.create("data", np.int64, far + 1) as file:
        file.write(far, np.array([42]))
        assert storage.run(access_elements, file.array, np.array([far, 5]), np.array([False, False])) == 42
