"""Remove the header rows that concatenating CSV files leaves among the data."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from harness.datasets.cells.notation import is_number
from harness.datasets.column_names import normalize_name
from harness.datasets.delimited.records import Record, parse_records
from harness.datasets.delimited.rows import RowFormat
from harness.datasets.reader import TargetOrSchema
from harness.datasets.schema import Schema
from harness.datasets.text import TextChunk
from harness.errors import InputError

_PREFILTER_CELL_COUNT = 3


def is_ambiguous_header(names: Sequence[str], sample_rows: Iterable[Record], target_or_schema: TargetOrSchema) -> bool:
    """Return whether each of `names` is also a plausible value in its column, as in pandas' header 0,1,2."""
    normalized_names = list(map(normalize_name, names))
    rows = [row.cells[: len(names)] for row in sample_rows]
    categories: set[str] = set()
    if isinstance(target_or_schema, Schema):
        features = zip(target_or_schema.feature_names, target_or_schema.columns, strict=True)
        categories = {name for name, column in features if name in column.labels}

    def occurs_in_data(index: int) -> bool:
        return any(
            index < len(cells)
            and normalize_name(cells[index]) == normalized_names[index]
            and list(map(normalize_name, cells)) != normalized_names
            for cells in rows
        )

    return all(
        not name or is_number(name) or name in categories or occurs_in_data(index) for index, name in enumerate(names)
    )


class RepeatedHeaderFilter:
    """A row repeats the header if its cells are the names, whatever their quotes, padding and letter case."""

    def __init__(self, names: Sequence[str], row_format: RowFormat, *, is_ambiguous: bool) -> None:
        """With `is_ambiguous`, such a row could also be data, and raises InputError."""
        self._row_format, self._is_ambiguous = row_format, is_ambiguous
        self._names = list(map(normalize_name, names))
        self._sorted_names = sorted(self._names)
        # Two prefilters on lowercased bytes let most chunks skip the csv module: a substring, and then a row's start.
        self._substring = max(re.findall(rb"[^\"\x80-\xff]*", '"'.join(names).encode().lower()), key=len)
        self._letter_cases = [(bytes([byte]), bytes([byte]).upper()) for byte in set(self._substring)]
        any_name = b"|".join(dict.fromkeys(map(_build_name_pattern, names)))
        padding = b"[%b]*+" % b" \t".replace(separator := row_format.separator.encode(), b"")
        quote = b'%b"?+%b' % (padding, padding)
        cell = b"%b(?:%b)%b[%b\n]" % (quote, any_name, quote, re.escape(separator))
        self._row_start = re.compile(rb"\n(?:%b){%d}" % (cell, min(len(names), _PREFILTER_CELL_COUNT)))

    def filter_chunk(self, chunk: TextChunk) -> Iterator[TextChunk]:
        """Yield the rows of `chunk` that are data. Each keeps its line number."""
        headers = self._find_headers(chunk) if self._may_contain_header(chunk.data) else []
        if not headers:
            yield chunk
            return
        lines = [line + b"\n" for line in chunk.data.split(b"\n")[:-1]]
        start = 0
        for header in headers:
            first, stop = header.line - chunk.first_line, header.next_line - chunk.first_line
            if not self._row_format.keeps_empty_lines:
                lines[first:stop] = [b"\n"] * (stop - first)
                continue
            if start < first:
                yield TextChunk(chunk.first_line + start, b"".join(lines[start:first]))
            start = stop
        if start < len(lines):
            yield TextChunk(chunk.first_line + start, b"".join(lines[start:]))

    def _may_contain_header(self, data: bytes) -> bool:
        if not all(lower in data or upper in data for lower, upper in self._letter_cases):
            return False
        return self._substring in (data := data.lower()) and bool(self._row_start.search(b"\n" + data))

    def _find_headers(self, chunk: TextChunk) -> list[Record]:
        headers, separator, column_count = [], self._row_format.separator, len(self._names)
        with suppress(csv.Error):  # The tokenizer reports the malformed row.
            for row in parse_records(
                chunk.data.decode(), separator, chunk.first_line, skip_initial_space=separator != " "
            ):
                cells, location = (
                    list(map(normalize_name, row.cells[:column_count])),
                    f"{self._row_format.file_name}, line {row.line}",
                )
                if any(row.cells[column_count:]):
                    continue
                if cells == self._names and self._is_ambiguous:
                    raise InputError(
                        f"{location}: this row repeats the header, and could also be data; delete it, or give "
                        "--header or dataset.header to read it as data"
                    )
                if cells == self._names:
                    headers.append(row)
                elif not self._is_ambiguous and sorted(cells) == self._sorted_names:
                    raise InputError(
                        f"{location}: this row repeats the header with the columns in another order; "
                        "give all concatenated files the same column order"
                    )
        return headers


def _build_name_pattern(name: str) -> bytes:
    """Match `name` in lowercased bytes. Quotes may be doubled, and any non-ASCII text matches any other."""
    parts = re.split(rb"[\x80-\xff]+", name.encode().lower())
    return rb"[\x80-\xff]++".join(re.escape(part).replace(b'"', b'"{1,2}') for part in parts)
