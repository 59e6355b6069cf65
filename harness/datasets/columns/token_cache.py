"""A cache of one value for each column and token, so that Python code runs only for a token that is new."""

from collections.abc import Callable
from itertools import count
from sys import getsizeof

import numpy as np
from numpy.typing import NDArray

from harness.datasets.dataset import Floats
from harness.datasets.reader import StringColumns

_BASE_CAPACITY_BYTES, _CAPACITY_BYTES_PER_COLUMN = 2**20, 2**9
_TOKEN_OVERHEAD_BYTES, _ENTRY_BYTES = 80, 16


class TokenCache:
    """The cache is cleared when it exceeds its capacity, so a value may be computed more than once."""

    def __init__(self) -> None:
        self._clear_entries()

    def _clear_entries(self) -> None:
        self._token_ids: dict[str, int] = {}
        self._token_bytes = 0
        # A key is column_index << 32 | token_id. The keys are sorted, and end in a sentinel above any real key.
        self._keys, self._values = np.array([2**63 - 1]), np.zeros(1)

    def lookup_values(self, strings: StringColumns, compute_value: Callable[[int, int, str], float]) -> Floats:
        """Return a value for each entry of `strings`. A miss calls `compute_value(column_index, code, token)`."""
        entry_columns = np.repeat(np.arange(len(strings.column_indices)), np.diff(strings.entry_offsets))
        keys = (strings.column_indices << 32).take(entry_columns) | self._intern_tokens(strings.tokens).take(
            strings.token_indices
        )
        key_indices = self._keys.searchsorted(keys)
        values = self._values.take(key_indices)
        if len(misses := np.flatnonzero(self._keys.take(key_indices) != keys)):
            columns, codes = (
                strings.column_indices[entry_columns[misses]],
                misses - strings.entry_offsets[entry_columns[misses]],
            )
            cells = map(strings.tokens.__getitem__, strings.token_indices[misses].tolist())
            values[misses] = list(map(compute_value, columns.tolist(), codes.tolist(), cells, strict=True))
            misses = misses[keys[misses].argsort()]
            self._keys = np.insert(self._keys, key_indices[misses], keys[misses])
            self._values = np.insert(self._values, key_indices[misses], values[misses])
        size_bytes = self._token_bytes + _ENTRY_BYTES * len(self._keys)
        if size_bytes > _BASE_CAPACITY_BYTES + _CAPACITY_BYTES_PER_COLUMN * len(strings.column_indices):
            self._clear_entries()
        return values

    def _intern_tokens(self, tokens: list[str]) -> NDArray[np.int64]:
        new_tokens = set(tokens).difference(self._token_ids)
        self._token_ids.update(zip(new_tokens, count(len(self._token_ids))))
        self._token_bytes += sum(map(getsizeof, new_tokens)) + _TOKEN_OVERHEAD_BYTES * len(new_tokens)
        return np.fromiter(map(self._token_ids.__getitem__, tokens), np.int64, len(tokens))
