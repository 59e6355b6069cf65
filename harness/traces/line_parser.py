"""The kernel that turns lines of text into records. It reads bytes, since every field that it needs is ASCII.

Tokens (operations, volumes and ids) are compared by a 64-bit hash. Blank lines, "# comments" and repeats of the header
are skipped.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sim.compiler.decorators import inline, kernel
from sim.jit import Record
from sim.machine.state import declare_fields
from sim.replay.records import MAX_EXTENT_BYTES, Batch

type Bytes = NDArray[np.uint8]

IGNORED, OFFSET, SIZE, OP, VOLUME, ID = range(6)
READ, WRITE, NO_TRANSFER, NO_RESPONSE, UNKNOWN = range(5)
NO_ERROR, BAD_FIELD_COUNT, NOT_A_NUMBER, BAD_OPERATION, SIZE_TOO_LARGE, OFFSET_OVERFLOW = range(6)

_CURSOR_FIELDS = "offset line_count record_count error field_count field_start field_stop unanswered_count"
CURSOR = np.dtype(declare_fields("i8", _CURSOR_FIELDS))
"""The parser's state: the offset of the next byte, the lines and records so far, the error in the next line with its
field count or field, and the number of records that were skipped as NO_RESPONSE."""

_NEWLINE, _RETURN, _SPACE, _TAB, _QUOTE, _HASH, _ZERO = b'\n\r \t"#0'
_UINT64_MAX = np.uint64(2**64 - 1)
_UINT64_MAX_DIV_10, _TEN, _HASH_MULTIPLIER = np.uint64((2**64 - 1) // 10), np.uint64(10), np.uint64(0x9E3779B97F4A7C15)
_MAX_SAFE_DIGITS = 19


class Grammar(NamedTuple):
    delimiter: int
    roles: NDArray[np.int64]
    offset_unit_bytes: int
    size_unit_bytes: int
    operation_hashes: NDArray[np.uint64]
    """The hashes of the operation names, in lower case."""
    operation_codes: NDArray[np.int64]
    header: Bytes
    """The header line without its line end, or empty."""


@inline
def _hash_bytes(text: Bytes, start: int, stop: int, value: np.uint64, case_bit: int) -> np.uint64:
    for index in range(start, stop):
        value = np.multiply(value ^ np.uint64(text[np.uint64(index)] | case_bit), _HASH_MULTIPLIER)
        value ^= value >> np.uint64(32)
    return np.uint64(np.multiply(~value, _HASH_MULTIPLIER))


@kernel
def hash_operation(token: Bytes) -> np.uint64:
    """Return the case-insensitive hash of the operation name `token`."""
    return _hash_bytes(token, 0, len(token), _HASH_MULTIPLIER, _SPACE)


@inline
def _parse_uint64(text: Bytes, start: int, stop: int) -> tuple[np.uint64, bool]:
    """Return the value of text[start:stop], and whether it is a decimal integer below 2^64."""
    value, is_valid = np.uint64(0), start < stop
    for index in range(start, stop):
        digit = np.uint64((int(text[np.uint64(index)]) - _ZERO) & 255)
        is_valid &= bool(digit < _TEN)
        if index - start >= _MAX_SAFE_DIGITS and (value > _UINT64_MAX_DIV_10 or value * _TEN > _UINT64_MAX - digit):
            return value, False
        value = np.add(np.multiply(value, _TEN), digit)
    return value, is_valid


@inline
def _is_blank(byte: int, delimiter: int) -> bool:
    return byte == _SPACE or (byte == _TAB and delimiter != _TAB)


@inline
def _is_line_end(byte: int) -> bool:
    return byte in (_NEWLINE, _RETURN)


@inline
def _scan_field(text: Bytes, index: int, delimiter: int) -> tuple[int, int, int]:
    """Return the start and stop of the field at `index`, without blanks or quotes, and its terminator's index."""
    while _is_blank(text[np.uint64(index)], delimiter):
        index += 1
    start, other_delimiter = index, _TAB if delimiter == _SPACE else delimiter
    is_quoted = text[np.uint64(index)] == _QUOTE
    while text[index] == _QUOTE:  # A doubled quote closes and opens again.
        index += 1
        while text[index] != _QUOTE and not _is_line_end(text[index]):
            index += 1
        index += int(text[index] == _QUOTE)
    byte = text[np.uint64(index)]
    while byte != delimiter and byte != other_delimiter and not _is_line_end(byte):
        index += 1
        byte = text[np.uint64(index)]
    stop = index
    while stop > start and _is_blank(text[np.uint64(stop - 1)], delimiter):
        stop -= 1
    if is_quoted and stop - start > 1 and text[stop - 1] == _QUOTE:
        return start + 1, stop - 1, index
    return start, stop, index


