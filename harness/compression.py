"""Transparent gzip and zstd decompression. The codec is detected from the file's magic bytes."""

from typing import IO, Any, NamedTuple
lazy from compression import zstd

from isal import igzip, isal_zlib

_GZIP_MAGIC, _ZSTD_MAGIC = b"\x1f\x8b\x08", b"\x28\xb5\x2f\xfd"
_ZSTD_SKIPPABLE_MAGIC = b"\x50\x2a\x4d\x18\x04\x00\x00\x00"  # Parallel zstd starts its files with this frame.
MAGIC_BYTES = len(_ZSTD_SKIPPABLE_MAGIC)


class DecompressedStream(NamedTuple):
    stream: Any
    codec: str
    error_types: tuple[type[Exception], ...]
    """The exceptions that a read raises for truncated or corrupt data."""


def open_decompressed(file: IO[bytes], magic: bytes) -> DecompressedStream:
    """Wrap `file`, positioned at offset 0, in the decompressor that its first bytes, `magic`, indicate."""
    if magic.startswith(_GZIP_MAGIC):
        return DecompressedStream(igzip.open(file), "gzip", (EOFError, igzip.BadGzipFile, isal_zlib.error))
    if not magic.startswith((_ZSTD_MAGIC, _ZSTD_SKIPPABLE_MAGIC)):
        return DecompressedStream(file, "", ())
    return DecompressedStream(zstd.ZstdFile(file), "zstd", (EOFError, zstd.ZstdError))
