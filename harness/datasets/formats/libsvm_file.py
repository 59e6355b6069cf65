"""The LIBSVM reader, for lines of `label qid:7 index:value ... # comment`.

An index that a row leaves out has the value 0, or is missing for a model from XGBoost. Only the entire file shows how
many features there are, so it is parsed once into a scratch file of sparse rows, from which batches are filled.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from algorithms.tables.limits import MAX_FEATURES
from harness.datasets.cells.float_parsing import parse_plain_number
from harness.datasets.dataset import Floats
from harness.datasets.formats.libsvm_tokenizer import find_tokens
from harness.datasets.formats.spill import SpillFile
from harness.datasets.limits import ReaderBudget, check_row_count
from harness.datasets.options import Reading
from harness.datasets.reader import (
    Batch,
    InputFile,
    TableReader,
    TargetOrSchema,
    create_batch_from_matrix,
    encode_as_text,
)
from harness.datasets.schema import Schema
from harness.datasets.text import TextChunk, iter_text_chunks
from harness.errors import InputError

LABEL_COLUMN = "label"
_FEATURE = re.compile(r"f(0|[1-9][0-9]{0,4})")
_TOKEN = re.compile(rb"[^ \t\n#]*")
_NOT_FINITE = re.compile(r"[+-]?(?:nan|inf(?:inity)?)", re.IGNORECASE | re.ASCII)


class _SparseRows(NamedTuple):
    line_numbers: NDArray[np.intp]
    labels: Floats
    """NaN where a row has none."""
    row_indices: NDArray[np.int32]
    """The row of each index:value pair."""
    feature_indices: NDArray[np.int64]
    values: Floats


class LibsvmFile(TableReader):
    format_description, is_columnar = "LIBSVM", True

    def __init__(
        self, input_file: InputFile, target_or_schema: TargetOrSchema, budget: ReaderBudget, reading: Reading
    ) -> None:
        super().__init__(input_file, target_or_schema, budget, reading)
        self._spill = SpillFile[_SparseRows](budget.scratch_directory)
        try:
            self._feature_indices = (
                self._match_schema_indices(target_or_schema)
                if isinstance(target_or_schema, Schema)
                else self._infer_feature_indices()
            )
        except BaseException:
            self.close()
            raise
        self.column_names = [LABEL_COLUMN, *(f"f{index}" for index in self._feature_indices)]
        self.stored_kinds = dict.fromkeys(range(len(self.column_names)), "number")

    def iter_batches(self, column_indices: Sequence[int], text_columns: Collection[int]) -> Iterator[Batch]:
        # The last entry stands for every index that the table lacks.
        columns = np.full(max(self._feature_indices, default=0) + 2, -1)
        for column, position in enumerate(column_indices):
            if position:
                columns[self._feature_indices[position - 1]] = column
        text_indices = [column for column, position in enumerate(column_indices) if position in text_columns]
        label_indices = [column for column, position in enumerate(column_indices) if not position]
        batch_row_count = max(1, self._budget.chunk_bytes // len(column_indices) // 2)
        fill_value = np.nan if self._absent_entries == "missing" else 0.0
        for sparse_rows in self._spill:
            pair_columns = columns.take(sparse_rows.feature_indices, mode="clip")
            is_selected = pair_columns >= 0
            rows, values, pair_columns = (
                sparse_rows.row_indices[is_selected],
                sparse_rows.values[is_selected],
                pair_columns[is_selected],
            )
            for start in range(0, len(sparse_rows.labels), batch_row_count):
                pairs = slice(*np.searchsorted(rows, [start, start + batch_row_count]))
                numbers = np.full(
                    (min(batch_row_count, len(sparse_rows.labels) - start), len(column_indices)), fill_value
                )
                numbers[rows[pairs] - start, pair_columns[pairs]] = values[pairs]
                numbers[:, label_indices] = sparse_rows.labels[start : start + batch_row_count, None]
                yield create_batch_from_matrix(
                    numbers, {column: encode_as_text(numbers[:, column]) for column in text_indices}
                )

    def close(self) -> None:
        self._spill.close()

    def _format_row_location(self, row_index: int) -> str:
        for sparse_rows in self._spill:
            if row_index < len(sparse_rows.line_numbers):
                break
            row_index -= len(sparse_rows.line_numbers)
        return f"line {sparse_rows.line_numbers[row_index]}"

    def _infer_feature_indices(self) -> list[int]:
        """Parse the file and return its range of feature indices, which starts at 1 unless 0 occurs."""
        min_index, max_index = 1, 0
        for sparse_rows in self._parse_and_spill():
            min_index, max_index = (
                int(sparse_rows.feature_indices.min(initial=min_index)),
                int(sparse_rows.feature_indices.max(initial=max_index)),
            )
            self._reject_indices(
                sparse_rows,
                sparse_rows.feature_indices > MAX_FEATURES,
                f"is past the limit of {MAX_FEATURES:,} features",
            )
        return list(range(min_index, max_index + 1))

    def _match_schema_indices(self, schema: Schema) -> list[int]:
        """Parse the file and return the feature indices of `schema`. No tree splits on any other index."""
        if invalid_name := next((name for name in schema.feature_names if not _FEATURE.fullmatch(name)), None):
            raise InputError(
                f"{self.file_name}: this LIBSVM file has features named f1, f2 and so on, but no {invalid_name!r}"
            )
        indices = [int(name[1:]) for name in schema.feature_names]
        for sparse_rows in self._parse_and_spill():
            if self._absent_entries == "unknown":
                entry_counts = np.bincount(
                    sparse_rows.row_indices[np.isin(sparse_rows.feature_indices, indices)],
                    minlength=len(sparse_rows.line_numbers),
                )
                for line in sparse_rows.line_numbers[entry_counts < len(indices)][:1]:
                    self._check_absent_entry(line)
            if "f0" not in schema.column_names:
                self._reject_indices(
                    sparse_rows,
                    sparse_rows.feature_indices == 0,
                    "is not in the training file, whose indices count from 1",
                )
        return indices

    def _parse_and_spill(self) -> Iterator[_SparseRows]:
        row_count = 0
        for chunk in iter_text_chunks(self._input_file, self._budget.chunk_bytes):
            sparse_rows = self._parse_chunk(chunk)
            if ((np.diff(sparse_rows.feature_indices) <= 0) & (np.diff(sparse_rows.row_indices) == 0)).any():
                order = np.lexsort((sparse_rows.feature_indices, sparse_rows.row_indices))
                sparse_rows = sparse_rows._replace(
                    feature_indices=sparse_rows.feature_indices[order], values=sparse_rows.values[order]
                )
                self._reject_indices(
                    sparse_rows,
                    (np.diff(sparse_rows.feature_indices) == 0) & (np.diff(sparse_rows.row_indices) == 0),
                    "comes twice",
                )
            check_row_count(row_count := row_count + len(sparse_rows.line_numbers), self.file_name)
            yield sparse_rows
            self._spill.append(sparse_rows)

    def _parse_chunk(self, chunk: TextChunk) -> _SparseRows:
        starts, lines, indices, values = find_tokens(chunk.data)
        is_first, is_pair = np.diff(lines, prepend=-1) > 0, indices >= 0
        is_allowed = is_first | is_pair
        for token_index in np.flatnonzero(np.isnan(values) | ~is_allowed).tolist():
            token = next(_TOKEN.finditer(chunk.data, starts[token_index]))[0].decode()
            cell = token.partition(":")[2] if is_pair[token_index] else token
            value = float(cell) if _NOT_FINITE.fullmatch(cell) else parse_plain_number(cell)
            if value is None or not is_allowed[token_index]:
                excerpt, line = token[:40], chunk.first_line + int(lines[token_index])
                hint = "; if this is a CSV file and not LIBSVM, give --separator" * (line == 1)
                hint = "; a row can have only one label" if re.fullmatch(r"\d+(,\d+)+", excerpt) else hint
                raise InputError(f"{self.file_name}, line {line}: {excerpt!r} is not index:value, as in 7:0.5{hint}")
            values[token_index] = value
        first_tokens = np.flatnonzero(is_first)
        labels, pair_counts = (
            np.where(is_pair[first_tokens], np.nan, values[first_tokens]),
            np.diff(first_tokens, append=len(lines)) - ~is_pair[first_tokens],
        )
        row_indices = np.repeat(np.arange(len(first_tokens), dtype=np.int32), pair_counts)
        return _SparseRows(
            chunk.first_line + lines[first_tokens].astype(np.intp),
            labels,
            row_indices,
            indices[is_pair],
            values[is_pair],
        )

    def _reject_indices(self, sparse_rows: _SparseRows, is_invalid: NDArray[np.bool_], cause: str) -> None:
        if is_invalid.any():
            pair = is_invalid.argmax()
            raise InputError(
                f"{self.file_name}, line {sparse_rows.line_numbers[sparse_rows.row_indices[pair]]}: "
                f"the index {sparse_rows.feature_indices[pair]} {cause}"
            )
