"""Atomic and durable replacement of a file: after a kill or a power loss it has its old content or all of the new."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from sim.system.scratch import open_scratch_directory


def sync_path(path: Path) -> None:
    """Flush a file's content, or a directory's entries, to the device."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_directory(directory: Path) -> None:
    with suppress(OSError):  # Some file systems cannot sync a directory.
        sync_path(directory)


def replace_atomically(staged_path: Path, path: Path) -> None:
    """Rename `staged_path` to `path`, on the same file system. Without the first sync, the rename could reach the
    device before the content.
    """
    sync_path(staged_path)
    staged_path.replace(path)
    sync_directory(path.parent)


def is_stream(path: Path) -> bool:
    """Return whether `path` is a device, a pipe, or a link such as /dev/stdout, which no file may replace."""
    return (path.exists() and not path.is_file()) or path.absolute().parent == Path("/dev")


@contextmanager
def write_atomically(path: Path, error_type: type[Exception] | None = None) -> Iterator[Path]:
    """Yield a staging path, which replaces `path` if the `with` block raises no exception.

    A stream is written directly. `error_type` is as in `open_scratch_directory`.
    """
    if is_stream(path):
        yield path
        return
    with open_scratch_directory(path.parent, error_type) as staging_directory:
        yield staging_directory / path.name
        replace_atomically(staging_directory / path.name, path)
