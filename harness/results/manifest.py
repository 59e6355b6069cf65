"""Which files of an output directory Underwood wrote. Only those may be replaced or deleted.

The manifest is a checksummed JSON file in the directory, with the SHA-256 of each file as it was published.
"""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, Self

from harness.errors import InputError
from sim.errors import FormatError
from sim.system.checksummed_json import compute_file_checksum, encode_checksummed_json, read_checksummed_json

MANIFEST_FILE, PROVENANCE_FILE = ".underwood-manifest.json", "provenance.json"
_VERSION = 1
_RESTORED_FILES = {"runs.csv", "validation.csv", "resolved.yaml", PROVENANCE_FILE}
"""Running a sweep again restores these, even if they were edited or damaged."""
_REPRODUCTION_FILES = ("claims.csv", "report.html")
_COMPARISON_FILES = ("compare.csv", "compare.tex", "compare.png", "compare.pdf")


def rename_to_backup(path: Path) -> Path | None:
    """Rename `path` to NAME.~N~, as `cp --backup=numbered` does. Return the new path, or None if `path` is absent."""
    backup_paths = (path.with_name(f"{path.name}.~{number}~") for number in count(1))
    try:
        return path.rename(next(backup for backup in backup_paths if not os.path.lexists(backup)))
    except FileNotFoundError:
        return None


@dataclass(frozen=True)
class Manifest:
    """The checksums of the files that Underwood wrote in `directory`."""

    directory: Path
    checksums: dict[str, str]
    """By relative path. An empty checksum marks a file that Underwood wrote, but whose content is unknown."""

    @classmethod
    def from_directory(cls, directory: Path) -> Self:
        """Read the manifest of `directory`. If it has none, derive one from its provenance."""
        if record := _read_checksummed_json(directory / MANIFEST_FILE):
            return cls(directory, record["files"])
        if not (provenance := _read_checksummed_json(directory / PROVENANCE_FILE)):
            return cls(directory, {})
        listed_checksums = provenance.get("files", {}) | {
            PROVENANCE_FILE: compute_file_checksum(directory / PROVENANCE_FILE)
        }
        unverified = cls(directory, listed_checksums)  # `plot` did not update these checksums.
        checksums = {
            name: checksum * unverified.is_unmodified(Path(name)) for name, checksum in listed_checksums.items()
        }
        unlisted_names = _REPRODUCTION_FILES if "experiments" in provenance else _COMPARISON_FILES
        is_complete = all((directory / name).exists() for name in unlisted_names)
        return cls(directory, dict.fromkeys(unlisted_names if is_complete else (), "") | checksums)

    def is_unmodified(self, file: Path) -> bool:
        """Return whether `file` has the content that Underwood committed."""
        path, checksum = self.directory / file, self.checksums.get(file.as_posix())
        return bool(checksum) and path.is_file() and not path.is_symlink() and compute_file_checksum(path) == checksum

    def require_replaceable(self, files: Iterable[Path]) -> None:
        """Raise InputError if committing `files` would replace a user's file."""
        for file in files:
            for parent in file.parents:
                if os.path.lexists(self.directory / parent) and not (self.directory / parent).is_dir():
                    raise self._create_error(parent)
            name = file.as_posix()
            may_differ = self.checksums.get(name) == "" or (name in _RESTORED_FILES and name in self.checksums)
            if os.path.lexists(self.directory / file) and not may_differ and not self.is_unmodified(file):
                raise self._create_error(file)

    def back_up_if_modified(self, file: Path) -> Path | None:
        """Unless `file` is absent or as it was published, rename it to a backup, and return that path."""
        return None if self.is_unmodified(file) else rename_to_backup(self.directory / file)

    def serialize_update(self, new_checksums: dict[str, str], outdated_files: Iterable[Path]) -> bytes:
        """Return the content of the manifest with `new_checksums` added and `outdated_files` removed."""
        outdated_names = {file.as_posix() for file in outdated_files}
        remaining = {name: checksum for name, checksum in self.checksums.items() if name not in outdated_names}
        return encode_checksummed_json({"files": remaining | new_checksums}, _VERSION)

    def _create_error(self, file: Path) -> InputError:
        cause = "was changed after Underwood wrote it" if file.as_posix() in self.checksums else "is not Underwood's"
        return InputError(
            f"{self.directory / file} {cause}, and an output file has the same name; "
            "move it, or give another output directory"
        )


def _read_checksummed_json(path: Path) -> dict[str, Any]:
    """Return the record, or an empty one if the file is absent or damaged."""
    try:
        return read_checksummed_json(path, _VERSION, "")
    except OSError, FormatError:
        return {}
