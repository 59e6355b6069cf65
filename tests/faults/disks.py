"""A small ext4 disk, mounted in a namespace that only the test's child processes enter."""

import ctypes
import os
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import pytest

_MOUNT_SCRIPT = 'mkfs.ext4 -q -m 0 -b 4096 -O ^has_journal "$0" && mount -o loop "$0" "$1" && echo mounted && read -r _'
_CLONE_FS, _CLONE_NEWNS = 0x200, 0x20000


class LoopDisk(NamedTuple):
    namespace_pid: int
    """The process whose mount namespace has the disk. It exits when the test process does."""
    mount_point: Path

    def enter_namespace(self):
        """Move the calling child process into the disk's mount namespace."""
        libc = ctypes.CDLL(None, use_errno=True)
        with Path(f"/proc/{self.namespace_pid}/ns/mnt").open() as namespace:
            if libc.unshare(_CLONE_FS) or libc.setns(namespace.fileno(), _CLONE_NEWNS):
                raise OSError(ctypes.get_errno(), "cannot enter the disk's namespace")

    def resolve_path(self, path):
        """Return a path to `path` on the disk that is valid outside the namespace."""
        return Path(f"/proc/{self.namespace_pid}/root{path}")

    def exhaust_space(self, free_bytes=0):
        with self.resolve_path(self.mount_point / "filler").open("ab", buffering=0) as file:
            for size_bytes in (2**20, 2**12):
                with suppress(OSError):
                    while True:
                        os.posix_fallocate(file.fileno(), os.fstat(file.fileno()).st_size, size_bytes)
            file.truncate(os.fstat(file.fileno()).st_size - free_bytes)

    def remount(self, mode):
        command = [
            "nsenter",
            "-t",
            str(self.namespace_pid),
            "-m",
            "mount",
            "-o",
            f"remount,bind,{mode}",
            self.mount_point,
        ]
        subprocess.run(command, check=True)

    def set_immutable(self, directory, is_immutable=True):
        """Make `directory` read-only, even to root and while files in it are open."""
        subprocess.run(["chattr", "+i" if is_immutable else "-i", self.resolve_path(directory)], check=True)

    def clear_faults(self, directory):
        self.remount("rw")
        self.set_immutable(directory, False)
        self.resolve_path(self.mount_point / "filler").unlink(missing_ok=True)


@contextmanager
def mount_loop_disk(directory, size_bytes):
    if sys.platform != "linux":
        pytest.skip("a private mount needs Linux")
    image, mount_point = directory / "image", directory / "disk"
    mount_point.mkdir()
    image.touch()
    os.truncate(image, size_bytes)
    command = ["env", "unshare", "--mount", "--propagation", "private", "sh", "-c", _MOUNT_SCRIPT, image, mount_point]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as namespace_process:
        if (output := namespace_process.stdout.readline()) != b"mounted\n":
            pytest.skip(f"needs root, a loop device and mkfs.ext4, to mount a small disk: {output.decode().strip()}")
        yield LoopDisk(namespace_process.pid, mount_point)
