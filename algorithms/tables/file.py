"""A stored table. PATH contains only the cells, so that a builder's I/O counts cover nothing else.

PATH.json is checksummed metadata: the table's `shape`, and the SHA-256 of its `cells`.
"""

from dataclasses import asdict
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from algorithms.tables.encoding import Shape
from sim.errors import FormatError
from sim.system.atomic import replace_atomically, sync_path
from sim.system.checksummed_json import compute_file_checksum, encode_checksummed_json, read_checksummed_json
from sim.system.scratch import open_scratch_directory, require_disk_space

VERSION = 1
_RECOVERY_HINT = "write the table again"


def get_metadata_path(table_path: Path) -> Path:
    return table_path.with_name(f"{table_path.name}.json")


def _serialize_shape(shape: Shape) -> dict[str, int | str]:
    """Return `shape` as JSON values. Its fields may be numpy integers."""
    return {name: value if name == "layout" else int(value) for name, value in asdict(shape).items()}


def _is_metadata_file(path: Path) -> bool:
    """Return whether `path` is table metadata. A corrupt file counts if it is zeroed or still has both keys."""
    content = path.read_bytes()
    return not content.strip(b"\0") or (b'"format_version"' in content and b'"shape"' in content)


def store_table(path: Path, cells: NDArray[np.int32], shape: Shape) -> None:
    """Write `cells` and their metadata. An existing table is replaced only once both files are complete."""
    # The caller named only `path`, so an unrelated file at the metadata path must not be overwritten.
    if get_metadata_path(path).exists() and not _is_metadata_file(get_metadata_path(path)):
        raise FileExistsError(f"{get_metadata_path(path)} is not table metadata; move it, or choose another path")
    with open_scratch_directory(path.parent) as staging_directory:
        require_disk_space(staging_directory, cells.nbytes, f"a table of {shape.rows:,} rows")
        (staging_directory / "cells").write_bytes(cells.data)
        metadata = {"shape": _serialize_shape(shape), "cells": compute_file_checksum(staging_directory / "cells")}
        (staging_directory / "record").write_bytes(encode_checksummed_json(metadata, VERSION))
        sync_path(staging_directory / "cells")  # Sync first, to minimize the time between the two renames.
        replace_atomically(staging_directory / "record", get_metadata_path(path))
        replace_atomically(staging_directory / "cells", path)


def check_table(path: Path, shape: Shape) -> None:
    """Raise FormatError unless the table at `path` has this `shape` and matches its checksum.

    Kernels index by the cells and the shape without bounds checks. This reads the entire file.
    """
    if path.exists() and not get_metadata_path(path).exists():
        raise FormatError(
            f"{path} has no {get_metadata_path(path).name} beside it; copy both files, or {_RECOVERY_HINT}"
        )
    metadata = read_checksummed_json(get_metadata_path(path), VERSION, _RECOVERY_HINT)
    if metadata.get("shape") != _serialize_shape(shape):
        raise FormatError(f"{path} was written with the shape {metadata.get('shape')}, not {_serialize_shape(shape)}")
    if metadata.get("cells") != compute_file_checksum(path):
        raise FormatError(f"{path} is damaged or cut short; {_RECOVERY_HINT}")
