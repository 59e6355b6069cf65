"""The interface of a file format: named columns, delivered as batches of cells.

A format is one module in formats/ with a subclass of `TableReader`, and one signature in formats/detection.py. It
splits the file into cells. columns/type_inference.py decides what their text means.
"""

import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness.datasets.dataset import Floats
from harness.datasets.limits import ReaderBudget
from harness.datasets.options import ColumnKind, Reading
from harness.datasets.schema import AbsentEntries, Schema
from harness.errors import InputError


class DictionaryColumn(NamedTuple):
    """Dictionary-encoded text. `tokens` is in order of first appearance, so errors name the earliest bad cell."""

    codes: NDArray[np.int32]
    tokens: list[str]


class TimestampColumn(NamedTuple):
    """Cells that are all dates or missing."""

    seconds_by_order: dict[str, Floats]
    """Epoch seconds under each field order that parses all cells. Equal arrays are the same object."""


ColumnChunk = Floats | DictionaryColumn | TimestampColumn
"""Consecutive cells of one column. Floats are unambiguous numbers, with NaN for a missing cell."""


class StringColumns(NamedTuple):
    """All of a batch's columns of text. Each distinct cell of a column is an entry, in order of first appearance."""

    column_indices: NDArray[np.intp]
    """The columns' indices in the batch, ascending."""
    entry_offsets: NDArray[np.intp]
    """Where each column's entries start, and where the last one's end."""
    token_indices: NDArray[np.int32]
    """Each entry's index in `tokens`, which columns may share."""
    cell_counts: NDArray[np.int32]
    """The number of cells that equal each entry."""
    tokens: list[str]


NO_STRING_COLUMNS = StringColumns(
    np.zeros(0, np.intp), np.zeros(1, np.intp), np.zeros(0, np.int32), np.zeros(0, np.int32), []
)


class Batch(NamedTuple):
    """Consecutive rows. The columns share their arrays, so that a wide table needs no Python loop over columns."""

    numbers: NDArray[Any]
    """Rows × columns, of any type that represents the values exactly. A text cell is its index among its column's
    entries."""
    strings: StringColumns
    timestamps: dict[int, TimestampColumn]

    @property
    def row_count(self) -> int:
        return len(self.numbers)

    def get_column(self, index: int) -> ColumnChunk:
        """Return the cells of the batch's column `index`."""
        if index in self.timestamps:
            return self.timestamps[index]
        columns, entry_offsets, entries, _, tokens = self.strings
        rank = columns.searchsorted(index)
        if rank == len(columns) or columns[rank] != index:
            return self.numbers[:, index].astype(np.float64)
        column_entries = entries[entry_offsets[rank] : entry_offsets[rank + 1]].tolist()
        return DictionaryColumn(self.numbers[:, index].astype(np.int32), [tokens[entry] for entry in column_entries])

    def take_first_columns(self, column_count: int) -> Batch:
        """Return a view of the first `column_count` columns."""
        columns, entry_offsets, entries, counts, tokens = self.strings
        string_column_count = columns.searchsorted(column_count)
        strings = StringColumns(
            columns[:string_column_count],
            entry_offsets[: string_column_count + 1],
            entries[: entry_offsets[string_column_count]],
            counts[: entry_offsets[string_column_count]],
            tokens,
        )
        return Batch(
            self.numbers[:, :column_count],
            strings,
            {index: cells for index, cells in self.timestamps.items() if index < column_count},
        )


TargetOrSchema = str | Schema | None
"""The target's name for training, the training schema for prediction, or None for a summary."""


class InputFile(NamedTuple):
    name: str
    """The file name that error messages show."""
    open: Callable[[], BinaryIO]
    """Opens a new stream at offset 0 on every call."""


