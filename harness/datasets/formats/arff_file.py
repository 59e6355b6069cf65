"""The ARFF reader. It rewrites the rows as CSV, so a table gives the same result in either format."""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from harness.datasets.column_names import normalize_name
from harness.datasets.delimited.reader import DelimitedReader
from harness.datasets.delimited.rows import RowFormat
from harness.datasets.formats.arff_syntax import Attribute, parse_attribute, parse_row
from harness.datasets.limits import MAX_ROW_BYTES, ReaderBudget, check_column_count
from harness.datasets.options import Reading
from harness.datasets.reader import Batch, DictionaryColumn, InputFile, TargetOrSchema
from harness.datasets.schema import Schema
from harness.datasets.text import TextChunk, create_row_too_long_error, iter_text_chunks, skip_to_line
from harness.errors import InputError

_MAX_HEADER_BYTES = 8 * MAX_ROW_BYTES
_SPECIAL_CHARACTERS = re.compile(r"""['"{}%]""")


class ArffFile(DelimitedReader):
    format_description, decimal_mark = "ARFF", "."

    def __init__(
        self, input_file: InputFile, target_or_schema: TargetOrSchema, budget: ReaderBudget, reading: Reading
    ) -> None:
        super().__init__(input_file, target_or_schema, budget, reading)
        self._attributes, self._data_line = self._read_header()
        self.column_names = [attribute.name for attribute in self._attributes]
        self.declared_kinds = {position: attribute.kind for position, attribute in enumerate(self._attributes)}
        self._allowed_values = {
            position: {*attribute.nominal_values, "?", ""}
            for position, attribute in enumerate(self._attributes)
            if attribute.nominal_values
        }
        self.nominal_columns = self._allowed_values.keys()
        self._row_format = RowFormat(self.file_name, ",", len(self.column_names))
        feature_names = (
            set(map(normalize_name, target_or_schema.feature_names)) if isinstance(target_or_schema, Schema) else set()
        )
        self._feature_positions = {
            position for position, name in enumerate(self.column_names) if normalize_name(name) in feature_names
        }

    def iter_batches(self, column_indices: Sequence[int], text_columns: Collection[int]) -> Iterator[Batch]:
        nominal, row_count = (
            [
                (index, file_position)
                for index, file_position in enumerate(column_indices)
                if file_position in self.nominal_columns
            ],
            0,
        )
        for batch in super().iter_batches(column_indices, {*text_columns, *self.nominal_columns}):
            for index, position in nominal:
                cells = batch.get_column(index)
                assert isinstance(cells, DictionaryColumn)
                self._check_nominal_values(cells, position, row_count)
            row_count += batch.row_count
            yield batch

    def _check_nominal_values(self, cells: DictionaryColumn, position: int, first_row: int) -> None:
        for code, cell in enumerate(cells.tokens):
            if cell not in self._allowed_values[position]:
                location = self.describe_cell(first_row + int(np.argmax(cells.codes == code)), position)
                raise InputError(f"{location} is not one of the values that the header lists")

    def _read_header(self) -> tuple[list[Attribute], int]:
        attributes, size_bytes = list[Attribute](), 0
        for line_number, line in self._iter_lines(1):
            size_bytes += len(line) + 1
            if size_bytes > _MAX_HEADER_BYTES:
                raise InputError(
                    f"{self.file_name}, line {line_number}: the header is longer than 16 MB, which is the limit"
                )
            if re.fullmatch(r"(?i)@data\s*(%.*)?", line) and attributes:
                return attributes, line_number + 1
            if line and not line.lower().startswith(("%", "@relation")):
                with self._translate_parse_errors(line_number):
                    attributes.append(parse_attribute(line))
                check_column_count(len(attributes), self.file_name)
        raise InputError(f"{self.file_name}: the header does not end in a line with @data")

    def _iter_chunks(self) -> Iterator[TextChunk]:
        is_missing = self._absent_entries == "missing"
        default_cells = ["?" if is_missing else _quote_cell(attribute.sparse_default) for attribute in self._attributes]
        has_date_formats = any(attribute.date_format for attribute in self._attributes)
        rows, size_bytes, first_line = list[str](), 0, self._data_line
        for line_number, line in self._iter_lines(self._data_line):
            if not line or line[0] == "%":
                line = ""
            elif has_date_formats or _SPECIAL_CHARACTERS.search(line) or line.count(",") != len(default_cells) - 1:
                cells = default_cells.copy()
                with self._translate_parse_errors(line_number):
                    entries = parse_row(line, self._attributes)
                if not self._feature_positions <= entries.keys():
                    self._check_absent_entry(line_number)
                for position, cell in entries.items():
                    cells[position] = _quote_cell(cell)
                if len(line := ",".join(cells)) > MAX_ROW_BYTES:
                    raise create_row_too_long_error(self.file_name, line_number)
            rows.append(line)
            size_bytes += len(line) + 1
            if size_bytes >= self._budget.chunk_bytes:
                yield TextChunk(first_line, "\n".join([*rows, ""]).encode())
                rows, size_bytes, first_line = [], 0, line_number + 1
        if rows:
            yield TextChunk(first_line, "\n".join([*rows, ""]).encode())

    def _iter_lines(self, first_line: int) -> Iterator[tuple[int, str]]:
        for chunk in skip_to_line(iter_text_chunks(self._input_file, self._budget.chunk_bytes // 4 + 4), first_line):
            yield from enumerate(map(str.strip, chunk.data.decode().split("\n")[:-1]), chunk.first_line)

    @contextmanager
    def _translate_parse_errors(self, line: int) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise InputError(f"{self.file_name}, line {line}: {error}") from None


def _quote_cell(cell: str) -> str:
    """Quote `cell` for CSV. An empty cell becomes ?, since a row of empty cells would be skipped as blank."""
    return '"' + cell.replace('"', '""') + '"' if '"' in cell or "," in cell else cell.strip() or "?"
