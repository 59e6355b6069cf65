"""Shared by the checks that run in the guest."""

import os
import socket
import subprocess

import pytest

from tests.sim.test_host_confine import build_python_command

requires_guest = pytest.mark.skipif(
    socket.gethostname() != "underwood-guest", reason="changes the whole machine, so only tests/guest/guest.py runs it"
)


def build_scope_command(*limits):
    manager = "--system" if os.geteuid() == 0 else "--user"
    return ["systemd-run", manager, "--scope", "--quiet", *(f"--property={limit}" for limit in limits)]


def try_confined_run(command, memory_bytes, prefix=()):
    """Call run_confined in a process that `prefix` starts. Return the run's status and error, or the refusal."""
    code = f"run = run_confined({command!r}, {memory_bytes}); print(run.status, run.error)"
    parent = subprocess.run([*prefix, *build_python_command(code)], capture_output=True, text=True)
    return (parent.stdout + parent.stderr).splitlines()[-1].strip()
