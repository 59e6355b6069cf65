"""Parse chunks of CSV into batches.

Columns that appear to contain plain numbers are parsed during tokenizing. Any other column is examined separately, and
may still prove to be numbers or dates.
"""

from collections.abc import Collection, Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from harness.datasets.cells.float_parsing import parse_plain_number
from harness.datasets.cells.missing import MISSING_IN_NUMBERS, MISSING_IN_TEXT
from harness.datasets.cells.prefilter import may_be_number_or_date
from harness.datasets.dataset import Floats
from harness.datasets.delimited.rows import RowFormat, tokenize_with_fallback
from harness.datasets.delimited.tokenizer import (
    NUMBER_ROLE,
    SKIP_ROLE,
    STRING_ROLE,
    Integers,
    TokenizedChunk,
    dictionary_encode_columns,
    downcast_numbers,
)
from harness.datasets.limits import MAX_EXACT_INTEGER
from harness.datasets.reader import NO_STRING_COLUMNS, Batch, StringColumns, TimestampColumn, normalize_token
from harness.datasets.text import TextChunk
lazy from harness.datasets.arrow_columns import parse_numbers_or_dates, take_strings  # Most files never need Arrow.

_SWAP_DECIMAL_MARKS = str.maketrans(".,", ",.")  # Beside decimal commas a point may group thousands, so it must fail.
_PROBE_ROW_COUNT, _PROBE_TOKEN_COUNT = 16, 4
_NUMBER_OR_MISSING, _MISSING_IF_NUMERIC, _TEXT = range(3)
"""A token is a number or missing in any column, or is missing only in a numeric column, or is text."""