class TableReader(ABC):
    """The base class of the file formats. A position is the index of a column in the file."""

    format_description: str
    """The detected format, as `underwood data` prints it."""
    column_names: Sequence[str]
    """By position. A column with an empty name is no feature."""
    has_header = True
    """If not, the names only number the columns."""
    stored_kinds: Mapping[int, ColumnKind] = {}
    """The columns that are stored as numbers or dates. They come as Floats, unless asked for as text."""
    declared_kinds: Mapping[int, ColumnKind] = {}
    """The kinds that the file states for columns that are stored as text."""
    nominal_columns: Collection[int] = ()
    """The columns that the file declares to be classes."""
    string_columns: Collection[int] = ()
    """The columns that a typed format stores as strings."""
    decimal_mark: str | None = None
    is_columnar = False
    """Whether reading some columns again is cheaper than keeping a copy of them."""

    def __init__(
        self, input_file: InputFile, target_or_schema: TargetOrSchema, budget: ReaderBudget, reading: Reading
    ) -> None:
        self._input_file, self._budget = input_file, budget
        self.file_name = self.header_location = input_file.name
        self._absent_entries: AbsentEntries = (
            target_or_schema.absent_entries if isinstance(target_or_schema, Schema) else "zero"
        )
        self.code_candidates: set[int] = set()
        """The columns that came as Floats from text that may be codes. See columns/codes.py."""

    @abstractmethod
    def iter_batches(self, column_indices: Sequence[int], text_columns: Collection[int]) -> Iterator[Batch]:
        """Yield the columns at `column_indices`, with `text_columns` as text, in file order. No batch is empty."""

    def describe_cell(self, row_index: int, position: int) -> str:
        """Return the location and the value of a cell that `iter_batches` has yielded, for an error message."""
        cell, first_row = "", 0
        for batch in self.iter_batches([position], [position]):
            if row_index < first_row + batch.row_count and isinstance(cells := batch.get_column(0), DictionaryColumn):
                cell = cells.tokens[cells.codes[row_index - first_row]]
                break
            first_row += batch.row_count
        row_location = self._format_row_location(row_index)
        return f"{self.file_name}, {row_location}, column {self.column_names[position]!r}: {cell[:60]!r}"

    def _check_absent_entry(self, line: int) -> None:
        """Reject the sparse row on `line`, which omits a feature, unless the schema defines absent entries."""
        if self._absent_entries == "unknown":
            raise InputError(
                f"{self.file_name}, line {line}: this sparse row omits a feature, which means missing to XGBoost "
                "and 0 to other libraries, and the model file does not record its library; "
                "import the model and save it again"
            )

    def _format_row_location(self, row_index: int) -> str:
        return f"row {row_index + 1}"

    def close(self) -> None:  # noqa: B027 (most formats have no scratch files)
        """Delete any scratch files."""


class CellError(Exception):
    """An invalid cell in row `row_index`. The reader adds the file, line and column to the message."""

    def __init__(self, row_index: int, cause: str) -> None:
        super().__init__(cause)
        self.row_index = row_index


def normalize_token(cell: str | None) -> str:
    """Strip `cell` and normalize its Unicode, so that cells which render identically compare equal."""
    cell = (cell or "").strip().strip("\0")
    return cell if cell.isascii() else unicodedata.normalize("NFC", cell).replace("\xa0", " ").replace("\u202f", " ")


def create_dictionary_column(codes: NDArray[np.int32], cells: Iterable[str | None]) -> DictionaryColumn:
    """Return the column whose `codes` index the normalized `cells`."""
    return DictionaryColumn(codes, list(map(normalize_token, cells)))


def encode_as_text(values: NDArray[Any]) -> DictionaryColumn:
    """Dictionary-encode the text form of `values`."""
    distinct, first_indices, codes = np.unique(values, return_index=True, return_inverse=True)
    order = np.argsort(first_indices)
    cells = np.strings.decode(distinct[order], errors="replace") if values.dtype.kind == "S" else distinct[order]
    texts = cells.astype(str).tolist()
    if values.dtype.kind == "f":
        texts = [text.removesuffix(".0") for text in texts]
    return create_dictionary_column(np.argsort(order).astype(np.int32)[codes], texts)


def create_batch(columns: Sequence[ColumnChunk], row_count: int) -> Batch:
    """Return a batch of `columns`, each of which has `row_count` cells."""
    return create_batch_from_matrix(np.zeros((row_count, len(columns)), order="F"), dict(enumerate(columns)))


def create_batch_from_matrix(numbers: NDArray[Any], columns: Mapping[int, ColumnChunk]) -> Batch:
    """Return a batch of `numbers`, with `columns` replacing those at their keys. `numbers` may be overwritten."""
    numbers = numbers.astype(np.float64, copy=False) if columns else numbers
    texts, timestamps = dict[int, DictionaryColumn](), dict[int, TimestampColumn]()
    for index, cells in sorted(columns.items()):
        if isinstance(cells, DictionaryColumn):
            numbers[:, index], texts[index] = cells.codes, cells
        elif isinstance(cells, TimestampColumn):
            timestamps[index] = cells
        else:
            numbers[:, index] = cells
    return Batch(numbers, _build_string_columns(texts) if texts else NO_STRING_COLUMNS, timestamps)


def _build_string_columns(texts: dict[int, DictionaryColumn]) -> StringColumns:
    tokens = [cell for cells in texts.values() for cell in cells.tokens]
    return StringColumns(
        np.array(list(texts)),
        np.cumsum([0, *(len(cells.tokens) for cells in texts.values())]),
        np.arange(len(tokens), dtype=np.int32),
        np.concatenate([np.bincount(cells.codes) for cells in texts.values()], dtype=np.int32),
        tokens,
    )
