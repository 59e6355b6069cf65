"""Real faults during a sweep, and what must not outlive any command."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import harness
from algorithms import ForestSpec, grow_forest, write_table
from harness.commands.experiment import open_plans
from harness.configs.document import create_document
from harness.execution.pool import LocalRunner
from harness.execution.run_cache import RunCache
from sim import MachineSpec, SimulatedStorage
from sim.host.cgroup_discovery import find_cgroup
from sim.system.scratch import is_in_memory
from tests.faults.fault_injection import find_temporary_files, run_command, send_sigint, send_sigkill
from tests.faults.kills import run_kill_scenario
from tests.harness.cli_helpers import SMALL_CONFIG, require_cgroups, wait_until
from tests.skips import skip_as_inapplicable

CONFIG = SMALL_CONFIG | {
    "builder": "on-demand",
    "figure": {"panels": [{"y": "time_s"}]},
    "sweep": {"forest.seed": [0, 1]},
}
BEFORE_STORE = "harness.execution.run_cache.RunCache.add_run", 2
BEFORE_WRITE = "harness.results.directory.write_yaml", 1
BEFORE_CGROUP_ENTRY = "sim.host.cgroup.Cgroup.add_process", 1
BEFORE_MOVE = "harness.results.atomic_commit._is_within_directory", 4


@pytest.fixture(scope="module")
def previous_result(tmp_path_factory):
    """Return a config, and a directory that caches both of its runs but whose result has only the first."""
    directory = tmp_path_factory.mktemp("sweep")
    (directory / "run.yaml").write_text(json.dumps(CONFIG))
    for overrides in ([], ["forest.seed=0"]):
        result = run_command("run", directory / "run.yaml", *overrides, "--out", directory / "out", "--jobs", 1)
        assert result.exit_code == 0, result.stderr
    return directory / "run.yaml", directory / "out"


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.glob("[!.]*")}


@pytest.mark.parametrize(("fault", "exit_code"), [(send_sigkill, -signal.SIGKILL), (send_sigint, 130)])
@pytest.mark.parametrize("injection_point", [BEFORE_WRITE, BEFORE_MOVE], ids=["writing", "moving"])
def test_an_interrupted_sweep_leaves_the_previous_or_the_new_result(
    previous_result, tmp_path, fault, exit_code, injection_point
):
    output_directory = Path(shutil.copytree(previous_result[1], tmp_path / "out"))
    result = run_command(
        "run", previous_result[0], "--out", output_directory, fault=fault, injection_point=injection_point
    )
    assert (result.exit_code, result.stderr) == (exit_code, "")
    assert len(harness.load(output_directory)) == (1 if injection_point is BEFORE_WRITE else 2)
    assert read_files(output_directory) == read_files(previous_result[1]) or injection_point is BEFORE_MOVE
    assert sorted(read_files(output_directory)) == sorted(
        ["provenance.json", *json.loads(read_files(output_directory)["provenance.json"])["files"]]
    )
    run_command("--help")
    assert find_temporary_files(output_directory) == []


def test_sigint_terminates_the_workers_silently_and_keeps_the_finished_runs(previous_result, tmp_path):
    arguments = "run", previous_result[0], "--out", tmp_path, "--jobs", 1
    assert run_command(*arguments, fault=send_sigint, injection_point=BEFORE_STORE)[:3:2] == (130, "")
    assert find_temporary_files(tmp_path) == []
    assert "of which 1 would be computed" in run_command(*arguments, "--dry-run").stdout


@pytest.mark.parametrize(
    ("fault", "injection_point", "message"),
    [
        ("full", ("harness.execution.tables.write_table", 1), "a table of 3,000 rows needs 188 KiB of disk space in"),
        ("full", BEFORE_WRITE, "No space left on device"),
        ("immutable", BEFORE_WRITE, "Operation not permitted"),
        ("read-only", None, "cannot write results there: Read-only file system"),
    ],
)
def test_a_disk_failure_preserves_the_previous_result(previous_result, disk, fault, injection_point, message):
    output_directory = disk.mount_point / "out"
    shutil.copytree(previous_result[1], disk.resolve_path(output_directory), dirs_exist_ok=True)
    if fault == "read-only":
        disk.remount("ro")
    inject_fault = {
        "full": partial(disk.exhaust_space, 2**14 * (injection_point is not BEFORE_WRITE)),
        "immutable": partial(disk.set_immutable, output_directory),
    }.get(fault)
    result = run_command(
        "run",
        previous_result[0],
        "--out",
        output_directory,
        disk=disk,
        fault=inject_fault,
        injection_point=injection_point,
    )
    assert (result.exit_code, message in result.stderr, result.stderr.count("\n")) == (2, True, 1), result.stderr
    assert read_files(disk.resolve_path(output_directory)) == read_files(previous_result[1])
    disk.clear_faults(output_directory)
    run_command("--help", disk=disk)
    assert find_temporary_files(disk.resolve_path(output_directory)) == []


def test_a_full_disk_at_the_final_write_of_a_simulated_tree_is_an_error(disk, tmp_path):
    shape = write_table(tmp_path / "table", np.arange(8.0)[:, None], np.arange(8) % 2, 2).shape
    storage, directory = SimulatedStorage(MachineSpec(2**20)), disk.resolve_path(disk.mount_point / "out")
    disk.exhaust_space()
    with pytest.raises(OSError, match="No space left"):
        grow_forest(storage, tmp_path / "table", shape, ForestSpec(1), "on-demand", directory)


def test_the_cgroup_of_a_killed_sweep_is_removed_by_the_next_command(tmp_path):
    require_cgroups(tmp_path)
    (tmp_path / "run.yaml").write_text(json.dumps(CONFIG | {"mode": "measured", "machine": {"memory": "4M"}}))
    if (parent_group := find_cgroup()).version == 2:
        skip_as_inapplicable("systemd removes the groups of its scopes by itself")
    result = run_command(
        "run", tmp_path / "run.yaml", "--out", tmp_path, fault=send_sigkill, injection_point=BEFORE_CGROUP_ENTRY
    )
    (group,) = parent_group.path.glob(f"underwood-{result.pid}-*")
    wait_until(lambda: not (group / "cgroup.procs").read_text())
    run_command("--help")
    assert not group.exists()


def test_a_worker_exits_even_if_its_parent_died_before_it_had_started(tmp_path):
    child_source = (
        "import time, harness.processes\ntime.sleep(0.2)\nharness.processes.ParentConnection()\ntime.sleep(90)"
    )
    (tmp_path / "slow.py").write_text(child_source)
    parent_source = (
        "import os\nfrom harness.processes import ChildProcess\nChildProcess('slow')\nos.kill(os.getpid(), 9)"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    # The stderr pipe stays open until the worker exits.
    assert (
        subprocess.run(
            [sys.executable, "-c", parent_source], env=environment, stderr=subprocess.PIPE, timeout=60
        ).stderr
        == b""
    )


def test_scratch_files_are_on_disk_when_the_results_are_on_tmpfs(tmp_path):
    if not is_in_memory(Path("/dev/shm")) or is_in_memory(tmp_path):
        pytest.skip("needs /dev/shm on tmpfs, and the temporary directory on a disk")
    config = SMALL_CONFIG | {"builder": "on-demand", "record": {"trace": "csv"}}
    with (
        tempfile.TemporaryDirectory(dir="/dev/shm") as name,
        open_plans([create_document(config)], Path(name), LocalRunner()) as (plan,),
    ):
        (task,) = plan.tasks
        assert not any(map(is_in_memory, [task.table.path, task.directory]))
        task.records_directory.mkdir(parents=True)
        (task.records_directory / "trace.csv").write_text("record")
        RunCache(Path(name)).add_run("key", task, {"status": "ok"}, 0)
        assert RunCache(Path(name)).get_record_path("key", "trace.csv").read_text() == "record"


def test_kills_after_random_delays_leave_a_complete_model_and_no_temporary_files(tmp_path):
    assert run_kill_scenario("train", tmp_path, kill_count=12)["kills"] == 12
