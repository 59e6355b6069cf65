"""The mount table, from /proc/PID/mountinfo."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

PROC = Path("/proc")
IN_MEMORY_FILE_SYSTEMS = {"tmpfs", "ramfs", "devtmpfs", "hugetlbfs", "rootfs"}
"""File systems that keep their files in memory."""
_NETWORK_FILE_SYSTEMS = ("nfs", "cifs", "smb", "ceph", "9p", "virtiofs", "lustre", "gpfs", "beegfs", "afs", "fuse.")
"""Prefixes of the file system types that other hosts can mount at the same time."""


@dataclass(frozen=True)
class Mount:
    """The directory `root` of a file system, mounted at `mount_point`. `options` belong to the file system."""

    root: Path
    mount_point: Path
    file_system: str
    source: str
    options: tuple[str, ...]
    read_only: bool

    @property
    def is_network(self) -> bool:
        return self.file_system.startswith(_NETWORK_FILE_SYSTEMS)


def read_mounts(proc: Path = PROC) -> list[Mount]:
    """Return this process's mounts in the kernel's order, in which a later one hides an earlier one."""
    mounts = []
    for line in os.fsdecode((proc / "self/mountinfo").read_bytes()).splitlines():
        mount_fields, file_system_fields = line.split(" - ", 1)
        root, mount_point, flags = map(_unescape_field, mount_fields.split(" ")[3:6])
        file_system, source, option_text = file_system_fields.split(" ")[:3]
        options = tuple(map(_unescape_field, option_text.split(",")))
        read_only = "ro" in (*flags.split(","), *options)
        mounts.append(Mount(Path(root), Path(mount_point), file_system, _unescape_field(source), options, read_only))
    return mounts


def find_mount(directory: Path, mounts: list[Mount]) -> Mount | None:
    """Return the mount that contains the resolved `directory`. In a chroot there may be none."""
    enclosing_mounts = [mount for mount in reversed(mounts) if directory.is_relative_to(mount.mount_point)]
    return max(enclosing_mounts, key=lambda mount: len(mount.mount_point.parts), default=None)


def _unescape_field(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), field)
