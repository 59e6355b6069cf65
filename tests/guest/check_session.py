"""What any login session gets from systemd on v2. guest.py runs these; `make test` does not collect them."""

import subprocess
import sys

from sim.host.cgroup_discovery import find_cgroup
from tests.guest.support import build_scope_command, requires_guest, try_confined_run
from tests.sim.test_host_confine import MIB, build_confined_command, build_python_command, wait_until

pytestmark = requires_guest


def test_this_is_a_login_session_on_v2():
    own_cgroup = find_cgroup()
    assert own_cgroup.version == 2
    assert own_cgroup.path.match("user.slice/user-*.slice/session-*.scope")


def test_a_run_that_needs_more_than_the_callers_limit_is_refused():
    assert "a tighter limit on the cgroup" in try_confined_run(
        build_confined_command("pass"), 128 * MIB, build_scope_command("MemoryMax=128M")
    )


def test_the_idle_child_counts_against_the_callers_limit():
    assert "a tighter limit" in try_confined_run(
        build_confined_command("pass", f"idle = b'x' * {64 * MIB}"), 64 * MIB, build_scope_command("MemoryMax=128M")
    )


def test_the_runs_scope_carries_the_callers_limits():
    block = (
        "scope = find_cgroup().list_self_and_ancestors()[1]; "
        f"assert {96 * MIB} < scope.read_limit_bytes() < {128 * MIB}; "
        "assert (scope.read_integer('pids.max'), scope.read_tokens('cpu.max')) == (50, ['90000', '100000'])"
    )
    assert (
        try_confined_run(
            build_confined_command(block), 8 * MIB, build_scope_command("MemoryMax=128M", "TasksMax=50", "CPUQuota=90%")
        )
        == "ok"
    )


def test_the_whole_package_imports_and_checks_the_host():
    subprocess.run([sys.executable, "-c", "from sim.host.confine import check_host; check_host()"], check=True)


def test_no_scope_outlives_its_run():
    subprocess.run(build_python_command("run_confined(['true'], 2**20)"), check=True)
    wait_until(lambda: not list(find_cgroup().mount_point.rglob("underwood-*")))
