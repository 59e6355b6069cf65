"""Write predictions as Parquet, one row group at a time.

Arrays are built from buffers, because `pyarrow.array` imports pandas, which a small memory budget cannot afford.
"""

from collections.abc import Sequence
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from harness.errors import InputError
from sim.units import format_size

_MAX_ROW_GROUP_ROWS = 2**20
_COLUMN_CHUNK_METADATA_BYTES = 1400
"""What the writer retains for each column of each row group until it closes: about 1,200 bytes, plus a margin."""


class ParquetPredictionWriter:
    """The first column holds labels as strings, or float64 if `classes` is empty. All others are float64.

    Half of `memory_bytes` buffers a row group, and the other half bounds the footer.
    """

    def __init__(self, file: BinaryIO, column_names: Sequence[str], classes: Sequence[str], memory_bytes: int) -> None:
        self._labels = _build_string_array(classes) if classes else None
        types = [pa.float64()] * len(column_names)
        if classes:
            types[0] = pa.dictionary(pa.int32(), pa.string())
        self._schema = pa.schema(zip(column_names, types, strict=True))
        # Without the stored Arrow schema, readers see plain strings and not a dictionary type.
        self._writer = pq.ParquetWriter(
            file, self._schema, use_dictionary=list(column_names[:1]) if classes else False, store_schema=False
        )
        capacity = min(_MAX_ROW_GROUP_ROWS, max(1, memory_bytes // 2 // (8 * len(column_names))))
        self._buffer, self._buffered_row_count = np.empty((len(column_names), capacity)), 0
        self._footer_bytes, self._max_footer_bytes = 0, memory_bytes // 2

    def write_rows(self, predictions: NDArray[Any], extra_columns: NDArray[np.float64]) -> None:
        """Append `predictions` (class indices or values) beside `extra_columns` (rows × columns)."""
        capacity, start = self._buffer.shape[1], 0
        while start < len(predictions):
            stop = min(len(predictions), start + capacity - self._buffered_row_count)
            destination = self._buffer[:, self._buffered_row_count : self._buffered_row_count + stop - start]
            destination[0], destination[1:] = predictions[start:stop], extra_columns[start:stop].T
            self._buffered_row_count += stop - start
            start = stop
            if self._buffered_row_count == capacity:
                self._check_footer_size()
                self.flush()

    def flush(self) -> None:
        """Write the buffered rows as a row group."""
        if not self._buffered_row_count:
            return
        columns = self._buffer[:, : self._buffered_row_count]
        arrays = list(map(_wrap_array, columns))
        if self._labels is not None:
            arrays[0] = pa.DictionaryArray.from_arrays(_wrap_array(columns[0].astype(np.int32)), self._labels)
        self._writer.write_batch(pa.RecordBatch.from_arrays(arrays, schema=self._schema), _MAX_ROW_GROUP_ROWS)
        self._buffered_row_count = 0

    def close(self) -> None:
        """Write the footer. Rows that were not flushed are discarded."""
        self._writer.close()

    def _check_footer_size(self) -> None:
        self._footer_bytes += _COLUMN_CHUNK_METADATA_BYTES * len(self._buffer)
        if self._footer_bytes > self._max_footer_bytes:
            raise InputError(
                f"the Parquet footer for {len(self._buffer):,} columns needs more than the "
                f"{format_size(self._max_footer_bytes)} available to it; raise --memory, or write a CSV file"
            )


def _wrap_array(values: NDArray[Any]) -> pa.Array:
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, pa.py_buffer(values)])


def _build_string_array(strings: Sequence[str]) -> pa.Array:
    encoded = [string.encode() for string in strings]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded))]
    return pa.Array.from_buffers(pa.string(), len(strings), buffers)
