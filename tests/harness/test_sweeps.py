"""The run cache, repeats, timeouts and dry runs."""

import json
import mmap
import subprocess
import sys
from dataclasses import replace

import pandas as pd
import psutil
import pytest

import harness
from algorithms import BUILDERS
from harness.commands.experiment import open_plans
from harness.configs.document import create_document
from harness.execution import run_cache, scoring
from harness.execution.pool import LocalRunner
from harness.execution.schedule import Schedule
from sim.units import format_duration, parse_duration
from tests.harness.cli_helpers import (
    SMALL_CONFIG,
    UNDERWOOD_EXECUTABLE,
    create_spy_config,
    require_cgroups,
    run_underwood,
    wait_until,
)


def list_started_runs(read_events):
    return sorted(number for _, number, _ in read_events("start"))


def write_config(config, directory):
    (directory / "run.yaml").write_text(json.dumps(config))
    return directory / "run.yaml"


def test_only_runs_that_are_new_are_computed(tmp_path, monkeypatch):
    config, read_events = create_spy_config(tmp_path, sweep={"options.number": [1, 2]})
    first = harness.run(config, out=tmp_path / "out")
    reordered = dict(reversed(config.items())) | {"machine": {"memory": 48_000, "block_size": "512", "page_size": 512}}
    second = harness.run(reordered, out=tmp_path / "out")
    assert list_started_runs(read_events) == [1, 2]
    pd.testing.assert_frame_equal(first, second, check_like=True)

    harness.run(config, "options.number=[2, 3, 1]", out=tmp_path / "out")
    assert list_started_runs(read_events) == [1, 2, 3]

    with (tmp_path / "spy.py").open("a") as file:
        file.write("# changed\n")
    harness.run(config, "options.number=1", out=tmp_path / "out")
    harness.run(config, "options.number=1", "dataset.seed=1", out=tmp_path / "out")
    monkeypatch.setattr(run_cache, "_compute_package_digest", lambda mode: "another version")
    harness.run(config, "options.number=1", out=tmp_path / "out")
    assert list_started_runs(read_events) == [1, 1, 1, 1, 2, 3]


