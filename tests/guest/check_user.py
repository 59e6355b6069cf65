"""An ordinary user on v2. guest.py runs these; `make test` does not collect them."""

import os

from sim.host.cgroup_discovery import find_cgroup
from tests.guest.support import requires_guest, try_confined_run
from tests.sim.test_host_confine import MEMORY_LIMIT_BYTES, build_confined_command

pytestmark = requires_guest


def test_the_run_is_under_the_users_own_manager():
    assert not os.access(find_cgroup().path, os.W_OK)
    assert (
        try_confined_run(
            build_confined_command(f"assert 'user@{os.getuid()}.service' in find_cgroup().path.parts"),
            MEMORY_LIMIT_BYTES,
        )
        == "ok"
    )


def test_a_user_without_a_session_bus_is_told_to_log_in():
    refusal = try_confined_run(
        build_confined_command("pass"),
        MEMORY_LIMIT_BYTES,
        ["env", "-u", "XDG_RUNTIME_DIR", "-u", "DBUS_SESSION_BUS_ADDRESS"],
    )
    assert "HostError: systemd did not delegate a cgroup (Failed to connect" in refusal
    assert "log in directly" in refusal
