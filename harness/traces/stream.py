"""A byte stream over a plain, gzip or zstd trace file."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from harness.compression import MAGIC_BYTES, open_decompressed
from harness.errors import InputError

_HEAD_BYTES = 2**16


class TraceStream:
    def __init__(self, name: str, stream: io.BufferedIOBase, error_types: tuple[type[Exception], ...]) -> None:
        self.name = name
        self._stream, self._error_types, self._offset = stream, error_types, 0
        self._pending = b""
        head = bytearray(_HEAD_BYTES)
        self.head = self._pending = bytes(head[: self.read_into(memoryview(head))])
        """The first bytes. `read_into` still returns them, so a pipe can be inspected before it is read."""

    def read_into(self, buffer: Any) -> int:
        """Fill the memoryview `buffer` and return the byte count, which is smaller only at the end of the file."""
        filled_bytes = min(len(buffer), len(self._pending))
        buffer[:filled_bytes], self._pending = self._pending[:filled_bytes], self._pending[filled_bytes:]
        try:
            while filled_bytes < len(buffer) and (read_bytes := self._stream.readinto1(buffer[filled_bytes:])):
                filled_bytes, self._offset = filled_bytes + read_bytes, self._offset + read_bytes
        except self._error_types as error:
            cause = "is truncated" if isinstance(error, EOFError) else f"is corrupt ({error})"
            raise InputError(f"{self.name}, past byte {self._offset:,} after decompression: the data {cause}") from None
        return filled_bytes


@contextmanager
def open_trace_stream(path: Path) -> Iterator[TraceStream]:
    """Open the trace at `path`, and decompress it if it is gzip or zstd."""
    try:
        file = path.open("rb")
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}") from error
    with file:
        stream, _, error_types = open_decompressed(file, file.peek(MAGIC_BYTES))
        with stream:
            yield TraceStream(path.name, stream, error_types)
