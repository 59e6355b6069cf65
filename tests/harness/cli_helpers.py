"""Helpers for tests that run commands and sweeps."""

import os
import subprocess
import sys
import time
from pathlib import Path

from sim.host.disk import describe_disk
from tests.skips import require_measured_runs

UNDERWOOD_EXECUTABLE = Path(sys.executable).with_name("underwood")
INSTALLED_ENVIRONMENT = os.environ | {
    "PATH": f"{UNDERWOOD_EXECUTABLE.parent}{os.pathsep}{os.environ['PATH']}",
    "UNDERWOOD_DATA": "",
}
"""A new user's environment: the command is on PATH, and there are no data sets."""
EXAMPLE_BUILDER_PATH = Path(__file__).parents[2] / "experiments/builders/compacting.py"

SMALL_CONFIG = {
    "dataset": {"generate": {"features": 15, "classes": 3}, "rows": 3000},
    "forest": {"trees": 2},
    "machine": {"page_size": 512, "block_size": 512, "n_over_m": 4},
    "builder": "combined",
}

# Each run adds a line to a log when it starts and when it ends. `hold` names a file for which it waits.
SPY_BUILDER_SOURCE = """
import os, time
from algorithms.builders import on_demand

order_rows = None

def grow(growth, *, log="", number=0, hold="", pause_s=0.0):
    if growth.job.shape.features == 15:  # Not the warm-up's table.
        log_event(log, "start", number)
        time.sleep(pause_s)
        while hold and not os.path.exists(hold):
            time.sleep(0.02)
    on_demand.grow(growth)
    if growth.job.shape.features == 15:
        log_event(log, "end", number)

def log_event(log, event, number):
    with open(log, "a") as file:
        print(event, number, os.getppid(), file=file)
"""


def run_underwood(*arguments, **run_options):
    return subprocess.run([UNDERWOOD_EXECUTABLE, *arguments], capture_output=True, text=True, **run_options)


def create_spy_config(directory, **overrides):
    """Return a config of one-tree runs of the spy builder, and a function that reads its log."""
    (directory / "spy.py").write_text(SPY_BUILDER_SOURCE)
    log = directory / "log"
    log.touch()
    config = (
        SMALL_CONFIG
        | {"forest": {"trees": 1}, "builder": str(directory / "spy.py"), "options": {"log": str(log)}}
        | overrides
    )

    def read_events(event_type=None):
        lines = [line.split() for line in log.read_text().splitlines()]
        return [
            (event, int(number), int(parent_pid)) for event, number, parent_pid in lines if event_type in (None, event)
        ]

    return config, read_events


def wait_until(condition, timeout_s=240):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def require_cgroups(directory):
    require_measured_runs(directory)
    return describe_disk(directory)
