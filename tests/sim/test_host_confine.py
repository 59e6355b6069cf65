"""Runs under this host's real cgroups."""

import json
import mmap
import os
import signal
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from sim.errors import HostError
from sim.host.cgroup_discovery import find_cgroup
from sim.host.confine import check_host, confined, run_confined
from sim.host.disk import make_cold
from tests.skips import require_cgroups, require_disk

MIB = 2**20
MEMORY_LIMIT_BYTES = 8 * MIB
# Children get a bare `sim`, since importing its kernels would take most of each test's time.
PRELUDE = f"""
import json, mmap, os, signal, subprocess, sys, time, types
from pathlib import Path
sys.modules["sim"] = types.ModuleType("sim")
sys.modules["sim"].__path__ = [{str(Path(__file__).parents[2] / "sim")!r}]
from sim.host.cgroup_discovery import find_cgroup
from sim.host.confine import confined, run_confined
"""


@pytest.fixture(scope="module")
def cgroups():
    require_cgroups()


@pytest.fixture
def disk_directory(tmp_path):
    require_disk(tmp_path)
    return tmp_path


pytestmark = pytest.mark.usefixtures("cgroups")


def build_python_command(code):
    return [sys.executable, "-c", PRELUDE + textwrap.dedent(code)]


def build_confined_command(block, setup_code="", teardown_code=""):
    return build_python_command(f"{setup_code}\nwith confined():\n    {block}\n{teardown_code}")


def build_report_statement(report_path):
    """Return a statement with which a child writes its PID and cgroup to `report_path`."""
    return f"Path({str(report_path)!r}).write_text(json.dumps([os.getpid(), str(find_cgroup().path)]) + '\\n')"


