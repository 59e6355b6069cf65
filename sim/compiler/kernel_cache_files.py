"""One kernel's files in the disk cache, with checksums. A power loss can leave any of them truncated or zeroed.

The index maps each signature to the name of a file of machine code. A file that fails its checksum counts as absent, so
the kernel is compiled again and the file replaced.
"""

import pickle
import zlib
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import IndexDataCacheFile

_CHECKSUM_LENGTH = 8


def _compute_checksum(content: bytes) -> str:
    """The CRC-32 covers numba's version too, since another version's pickles may not load."""
    return f"{zlib.crc32(content, zlib.crc32(numba.__version__.encode())):0{_CHECKSUM_LENGTH}x}"


def _read_bytes_or_empty(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return b""


class ChecksummedCacheFile(IndexDataCacheFile):  # type: ignore[misc]
    """The index starts with its own checksum. A code file has its checksum in its name, so an index entry can never
    lead to another signature's code.
    """

    def save(self, key: Any, data: Any) -> None:
        content = self._dump(data)
        file_name = self._get_file_name(content)
        with self._open_for_write(self._data_path(file_name)) as file:
            file.write(content)
        self._save_index(self._load_index() | {key: file_name})

    def load(self, key: Any) -> Any:
        if (file_name := self._load_index().get(key)) is None:
            return None
        content = _read_bytes_or_empty(Path(self._data_path(file_name)))
        return pickle.loads(content) if self._get_file_name(content) == file_name else None

    def _get_file_name(self, content: bytes) -> str:
        return f"{len(content)}-{_compute_checksum(content)}.nbc"

    def _load_index(self) -> dict[Any, str]:
        stored = _read_bytes_or_empty(Path(self._index_path))
        checksum, content = stored[:_CHECKSUM_LENGTH], stored[_CHECKSUM_LENGTH:]
        return pickle.loads(content) if checksum == _compute_checksum(content).encode() else {}

    def _save_index(self, overloads: dict[Any, str]) -> None:
        content = self._dump(overloads)
        with self._open_for_write(self._index_path) as file:
            file.write(_compute_checksum(content).encode() + content)
