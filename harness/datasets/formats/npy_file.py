"""The NumPy .npy reader, for a matrix or a vector of records. The file is never unpickled or memory-mapped."""

import io
import math
import tokenize
from collections.abc import Collection, Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from harness.datasets.column_names import generate_column_names
from harness.datasets.limits import MAX_EXACT_INTEGER, MAX_ROW_BYTES, ReaderBudget, check_column_count, check_row_count
from harness.datasets.options import Reading
from harness.datasets.reader import (
    Batch,
    ColumnChunk,
    InputFile,
    TableReader,
    TargetOrSchema,
    create_batch,
    create_batch_from_matrix,
    encode_as_text,
)
from harness.errors import InputError

_NUMERIC_DTYPE_KINDS, _TEXT_DTYPE_KINDS = "biuf", "USM"


class NpyFile(TableReader):
    format_description, is_columnar = "NumPy", True

    def __init__(
        self, input_file: InputFile, target_or_schema: TargetOrSchema, budget: ReaderBudget, reading: Reading
    ) -> None:
        super().__init__(input_file, target_or_schema, budget, reading)
        with input_file.open() as file:
            shape, self._is_fortran_order, self._dtype = self._read_header(file)
            self._data_offset = file.tell()
            stored_bytes = file.seek(0, io.SEEK_END) - self._data_offset
        fields = self._dtype.names
        if len(shape) != (1 if fields else 2) or min(shape) < 0:
            raise InputError(f"{self.file_name}: the array's shape is {shape}, and a table has rows and columns")
        self._row_count, column_count = shape[0], len(fields) if fields else shape[1]
        check_row_count(self._row_count, self.file_name)
        check_column_count(column_count, self.file_name)
        self._row_bytes = self._dtype.itemsize * math.prod(shape[1:])
        if self._row_bytes > MAX_ROW_BYTES:
            raise InputError(f"{self.file_name}: a row is longer than 2 MB, which is the limit")
        if self._dtype.hasobject:
            raise InputError(
                f"{self.file_name}: the array contains Python objects, which are not loaded; save it as numbers"
            )
        if stored_bytes != self._row_count * self._row_bytes:
            raise InputError(
                f"{self.file_name}: the array has {self._row_count * self._row_bytes:,} bytes and the file has "
                f"{stored_bytes:,}, so it is truncated or contains several arrays"
            )
        self.has_header = bool(fields)
        self.column_names = [name.strip() for name in fields] if fields else generate_column_names(column_count)
        self._column_dtypes = [self._dtype[name] for name in fields] if fields else [self._dtype] * column_count
        self.stored_kinds = {
            index: "number"
            for index, column_dtype in enumerate(self._column_dtypes)
            if _is_float64_safe_dtype(column_dtype)
        }
        self.string_columns = {position for position, dtype in enumerate(self._column_dtypes) if dtype.kind in "US"}

    def iter_batches(self, column_indices: Sequence[int], text_columns: Collection[int]) -> Iterator[Batch]:
        for position in column_indices:
            dtype = self._column_dtypes[position]
            if dtype.kind not in _NUMERIC_DTYPE_KINDS + _TEXT_DTYPE_KINDS or not dtype.itemsize:
                raise InputError(
                    f"{self.file_name}, column {self.column_names[position]!r}: its type, {str(dtype)[:60]!r}, "
                    "is not a number, a date or text; convert the column, or ignore it"
                )
        text_indices = [index for index, position in enumerate(column_indices) if position in text_columns]
        batch_row_count = max(1, self._budget.chunk_bytes * 2 // max(self._row_bytes, 4 * len(self.column_names), 1))
        with self._input_file.open() as file:
            for start in range(0, self._row_count, batch_row_count):
                rows = self._read_rows(file, start, min(batch_row_count, self._row_count - start), column_indices)
                if rows.ndim == 2 and _are_exact_in_float64(rows):
                    yield create_batch_from_matrix(
                        rows, {index: encode_as_text(rows[:, index]) for index in text_indices}
                    )
                else:
                    columns = (
                        rows.T if rows.ndim == 2 else [rows[rows.dtype.names[position]] for position in column_indices]
                    )
                    cells = [
                        _convert_column(column, position in text_columns)
                        for position, column in zip(column_indices, columns, strict=True)
                    ]
                    yield create_batch(cells, len(rows))

    def _read_header(self, file: BinaryIO) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
        try:
            version = npy.read_magic(file)
            if version not in ((1, 0), (2, 0)):
                raise ValueError("only versions 1 and 2 are read; use Latin-1 names for fields")
            length_bytes = 2 * version[0]
            length = file.read(length_bytes)
            if int.from_bytes(length, "little") > MAX_ROW_BYTES:
                raise ValueError("it is longer than 2 MB")
            file.seek(-len(length), io.SEEK_CUR)
            read_array_header = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
            return read_array_header(file, max_header_size=MAX_ROW_BYTES)
        except (
            ValueError,
            TypeError,
            IndexError,
            SyntaxError,
            RecursionError,
            MemoryError,
            tokenize.TokenError,
        ) as error:
            cause = " ".join(str(error).split())[:100]
            raise InputError(f"{self.file_name}: the .npy header cannot be read ({cause})") from None

    def _read_rows(self, file: BinaryIO, start: int, row_count: int, positions: Sequence[int]) -> Any:
        """Return `row_count` rows from `start`: complete records, or a matrix of the columns position `positions`."""

        def read_items(first_item: int, item_count: int) -> NDArray[Any]:
            file.seek(self._data_offset + first_item * self._dtype.itemsize)
            return np.frombuffer(file.read(item_count * self._dtype.itemsize), self._dtype, item_count)

        if self.has_header:
            return read_items(start, row_count)
        if self._is_fortran_order:
            return np.array([read_items(position * self._row_count + start, row_count) for position in positions]).T
        return (
            read_items(start * len(self.column_names), row_count * len(self.column_names))
            .reshape(row_count, -1)
            .take(positions, axis=1)
        )


def _is_float64_safe_dtype(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in _NUMERIC_DTYPE_KINDS and dtype.itemsize <= (8 if dtype.kind == "f" else 4)


def _are_exact_in_float64(values: NDArray[Any]) -> bool:
    """Return whether float64 represents all `values` exactly."""
    if values.dtype.kind not in "iu":
        return _is_float64_safe_dtype(values.dtype)
    return max(int(values.max()), -int(values.min())) < MAX_EXACT_INTEGER


def _convert_column(values: NDArray[Any], is_text: bool) -> ColumnChunk:
    return values.astype(np.float64) if _are_exact_in_float64(values) and not is_text else encode_as_text(values)
