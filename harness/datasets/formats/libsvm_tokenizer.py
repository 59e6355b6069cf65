"""Tokenize a chunk of LIBSVM text in one pass, into labels and index:value pairs."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness.datasets.cells.float_parsing import ByteBuffer, get_byte, pad_buffer, read_digits, read_number
from sim.compiler.decorators import inline, kernel
from sim.compiler.instructions import load_word

_NEWLINE, _SPACE, _TAB, _HASH, _COLON, _POINT = b"\n \t#:."
_QID = int.from_bytes(b"qid:", "little")


class Tokens(NamedTuple):
    """Parallel arrays with one item for each token. Comments and `qid:` tokens are omitted."""

    start_offsets: NDArray[np.int32]
    line_indices: NDArray[np.int32]
    """From 0."""
    feature_indices: NDArray[np.int64]
    """-1 where there is none."""
    values: NDArray[np.float64]
    """NaN if the value is not a plain number, or if its rounding is uncertain."""


def find_tokens(data: bytes) -> Tokens:
    """Return the tokens of `data`, which consists of complete lines."""
    max_token_count = len(data) // 2
    tokens = Tokens(
        np.empty(max_token_count, np.int32),
        np.empty(max_token_count, np.int32),
        np.empty(max_token_count, np.int64),
        np.empty(max_token_count),
    )
    token_count = _fill_tokens(pad_buffer(data), len(data), tokens)
    return Tokens._make(array[:token_count] for array in tokens)


@kernel
def _fill_tokens(text: ByteBuffer, size_bytes: int, tokens: Tokens) -> int:
    offset = line = token_count = 0
    while offset < size_bytes:
        if get_byte(text, offset) == _HASH:
            while get_byte(text, offset) != _NEWLINE:
                offset += 1
        if _is_delimiter(text, offset):
            offset, line = offset + 1, line + (get_byte(text, offset) == _NEWLINE)
            continue
        start, is_qid = offset, load_word(text, offset) & 0xFFFFFFFF == _QID
        index, offset, _ = read_digits(text, start + 4 * is_qid, 0)
        if is_qid and offset > start + 4 and _is_delimiter(text, offset):
            continue
        is_pair = not is_qid and 1 <= offset - start <= 15 and get_byte(text, offset) == _COLON
        value, offset = read_number(text, offset + 1 if is_pair else start, _POINT)
        while not _is_delimiter(text, offset):
            value, offset = np.nan, offset + 1
        tokens.start_offsets[token_count], tokens.line_indices[token_count] = start, line
        tokens.feature_indices[token_count], tokens.values[token_count] = index if is_pair else -1, value
        token_count += 1
    return token_count


@inline
def _is_delimiter(text: ByteBuffer, offset: int) -> bool:
    return get_byte(text, offset) in (_SPACE, _NEWLINE, _TAB, _HASH)
