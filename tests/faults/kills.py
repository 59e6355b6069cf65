"""Kill real commands after seeded random delays, and check what they leave: `python -m tests.faults.kills`.

Commands are forked from a process that has loaded the libraries, so that the signals arrive during the work itself.
A command is killed repeatedly until it completes, and then restarts from the previous output.
"""

import argparse
import json
import random
import shutil
import signal
import tempfile
import time
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import psutil

import harness
from algorithms.models.model_file import read_model
from harness.results.directory import read_provenance
from sim import HostError
from sim.host.cgroup_discovery import find_cgroup
from sim.host.confine import check_host
from sim.system.checksummed_json import compute_file_checksum
from tests.faults.fault_injection import find_temporary_files, run_command
from tests.harness.cli_helpers import SMALL_CONFIG, wait_until

SCENARIO_WEIGHTS = {"train": 110, "predict": 45, "sweep": 20, "train-subprocess": 15, "measured": 10}
"""Each scenario's share of the kills. In train-subprocess, a small budget runs the stages in child processes."""


def prepare_scenario(name, directory, row_count):
    """Return the command's arguments, extra arguments that change its output, and a function that reads the output."""
    output_directory = directory / "out"
    if name in ("sweep", "measured"):
        config = SMALL_CONFIG | {
            "builder": "on-demand",
            "record": {"trace": "csv"},
            "sweep": {"forest.seed": [0, 1, 2, 3]},
        }
        if name == "measured":
            config |= {"mode": "measured", "machine": {"memory": "4M"}, "record": {}, "sweep": {"forest.seed": [0, 1]}}
        (directory / "run.yaml").write_text(json.dumps(config))
        return (
            ["run", directory / "run.yaml", "--out", output_directory],
            ["forest.trees=1"],
            lambda: _read_sweep_hashes(output_directory),
        )
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(row_count, 8))).add_prefix("x")
    table.assign(y=table["x0"] * table["x1"] > table["x2"]).to_csv(directory / "data.csv", index=False)
    train_arguments = ["train", directory / "data.csv", "--target", "y", "--trees", "30", "--jobs", "2"]
    if name == "predict":
        _run_to_completion([*train_arguments, "--out", directory / "model"])
        return (
            ["predict", directory / "model", directory / "data.csv", "--out", output_directory / "file"],
            ["--proba"],
            (output_directory / "file").read_bytes,
        )
    memory_arguments = ["--memory", "400MiB"] * (name == "train-subprocess")
    return (
        [*train_arguments, *memory_arguments, "--out", output_directory / "file"],
        ["--trees", "2"],
        lambda: _read_model_hash(output_directory / "file"),
    )


def _read_model_hash(path):
    with path.open("rb") as file:
        return read_model(file)[0].compute_hash()


def _read_sweep_hashes(directory):
    runs = harness.load(directory)
    assert all(
        compute_file_checksum(directory / name) == checksum
        for name, checksum in read_provenance(directory)["files"].items()
    )
    return runs["forest_hash"].tolist()


def _run_to_completion(arguments):
    result = run_command(*arguments)
    assert result.exit_code == 0, result.stderr


def run_kill_scenario(name, directory, kill_count, signal_number=signal.SIGKILL, seed=0, row_count=3000):
    """Return the count of each outcome."""
    arguments, variant_arguments, read_output = prepare_scenario(name, directory, row_count)
    output_directory, delay_generator, outcome_counts = directory / "out", random.Random(f"{name} {seed}"), Counter()
    _run_to_completion(arguments + variant_arguments)
    previous_output = read_output()
    shutil.copytree(output_directory, directory / "previous")
    started_s = time.perf_counter()
    _run_to_completion(arguments)
    duration_s, expected_output, finished = time.perf_counter() - started_s, read_output(), True
    assert expected_output != previous_output
    while outcome_counts["kills"] < kill_count:
        if finished:
            shutil.rmtree(output_directory)
            shutil.copytree(directory / "previous", output_directory)
        descendants, started_s = [], time.perf_counter()
        result = run_command(
            *arguments,
            on_start=partial(_signal_after_delay, delay_generator.uniform(0, duration_s), signal_number, descendants),
        )
        stopped, resumed = result.exit_code != 0, "Resuming" in result.stderr
        if not stopped and finished:  # The load on the host may have changed.
            duration_s = time.perf_counter() - started_s
        wait_until(lambda: not any(map(_is_alive, descendants)))  # noqa: B023
        assert result.exit_code in (0, -signal_number, 130) or (
            signal_number == signal.SIGINT and "in main" not in result.stderr
        ), result.stderr
        has_temporary_files, actual_output = bool(find_temporary_files(output_directory)), read_output()
        finished = actual_output == expected_output
        assert finished or (stopped and actual_output == previous_output), result.stderr
        _run_to_completion(["--help"])  # Any later command removes stale resources.
        assert (find_temporary_files(output_directory), list(_find_process_cgroups(result.pid))) == ([], [])
        outcome_counts.update(
            kills=stopped + 0, left_scratch=has_temporary_files + 0, resumed=resumed + 0, finished=finished + 0
        )
    _run_to_completion(arguments)
    assert (read_output(), find_temporary_files(output_directory), list(output_directory.glob("*.unfinished"))) == (
        expected_output,
        [],
        [],
    )
    return outcome_counts


def _signal_after_delay(delay_s, signal_number, descendants, child):
    """Signal `child`, and for SIGINT its descendants too. Append them to `descendants`."""
    child.join(delay_s)
    with suppress(psutil.NoSuchProcess):
        if child.is_alive():
            (process := psutil.Process(child.pid)).suspend()
            descendants += process.children(recursive=True)
            for recipient in [process, *descendants * (signal_number == signal.SIGINT)]:
                with suppress(psutil.NoSuchProcess):
                    recipient.send_signal(signal_number)
            process.resume()


def _is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _find_process_cgroups(pid):
    with suppress(HostError):
        yield from find_cgroup().path.glob(f"underwood-{pid}-*")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--ctrl-c", action="store_true", help="send SIGINT instead of SIGKILL")
    options, weights = parser.parse_args(), dict(SCENARIO_WEIGHTS)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job's children would inherit SIG_IGN.
    try:
        check_host()
    except HostError as error:
        print(f"No measured sweeps: {error}")
        weights["sweep"] += weights.pop("measured")
    Path("out").mkdir(exist_ok=True)
    for name, weight in weights.items():
        kill_count, signal_number = (
            round(options.kills * weight / sum(weights.values())),
            signal.SIGINT if options.ctrl_c else signal.SIGKILL,
        )
        with tempfile.TemporaryDirectory(dir=Path("out").resolve()) as directory:
            print(
                name,
                dict(run_kill_scenario(name, Path(directory), kill_count, signal_number, options.seed)),
                flush=True,
            )


if __name__ == "__main__":
    main()
