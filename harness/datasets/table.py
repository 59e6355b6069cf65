"""Read a table of any size as blocks of float64, for training or for prediction."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from harness.datasets.columns.conversion import (
    BlockConverter,
    ColumnConverter,
    normalize_any_number,
    normalize_category,
)
from harness.datasets.columns.scanner import TableScanner
from harness.datasets.columns.schema_inference import infer_schema, match_schema
from harness.datasets.columns.target import TargetEncoding
from harness.datasets.dataset import Floats, Task
from harness.datasets.formats.detection import open_input_file
from harness.datasets.limits import ReaderBudget, allocate_budget
from harness.datasets.options import DEFAULT_READING, Reading
from harness.datasets.reader import InputFile
from harness.datasets.schema import Schema
from harness.errors import InputError


class _BaseTable:
    def __init__(self, input_file: InputFile, schema: Schema, scanner: TableScanner, converter: BlockConverter) -> None:
        self.schema = schema
        self._input_file, self._scanner, self._converter = input_file, scanner, converter

    @cached_property
    def source(self) -> dict[str, str]:
        """The file's name and SHA-256. The first access reads the entire file, so the table must still be open."""
        with self._input_file.open() as file:
            digest = hashlib.file_digest(file, "sha256")  # type: ignore[call-overload]
        return {"file": Path(self._input_file.name).name, "sha256": digest.hexdigest()}


class TrainingTable(_BaseTable):
    """A file that is open for training. `rows` is its row count."""

    def __init__(self, input_file: InputFile, schema: Schema, scanner: TableScanner, target: TargetEncoding) -> None:
        super().__init__(input_file, schema, scanner, BlockConverter(schema.columns))
        self._target, self.rows = target, target.row_count

    def blocks(self) -> Iterator[tuple[Floats, Floats]]:
        """Yield rows × features, with NaN for a missing cell, and each row's class index or value. In file order."""
        convert_target = ColumnConverter(self._target.column)
        for batch in self._scanner.iter_batches():
            yield (
                self._converter(batch),
                self._target.encode_values(convert_target(batch.get_column(len(self.schema.columns)))),
            )


class PredictionTable(_BaseTable):
    """A file that is open for prediction, and is read with the schema of a training file."""

    def blocks(self) -> Iterator[Floats]:
        """Yield rows × features in the schema's order, one row for each in the file."""
        self._converter.unseen_counts.fill(0)
        return map(self._converter, self._scanner.iter_batches())

    @property
    def unseen_counts(self) -> dict[str, int]:
        """The number of cells so far in `blocks()` whose category training never saw, for each column that has any."""
        counts = zip(self.schema.feature_names, self._converter.unseen_counts.tolist(), strict=True)
        return {name: count for name, count in counts if count}


@contextmanager
def open_table(
    path: Path,
    target: str,
    task: Task | None = None,
    *,
    memory_bytes: int | None = None,
    scratch: Path | None = None,
    threads: int | None = None,
    ignore: Sequence[str] = (),
    reading: Reading = DEFAULT_READING,
) -> Iterator[TrainingTable]:
    """Open a file to train on. If `task` is None, it is inferred from `target`. `scratch` defaults to TMPDIR."""
    budget = allocate_budget(memory_bytes, scratch, threads)
    with (
        open_input_file(Path(path), budget) as input_file,
        open_training_table(input_file, target, task, budget, ignore, reading) as table,
    ):
        yield table


@contextmanager
def open_training_table(
    input_file: InputFile,
    target: str,
    task: Task | None,
    budget: ReaderBudget,
    ignore: Sequence[str] = (),
    reading: Reading = DEFAULT_READING,
) -> Iterator[TrainingTable]:
    """Infer the schema of `input_file` and yield its table. A feature that looks like an id raises InputError."""
    with infer_schema(input_file, target, task, budget, ignore, reading) as inferred:
        assert inferred.target
        if id_features := inferred.find_id_features(inferred.target.row_count):
            kind = inferred.schema.columns[inferred.schema.feature_names.index(id_features[0])].kind
            other_ids = f" (so do {', '.join(map(repr, id_features[1:6]))})" * (len(id_features) > 1)
            raise InputError(
                f"{input_file.name}, column {id_features[0]!r}: it looks like an id{other_ids}, "
                "since its values do not repeat; leave it out with --ignore or dataset.ignore, "
                f"or keep it with --type COLUMN={kind} or dataset.types"
            )
        yield TrainingTable(input_file, inferred.schema, inferred.scanner, inferred.target)


@contextmanager
def open_like(
    path: Path,
    schema: Schema,
    *,
    memory_bytes: int | None = None,
    scratch: Path | None = None,
    threads: int | None = None,
    reading: Reading = DEFAULT_READING,
) -> Iterator[PredictionTable]:
    """Open a file to predict from. Features are found by name, and keep the kinds and categories of `schema`."""
    budget = allocate_budget(memory_bytes, scratch, threads)
    with (
        open_input_file(Path(path), budget) as input_file,
        match_schema(input_file, schema, budget, reading) as (scanner, columns),
    ):
        normalize = normalize_any_number if schema.version == 1 else normalize_category
        yield PredictionTable(input_file, schema, scanner, BlockConverter(columns, normalize))
