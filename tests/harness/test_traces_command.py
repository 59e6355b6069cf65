import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import typer
from typer.testing import CliRunner

from harness.cli.replay import handle_replay
from harness.errors import InputError
from harness.traces import TraceFile, export_trace
from sim import MachineSpec, simulate

app = typer.Typer()
app.command()(handle_replay)

# libCacheSim 0.3.5's misses on the trace's 4 KiB pages, at 1, 16, 128 and 512 MiB. benchmarks/replay.py gets them anew.
PEER_MISSES = {
    "lru": [1_040_289, 1_022_509, 991_924, 607_167],
    "fifo": [1_042_623, 1_023_311, 990_302, 523_697],
    "clock": [1_040_323, 1_022_449, 985_622, 580_077],
    "belady": [1_019_785, 973_237, 736_887, 389_823],
}


def run_replay(*arguments):
    return CliRunner().invoke(app, [str(item) for item in arguments], catch_exceptions=False)


def read_report(*arguments):
    return json.loads(run_replay(*arguments, "--json").stdout)


@pytest.fixture
def loop_trace(tmp_path):
    (tmp_path / "loop.csv").write_text("offset,size\n" + "0,8192\n8192,1\n" * 2)
    return tmp_path / "loop.csv"


def simulate_and_export(path, format):
    def run_workload(storage):
        storage.wrap_array("in", np.zeros(2**20, np.uint8)).read(0, np.zeros(2**20, np.uint8))
        storage.create("out", np.uint8, 2**20).write(0, np.zeros(2**20, np.uint8))

    with export_trace(path, format) as observer:
        return simulate(MachineSpec(2**18), run_workload, [observer])


@pytest.mark.parametrize("policy", PEER_MISSES)
def test_the_real_trace_misses_as_in_libcachesim(real_data, policy):
    trace = real_data("raw/cloudPhysicsIO.csv.gz")
    reports = [read_report(trace, "--policy", policy, "--memory", f"{mib}MiB") for mib in (1, 16, 128, 512)]
    assert [item["misses"] for item in reports] == PEER_MISSES[policy]
    assert (reports[0]["records"], reports[0]["requests"]) == (113_872, 1_141_869)


def test_a_device_adds_time_and_bytes_to_the_same_counts(loop_trace):
    plain, timed = (
        read_report(loop_trace, "--memory", "64KiB"),
        read_report(loop_trace, "--memory", "64KiB", "--device", "hdd"),
    )
    assert (plain["requests"], plain["misses"], plain["policy"]) == (6, 3, "linux")
    assert (timed["requests"], timed["misses"], timed["bytes_read"]) == (6, 3, 3 * 4096)
    assert timed["io_time_s"] == pytest.approx(3 * 4096 / 174e6, rel=1e-3)
    assert "12 KiB in 2 reads" in run_replay(loop_trace, "--memory", "64KiB", "--device", "hdd").stdout


def test_the_curve_has_a_row_where_the_misses_fall(loop_trace, tmp_path):
    run_replay(loop_trace, "--memory", "4KiB", "--curve", tmp_path / "curve.csv")
    assert (tmp_path / "curve.csv").read_text() == "memory_bytes,pages,misses,miss_ratio\n0,0,6,1\n12288,3,3,0.5\n"


def test_a_last_line_without_its_end_gets_a_note(loop_trace):
    loop_trace.write_text("offset,size\n0,81")
    assert "line 2: the last line has no line end" in run_replay(loop_trace, "--memory", "1MiB").stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--memory", "lots"], "--memory: 'lots' is not a size"),
        (["--memory", "128"], "minimum here is 4,096"),
        (["--policy", "arc"], "nor one of belady"),
        (["--device", "tape"], "no device is called"),
        (["--page-size", "1000"], "power of two"),
        (["--policy", "belady", "--prefetch", "linux"], "needs prefetch off"),
        (["--format", "vscsi"], "--format must be one of"),
    ],
)
def test_a_bad_option_is_refused(loop_trace, options, message):
    with pytest.raises(InputError, match=message):
        run_replay(loop_trace, "--memory", "1MiB", *options)


@pytest.mark.parametrize("format", ["csv", "fio"])
def test_an_exported_trace_reads_back_as_the_runs_requests(tmp_path, format):
    storage = simulate_and_export(tmp_path / "log", format)
    records = np.concatenate([batch.copy() for batch in TraceFile(tmp_path / "log").iter_batches()])
    assert len(records) == storage.total("reads") + storage.total("writes")
    assert records["size"][records["write"] == 0].sum() == storage.total("bytes_read") == 2**20
    assert records["size"][records["write"] == 1].sum() == storage.total("bytes_written") > 0


@pytest.mark.skipif(shutil.which("fio") is None, reason="needs fio")
def test_fio_replays_an_exported_log(tmp_path):
    storage = simulate_and_export(tmp_path / "log", "fio")
    (tmp_path / "scratch").write_bytes(bytes(2**23))
    command = ["fio", "--name=replay", "--read_iolog=log", "--replay_redirect=scratch", "--output-format=json"]
    job = json.loads(subprocess.run(command, cwd=tmp_path, capture_output=True, check=True).stdout)["jobs"][0]
    assert (job["read"]["io_bytes"], job["write"]["io_bytes"]) == (2**20, storage.total("bytes_written"))


def test_the_writers_import_neither_pandas_nor_pyarrow():
    code = "import sys, harness.traces; print({'pandas', 'pyarrow'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