class ChunkParser:
    def __init__(
        self,
        row_format: RowFormat,
        decimal_mark: str | None,
        positions: Sequence[int],
        text_columns: Collection[int],
        code_candidates: set[int],
    ) -> None:
        """The positions of columns whose numbers may be codes are added to `code_candidates`."""
        self._row_format, self._decimal_mark, self._code_candidates = row_format, decimal_mark, code_candidates
        self._is_text = np.array([position in text_columns for position in positions])
        self._positions = np.array(positions, np.intp)
        self._is_in_order = list(positions) == list(range(row_format.column_count))
        # The roles are a prediction that affects only the speed, so threads may race on them.
        self._roles = np.full(row_format.column_count, SKIP_ROLE, np.int8)
        self._roles[self._positions] = np.where(self._is_text, STRING_ROLE, NUMBER_ROLE)

    def __call__(self, chunk: TextChunk) -> Batch:
        """The batch has no rows if `chunk` has only blank lines."""
        roles = self._roles.copy()
        tokenized = tokenize_with_fallback(chunk, self._row_format, self._decimal_mark, roles)
        while len(tokenized.numbers) and len(tokenized.offsets) > 2 and not self._resolve_roles(tokenized, roles):
            tokenized = tokenize_with_fallback(chunk, self._row_format, self._decimal_mark, roles)
        self._code_candidates.update(np.flatnonzero(tokenized.has_code_syntax).tolist())
        indices = np.flatnonzero(roles[self._positions] == STRING_ROLE)
        strings, timestamps = NO_STRING_COLUMNS, dict[int, TimestampColumn]()
        if len(tokenized.numbers) and len(indices):
            values = self._parse_string_columns(tokenized, indices)
            timestamps = {index: cells for index, cells in values.items() if isinstance(cells, TimestampColumn)}
            self._code_candidates.update(self._positions[list(values.keys() - timestamps.keys())].tolist())
            strings = self._build_string_columns(
                tokenized, indices[~np.isin(indices, list(values))] if values else indices
            )
        numbers = tokenized.numbers if self._is_in_order else tokenized.numbers.take(self._positions, axis=1)
        return Batch(downcast_numbers(numbers), strings, timestamps)

    def _resolve_roles(self, tokenized: TokenizedChunk, roles: NDArray[np.int8]) -> bool:
        """Convert the tokens of numeric columns, or change their `roles`. Return False to request tokenizing again."""
        # The first rows identify most text columns, whose remaining tokens then need no classification.
        for rows in (slice(_PROBE_ROW_COUNT), slice(None)):
            columns = np.flatnonzero((roles == NUMBER_ROLE) & tokenized.token_ids[:, rows].any(axis=1))
            if not len(columns):
                continue
            token_ids = tokenized.token_ids[columns, rows]
            token_classes, values = np.full(len(tokenized.offsets), -1, np.int8), np.empty(len(tokenized.offsets))
            distinct_ids = _find_unique_tokens(token_ids, tokenized)
            token_classes[distinct_ids], values[distinct_ids] = zip(
                *map(self._classify_token, tokenized.decode_tokens(distinct_ids)), strict=True
            )
            cell_classes = token_classes.take(token_ids)
            text_positions = columns[(cell_classes == _TEXT).any(axis=1)]
            roles[text_positions] = self._roles[text_positions] = STRING_ROLE
            if not tokenized.token_ids[text_positions].all():
                return False
        if not len(columns):
            return True
        if not np.isnan(values[distinct_ids]).all():
            column_indices, row_indices = np.nonzero(token_ids)
            tokenized.numbers[row_indices, columns[column_indices]] = values.take(
                token_ids[column_indices, row_indices]
            )
        # In a column with no number, a token such as None may still be a category.
        ambiguous_positions = columns[(cell_classes == _MISSING_IF_NUMERIC).any(axis=1)]
        text_positions = ambiguous_positions[np.isnan(tokenized.numbers[:, ambiguous_positions]).all(axis=0)]
        roles[text_positions] = STRING_ROLE
        return bool(tokenized.token_ids[text_positions].all())

    def _classify_token(self, token: str) -> tuple[int, float]:
        value = parse_plain_number(token.translate(_SWAP_DECIMAL_MARKS) if self._decimal_mark == "," else token)
        if value is not None and abs(value) < MAX_EXACT_INTEGER:
            return _NUMBER_OR_MISSING, value
        token = token.strip().lower()
        if token in MISSING_IN_TEXT:
            return _NUMBER_OR_MISSING, np.nan
        return _MISSING_IF_NUMERIC if token in MISSING_IN_NUMBERS else _TEXT, np.nan

    def _parse_string_columns(
        self, tokenized: TokenizedChunk, indices: NDArray[np.intp]
    ) -> dict[int, Floats | TimestampColumn]:
        """Return the string columns that parse as numbers or dates, and write the numbers to `tokenized`."""
        indices = indices[~self._is_text[indices]]
        leading_ids = tokenized.token_ids[self._positions[indices], :_PROBE_TOKEN_COUNT]
        distinct_ids, may_parse = _find_unique_tokens(leading_ids, tokenized), np.zeros(len(tokenized.offsets), bool)
        may_parse[distinct_ids] = list(map(may_be_number_or_date, tokenized.decode_tokens(distinct_ids)))
        if not len(indices := indices[may_parse[leading_ids].all(axis=1)]):
            return {}
        parsed_columns, (entry_offsets, token_ids, _) = (
            {},
            dictionary_encode_columns(tokenized, self._positions[indices]),
        )
        for index, (start, stop) in zip(indices.tolist(), pairwise(entry_offsets), strict=True):
            codes = tokenized.numbers[:, self._positions[index]]
            text = take_strings(tokenized.token_bytes, tokenized.offsets, token_ids[start:stop])
            if (cells := parse_numbers_or_dates(text, self._decimal_mark, codes.astype(np.int32))) is not None:
                parsed_columns[index], codes[:] = cells, 0 if isinstance(cells, TimestampColumn) else cells
        return parsed_columns

    def _build_string_columns(self, tokenized: TokenizedChunk, indices: NDArray[np.intp]) -> StringColumns:
        entry_offsets, token_ids, counts = dictionary_encode_columns(tokenized, self._positions[indices])
        distinct_ids, token_indices = (
            _find_unique_tokens(token_ids, tokenized),
            np.empty(len(tokenized.offsets), np.int32),
        )
        token_indices[distinct_ids] = np.arange(len(distinct_ids))
        return StringColumns(
            indices,
            entry_offsets,
            token_indices.take(token_ids),
            counts,
            list(map(normalize_token, tokenized.decode_tokens(distinct_ids))),
        )


def _find_unique_tokens(token_ids: Integers, tokenized: TokenizedChunk) -> Integers:
    """Return the distinct non-zero `token_ids`, in ascending order."""
    is_present = np.zeros(len(tokenized.offsets), bool)
    is_present[token_ids], is_present[0] = True, False
    return np.flatnonzero(is_present).astype(np.int32)