def read_report(report_path):
    wait_until(lambda: report_path.exists() and report_path.read_text().endswith("\n"))
    pid, group = json.loads(report_path.read_text())
    return pid, Path(group)


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def is_dead(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextmanager
def start_parent(command):
    # A shell starts background jobs with Ctrl-C ignored.
    code = f"signal.signal(signal.SIGINT, signal.default_int_handler); run_confined({command!r}, {MEMORY_LIMIT_BYTES})"
    with subprocess.Popen(build_python_command(code), stderr=subprocess.DEVNULL) as parent:
        try:
            yield parent
        finally:
            parent.kill()


def test_the_limit_excludes_the_memory_of_the_idle_child():
    run = run_confined(
        build_confined_command(f"heap = b'x' * {5 * MIB}", setup_code=f"idle = b'x' * {32 * MIB}"), MEMORY_LIMIT_BYTES
    )
    assert (run.status, run.error, run.limit_bytes, run.cgroup_version) == (
        "ok",
        "",
        MEMORY_LIMIT_BYTES,
        find_cgroup().version,
    )
    assert 5 * MIB <= run.peak_bytes <= 7.5 * MIB
    assert 32 * MIB < run.idle_bytes < 64 * MIB


@pytest.mark.parametrize("block", [f"heap[4096 :: {2 * MIB}] = bytes(16)", "collapse_into_huge_pages()"])
def test_huge_pages_of_the_idle_heap_are_not_charged_to_the_block(block):
    """numpy marks the heap with MADV_HUGEPAGE. MADV_COLLAPSE does at once what khugepaged does every 10 s."""
    setup_code = f"""
heap = mmap.mmap(-1, {32 * MIB}, flags=mmap.MAP_PRIVATE)
heap.madvise(mmap.MADV_NOHUGEPAGE)
heap[: {16 * MIB}] = bytes({16 * MIB})
heap.madvise(mmap.MADV_HUGEPAGE)
import ctypes
address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(heap)))
collapse_into_huge_pages = lambda libc=ctypes.CDLL(None): libc.madvise(address, ctypes.c_size_t(len(heap)), 25)
"""
    run = run_confined(
        build_confined_command(f"{block}; buffer = b'x' * {5 * MIB}", setup_code=setup_code), MEMORY_LIMIT_BYTES
    )
    assert (run.status, run.peak_bytes < 7 * MIB) == ("ok", True)


def test_heap_over_the_limit_is_out_of_memory(tmp_path):
    run = run_confined(
        build_confined_command(
            f"{build_report_statement(tmp_path / 'report')}; heap = b'x' * {MEMORY_LIMIT_BYTES + 2 * MIB}"
        ),
        MEMORY_LIMIT_BYTES,
    )
    assert (run.status, run.error) == ("out-of-memory", "the kernel killed the run at its limit of 8,388,608 bytes")
    assert run.peak_bytes == pytest.approx(MEMORY_LIMIT_BYTES, rel=0.05)
    assert not read_report(tmp_path / "report")[1].exists()


def test_heap_that_the_warm_up_freed_does_not_extend_the_limit():
    chunks = "[bytearray(b'x' * 4000) for _ in range(4000)]"
    warm_up = f"chunks = {chunks}; survivors = chunks[::500] + chunks[-1:]; del chunks"
    assert (
        run_confined(build_confined_command(f"chunks = {chunks}", setup_code=warm_up), MEMORY_LIMIT_BYTES).status
        == "out-of-memory"
    )


@pytest.mark.parametrize(("size_bytes", "passes_from_disk"), [(MIB, 1), (8 * MIB, 2)])
def test_a_mapped_file_is_read_again_only_if_it_exceeds_the_limit(disk_directory, size_bytes, passes_from_disk):
    table = disk_directory / "table"
    table.write_bytes(b"\1" * size_bytes)
    make_cold(table)
    setup_code = f"table = mmap.mmap(os.open({str(table)!r}, os.O_RDWR), 0); table.madvise(mmap.MADV_RANDOM)"
    pages = size_bytes // mmap.PAGESIZE
    scan = f"sum(table[i] for _ in range(2) for i in range(0, len(table), mmap.PAGESIZE)) == {2 * pages}"
    run = run_confined(build_confined_command(f"assert {scan}", setup_code), 2 * MIB)
    assert run.status == "ok"
    assert MIB <= run.peak_bytes <= 2 * MIB
    # The kernel may keep up to a limit's worth of the first pass.
    min_bytes = max(size_bytes, passes_from_disk * size_bytes - 2 * MIB)
    assert min_bytes <= run.bytes_read <= passes_from_disk * size_bytes + MIB / 2
    assert run.major_faults == pytest.approx(run.bytes_read / mmap.PAGESIZE, rel=0.1)


def test_writes_count_unless_they_are_cancelled_or_outside_the_block(disk_directory):
    def build_write_statement(name):
        return f"Path({name!r}).write_bytes(bytes({MIB}))"

    block = f"{build_write_statement('saved')}; {build_write_statement('dropped')}; os.unlink('dropped')"
    command = build_confined_command(
        block,
        setup_code=f"os.chdir({str(disk_directory)!r}); {build_write_statement('before')}",
        teardown_code=build_write_statement("after"),
    )
    run = run_confined(command, 64 * MIB)  # With less, v2 writes pages back before the unlink cancels them
    assert run.status == "ok"
    assert run.bytes_written == pytest.approx(MIB, rel=0.15)


def test_times_cover_the_block_only(tmp_path):
    block = "start = time.monotonic(); time.sleep(0.2); any(time.process_time() > spent + 0.1 for _ in iter(int, 1))"
    setup_code = "time.sleep(0.3); spent = time.process_time()"
    teardown_code = f"Path({str(tmp_path / 'time')!r}).write_text(str(time.monotonic() - start)); time.sleep(0.3)"
    run = run_confined(
        build_confined_command(f"spent = time.process_time(); {block}", setup_code, teardown_code), MEMORY_LIMIT_BYTES
    )
    assert 0.3 <= run.time_s <= float((tmp_path / "time").read_text()) + 0.05
    assert 0.1 <= run.cpu_time_s <= 0.15


def test_the_limit_ends_with_the_block():
    run = run_confined(
        build_confined_command("pass", teardown_code=f"heap = b'x' * {2 * MEMORY_LIMIT_BYTES}"), MEMORY_LIMIT_BYTES
    )
    assert run.status == "ok"
    assert run.peak_bytes < 3 * MIB


def test_the_kernel_rounds_the_limit_down_to_whole_pages():
    assert run_confined(build_confined_command("pass"), MEMORY_LIMIT_BYTES + 100).limit_bytes == MEMORY_LIMIT_BYTES


def test_a_limit_under_one_page_is_refused():
    with pytest.raises(ValueError, match="memory_bytes is -1"):
        run_confined(build_confined_command("pass"), -1)


def test_output_disturbs_neither_the_protocol_nor_the_counts():
    noise = f"[os.write(stream, b'[\"leave\", 0, 0]\\n' * {2**14}) for stream in (1, 2)]"
    run = run_confined(build_confined_command(noise, setup_code=noise, teardown_code=noise), MEMORY_LIMIT_BYTES)
    assert (run.status, run.error, run.bytes_written) == ("ok", "", 0)


def test_arguments_arrive_unchanged():
    arguments = ["$HOME", "${HOME} %h", ";", "é\n"]
    assert (
        run_confined(
            [*build_confined_command(f"assert sys.argv[1:] == {arguments!r}"), *arguments], MEMORY_LIMIT_BYTES
        ).status
        == "ok"
    )


@pytest.mark.parametrize(
    ("command", "error"),
    [
        (build_confined_command("raise KeyError('tree')"), "KeyError: 'tree'"),
        (build_confined_command("pass", setup_code="1 / 0"), "ZeroDivisionError: division by zero"),
        (build_confined_command("pass", teardown_code="sys.exit(3)"), "exit status 3"),
        (build_confined_command("os.kill(os.getpid(), signal.SIGKILL)"), "killed by signal 9 (Killed)"),
        (build_confined_command("os._exit(0)"), "the command ended without completing a confined() block"),
        (["true"], "the command ended without completing a confined() block"),
        (["/no/such/program"], "FileNotFoundError: [Errno 2] No such file or directory: '/no/such/program'"),
    ],
    ids=["in the block", "before it", "after it", "killed", "left early", "no block", "no program"],
)
def test_a_crash_is_a_failure_with_one_line(command, error):
    run = run_confined(command, MEMORY_LIMIT_BYTES)
    assert (run.status, run.error) == ("failed", error)


def test_confined_never_runs_a_block_without_a_limit():
    with pytest.raises(HostError, match="no limit to enter"), confined():
        pytest.fail("the block ran")


@pytest.mark.parametrize("ending", ["pass", "1 / 0"])
def test_the_group_is_a_new_child_cgroup_that_is_removed_after_the_run(tmp_path, ending):
    run_confined(build_confined_command(f"{build_report_statement(tmp_path / 'report')}; {ending}"), MEMORY_LIMIT_BYTES)
    group, parent_group = read_report(tmp_path / "report")[1], find_cgroup()
    assert group.name.startswith(f"underwood-{os.getpid()}-")
    assert not group.exists()
    if group.parent != parent_group.path:
        assert (parent_group.version, group.parent.suffix) == (2, ".scope")
        wait_until(lambda: not group.parent.exists())


def test_processes_that_the_block_leaves_behind_are_killed(tmp_path):
    start = "stray = subprocess.Popen(['sleep', '600'], start_new_session=True)"
    run = run_confined(
        build_confined_command(start, teardown_code=f"Path({str(tmp_path / 'pid')!r}).write_text(str(stray.pid))"),
        MEMORY_LIMIT_BYTES,
    )
    assert run.status == "ok"
    wait_until(lambda: is_dead(int((tmp_path / "pid").read_text())))


def test_threads_can_run_concurrently():
    with ThreadPoolExecutor(2) as pool:
        runs = list(
            pool.map(
                run_confined,
                [build_confined_command(f"heap = b'x' * {MEMORY_LIMIT_BYTES}")] * 2,
                [MEMORY_LIMIT_BYTES // 2, 2 * MEMORY_LIMIT_BYTES],
            )
        )
    assert [run.status for run in runs] == ["out-of-memory", "ok"]


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_a_signal_ends_the_child_and_the_group_and_then_the_parent(tmp_path, name):
    with start_parent(
        build_confined_command(f"{build_report_statement(tmp_path / 'report')}; time.sleep(600)")
    ) as parent:
        pid, group = read_report(tmp_path / "report")
        parent.send_signal(signal.Signals[name])
        assert parent.wait(120) == -signal.Signals[name]
    assert is_dead(pid)
    assert not group.exists()


def test_a_killed_parent_takes_its_child_and_the_next_start_removes_its_group(tmp_path):
    with start_parent(build_confined_command(f"{build_report_statement(tmp_path / 'report')}; time.sleep(600)")):
        pid, group = read_report(tmp_path / "report")
    wait_until(lambda: is_dead(pid))
    check_host()
    wait_until(lambda: not group.exists())


def test_a_child_that_is_still_warming_up_dies_with_its_parent(tmp_path):
    with start_parent(
        build_confined_command("pass", setup_code=f"{build_report_statement(tmp_path / 'report')}; time.sleep(600)")
    ):
        pid, _ = read_report(tmp_path / "report")
    wait_until(lambda: is_dead(pid))
    check_host()


def test_a_run_under_a_tighter_limit_is_refused():
    run = run_confined(build_confined_command(f"run_confined(['true'], {2 * MEMORY_LIMIT_BYTES})"), MEMORY_LIMIT_BYTES)
    assert run.status == "failed"
    assert "HostError: a tighter limit on the cgroup" in run.error
