"""The subset of Universal Binary JSON that XGBoost writes. Numeric arrays become numpy views, without a copy."""

from typing import Any

import numpy as np

_DTYPE_BY_MARKER = {b"i": ">i1", b"U": ">u1", b"I": ">i2", b"l": ">i4", b"L": ">i8", b"d": ">f4", b"D": ">f8"}
_CONSTANT_BY_MARKER = {b"Z": None, b"T": True, b"F": False}


def read_ubjson(data: bytes) -> Any:
    """Parse `data`. Raise ValueError if it is malformed or outside the supported subset."""
    return _Reader(data).read_value()


class _Reader:
    def __init__(self, data: bytes) -> None:
        self._data, self._offset = data, 0

    def read_value(self) -> Any:
        marker = self._read_bytes(1)
        if marker in _DTYPE_BY_MARKER:
            return self._read_numbers(marker, 1).item()
        if marker in _CONSTANT_BY_MARKER:
            return _CONSTANT_BY_MARKER[marker]
        if marker == b"S":
            return self._read_string()
        if marker == b"[":
            return self._read_array()
        if marker != b"{":
            raise ValueError(f"byte {self._offset:,} starts no value")
        members = {}
        while not self._consume_marker(b"}"):
            name = self._read_string()
            members[name] = self.read_value()
        return members

    def _read_array(self) -> Any:
        marker = self._read_bytes(1) if self._consume_marker(b"$") else None
        if not self._consume_marker(b"#") or (marker and marker not in _DTYPE_BY_MARKER):
            raise ValueError(f"the array at byte {self._offset:,} has no length, or is not of numbers")
        count = self._read_length()
        return self._read_numbers(marker, count) if marker else [self.read_value() for _ in range(count)]

    def _read_string(self) -> str:
        return self._read_bytes(self._read_length()).decode()

    def _read_length(self) -> int:
        length = self.read_value()
        if type(length) is not int or not 0 <= length <= len(self._data) - self._offset:
            raise ValueError(f"the length at byte {self._offset:,} is not within the file")
        return length

    def _read_numbers(self, marker: bytes, count: int) -> Any:
        numbers = np.frombuffer(self._data, _DTYPE_BY_MARKER[marker], count, self._offset)
        self._offset += numbers.nbytes
        return numbers

    def _read_bytes(self, count: int) -> bytes:
        self._offset += count
        return self._data[self._offset - count : self._offset]

    def _consume_marker(self, marker: bytes) -> bool:
        found = self._data.startswith(marker, self._offset)
        self._offset += found
        return found
