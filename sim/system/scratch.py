"""Scratch directories. Each is locked while its owner runs, so a later process can remove those of a killed one.

The cache directory has a symbolic link to each, so that a process that works elsewhere finds them too.

A network file system does not show one host's directory locks to another. So a scratch directory's name has the id of
its host, and a free lock proves it abandoned only on that host.
"""

import errno
import fcntl
import os
import platform
import shutil
import sys
import tempfile
import time
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from platformdirs import user_cache_path

from sim.errors import HostError
from sim.system.mounts import IN_MEMORY_FILE_SYSTEMS, PROC, Mount, find_mount, read_mounts
from sim.units import format_size

_PREFIX = ".underwood-scratch-"
_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT)
_MIN_FREE_BYTES, _NEARLY_FULL_BYTES = 2**20, 2**26
_DANGLING_LINK_MAX_AGE_S = 7 * 86400
"""A missing directory may be on an unmounted disk, so its link is removed only after this age."""
_OTHER_HOST_IDLE_S = 30 * 86400
"""Another host's scratch directory counts as abandoned once nothing in it was modified for this long."""


def get_cache_directory() -> Path:
    """Return the directory of compiled kernels and downloads."""
    return Path(os.environ.get("UNDERWOOD_CACHE") or user_cache_path("underwood")).expanduser()


def require_writable_cache(directory: Path) -> None:
    """Create `directory`, which lies in the cache directory, and check that it accepts new files."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise HostError(
            f"cannot write to the cache directory {get_cache_directory()}: {error.strerror}; "
            "set UNDERWOOD_CACHE to a writable directory"
        ) from None


def _find_mount(directory: Path) -> Mount | None:
    return find_mount(directory.resolve(), read_mounts()) if sys.platform == "linux" else None


def is_in_memory(directory: Path) -> bool:
    """Return whether `directory` is on an in-memory file system such as tmpfs. Only Linux reports that."""
    mount = _find_mount(directory)
    return mount is not None and mount.file_system in IN_MEMORY_FILE_SYSTEMS


def find_disk_directory(preferred: Path | None = None) -> Path:
    """Return `preferred`, or else the cache directory, whichever is on a disk. Raise HostError if neither is."""
    for directory in filter(None, (preferred, get_cache_directory())):
        if not is_in_memory(directory):
            return directory
    raise HostError(
        f"the cache directory {get_cache_directory()} is in memory, where scratch files would use it up: "
        "set UNDERWOOD_CACHE to a directory on a disk"
    )


def get_free_disk_bytes(directory: Path) -> int:
    """Return the bytes free to a non-root user. A file system that reports no size (some FUSE) is unlimited."""
    usage = shutil.disk_usage(directory)
    return usage.free if usage.total else sys.maxsize


def require_disk_space(directory: Path, size_bytes: int, purpose: str) -> None:
    """Raise HostError, naming `purpose`, unless `size_bytes` are free under `directory`."""
    if (free_bytes := get_free_disk_bytes(directory)) < size_bytes:
        user_directory = str(directory).partition(f"/{_PREFIX}")[0]
        raise HostError(
            f"{purpose} needs {format_size(size_bytes)} of disk space in {user_directory}, which has "
            f"{format_size(free_bytes)}: free some, or work on another disk"
        )


@contextmanager
def lock_directory(directory: Path, blocking: bool = True) -> Iterator[None]:
    """Hold an exclusive flock on `directory`. It creates no file, and is released if the process dies."""
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if blocking else fcntl.LOCK_NB))
        yield
    finally:
        os.close(descriptor)


@contextmanager
def open_scratch_directory(parent: Path, error_type: type[Exception] | None = None) -> Iterator[Path]:
    """Yield a new directory under `parent`, and remove it afterwards.

    With `error_type`, an unwritable `parent` or a full disk within the `with` block raises that type, with a message
    that names the directory, instead of OSError.
    """
    with ExitStack() as exit_stack:
        try:
            directory = exit_stack.enter_context(_open_locked_directory(parent))
        except OSError as error:
            if error_type is None:
                raise
            raise error_type(f"{parent}: cannot write results there: {error.strerror}") from None
        try:
            yield directory
        except OSError as error:
            if error_type is None or error.errno not in _DISK_FULL_ERRNOS:
                raise
            raise error_type(
                f"{_describe_full_directories(parent)}: {os.strerror(error.errno)}; free some, and run again"
            ) from None


@contextmanager
def open_disk_scratch_directory(parent: Path, error_type: type[Exception] | None = None) -> Iterator[Path]:
    """Like `open_scratch_directory`, but in the cache directory if files under `parent` would count as memory."""
    with ExitStack() as exit_stack:
        directory = exit_stack.enter_context(open_scratch_directory(parent, error_type))
        if is_in_memory(directory):
            directory = exit_stack.enter_context(open_scratch_directory(find_disk_directory()))
        require_disk_space(directory, _MIN_FREE_BYTES, "starting")
        yield directory


def _describe_full_directories(parent: Path) -> str:
    """Name the directories whose disk may be full, since the OSError of a failed write names no file."""
    cache_directory = get_cache_directory()
    with suppress(OSError):
        is_cache_suspect = is_in_memory(parent) or get_free_disk_bytes(cache_directory) < _NEARLY_FULL_BYTES
        if is_cache_suspect and cache_directory.stat().st_dev != parent.stat().st_dev:
            return f"{parent} or {cache_directory}"
    return str(parent)


@contextmanager
def _open_locked_directory(parent: Path) -> Iterator[Path]:
    remove_stale_scratch()
    if parent.is_relative_to(get_cache_directory()):
        require_writable_cache(parent)
    with ExitStack() as exit_stack:
        parent.mkdir(parents=True, exist_ok=True)
        with lock_directory(parent):  # Until it is locked, another process would consider it stale.
            for sibling in parent.glob(f"{_PREFIX}*"):
                _remove_if_stale(sibling)
            directory = Path(tempfile.mkdtemp(prefix=_compute_host_prefix(parent), dir=parent.resolve()))
            exit_stack.enter_context(lock_directory(directory))
        exit_stack.callback(_remove_scratch_directory, directory)
        with suppress(OSError):  # Without the link, only a process with the same `parent` removes it.
            _get_link_directory().mkdir(parents=True, exist_ok=True)
            (_get_link_directory() / directory.name).symlink_to(directory)
        (directory / "files").mkdir()  # The caller may lock this one.
        yield directory / "files"


def remove_stale_scratch() -> None:
    """Remove the scratch directories of this user's dead processes on this host."""
    for link in _get_link_directory().glob(f"{_PREFIX}*"):
        with suppress(OSError):
            if link.exists() and (directory := link.readlink()).name == link.name:
                _remove_if_stale(directory)
            elif link.lstat().st_mtime < time.time() - _DANGLING_LINK_MAX_AGE_S:
                link.unlink()


