"""A JSON object that carries its format's version and its own checksum.

`format_version` is an integer. `checksum` is the SHA-256 of all the other keys, as Python's `json.dumps` writes
them with `sort_keys`, so white space and line ends may change.
"""

import hashlib
import json
from pathlib import Path
from typing import Any

from sim.errors import FormatError


def compute_file_checksum(path: Path) -> str:
    """Return the SHA-256 of the file at `path`, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def encode_checksummed_json(record: dict[str, Any], version: int) -> bytes:
    """Return `record` as JSON, with `format_version` and `checksum` added."""
    record = {"format_version": version} | record
    return json.dumps(record | {"checksum": _compute_record_checksum(record)}, indent=2).encode() + b"\n"


def read_checksummed_json(path: Path, version: int, remedy: str) -> dict[str, Any]:
    """Return the record stored at `path`, or raise FormatError. `remedy` ends the message for a corrupt file."""
    try:
        record = dict(json.loads(path.read_bytes()))
        checksum, stored_version = record.pop("checksum", None), record["format_version"]
        is_newer, is_valid = (
            stored_version > version,
            stored_version == version and checksum == _compute_record_checksum(record),
        )
    except ValueError, TypeError, KeyError, RecursionError:
        is_newer = is_valid = False
    if is_newer:
        raise FormatError(f"{path} is in format {stored_version}, which is newer than this Underwood; upgrade it")
    if not is_valid:
        raise FormatError(f"{path} is damaged or cut short; {remedy}")
    del record["format_version"]
    return record


def _compute_record_checksum(record: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(record, sort_keys=True).encode()).hexdigest()
