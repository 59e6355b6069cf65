"""Convert cells to float64, once their column's kind is known. Each distinct token is converted once."""

import math
import re
import unicodedata
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from decimal import Decimal
from functools import cache, cached_property

import numpy as np

from harness.datasets.cells.dates import parse_timestamp
from harness.datasets.cells.missing import MISSING_IN_TEXT
from harness.datasets.cells.notation import parse_number
from harness.datasets.columns.token_cache import TokenCache
from harness.datasets.dataset import Floats
from harness.datasets.reader import Batch, ColumnChunk, DictionaryColumn, TimestampColumn
from harness.datasets.schema import Column

BOOLEAN_VALUES = {"false": Decimal(0), "true": Decimal(1)}
_UNPADDED_INTEGER = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.0+)?")
_UNSEEN_CODE = -1.0
"""No category has this code."""
type Normalizer = Callable[[str], Decimal | str]


def parse_cell(cell: str, column: Column) -> Decimal | None:
    """Return the exact value of a cell in a column of numbers or dates, or None."""
    if column.kind == "date":
        return parse_timestamp(cell, column.notation)
    value = parse_number(cell, column.notation)
    return BOOLEAN_VALUES.get(cell.lower()) if value is None else value


class ColumnConverter:
    """Converts chunks of one column to float64."""

    def __init__(self, column: Column, normalize: Normalizer | None = None) -> None:
        """With `normalize`, an unknown cell matches the category with the same key, if that is unique."""
        self._column, self._normalize = column, normalize
        is_text = column.kind == "text"
        self._codes = {label: code for code, label in enumerate(column.labels)} if is_text else {}
        self._ranked_values = [] if is_text else list(map(Decimal, column.labels))

    def __call__(self, cells: ColumnChunk) -> Floats:
        if not isinstance(cells, DictionaryColumn):
            return cells.seconds_by_order[self._column.notation] if isinstance(cells, TimestampColumn) else cells
        return np.array(list(map(self.convert_cell, cells.tokens)), np.float64).take(cells.codes)

    def convert_cell(self, cell: str) -> float:
        """Return the category code, the value or the rank of `cell`, or NaN if it has none."""
        return self._encode_category(cell) if self._column.kind == "text" else self._convert_ordinal(cell)

    def _encode_category(self, cell: str) -> float:
        if cell in self._codes:
            return self._codes[cell]
        if self._normalize is None or _is_missing_category(cell):
            return np.nan
        return self._codes_by_value.get(self._normalize(cell), np.nan)

    @cached_property
    def _codes_by_value(self) -> dict[Decimal | str, float]:
        assert self._normalize
        codes = [(self._normalize(label), code) for label, code in self._codes.items()]
        counts = Counter(value for value, _ in codes)
        return {value: code for value, code in codes if counts[value] == 1}

    def _convert_ordinal(self, cell: str) -> float:
        value = parse_cell(cell, self._column)
        if value is None:
            return np.nan
        if not self._ranked_values:
            return float(value)
        rank = bisect_left(self._ranked_values, value)
        return rank if self._ranked_values[rank : rank + 1] == [value] else rank - 0.5


class BlockConverter:
    """Converts batches to float64 blocks of the leading `columns`."""

    def __init__(self, columns: Sequence[Column], normalize: Normalizer | None = None) -> None:
        self._column_count, self._token_cache = len(columns), TokenCache()
        self._get_converter = cache(lambda index: ColumnConverter(columns[index], normalize))
        self._is_text = np.array([column.kind == "text" for column in columns], bool)
        self.unseen_counts = np.zeros(len(columns), np.int64)
        """For each column, the cells so far that were neither a known category nor missing."""

    def __call__(self, batch: Batch) -> Floats:
        """Return the block for `batch`. `batch.numbers` may be overwritten."""
        numbers, strings, timestamps = batch.take_first_columns(self._column_count)
        block = numbers.astype(np.float64, copy=False)
        if len(strings.column_indices):
            values = self._token_cache.lookup_values(strings, self._convert_cell)
            entry_columns = np.repeat(strings.column_indices, np.diff(strings.entry_offsets))
            is_unseen = (values == _UNSEEN_CODE) & self._is_text[entry_columns]
            np.add.at(self.unseen_counts, entry_columns[is_unseen], strings.cell_counts[is_unseen])
            values[is_unseen] = np.nan
            entries = numbers.T[strings.column_indices].astype(np.intp)
            entries += strings.entry_offsets[:-1, None]
            block.T[strings.column_indices] = values.take(entries)
        for index, cells in timestamps.items():
            block[:, index] = self._get_converter(index)(cells)
        return block

    def _convert_cell(self, index: int, _code: int, cell: str) -> float:
        value = self._get_converter(index).convert_cell(cell)
        return _UNSEEN_CODE if self._is_text[index] and math.isnan(value) and not _is_missing_category(cell) else value


def find_near_duplicates(labels: Iterable[str]) -> tuple[str, str] | None:
    """Return two `labels` that differ only in case or a final period, or None. Single letters are exempt."""
    label_by_key: dict[str, str] = {}
    for label in labels:
        if len(key := _normalize_label(label)) > 1 and label_by_key.setdefault(key, label) != label:
            return label_by_key[key], label
    return None


def _normalize_label(cell: str) -> str:
    return unicodedata.normalize("NFKC", cell).casefold().removesuffix(".")


def _is_missing_category(cell: str) -> bool:
    return cell == "NA" or cell.lower() in MISSING_IN_TEXT


def normalize_category(cell: str) -> Decimal | str:
    """Return a key that ignores how programs rewrite a value: OSLO is Oslo, 2.0 is 2, and true is 1. 02 is not 2."""
    return (
        Decimal(cell) if _UNPADDED_INTEGER.fullmatch(cell) else BOOLEAN_VALUES.get(cell.lower(), _normalize_label(cell))
    )


def normalize_any_number(cell: str) -> Decimal | str:
    """Return the key of schema version 1, under which all forms of an unsigned number are equal."""
    value = parse_cell(cell, Column("number", ".")) if cell.replace(".", "", 1).isalnum() else None
    return _normalize_label(cell) if value is None else value