def _get_link_directory() -> Path:
    """Hosts that share a home directory cannot see each other's locks, so the links are per host."""
    return get_cache_directory() / "scratch" / platform.node()


def _compute_host_prefix(parent: Path) -> str:
    """Return how the names of this host's scratch directories in `parent` start.

    Boards flashed from one image share a host name, so on a network file system the id covers the boot id too.
    """
    identity = platform.node().encode()
    if (mount := _find_mount(parent)) and mount.is_network:
        identity += (PROC / "sys/kernel/random/boot_id").read_bytes()
    return f"{_PREFIX}{zlib.crc32(identity):08x}-"


def _compute_idle_s(directory: Path) -> float:
    return time.time() - max(path.lstat().st_mtime for path in (directory, *directory.rglob("*")))


def _remove_if_stale(directory: Path) -> None:
    with suppress(OSError), lock_directory(directory, blocking=False):
        if (
            directory.name.startswith(_compute_host_prefix(directory.parent))
            or _compute_idle_s(directory) > _OTHER_HOST_IDLE_S
        ):
            _remove_scratch_directory(directory)


def _remove_scratch_directory(directory: Path) -> None:
    shutil.rmtree(directory, ignore_errors=True)
    with suppress(OSError):
        if not directory.exists():
            (_get_link_directory() / directory.name).unlink()
