"""`underwood data`: report how a file is read."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from harness.commands.memory_budget import Share, compute_data_budget, compute_process_budget
from harness.datasets import load_kernels
from harness.datasets.dataset import Task
from harness.datasets.options import Reading
from harness.datasets.summary import summarize_file
from harness.errors import InputError
from sim.system.scratch import get_cache_directory, open_scratch_directory


def inspect_file(
    path: Path,
    target: str | None,
    task: Task | None,
    ignored_columns: Sequence[str],
    read_options: Reading,
    memory_bytes: int | None,
) -> dict[str, Any]:
    """Return the summary of `path`, read within the same share of `memory_bytes` as in training."""
    memory_bytes = compute_process_budget(memory_bytes)
    load_kernels(memory_bytes)
    reader_bytes = Share.READER.compute_bytes(compute_data_budget(memory_bytes))
    with open_scratch_directory(get_cache_directory(), InputError) as directory:
        return summarize_file(
            path,
            target,
            task,
            memory_bytes=reader_bytes,
            scratch=directory,
            ignore=ignored_columns,
            reading=read_options,
        )