@inline
def _lookup_operation(grammar: Grammar, token_hash: np.uint64) -> int:
    for index in range(len(grammar.operation_hashes)):
        if grammar.operation_hashes[index] == token_hash:
            return int(grammar.operation_codes[index])
    return UNKNOWN


@inline
def _record_error(cursor: Record, error: int, start: int, stop: int) -> None:
    if cursor["error"] == NO_ERROR:
        cursor["error"], cursor["field_start"], cursor["field_stop"] = error, start, stop


@inline
def _parse_line(text: Bytes, index: int, grammar: Grammar, cursor: Record, extent: Record, name: Record) -> int:
    """Parse the line at `index` into `extent` and `name`, and return the index of its end.

    Both get size 0 if the line transfers no data.
    """
    offset = size = token_hash = np.uint64(0)
    operation, field_count, nonempty_field_count = READ, 0, 0
    while True:
        start, stop, index = _scan_field(text, index, grammar.delimiter)
        role = grammar.roles[field_count] if field_count < len(grammar.roles) else IGNORED
        if role in (OFFSET, SIZE):
            value, is_valid = _parse_uint64(text, start, stop)
            if not is_valid:
                _record_error(cursor, NOT_A_NUMBER, start, stop)
            if role == OFFSET:
                offset = value
            else:
                size = value
        elif role == OP:
            operation = _lookup_operation(grammar, _hash_bytes(text, start, stop, _HASH_MULTIPLIER, _SPACE))
            if operation == UNKNOWN:
                _record_error(cursor, BAD_OPERATION, start, stop)
        elif role != IGNORED:
            value, is_valid = _parse_uint64(text, start, stop)
            is_canonical = is_valid and (text[start] != _ZERO or stop - start == 1)  # 01 and 001 are text.
            token_hash = value if is_canonical and role == ID else _hash_bytes(text, start, stop, ~token_hash, 0)
        field_count += 1
        nonempty_field_count = field_count if start < stop else nonempty_field_count
        if _is_line_end(text[np.uint64(index)]):
            break
        index += 1

    extent["size"] = name["size"] = 0
    if nonempty_field_count == 0 or operation == NO_TRANSFER:
        cursor["error"] = NO_ERROR
    elif field_count < len(grammar.roles) or nonempty_field_count > len(grammar.roles):
        cursor["error"], cursor["field_count"] = BAD_FIELD_COUNT, field_count
    elif operation == NO_RESPONSE:
        cursor["error"] = NO_ERROR
        cursor["unanswered_count"] += 1
    elif cursor["error"] == NO_ERROR:
        cursor["error"] = _set_extent(extent, grammar, offset, size)
        extent["write"], name["id"], name["size"] = operation == WRITE, token_hash, 1
    return index


@inline
def _set_extent(extent: Record, grammar: Grammar, offset: np.uint64, size: np.uint64) -> int:
    if size > np.uint64(MAX_EXTENT_BYTES) or np.int64(size) * grammar.size_unit_bytes > MAX_EXTENT_BYTES:
        return SIZE_TOO_LARGE
    extent["size"] = np.int64(size) * grammar.size_unit_bytes
    max_offset = _UINT64_MAX - np.uint64(max(0, extent["size"] - 1))
    # An offset below 2^33 cannot overflow in any unit, so it needs no division.
    if offset >> np.uint64(33) and offset > max_offset // np.uint64(grammar.offset_unit_bytes):
        return OFFSET_OVERFLOW
    extent["offset"] = offset * np.uint64(grammar.offset_unit_bytes)
    return NO_ERROR


@inline
def _is_header(text: Bytes, start: int, header: Bytes) -> bool:
    """Return whether the line at `start` equals `header`. The line's end stops the comparison within `text`."""
    for index in range(len(header)):
        if text[start + index] != header[index]:
            return False
    return len(header) > 0 and _is_line_end(text[start + len(header)])


@kernel
def parse_lines(text: Bytes, grammar: Grammar, cursor: Any, extents: Batch, names: Batch) -> None:
    """Parse from `cursor` until `text` ends, `extents` is full or a line is invalid. `text` must end in a line end.

    `names` receives each record's id or volume, as an OBJECT record.
    """
    index, record_count = cursor["offset"], 0
    while index < len(text) and record_count < len(extents):
        if (text[index] == _HASH and text[index + 1] <= _SPACE) or _is_header(text, index, grammar.header):
            while not _is_line_end(text[index]):
                index += 1
        else:
            index = _parse_line(text, index, grammar, cursor, extents[record_count], names[record_count])
            if cursor["error"]:
                break
            record_count += int(names[record_count]["size"])
        index += 2 if text[index] == _RETURN and index + 1 < len(text) and text[index + 1] == _NEWLINE else 1
        cursor["line_count"] += 1
    cursor["offset"], cursor["record_count"] = index, record_count