def test_a_data_file_is_identified_by_its_content(tmp_path):
    config = SMALL_CONFIG | {"dataset": {"path": str(tmp_path / "a.csv"), "target": "y"}, "machine": {"memory": "1M"}}
    hashes = []
    for step in (2, 3):
        pd.DataFrame({"x": range(200), "y": ["ab"[row // step % 2] for row in range(200)]}).to_csv(tmp_path / "a.csv")
        hashes.append(harness.run(config, out=tmp_path / "out")["forest_hash"][0])
    assert hashes[0] != hashes[1]


def test_a_changed_policy_file_or_a_damaged_cache_entry_causes_a_rerun(tmp_path):
    policy = tmp_path / "mine.py"
    config = SMALL_CONFIG | {"builder": "baseline", "machine": SMALL_CONFIG["machine"] | {"policy": str(policy)}}
    times_s = []
    for name in ("lru", "clock"):
        policy.write_text(f"from sim.policies.{name} import *\n")
        times_s.append(harness.run(config, out=tmp_path / "out")["time_s"][0])
    assert times_s[0] != times_s[1]
    for path in (tmp_path / "out/.runs").iterdir():
        path.write_bytes(path.read_bytes()[:50])
    assert harness.run(config, out=tmp_path / "out")["time_s"][0] == times_s[1]


def test_the_run_cache_keeps_the_content_of_each_file_that_it_did_not_write(tmp_path):
    config, cache_directory = SMALL_CONFIG | {"record": {"trace": "csv"}}, tmp_path / "out/.runs"
    expected = harness.run(config, out=tmp_path / "out")
    paths = [*cache_directory.iterdir(), cache_directory / "notes.json"]
    for attempt in range(2):
        for path in paths:
            path.write_text(f"{path.name} {attempt * (path.stem != 'notes')}")
        pd.testing.assert_frame_equal(harness.run(config, out=tmp_path / "out"), expected)
    contents = {path.read_text() for path in cache_directory.iterdir()}
    assert contents >= {"notes.json 0", *(f"{path.name} {attempt}" for path in paths[:2] for attempt in range(2))}

    (tmp_path / ".runs").write_text("mine")
    with pytest.raises(harness.InputError, match=r"\.runs is not a directory"):
        harness.run(config, out=tmp_path)
    assert (tmp_path / ".runs").read_text() == "mine"


def test_a_sweep_killed_at_its_sixth_run_resumes_there_and_leaves_no_scratch_files(tmp_path):
    config, read_events = create_spy_config(tmp_path)
    grids = [
        {"options.number": [1, 2, 3, 4, 5]},
        {"options.number": [6, 7, 8, 9, 10], "options.hold": [f"{tmp_path}/go"]},
    ]
    arguments = ["run", write_config(config | {"sweep": grids}, tmp_path), "--out", tmp_path / "out", "--jobs", "1"]
    with subprocess.Popen([UNDERWOOD_EXECUTABLE, *arguments]) as launcher:
        wait_until(
            lambda: 6 in list_started_runs(read_events) and len(list((tmp_path / "out").glob(".runs/*.json"))) == 5
        )
        workers = psutil.Process(launcher.pid).children()
        launcher.kill()
    wait_until(
        lambda: not any(worker.is_running() and worker.status() != psutil.STATUS_ZOMBIE for worker in workers), 10
    )
    assert not (tmp_path / "out/runs.csv").exists()

    (tmp_path / "go").touch()
    assert "5 computed, 5 reused" in run_underwood(*arguments).stdout
    assert list_started_runs(read_events) == [1, 2, 3, 4, 5, 6, 6, 7, 8, 9, 10]
    assert {path.name for path in (tmp_path / "out").glob(".*")} == {".runs", ".underwood-manifest.json"}


def test_two_launchers_in_one_directory_give_one_consistent_result(tmp_path):
    config = SMALL_CONFIG | {
        "record": {"trace": "csv"},
        "sweep": {"builder": ["on-demand", "combined"], "forest.seed": [0, 1]},
    }
    command = [UNDERWOOD_EXECUTABLE, "run", write_config(config, tmp_path), "--out", tmp_path / "out"]
    launchers = [subprocess.Popen(command, stdout=subprocess.DEVNULL) for _ in range(2)]
    assert [launcher.wait() for launcher in launchers] == [0, 0]
    for run in harness.load(tmp_path / "out").itertuples():
        trace = pd.read_csv(tmp_path / f"out/records/run-{run.run}-trace.csv")
        assert trace["size_bytes"].sum() == run.bytes_read + run.bytes_written


def test_failed_runs_are_reported_and_retried_while_the_others_are_cached(tmp_path):
    (tmp_path / "failing.py").write_text(
        "import os\nfrom algorithms.builders import on_demand\n"
        "def grow(growth, *, number=0):\n"
        "    if number == 1: raise KeyError('lost')\n"
        "    if number == 2: os.abort()\n"
        "    if number == 3: growth.job.storage.buffer('i8', 10**6)\n"
        "    on_demand.grow(growth)\n"
    )
    config = write_config(
        SMALL_CONFIG | {"builder": "failing.py", "sweep": {"options.number": [0, 1, 2, 3, 4]}}, tmp_path
    )
    for expected in ("5 computed", "2 computed"):
        process = run_underwood("run", config, "--out", tmp_path / "out")
        assert (process.returncode, expected in process.stdout, "KeyError: 'lost'" in process.stdout) == (1, True, True)
    assert harness.load(tmp_path / "out")["status"].tolist() == ["ok", "failed", "failed", "out-of-memory", "ok"]


@pytest.mark.parametrize("backing", ["mapped", "swap"])
def test_a_prefix_of_a_longer_run_equals_a_separate_run(tmp_path, backing):
    config = SMALL_CONFIG | {"sweep": {"builder": list(BUILDERS[:4])}}
    machine = [f"machine.backing={backing}", "machine.prefetch=on", "machine.readahead=2KiB"]
    document = create_document(config, [*machine, "forest.trees=[4, 1, 2]"])
    with open_plans([document], tmp_path, LocalRunner()) as (plan,):
        pending_tasks = Schedule(plan.tasks, tmp_path, LocalRunner()).pending_tasks
    assert (
        sorted((task.model.tree_count, task.prefix_tree_counts) for task in pending_tasks)
        == [(1, ())] * 4 + [(4, (2,))] * 4
    )

    prefix_runs = harness.run(config, *machine, "forest.trees=[4, 2]").query("trees == 2").reset_index(drop=True)
    separate_runs = harness.run(config, *machine, "forest.trees=2")
    pd.testing.assert_frame_equal(prefix_runs.drop(columns="run"), separate_runs.drop(columns="run"), check_exact=True)


def test_repeats_are_runs_with_the_next_seeds(tmp_path):
    runs = harness.run(SMALL_CONFIG | {"repeats": 3, "sweep": {"builder": ["on-demand", "combined"]}}, "forest.seed=5")
    assert runs["seed"].tolist() == [5, 6, 7] * 2
    assert runs.groupby("seed")["forest_hash"].nunique().tolist() == [1, 1, 1]
    assert runs["forest_hash"].nunique() == 3


def test_a_timeout_gives_a_lower_bound_and_is_cached_until_the_timeout_is_raised(tmp_path):
    config = SMALL_CONFIG | {"builder": "baseline", "timeout": "50ms"}
    many_trees = "forest.trees=150"
    (timed_out,) = harness.run(config, many_trees, out=tmp_path).itertuples()
    assert (timed_out.status, pd.isna(timed_out.time_s)) == ("timeout", True)
    assert harness.run(config, many_trees, "timeout=0.01", out=tmp_path)["min_time_s"][0] == timed_out.min_time_s
    (finished,) = harness.run(config, many_trees, "timeout=10min", out=tmp_path).itertuples()
    assert 0 < timed_out.min_time_s < finished.time_s


def test_a_timeout_stops_a_builder_that_hangs_and_the_next_run_continues(tmp_path):
    config, _ = create_spy_config(
        tmp_path, sweep=[{"options.hold": [f"{tmp_path}/never"], "timeout": [1]}, {"options.number": [1]}]
    )
    assert harness.run(config, jobs=1)["status"].tolist() == ["timeout", "ok"]


def test_a_measured_run_can_time_out_and_is_cached_per_host(tmp_path, monkeypatch):
    require_cgroups(tmp_path)
    config, read_events = create_spy_config(tmp_path, mode="measured", machine={"memory": "4M"}, timeout=0.3)
    block_forever = f"options.hold={tmp_path}/never"
    for _ in range(2):
        (run,) = harness.run(config, block_forever, out=tmp_path / "out").itertuples()
    assert (run.status, run.min_time_s >= 0.3, len(read_events())) == ("timeout", True, 1)
    monkeypatch.setattr("platform.node", lambda: "another-host")
    harness.run(config, block_forever, out=tmp_path / "out")
    assert len(read_events()) == 2


def test_a_dry_run_lists_the_runs_and_computes_none(tmp_path):
    config, read_events = create_spy_config(tmp_path, sweep={"options.number": [1, 2, 3]})
    process = run_underwood("run", write_config(config, tmp_path), "--dry-run", "--out", tmp_path / "out")
    assert "3 runs, of which 3 would be computed, in roughly" in process.stdout
    assert (read_events(), (tmp_path / "out").exists()) == ([], False)
    harness.run(config, "options.number=2", out=tmp_path / "out")
    lines = run_underwood("run", tmp_path / "run.yaml", "--dry-run", "--out", tmp_path / "out").stdout.splitlines()
    assert [line.endswith("stored") for line in lines[2:5]] == [False, True, False]


@pytest.mark.parametrize(("text", "seconds"), [("90", 90), ("1.5h", 5400), ("10 min", 600), ("250ms", 0.25)])
def test_durations_are_parsed_and_formatted(text, seconds):
    assert parse_duration(text) == parse_duration(format_duration(seconds)) == seconds


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("timeout=soon", "timeout: 'soon' is not a duration"),
        ("timeout=0", "timeout: must be greater than 0"),
        ("repeats=0", "repeats: must be greater than or equal to 1"),
        ("figure={panels: [{y: tim}]}", "'tim' is not one of time_s"),
        ("figure={panels: [{why: cut}]}", "why: unknown key"),
        ("figure.x=colour", "the runs have no column 'colour'"),
        ("claims={C: {paper: a, ours: '{b.real}', values: {b: {of: cut}}}}", "'b.real' is not among its values"),
    ],
)
def test_bad_settings_are_rejected_before_anything_runs(tmp_path, override, message):
    config, read_events = create_spy_config(tmp_path)
    with pytest.raises(harness.InputError, match=message):
        harness.run(config, override, out=tmp_path / "out")
    assert not read_events()


def test_a_measurement_depends_on_the_code_that_it_runs_and_not_on_the_simulator():
    measured, simulated = map(run_cache.list_source_modules, ("measured", "simulated"))
    shared = {"harness.execution.scoring", "algorithms.builders.combined", "algorithms.boosting.training"}
    shared |= {"sim.storage", "sim.compiler.instructions", "sim.compiler.intrinsics", "sim.machine.spec"}
    simulator = {"harness.execution.simulated", "sim.simulated", "sim.policies.linux", "sim.prefetchers.linux"}
    assert measured >= shared | {"harness.execution.measured", "sim.host.confine_launch"}
    assert simulated >= shared | simulator
    assert not measured & simulator
    assert not (measured | simulated) & {"harness.analysis.figures", "harness.configs.run"}


def test_a_measured_worker_imports_neither_pydantic_nor_pandas():
    script = "import sys; from harness.execution import measured, scoring; print(*sys.modules)"
    module_names = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert "harness.execution.task" in module_names
    assert not module_names & {"pydantic", "pandas"}


def test_a_measured_run_lays_out_its_model_in_the_hosts_pages(tmp_path, monkeypatch):
    sizes = []
    monkeypatch.setattr(scoring, "store_forest", lambda *arguments: sizes.append(arguments[-1]))
    with open_plans(
        [create_document(SMALL_CONFIG, ["builder=null", "scoring.engine=walker"])], tmp_path, LocalRunner()
    ) as (plan,):
        for mode in ("simulated", "measured"):
            scoring.store_model(replace(plan.tasks[0], mode=mode, directory=tmp_path), None)
    assert sizes == [SMALL_CONFIG["machine"]["page_size"], mmap.PAGESIZE]
