"""Sweeps on a real Dask scheduler with two workers, all on this host."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pandas as pd
import pytest

import harness
from tests.harness.cli_helpers import SMALL_CONFIG, create_spy_config, require_cgroups, run_underwood, wait_until

distributed = pytest.importorskip("distributed")


@contextmanager
def start_dask_process(module, *arguments):
    command = [sys.executable, "-m", f"distributed.cli.{module}", "--host", "127.0.0.1", "--no-dashboard", *arguments]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as child:
        try:
            yield child
        finally:
            child.kill()


@pytest.fixture
def cluster(tmp_path):
    """The scheduler's address, and each worker's process by its id."""
    scheduler_file = tmp_path / "scheduler.json"
    with start_dask_process(
        "dask_scheduler", "--port", "0", "--dashboard-address", "127.0.0.1:0", "--scheduler-file", scheduler_file
    ):
        wait_until(lambda: scheduler_file.exists() and scheduler_file.read_text().endswith("}"))
        address = json.loads(scheduler_file.read_text())["address"]
        options = [address, "--nthreads", "1", "--no-nanny", "--local-directory", tmp_path / "workers"]
        with (
            start_dask_process("dask_worker", *options) as first,
            start_dask_process("dask_worker", *options) as second,
        ):
            with distributed.Client(address) as client:
                client.wait_for_workers(2, timeout=120)
            yield address, {worker.pid: worker for worker in (first, second)}


def test_a_cluster_that_loses_a_worker_returns_the_same_table_as_a_local_run(cluster, tmp_path):
    address, workers = cluster
    config, read_events = create_spy_config(tmp_path, record={"trace": "csv"})
    blocking_grid = {"options.number": [1, 2, 3], "options.hold": [f"{tmp_path}/go"]}
    config["sweep"] = [blocking_grid, {"builder": ["baseline", "combined"], "forest.trees": [2, 3]}]
    with ThreadPoolExecutor(1) as executor:
        remote = executor.submit(harness.run, config, out=tmp_path / "remote", scheduler=address)
        try:
            wait_until(lambda: len(read_events("start")) == 2 or remote.done())
            _, number, parent = read_events("start")[0]
            workers[parent].kill()
        finally:
            (tmp_path / "go").touch()
        assert (remote.result()["status"] == "ok").all()
    assert [run_number for _, run_number, _ in read_events("start")].count(number) == 2

    pd.testing.assert_frame_equal(remote.result(), harness.run(config, out=tmp_path / "local"), check_exact=True)
    for name in ("runs.csv", "counters.csv", "records/run-4-trace.csv"):
        assert (tmp_path / "remote" / name).read_bytes() == (tmp_path / "local" / name).read_bytes()


def test_two_workers_on_one_host_never_measure_at_once(cluster, tmp_path):
    require_cgroups(tmp_path)
    config, read_events = create_spy_config(
        tmp_path, mode="measured", machine={"memory": "8M"}, sweep={"options.number": [1, 2, 3]}
    )
    config["options"]["pause_s"] = 0.5
    for _ in range(2):
        assert (harness.run(config, out=tmp_path / "out", scheduler=cluster[0])["status"] == "ok").all()
    assert [event for event, _, _ in read_events()] == ["start", "end"] * 3
    assert {parent for _, _, parent in read_events()} == cluster[1].keys()


def test_an_invalid_scheduler_address_gives_a_one_line_error(tmp_path):
    (tmp_path / "run.yaml").write_text(json.dumps(SMALL_CONFIG))
    result = run_underwood("run", tmp_path / "run.yaml", "--out", tmp_path / "out", "--scheduler", "nonsense://")
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert "no Dask scheduler answers at nonsense://" in result.stderr
