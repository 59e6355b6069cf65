"""Read a table into memory by concatenating its blocks."""

import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from harness.datasets.dataset import Dataset, Task
from harness.datasets.limits import allocate_budget
from harness.datasets.options import DEFAULT_READING, Reading
from harness.datasets.reader import InputFile
from harness.datasets.table import TrainingTable, open_table, open_training_table


def read_table(
    path: Path,
    target: str,
    task: Task | None = None,
    *,
    ignore: Sequence[str] = (),
    reading: Reading = DEFAULT_READING,
    scratch: Path | None = None,
) -> Dataset:
    """Read the file at `path`, in any supported format. If `task` is None, it is inferred from the `target` column."""
    with open_table(path, target, task, ignore=ignore, reading=reading, scratch=scratch) as table:
        return _concatenate_blocks(table, table.source)


def read_csv_text(text: str, name: str, target: str, task: Task | None, source: dict[str, str]) -> Dataset:
    """Read a table from CSV `text`. `name` is the file name that error messages show."""
    content = text.encode()
    with open_training_table(
        InputFile(name, lambda: io.BytesIO(content)), target, task, allocate_budget(None, None)
    ) as table:
        return _concatenate_blocks(table, source)


def _concatenate_blocks(table: TrainingTable, source: dict[str, str]) -> Dataset:
    schema = table.schema
    features, target = np.empty((table.rows, len(schema.feature_names))), np.empty(table.rows)
    start = 0
    for block, labels in table.blocks():
        row_slice = slice(start, start + len(labels))
        features[row_slice], target[row_slice], start = block, labels, row_slice.stop
    return Dataset(features, target, schema.feature_names, schema.classes, source)
