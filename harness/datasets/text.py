"""Read a plain or compressed text file as chunks of complete lines. Each line is UTF-8 and ends in a line feed."""

import codecs
import io
import sys
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from harness.compression import MAGIC_BYTES, open_decompressed
from harness.datasets.limits import MAX_ROW_BYTES
from harness.datasets.reader import InputFile
from harness.errors import InputError

NEWLINE = ord("\n")


class TextChunk(NamedTuple):
    first_line: int
    """The line number at which `data` starts, from 1."""
    data: bytes


def iter_text_chunks(input_file: InputFile, size_bytes: int, max_line_count: int = sys.maxsize) -> Iterator[TextChunk]:
    """Yield the lines of `input_file` in chunks of about `size_bytes`, with at most `max_line_count` lines each."""
    line, partial_line = 1, b""
    for data in _iter_decompressed(input_file, size_bytes):
        first_line_bytes = data.find(b"\n") if b"\n" in data else len(data)
        if len(partial_line) + first_line_bytes > MAX_ROW_BYTES:
            raise create_row_too_long_error(input_file.name, line)
        if end := data.rfind(b"\n") + 1:
            chunk, partial_line = (
                TextChunk(line, _strip_byte_order_marks(partial_line + memoryview(data)[:end])),
                data[end:],
            )
            line_count = count_lines(_validate_utf8(chunk, input_file.name).data)
            yield from _split_chunk(chunk, max_line_count) if line_count > max_line_count else [chunk]
            line += line_count
        else:
            partial_line += data
    if partial_line:
        yield _validate_utf8(TextChunk(line, _strip_byte_order_marks(partial_line) + b"\n"), input_file.name)


def skip_to_line(chunks: Iterable[TextChunk], line: int) -> Iterator[TextChunk]:
    """Yield `chunks` without the lines whose number is below `line`."""
    for chunk in chunks:
        if chunk.first_line >= line:
            yield chunk
        elif data := chunk.data.split(b"\n", line - chunk.first_line)[-1]:
            yield TextChunk(line, data)


def count_lines(data: bytes) -> int:
    """Return the number of line feeds in `data`."""
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == NEWLINE))


def decode_text(content: bytes, name: str) -> str:
    """Return `content` decompressed and decoded, with normalized line ends. Errors call the file `name`."""
    return "".join(
        chunk.data.decode() for chunk in iter_text_chunks(InputFile(name, lambda: io.BytesIO(content)), 2**20)
    )


def create_row_too_long_error(name: str, line: int) -> InputError:
    """Return the error for a row that exceeds MAX_ROW_BYTES, at `line` of the file `name`."""
    return InputError(f"{name}, line {line}: the row is longer than 2 MB, which is the limit, or is not text")


def _strip_byte_order_marks(lines: bytes) -> bytes:
    """Remove a byte order mark from the start of any line, since concatenated files have several."""
    if codecs.BOM_UTF8[:1] not in lines:
        return lines
    return lines.removeprefix(codecs.BOM_UTF8).replace(b"\n" + codecs.BOM_UTF8, b"\n")


def _split_chunk(chunk: TextChunk, line_count: int) -> Iterator[TextChunk]:
    ends = (
        np.flatnonzero(np.frombuffer(chunk.data, np.uint8) == NEWLINE)[line_count - 1 : -1 : line_count] + 1
    ).tolist()
    for index, (start, end) in enumerate(pairwise([0, *ends, len(chunk.data)])):
        yield TextChunk(chunk.first_line + index * line_count, chunk.data[start:end])


def _iter_decompressed(input_file: InputFile, size_bytes: int) -> Iterator[bytes]:
    # With reads no longer than a row may be, only a chunk's first line can be too long.
    size_bytes = min(size_bytes, MAX_ROW_BYTES)
    try:
        with input_file.open() as file:
            magic = file.read(MAGIC_BYTES)
            file.seek(0)
            stream, codec, error_types = open_decompressed(file, magic)
            try:
                data, ended_with_return = stream.read(size_bytes).removeprefix(codecs.BOM_UTF8), False
                while data:
                    data, ended_with_return = (
                        data.removeprefix(b"\n") if ended_with_return else data,
                        data.endswith(b"\r"),
                    )
                    yield _normalize_newlines(data) if b"\r" in data else data
                    data = stream.read(size_bytes)
            except error_types as error:
                raise InputError(f"{input_file.name}: the {codec} data is truncated or corrupt ({error})") from None
    except OSError as error:
        raise InputError(f"{input_file.name}: cannot read the file: {error.strerror}") from None


def _normalize_newlines(data: bytes) -> bytes:
    text = np.frombuffer(data, np.uint8)
    # Deleting one byte is several times as fast as replacing two.
    if not ((text[:-1] == ord("\r")) & (text[1:] != NEWLINE)).any():
        return data.replace(b"\r", b"") + b"\n" * data.endswith(b"\r")
    return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def _validate_utf8(chunk: TextChunk, name: str) -> TextChunk:
    try:
        if not chunk.data.isascii():
            chunk.data.decode()
    except UnicodeDecodeError as error:
        line = chunk.first_line + chunk.data.count(b"\n", 0, error.start)
        raise InputError(f"{name}, line {line}: this is not UTF-8 text; save the file as CSV in UTF-8") from None
    return chunk
