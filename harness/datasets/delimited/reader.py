"""The base class of the CSV and ARFF readers, which parses chunks of rows on several threads."""

from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice

import numpy as np

from harness.datasets.delimited.chunk_parser import ChunkParser
from harness.datasets.delimited.rows import RowFormat, iter_rows
from harness.datasets.limits import ReaderBudget
from harness.datasets.options import Reading
from harness.datasets.reader import Batch, InputFile, TableReader, TargetOrSchema
from harness.datasets.text import TextChunk

_PARSE_EXPANSION_FACTOR = 12


class DelimitedReader(TableReader):
    _row_format: RowFormat

    def __init__(
        self, input_file: InputFile, target_or_schema: TargetOrSchema, budget: ReaderBudget, reading: Reading
    ) -> None:
        super().__init__(input_file, target_or_schema, budget, reading)
        self._row_counts: dict[int, int] = {}
        """By chunk index. Every pass has the same chunks, and may stop early."""

    @abstractmethod
    def _iter_chunks(self) -> Iterator[TextChunk]:
        """Yield chunks of complete CSV rows. Each row keeps its line number in the file."""

    def iter_batches(self, column_indices: Sequence[int], text_columns: Collection[int]) -> Iterator[Batch]:
        parser = ChunkParser(self._row_format, self.decimal_mark, column_indices, text_columns, self.code_candidates)
        # glibc keeps twice as much free memory as the largest block that it has freed. Without this block, which is
        # never touched, it would return every chunk's arrays to the OS, and fault them in again.
        np.empty(_PARSE_EXPANSION_FACTOR * self._budget.chunk_bytes, np.uint8)
        for index, batch in enumerate(_map_in_threads(parser, self._iter_chunks(), self._budget.thread_count)):
            self._row_counts[index] = batch.row_count
            if batch.row_count:
                yield batch

    def describe_cell(self, row_index: int, position: int) -> str:
        column, first_row = f"column {self.column_names[position]!r}", 0
        for row_count, chunk in zip(self._row_counts.values(), self._iter_chunks(), strict=False):
            if row_index < first_row + row_count:
                for line, cells in islice(iter_rows(chunk, self._row_format), row_index - first_row, None):
                    return f"{self.file_name}, line {line}, {column}: {''.join(cells[position : position + 1])[:60]!r}"
            first_row += row_count
        return f"{self.file_name}, data row {row_index + 1}, {column}: the cell"


def _map_in_threads(
    parse_chunk: Callable[[TextChunk], Batch], chunks: Iterable[TextChunk], thread_count: int
) -> Iterator[Batch]:
    """Yield `parse_chunk` of each of `chunks` in order, with at most `thread_count` + 2 of them in flight."""
    if thread_count == 1:
        yield from map(parse_chunk, chunks)
        return
    with ThreadPoolExecutor(thread_count) as pool:
        pending: deque[Future[Batch]] = deque()
        for chunk in chunks:
            pending.append(pool.submit(parse_chunk, chunk))
            if len(pending) > thread_count + 1:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
