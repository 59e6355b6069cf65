"""Tokenize a chunk of CSV in one pass: find its cells, parse the plain numbers, and intern the others as tokens.

Only regular text is handled here: rows of equal cell count, and quotes in pairs around entire cells. rows.py
normalizes other text first, or rejects it.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness.datasets.cells.float_parsing import ByteBuffer, get_byte, pad_buffer, read_number
from harness.datasets.limits import MAX_EXACT_INTEGER
from sim.compiler.decorators import inline, kernel
from sim.compiler.instructions import compute_bit_length, load_word, store_word

SKIP_ROLE, NUMBER_ROLE, STRING_ROLE = range(3)
"""A column's role: its cells are skipped, or parsed as numbers where possible, or are all interned."""
_NEWLINE, _QUOTE, _SPACE, _ZERO = b'\n" 0'
_MINOR_TEN = int.from_bytes(b".10", "little")
_BYTE_LOW_BITS = 0x01010101010101
"""Text is searched 7 bytes at a time, so that no sum reaches the sign."""
Integers = NDArray[np.int32]


class Syntax(NamedTuple):
    separator: int
    decimal_mark: int
    keeps_empty_lines: bool
    allows_blank_rows: bool
    """If not, a row that may have only white space makes the text irregular."""


class TokenizedChunk(NamedTuple):
    numbers: NDArray[np.float64]
    """Rows × columns, with NaN for a token or an empty cell. Skipped cells are arbitrary."""
    token_ids: Integers
    """Columns × rows. Each cell's token id, from 1, or else 0. An empty cell of a numeric column has no token."""
    token_bytes: ByteBuffer
    """The distinct tokens, concatenated, without enclosing quotes. A quote within a token is still doubled."""
    offsets: Integers
    """The start of each token in `token_bytes`, by id, followed by the end of the last one."""
    has_code_syntax: NDArray[np.bool_]
    """For each numeric column, whether a cell is zero-padded or ends in .10, which its number does not show."""

    def decode_tokens(self, token_ids: Integers) -> list[str]:
        """Return the text of each of `token_ids`, with doubled quotes unescaped."""
        token_bytes, starts, stops = (
            self.token_bytes.data,
            self.offsets[token_ids].tolist(),
            self.offsets[token_ids + 1].tolist(),
        )
        return [
            str(token_bytes[start:stop], "utf-8").replace('""', '"') for start, stop in zip(starts, stops, strict=True)
        ]


