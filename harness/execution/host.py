"""The identity of a measured run's host, and the lock that keeps two measurements from overlapping on it."""

import hashlib
import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from sim import HostError
from sim.host.cgroup_discovery import find_cgroup
from sim.host.disk import describe_disk
from sim.system.scratch import lock_directory

_MGLRU_ENABLED_PATH = Path("/sys/kernel/mm/lru_gen/enabled")
_LOCK_DIRECTORY = Path("/tmp/underwood-measuring")
"""A directory, since any user can lock one. TMPDIR is ignored, as it can differ between two launchers."""


def get_host_properties(directory: Path) -> dict[str, Any]:
    """Return the kernel and disk settings that determine how files in `directory` are cached."""
    disk = describe_disk(directory)
    properties = {
        "kernel": platform.release(),
        "mglru": "absent"
        if not _MGLRU_ENABLED_PATH.exists()
        else "on"
        if int(_MGLRU_ENABLED_PATH.read_text(), 16) & 1
        else "off",
        "file_system": disk.file_system,
        "readahead": disk.readahead_bytes,
    }
    with suppress(HostError):
        properties["cgroup_version"] = find_cgroup().version
    return properties


def compute_host_digest(directory: Path) -> str:
    """Return a digest of the host's name, its kernel settings and the disk of `directory`."""
    return hashlib.sha256(
        repr([platform.node(), describe_disk(directory), get_host_properties(directory)]).encode()
    ).hexdigest()[:8]


@contextmanager
def lock_host() -> Iterator[None]:
    """Hold the host-wide measurement lock, after waiting for any other process to release it."""
    with suppress(FileExistsError):
        _LOCK_DIRECTORY.mkdir()
        _LOCK_DIRECTORY.chmod(0o755)
    with lock_directory(_LOCK_DIRECTORY):
        yield
