"""On cgroup v1, keep the OOM killer from a run whose page cache is only waiting for the device.

Reclaim cannot evict a page while it is being read, and does not wait for it. So if readahead in flight fills the
cache's share of the limit, the kernel kills the process, though the pages would be free a moment later. With the killer
disabled, a page fault sleeps instead, and a system call fails with ENOMEM. The limit stays as it is.
"""

import time

from sim.host.cgroup import Cgroup

_IO_TIMEOUT_S, _WAKE_TIMEOUT_S = 5.0, 0.5
"""How long a run may stall without charging a page: while it has file pages, and once it has none."""


class OomHandler:
    """The parent calls `poll` every few milliseconds. It does nothing on v2, which cannot disable the killer."""

    def __init__(self, group: Cgroup) -> None:
        self._group, self._is_active = group, group.version == 1
        self._last_progress_s, self._charge_count = time.monotonic(), 0
        if self._is_active:
            group.write_value("memory.oom_control", 1)

    def poll(self) -> None:
        """Wake a stalled run by evicting the pages that have arrived. If that fails, let the kernel kill it."""
        if not (self._is_active and self._group.read_key_values("memory.oom_control")["under_oom"]):
            self._last_progress_s = time.monotonic()
            return
        statistics = self._group.read_key_values("memory.stat")
        if statistics["pgpgin"] != self._charge_count:
            self._last_progress_s, self._charge_count = time.monotonic(), statistics["pgpgin"]
        timeout_s = _IO_TIMEOUT_S if statistics["inactive_file"] + statistics["active_file"] else _WAKE_TIMEOUT_S
        if time.monotonic() < self._last_progress_s + timeout_s:
            self._group.write_value("memory.force_empty", 1)
        else:
            self._group.write_value("memory.oom_control", 0)
            self._is_active = False
