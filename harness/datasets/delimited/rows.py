"""Split CSV text into chunks of complete rows, tokenize them, and reject rows with the wrong cell count."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness.datasets.delimited.records import parse_records
from harness.datasets.delimited.tokenizer import Syntax, TokenizedChunk, has_simple_quoting, tokenize_chunk
from harness.datasets.limits import MAX_ROW_BYTES
from harness.datasets.text import TextChunk, create_row_too_long_error
from harness.errors import InputError


class RowFormat(NamedTuple):
    file_name: str
    separator: str
    column_count: int
    keeps_empty_rows: bool = False
    """Whether a row of empty cells is data. An empty line is then such a row, if there is only one column."""
    is_aligned: bool = False
    """Whether a run of spaces is one separator."""
    reference_row: str = "the header"
    """How error messages refer to the row that determined `column_count`."""

    @property
    def keeps_empty_lines(self) -> bool:
        return self.keeps_empty_rows and self.column_count == 1


def align_chunks_to_rows(chunks: Iterable[TextChunk], row_format: RowFormat) -> Iterator[TextChunk]:
    """Yield `chunks` with their boundaries moved, so that no quoted cell spans two of them."""
    separator = re.escape(row_format.separator.encode())
    quoted_cell_pattern = rb'(?<![^%b\n])"[^"]*+(?:""[^"]*+)*+" *(?=[%b\n])' % (separator, separator)
    rows_pattern = rb'(?:(?:[^"\n]++|%b|(?<=[^%b\n])")*+\n)*+' % (quoted_cell_pattern, separator)
    partial_row = TextChunk(0, b"")
    for chunk in chunks:
        data = re.sub(rb"(?m)^ ++|(?<= ) ++", b"", chunk.data) if row_format.is_aligned else chunk.data
        data = _strip_trailing_spaces(data) if row_format.separator == " " else data
        if not partial_row.data and has_simple_quoting(data, row_format.separator):
            yield TextChunk(chunk.first_line, data)
            continue
        line, data = (
            partial_row.first_line if partial_row.data else chunk.first_line,
            _normalize_rows(partial_row.data + data, row_format),
        )
        if end := match.end() if (match := re.match(rows_pattern, data)) else 0:
            yield TextChunk(line, data[:end])
        partial_row = TextChunk(line + data.count(b"\n", 0, end), data[end:])
        if len(partial_row.data) > MAX_ROW_BYTES:
            break
    if partial_row.data:
        raise InputError(
            f"{row_format.file_name}, line {partial_row.first_line}: "
            'a quote does not close at the end of its cell; inside a quoted cell, write " twice'
        )


def tokenize_with_fallback(
    chunk: TextChunk, row_format: RowFormat, decimal_mark: str | None, roles: NDArray[np.int8]
) -> TokenizedChunk:
    """Tokenize `chunk`: as it is, else with padding and blank rows removed, else with ragged rows padded."""
    syntax = Syntax(ord(row_format.separator), ord(decimal_mark or "."), row_format.keeps_empty_lines, True)
    tokenized = (
        tokenize_chunk(chunk.data, syntax._replace(allows_blank_rows=row_format.keeps_empty_rows), roles)
        or tokenize_chunk(_normalize_rows(chunk.data, row_format), syntax, roles)
        or tokenize_chunk(_pad_ragged_rows(chunk, row_format), syntax, roles)
    )
    assert tokenized is not None
    return tokenized


def _strip_trailing_spaces(data: bytes) -> bytes:
    return re.sub(rb" (?<!  ) *+\n", b"\n", data)


def _normalize_rows(data: bytes, row_format: RowFormat) -> bytes:
    """Remove padding and blank rows, from the start of a row on. Line numbers do not change."""
    separator = re.escape(row_format.separator.encode())
    data = b"\n" + data
    if b" " in data:
        data = _strip_trailing_spaces(data)
        if row_format.separator != " " and b' "' in data:
            # Each quoted cell is matched to its end, since the same bytes within one are no padding.
            data = b"".join(re.split(rb'(?<=[%b\n]) *+("[^"]*+(?:""[^"]*+)*+"?)' % separator, data))
    if not row_format.keeps_empty_rows:
        data = re.sub(rb'\n(?:[ \t%b]|""(?!"))++(?=\n)' % separator, b"\n", data)
    return data[1:]


def iter_rows(chunk: TextChunk, row_format: RowFormat) -> Iterator[tuple[int, list[str]]]:
    """Yield each data row's line and cells. This is slow: it serves errors and ragged rows."""
    try:
        for record in parse_records(
            _normalize_rows(chunk.data, row_format).decode(),
            row_format.separator,
            chunk.first_line,
            skip_initial_space=False,
        ):
            if record.cells or row_format.keeps_empty_lines:
                yield record.line, record.cells or [""]
    except csv.Error:
        raise create_row_too_long_error(row_format.file_name, chunk.first_line) from None


def _pad_ragged_rows(chunk: TextChunk, row_format: RowFormat) -> bytes:
    """Return the rows with the table's width. Empty cells past the last column are harmless."""
    text = io.StringIO()
    writer = csv.writer(text, delimiter=row_format.separator, lineterminator="\n")
    for line, cells in iter_rows(chunk, row_format):
        if any(cells[row_format.column_count :]) or (len(cells) < row_format.column_count and any(cells)):
            is_long = len(cells) > row_format.column_count
            fix = (
                f"quote any cell that contains {row_format.separator!r}"
                if is_long
                else "complete the row, or delete it"
            )
            raise InputError(
                f"{row_format.file_name}, line {line}: {row_format.reference_row} has "
                f"{row_format.column_count:,} cells and this row has {len(cells):,}; {fix}"
            )
        writer.writerow(cells[: row_format.column_count] + [""] * (row_format.column_count - len(cells)))
    return text.getvalue().encode() or b"\n"