def tokenize_chunk(data: bytes, syntax: Syntax, roles: NDArray[np.int8]) -> TokenizedChunk | None:
    """Tokenize `data`, with one of `roles` for each column, or return None if the text is not regular.

    A row may have trailing separators.
    """
    text, column_count = pad_buffer(data), len(roles)
    row_count = min(int(np.count_nonzero(text[: len(data) + 1] == _NEWLINE)), len(data) // column_count + 1)
    max_token_count = min(row_count * column_count, len(data) // 2 + 2)
    offsets, slots = (
        np.empty(max_token_count + 2, np.int32),
        np.zeros(1 << (max_token_count * 4 // 3).bit_length(), np.int32),
    )
    numbers, token_ids = np.empty((row_count, column_count)), np.zeros((column_count, row_count), np.int32)
    tokenized = TokenizedChunk(numbers, token_ids, np.empty_like(text), offsets, np.zeros(column_count, np.bool_))
    row_count, token_count = _tokenize_rows(text, len(data), syntax, roles, tokenized, slots)
    return (
        None
        if row_count < 0
        else tokenized._replace(
            numbers=numbers[:row_count], token_ids=token_ids[:, :row_count], offsets=offsets[: token_count + 2]
        )
    )


@kernel
def _tokenize_rows(
    text: ByteBuffer,
    size_bytes: int,
    syntax: Syntax,
    roles: NDArray[np.int8],
    tokenized: TokenizedChunk,
    slots: Integers,
) -> tuple[int, int]:
    """Fill `tokenized`. Return the row count, which is -1 for irregular text, and the distinct token count."""
    separator, column_count = syntax.separator, len(roles)
    unquoted_mark, padding = (
        -1 if syntax.decimal_mark == separator else syntax.decimal_mark,
        -1 if separator == _SPACE else _SPACE,
    )
    offset = row = token_count = tokenized.offsets[0] = tokenized.offsets[1] = 0
    while offset < size_bytes:
        if get_byte(text, offset) == _NEWLINE and not syntax.keeps_empty_lines:
            offset += 1
            continue
        blank_count = 0
        for column in range(column_count):
            terminator = separator if column < column_count - 1 else _NEWLINE
            if (
                get_byte(text, offset + 1) == terminator
                and get_byte(text, offset) ^ _ZERO <= 9
                and roles[column] == NUMBER_ROLE
            ):
                tokenized.numbers[np.uintp(row), column] = get_byte(text, offset) ^ _ZERO
                offset += 2
                continue
            start, decimal_mark, is_quoted = offset, unquoted_mark, False
            if get_byte(text, start) <= _QUOTE:
                if get_byte(text, start) == _QUOTE:
                    start, decimal_mark, is_quoted = start + 1, syntax.decimal_mark, True
                while get_byte(text, start) == padding:
                    start += 1
            value, end = read_number(text, start, decimal_mark) if roles[column] == NUMBER_ROLE else (np.nan, start)
            offset = end
            if end - start > 1 and _has_code_syntax(text, start, end):
                tokenized.has_code_syntax[column] = True
            if is_quoted or get_byte(text, offset) != terminator or not abs(value) < MAX_EXACT_INTEGER:
                stop = _find_cell_end(text, size_bytes, end, separator, is_quoted)
                offset = stop + is_quoted
                while terminator == _NEWLINE and get_byte(text, offset) == separator:
                    offset += 1
                if offset >= size_bytes or get_byte(text, offset) != terminator:
                    return -1, 0
                blank_count += start == stop or get_byte(text, start) <= _SPACE
                is_non_numeric = start < stop and (stop > end or not abs(value) < MAX_EXACT_INTEGER)
                if roles[column] == STRING_ROLE or (is_non_numeric and roles[column] == NUMBER_ROLE):
                    token_id = tokenized.token_ids[column, row] = _intern_token(
                        text, start, stop, tokenized, slots, token_count
                    )
                    value, token_count = np.nan, max(token_count, token_id)
            tokenized.numbers[np.uintp(row), column] = value
            offset += 1
        if blank_count == column_count and not syntax.allows_blank_rows:
            return -1, 0
        row += 1
    return row, token_count


@inline
def _has_code_syntax(text: ByteBuffer, start: int, end: int) -> bool:
    """Return whether the number from `start` to `end`, of at least 2 bytes, is zero-padded or ends in .10."""
    is_padded = (get_byte(text, start) == _ZERO) & (get_byte(text, start + 1) ^ _ZERO <= 9)
    return is_padded | (load_word(text, max(start, end - 3)) & 0xFFFFFF == _MINOR_TEN)


@inline
def _find_cell_end(text: ByteBuffer, size_bytes: int, offset: int, separator: int, is_quoted: bool) -> int:
    """Return the end offset of the cell. An unquoted cell also ends at a quote, which makes its row irregular."""
    while offset < size_bytes:
        word = load_word(text, offset)
        matches = _match_bytes(word, _QUOTE) | (
            0 if is_quoted else _match_bytes(word, separator) | _match_bytes(word, _NEWLINE)
        )
        if not matches:
            offset += 7
            continue
        offset += compute_bit_length(matches & -matches) >> 3
        if not is_quoted or get_byte(text, offset + 1) != _QUOTE:
            break
        offset += 2
    return offset


@inline
def _match_bytes(word: int, byte: int) -> int:
    """Return 1 in each of the first 7 bytes that equals `byte`, and 0 in the others."""
    difference, low_bits = word ^ byte * _BYTE_LOW_BITS, 0x7F * _BYTE_LOW_BITS
    return ~((difference & low_bits) + low_bits | difference) >> 7 & _BYTE_LOW_BITS


@inline
def _load_partial_word(text: ByteBuffer, offset: int, stop: int) -> int:
    """Load the bytes from `offset` to `stop`, but at most 7, so that the result is never negative."""
    return load_word(text, offset) & ((1 << 8 * min(7, stop - offset)) - 1)


@inline
def _intern_token(
    text: ByteBuffer, start: int, stop: int, tokenized: TokenizedChunk, slots: Integers, token_count: int
) -> int:
    """Return the id of text[start:stop], and add it if it is new. `slots` is a hash table that never fills."""
    slot = size_bytes = stop - start
    for offset in range(start, stop, 7):
        slot = ((slot ^ _load_partial_word(text, offset, stop)) * 0x2545F4914F6CDD1D) & (2**63 - 1)
        slot ^= slot >> 32
    slot = (slot * 0x2545F4914F6CDD1D) >> 36
    while slots[slot & (len(slots) - 1)]:
        token_id = int(slots[slot & (len(slots) - 1)])
        offset, token_start = start, int(tokenized.offsets[token_id])
        if tokenized.offsets[token_id + 1] - token_start == size_bytes:
            while offset < stop and _load_partial_word(text, offset, stop) == _load_partial_word(
                tokenized.token_bytes, token_start + offset - start, token_start + size_bytes
            ):
                offset += 7
            if offset >= stop:
                return token_id
        slot += 1
    end = int(tokenized.offsets[token_count + 1])
    for offset in range(0, size_bytes, 8):
        store_word(tokenized.token_bytes, end + offset, load_word(text, start + offset))
    slots[slot & (len(slots) - 1)], tokenized.offsets[token_count + 2] = token_count + 1, end + size_bytes
    return token_count + 1


def dictionary_encode_columns(
    tokenized: TokenizedChunk, columns: NDArray[np.intp]
) -> tuple[NDArray[np.intp], Integers, Integers]:
    """Write each cell's code to `tokenized.numbers`: its token's index in its column, by first appearance.

    Return the offsets of each column's entries, and the token id and the cell count of each entry.
    """
    entry_offsets, entries = (
        np.zeros(len(columns) + 1, np.intp),
        np.empty((2, len(columns) * len(tokenized.numbers)), np.int32),
    )
    _assign_codes(
        tokenized.token_ids[columns].ravel(),
        columns,
        tokenized.numbers,
        np.full(len(tokenized.offsets), -1),
        entry_offsets,
        entries,
    )
    distinct_ids, counts = entries[:, : entry_offsets[-1]].copy()
    return entry_offsets, distinct_ids, counts


@kernel
def _assign_codes(
    token_ids: Integers,
    columns: NDArray[np.intp],
    numbers: NDArray[np.float64],
    entry_indices: NDArray[np.intp],
    entry_offsets: NDArray[np.intp],
    entries: Integers,
) -> None:
    """`entries` receives token ids in row 0 and counts in row 1. `entry_indices` has each token's latest entry."""
    for index in range(len(columns)):
        first_entry = entry_count = entry_offsets[index]
        for row in range(len(numbers)):
            token_id = token_ids[index * len(numbers) + row]
            if entry_indices[token_id] < first_entry:
                entry_indices[token_id], entries[0, entry_count], entries[1, entry_count] = entry_count, token_id, 0
                entry_count += 1
            entries[1, entry_indices[token_id]] += 1
            numbers[row, columns[index]] = entry_indices[token_id] - first_entry
        entry_offsets[index + 1] = entry_count


def downcast_numbers(numbers: NDArray[np.float64]) -> NDArray[Any]:
    """Return `numbers` in the narrowest exact dtype, which makes the spill file smaller and faster."""
    return numbers.astype(
        (np.int8, np.int16, np.float32, np.float64)[_find_narrowest_dtype(numbers.ravel())], copy=False
    )


@kernel
def _find_narrowest_dtype(values: NDArray[np.float64]) -> int:
    """Return how many of int8, int16 and float32 would change some value."""
    exceeds_int8 = exceeds_int16 = exceeds_float32 = False
    for start in range(0, len(values), 1024):
        for index in range(start, min(start + 1024, len(values))):
            value = values[np.uintp(index)]
            exceeds_int8 |= not abs(value) < 2**7
            exceeds_int16 |= (not abs(value) < 2**15) | (value != np.floor(value)) | (np.signbit(value) & (value == 0))
            exceeds_float32 |= (np.float32(value) != value) & (value == value)
        if exceeds_float32:
            return 3
    return 2 if exceeds_int16 else int(exceeds_int8)


def has_simple_quoting(data: bytes, separator: str) -> bool:
    """Return whether quotes only surround entire cells, none of which spans lines.

    A doubled quote passes as the end of one pair and the start of the next.
    """
    return b'"' not in data or _has_simple_quoting(pad_buffer(data), len(data), ord(separator))


@kernel
def _has_simple_quoting(text: ByteBuffer, size_bytes: int, separator: int) -> bool:
    """Each mask has 1 in the bytes of its kind. No quote may be adjacent to an ordinary byte outside all pairs."""
    quotes = inside = unquoted = violations = 0
    for offset in range(0, size_bytes, 7):
        word, last_quote, last_unquoted = load_word(text, offset), quotes >> 48, unquoted >> 48
        quotes, newlines = _match_bytes(word, _QUOTE), _match_bytes(word, _NEWLINE)
        # The product counts the quotes up to each byte.
        inside = (quotes * _BYTE_LOW_BITS & _BYTE_LOW_BITS) ^ (inside >> 48) * _BYTE_LOW_BITS
        unquoted = _BYTE_LOW_BITS & ~(inside | quotes | newlines | _match_bytes(word, separator))
        violations |= (
            inside & newlines | unquoted & (quotes << 8 | last_quote) | quotes & (unquoted << 8 | last_unquoted)
        )
    return not violations
