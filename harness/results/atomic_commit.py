"""Moving several files into a directory atomically, without replacing a user's file.

The files are first renamed together, to `.underwood-incoming`. That rename is the commit point: if the process
dies, the next one that opens the directory moves the rest.
"""

import shutil
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from harness.errors import InputError
from harness.results.manifest import MANIFEST_FILE, PROVENANCE_FILE, Manifest
from sim.system.atomic import replace_atomically, sync_directory, sync_path
from sim.system.checksummed_json import compute_file_checksum
from sim.system.scratch import lock_directory, open_scratch_directory

_PENDING_COMMIT_DIRECTORY = ".underwood-incoming"


@contextmanager
def lock_and_recover(directory: Path) -> Iterator[None]:
    """Lock `directory` against other commits and complete a pending one, so that its files are consistent."""
    with lock_directory(directory):
        with suppress(OSError):  # In a read-only directory, the checksums show whether the files are consistent.
            _complete_pending_commit(directory)
        yield


def commit_files(staging_directory: Path, directory: Path, outdated_files: Collection[Path] = ()) -> None:
    """Move the files of `staging_directory` into `directory`, and remove `outdated_files` from it.

    The caller holds `lock_and_recover(directory)`. Both directories are on one file system.
    """
    _complete_pending_commit(directory)
    manifest, files = Manifest.from_directory(directory), _list_files(staging_directory)
    manifest.require_replaceable(files)
    checksums = {file.as_posix(): compute_file_checksum(staging_directory / file) for file in files}
    (staging_directory / MANIFEST_FILE).write_bytes(manifest.serialize_update(checksums, outdated_files))
    entries, batch = [*staging_directory.iterdir()], staging_directory / _PENDING_COMMIT_DIRECTORY
    for file in _list_files(staging_directory):
        sync_path(staging_directory / file)
    (batch / "new").mkdir(parents=True)
    for path in entries:
        path.replace(batch / "new" / path.name)
    sync_directory(batch / "new")
    for file in outdated_files:
        (batch / "outdated" / file).parent.mkdir(parents=True, exist_ok=True)
        (batch / "outdated" / file).touch()
    replace_atomically(batch, directory / _PENDING_COMMIT_DIRECTORY)
    _complete_pending_commit(directory)


@contextmanager
def stage_and_commit(directory: Path) -> Iterator[Path]:
    """Yield a staging directory, whose files are committed to `directory` unless the `with` block raises."""
    with open_scratch_directory(directory, InputError) as staging_directory:
        yield staging_directory
        with lock_and_recover(directory):
            commit_files(staging_directory, directory)


def _complete_pending_commit(directory: Path) -> None:
    incoming = directory / _PENDING_COMMIT_DIRECTORY
    if not incoming.exists() or incoming.is_symlink():
        return
    manifest = Manifest.from_directory(directory)
    for file in _list_files(incoming / "outdated"):
        if _is_within_directory(directory, file) and manifest.is_unmodified(file):
            (directory / file).unlink()
    # The files that `Manifest.from_directory` reads move last, so that after a kill they describe the old files.
    move_order = {PROVENANCE_FILE: 1, MANIFEST_FILE: 2}
    for file in sorted(_list_files(incoming / "new"), key=lambda file: move_order.get(file.as_posix(), 0)):
        if _is_within_directory(directory, file):
            (directory / file).parent.mkdir(exist_ok=True)
            if file != Path(MANIFEST_FILE) and (backup := manifest.back_up_if_modified(file)):
                print(f"The earlier {file} may have been edited, so it is kept as {backup}.", file=sys.stderr)
            (incoming / "new" / file).replace(directory / file)
    sync_directory(directory)
    shutil.rmtree(incoming)


def _is_within_directory(directory: Path, file: Path) -> bool:
    """Return whether no symbolic link leads `file` out of `directory`, which may have come from another user."""
    return (directory / file).parent.resolve().is_relative_to(directory.resolve())


def _list_files(directory: Path) -> list[Path]:
    return (
        []
        if directory.is_symlink()
        else sorted(path.relative_to(directory) for path in directory.rglob("*") if path.is_file())
    )
