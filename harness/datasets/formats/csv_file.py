"""The CSV reader."""

from collections.abc import Collection, Iterator, Sequence
from itertools import chain

import numpy as np

from harness.datasets.cells.missing import MISSING_IN_NUMBERS
from harness.datasets.cells.notation import infer_decimal_mark
from harness.datasets.delimited.dialect import detect_layout
from harness.datasets.delimited.reader import DelimitedReader
from harness.datasets.delimited.records import sample_separators
from harness.datasets.delimited.repeated_headers import RepeatedHeaderFilter, is_ambiguous_header
from harness.datasets.delimited.rows import RowFormat, align_chunks_to_rows
from harness.datasets.limits import ReaderBudget
from harness.datasets.options import Reading
from harness.datasets.reader import Batch, ColumnChunk, DictionaryColumn, InputFile, TargetOrSchema
from harness.datasets.schema import Schema
from harness.datasets.text import TextChunk, count_lines, iter_text_chunks, skip_to_line
from harness.errors import InputError

# The head is the same under every budget, because it decides how cells are read.
_HEAD_CHUNK_BYTES, _HEAD_BYTES, _HEAD_LINES, _MIN_HEAD_LINES = 2**16, 2**19, 1000, 3


class CsvFile(DelimitedReader):
    def __init__(
        self, input_file: InputFile, target_or_schema: TargetOrSchema, budget: ReaderBudget, reading: Reading
    ) -> None:
        super().__init__(input_file, target_or_schema, budget, reading)
        first_line = 1 + (reading.skip_lines or 0)
        samples = sample_separators(_read_head(input_file, first_line), first_line, self.file_name, reading.separator)
        layout = detect_layout(samples, self.file_name, target_or_schema, reading)
        sample, is_prediction = layout.sample, isinstance(target_or_schema, Schema)
        self.column_names, self.has_header, self._data_line = (
            layout.column_names,
            layout.has_header,
            layout.first_data_line,
        )
        self.header_location = f"{self.file_name}, line {layout.first_line}"
        cells = [cell for record in sample.records for cell in record.cells]
        self._cell_bytes = 1 + sum(map(len, cells)) / max(1, len(cells))
        self.decimal_mark = reading.decimal or infer_decimal_mark(set(cells))
        # A file that separates with commas is unlikely to share the training file's decimal commas.
        if (
            isinstance(target_or_schema, Schema)
            and not self.decimal_mark
            and target_or_schema.decimal_mark != sample.separator
        ):
            self.decimal_mark = target_or_schema.decimal_mark
        reference_row = "the header" if self.has_header else "the usual row"
        self._row_format = RowFormat(
            self.file_name, sample.separator, len(self.column_names), is_prediction, sample.is_aligned, reference_row
        )
        is_ambiguous = self.has_header and is_ambiguous_header(self.column_names, sample.records, target_or_schema)
        self._header_filter = None
        if self.has_header and not (is_ambiguous and reading.header):
            self._header_filter = RepeatedHeaderFilter(self.column_names, self._row_format, is_ambiguous=is_ambiguous)
        self._unnamed_positions = (
            [] if is_prediction else [position for position, name in enumerate(self.column_names) if not name]
        )
        self.format_description = (
            f"CSV, separated by {'runs of spaces' if sample.is_aligned else repr(sample.separator)}, with "
            f"{'the header on' if self.has_header else 'no header, from'} line {layout.first_line}"
        )

    def iter_batches(self, column_indices: Sequence[int], text_columns: Collection[int]) -> Iterator[Batch]:
        row_count, first_values = 0, dict[int, float | None]()
        for batch in super().iter_batches([*column_indices, *self._unnamed_positions], text_columns):
            for index, position in enumerate(self._unnamed_positions, len(column_indices)):
                cells = batch.get_column(index)
                start = first_values.setdefault(position, float(cells[0]) if isinstance(cells, np.ndarray) else None)
                if not _is_empty_or_row_index(cells, start, row_count):
                    raise InputError(
                        f"{self.header_location}: column {position + 1} has no name; "
                        "name it, or delete it if it is a saved row index"
                    )
            row_count += batch.row_count
            yield batch.take_first_columns(len(column_indices))

    def _iter_chunks(self) -> Iterator[TextChunk]:
        # Parsing needs memory for each cell, and threads wait less for each other on larger chunks. So long cells
        # get larger chunks, and the line limit guards against shorter cells later in the file.
        size_bytes = self._budget.chunk_bytes
        max_line_count = max(1, size_bytes // (2 * len(self.column_names)))
        line_chunks = iter_text_chunks(
            self._input_file, int(size_bytes * min(max(1, self._cell_bytes / 2.5), 4)), max_line_count
        )
        row_chunks = align_chunks_to_rows(skip_to_line(line_chunks, self._data_line), self._row_format)
        return (
            chain.from_iterable(map(self._header_filter.filter_chunk, row_chunks))
            if self._header_filter
            else row_chunks
        )


def _read_head(input_file: InputFile, first_line: int) -> str:
    head = b""
    for chunk in skip_to_line(iter_text_chunks(input_file, _HEAD_CHUNK_BYTES), first_line):
        head += chunk.data
        if count_lines(head) >= (_MIN_HEAD_LINES if len(head) >= _HEAD_BYTES else _HEAD_LINES):
            break
    return head.decode()


def _is_empty_or_row_index(cells: ColumnChunk, start: float | None, first_row: int) -> bool:
    """Return whether an unnamed column is still empty, or continues the row index that pandas and R write."""
    if not isinstance(cells, np.ndarray):
        is_empty = isinstance(cells, DictionaryColumn) and all(
            cell.lower() in MISSING_IN_NUMBERS for cell in cells.tokens
        )
        return is_empty and start not in (0, 1)
    if start not in (0, 1):
        return bool(np.isnan(cells).all())
    return bool((cells - np.arange(first_row, first_row + len(cells)) == start).all())
