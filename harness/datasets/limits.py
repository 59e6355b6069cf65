"""The limits on an input file, and the reader's memory budget. algorithms/tables/limits.py has those on a table."""

import math
from pathlib import Path
from typing import NamedTuple

from algorithms.tables.limits import MAX_ROWS
from harness.errors import InputError
from harness.processes import get_core_count
from sim.units import format_size

MAX_COLUMNS = 2**16
"""Higher than MAX_FEATURES, since columns can be ignored."""
MAX_ROW_BYTES = 2_000_000
MAX_EXACT_INTEGER = 2**53
MIN_MEMORY_BYTES = 30 * 2**20
_COLUMNS_PER_MIB = 512
_BYTES_PER_THREAD, _MAX_THREADS, _MAX_CHUNK_BYTES = 24 * 2**20, 4, 2**20


class ReaderBudget(NamedTuple):
    chunk_bytes: int
    """The size of one text chunk or block of numbers. Parsing expands short cells by a factor of up to 30."""
    page_bytes: float
    """For the pages that a columnar file keeps open."""
    dictionary_bytes: float
    """For the distinct cells of all columns together."""
    thread_count: int
    scratch_directory: Path | None
    memory_bytes: float

    def require_min_memory(self, column_count: int = 0) -> None:
        """Raise InputError if `memory_bytes` is too small to read a table with `column_count` columns."""
        min_bytes = MIN_MEMORY_BYTES + column_count // _COLUMNS_PER_MIB * 2**20
        if self.memory_bytes < min_bytes:
            subject = f"{column_count:,} columns" if column_count else "a table"
            raise InputError(
                f"reading {subject} needs at least {format_size(min_bytes)} of memory, "
                f"and {format_size(max(0, self.memory_bytes))} is left for it"
            )


def allocate_budget(
    memory_bytes: int | None, scratch_directory: Path | None, thread_count: int | None = None
) -> ReaderBudget:
    """Divide `memory_bytes` (None for no limit) among the reader's buffers, for at most `thread_count` threads."""
    thread_count = min(thread_count or get_core_count(), _MAX_THREADS)
    if memory_bytes is None:
        return ReaderBudget(_MAX_CHUNK_BYTES, math.inf, math.inf, thread_count, scratch_directory, math.inf)
    thread_count = max(1, min(thread_count, memory_bytes // _BYTES_PER_THREAD))
    chunk_bytes = min(_MAX_CHUNK_BYTES, memory_bytes // (88 * thread_count))
    budget = ReaderBudget(
        chunk_bytes, memory_bytes / 3, memory_bytes / 4, thread_count, scratch_directory, memory_bytes
    )
    budget.require_min_memory()
    return budget


def check_row_count(row_count: int, location: str) -> None:
    """Raise InputError, prefixed with `location`, if `row_count` exceeds MAX_ROWS."""
    if row_count > MAX_ROWS:
        raise InputError(f"{location}: there are more than {MAX_ROWS:,} rows, which is the limit")


def check_column_count(column_count: int, location: str) -> None:
    """Raise InputError, prefixed with `location`, if `column_count` exceeds MAX_COLUMNS."""
    if column_count > MAX_COLUMNS:
        raise InputError(f"{location}: there are more than {MAX_COLUMNS:,} columns, which is the limit")
