"""Convert Arrow arrays to column chunks.

Arrow's conversions (`to_numpy`, `pyarrow.array`, a Python scalar as an operand) import pandas, so none is used.
"""

import re
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import DTypeLike, NDArray

from harness.datasets.cells.date_arrays import parse_timestamps
from harness.datasets.cells.missing import MISSING_IN_NUMBERS
from harness.datasets.cells.prefilter import may_be_number_or_date
from harness.datasets.dataset import Floats
from harness.datasets.limits import MAX_EXACT_INTEGER
from harness.datasets.reader import ColumnChunk, DictionaryColumn, TimestampColumn, create_dictionary_column

_MISSING = f"^(?:{'|'.join(map(re.escape, sorted(MISSING_IN_NUMBERS)))})$"


def view_values(array: pa.Array, dtype: DTypeLike) -> NDArray[Any]:
    """Return the values with no copy. Those of null cells are arbitrary."""
    return np.frombuffer(array.buffers()[1], dtype, array.offset + len(array))[array.offset :]


def unpack_bitmap(array: pa.Array, buffer_index: int) -> NDArray[np.bool_]:
    """Return the bitmap in buffer `buffer_index` of `array` as booleans. Buffer 0 is the validity bitmap."""
    bitmap = np.frombuffer(array.buffers()[buffer_index], np.uint8)
    return np.unpackbits(bitmap, count=array.offset + len(array), bitorder="little")[array.offset :].view(np.bool_)


def fill_nulls_with_nan(values: Floats, array: pa.Array) -> Floats:
    """Return `values` with NaN wherever `array` is null."""
    return np.where(unpack_bitmap(array, 0), values, np.nan) if array.null_count else values


def cast_to_floats(array: pa.Array) -> Floats:
    """Return `array` as float64, with NaN for null."""
    array = array.cast(pa.float64(), safe=False)
    return fill_nulls_with_nan(view_values(array, np.float64), array)


def are_exact_numbers(values: Floats) -> bool:
    """Return whether some value is not NaN, and all finite ones are below MAX_EXACT_INTEGER in magnitude."""
    max_magnitude = max(np.fmax.reduce(values), -np.fmin.reduce(values))
    if max_magnitude == np.inf:
        max_magnitude = np.abs(values[np.isfinite(values)]).max(initial=0)
    return bool(max_magnitude < MAX_EXACT_INTEGER)


def dictionary_encode_text(text: pa.Array) -> DictionaryColumn:
    """Dictionary-encode the string array `text`. Null becomes the empty token."""
    encoded = pc.dictionary_encode(text, null_encoding="encode")
    return create_dictionary_column(view_values(encoded.indices, np.int32), encoded.dictionary.to_pylist())


def parse_or_encode_text(text: pa.Array) -> ColumnChunk:
    """Return `text` as numbers or timestamps if all its cells parse as such, and dictionary-encoded otherwise."""
    encoded = pc.dictionary_encode(pc.coalesce(text, _create_empty_strings(len(text))) if text.null_count else text)
    codes = view_values(encoded.indices, np.int32)
    cells = parse_numbers_or_dates(encoded.dictionary, None, codes)
    return create_dictionary_column(codes, encoded.dictionary.to_pylist()) if cells is None else cells


def take_strings(token_bytes: NDArray[np.uint8], offsets: NDArray[np.int32], indices: NDArray[np.int32]) -> pa.Array:
    """Return the strings at `indices`, where `offsets` delimits the strings in `token_bytes`."""
    text = pa.Array.from_buffers(
        pa.string(), len(offsets) - 1, [None, pa.py_buffer(offsets), pa.py_buffer(token_bytes)]
    )
    return text.take(pa.Array.from_buffers(pa.int32(), len(indices), [None, pa.py_buffer(indices)]))


def parse_numbers_or_dates(
    text: pa.Array, decimal_mark: str | None, codes: NDArray[np.int32] | None = None
) -> Floats | TimestampColumn | None:
    """Parse `text`, or return None unless its present cells are all plain numbers with `decimal_mark`, or all dates.

    With `codes`, `text` is a dictionary, and the result has one value for each code.
    """
    if not all(map(may_be_number_or_date, text[:3].to_pylist())):
        return None
    text = pc.ascii_trim_whitespace(text)
    is_present = np.ones(len(text), bool)
    if (np.diff(_get_offsets(text)) <= max(map(len, MISSING_IN_NUMBERS))).any():
        present = pc.invert(pc.match_substring_regex(text, _MISSING, ignore_case=True))
        text, is_present = text.filter(present), unpack_bitmap(present, 1)
    if not len(text):
        return None

    def expand_to_cells(values: Floats) -> Floats:
        if len(values) < len(is_present):
            values, present = np.full(len(is_present), np.nan), values
            values[is_present] = present
        return values if codes is None else values.take(codes)

    if (numbers := _parse_plain_numbers(text, decimal_mark)) is not None:
        return expand_to_cells(numbers)
    if not (seconds_by_order := _parse_timestamp_array(text)):
        return None
    expanded_by_id = {
        id(values): expand_to_cells(values)
        for values in {id(seconds): seconds for seconds in seconds_by_order.values()}.values()
    }
    return TimestampColumn({order: expanded_by_id[id(values)] for order, values in seconds_by_order.items()})


def _parse_plain_numbers(text: pa.Array, decimal_mark: str | None) -> Floats | None:
    try:
        # Arrow's cast continues slowly after a failure, so a few cells are tried first.
        for part in (text[:4], text):
            if decimal_mark == ",":
                # Beside decimal commas a point may group thousands, so it must fail the cast.
                part = pc.replace_substring(pc.replace_substring(part, ".", "?"), ",", ".")
            values = cast_to_floats(part)
    except pa.ArrowInvalid:
        return None
    return values if are_exact_numbers(values) and not np.isnan(values).any() else None


def _parse_timestamp_array(text: pa.Array) -> dict[str, Floats]:
    offsets = _get_offsets(text)
    data = np.frombuffer(text.buffers()[2], np.uint8, offsets[-1])
    digits = data - np.uint8(ord("0"))
    zeroed = data - digits * (digits < 10)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(zeroed)]
    runs = pc.run_end_encode(pa.Array.from_buffers(pa.string(), len(text), buffers))  # Faster than hashing each cell.
    patterns = pc.dictionary_encode(runs.values)
    codes = np.repeat(view_values(patterns.indices, np.int32), np.diff(view_values(runs.run_ends, np.int32), prepend=0))
    return parse_timestamps(digits, offsets[:-1], codes, patterns.dictionary)


def _get_offsets(text: pa.Array) -> NDArray[np.int32]:
    return np.frombuffer(text.buffers()[1], np.int32, text.offset + len(text) + 1)[text.offset :]


def _create_empty_strings(count: int) -> pa.Array:
    return pa.Array.from_buffers(pa.string(), count, [None, pa.py_buffer(bytes(4 * count + 4)), pa.py_buffer(b"")])
