"""`underwood predict`: score a file in batches of rows, against groups of trees that fit in memory."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from algorithms.models.forest import Forest
from algorithms.training import restore_model_type
from harness.commands.csv_predictions import CsvPredictionWriter
from harness.commands.memory_budget import (
    Share,
    can_load_engines,
    compute_data_budget,
    compute_process_budget,
    must_preload_engines,
)
from harness.commands.model_loading import open_model
from harness.datasets import load_kernels, open_like
from harness.datasets.options import DEFAULT_READING, Reading
from harness.errors import InputError
from harness.output.paths import check_output_path
from harness.output.progress import create_progress_bar, report_compilation
from sim.system.atomic import write_atomically
from sim.system.scratch import open_disk_scratch_directory
lazy from harness.commands.parquet_predictions import ParquetPredictionWriter

_MAX_BATCH_BYTES = 2**27


def predict_file(
    model_path: Path,
    data_path: Path,
    output_path: Path,
    with_probabilities: bool,
    memory_bytes: int | None,
    thread_count: int,
    read_options: Reading = DEFAULT_READING,
    with_std: bool = False,
    on_unseen: Callable[[dict[str, int]], None] | None = None,
) -> int:
    """Write a row to `output_path` for each row of `data_path`, and return the row count.

    A .parquet suffix selects Parquet. At the end, `on_unseen` receives the number of cells with a category
    that training never saw, by column name.
    """
    memory_bytes, row_count = compute_process_budget(memory_bytes), 0
    check_output_path(output_path, model_path, data_path)
    with ExitStack() as exit_stack:
        exit_stack.enter_context(report_compilation())
        forest, schema = open_model(exit_stack, model_path)
        if with_probabilities and not forest.classes:
            raise InputError(f"{model_path} is a regression, so it has no probabilities; leave out --proba")
        if with_std and (forest.classes or not forest.has_node_statistics):
            raise InputError(
                f"{model_path} is not a Mondrian regression, so it has no standard deviation; leave out --std"
            )
        forest, data_budget_bytes = _prepare_forest(restore_model_type(forest), memory_bytes)
        staged_path = exit_stack.enter_context(write_atomically(output_path, InputError))
        directory = exit_stack.enter_context(open_disk_scratch_directory(output_path.parent, InputError))
        table = exit_stack.enter_context(
            open_like(
                data_path,
                schema,
                memory_bytes=Share.PREDICTION_READER.compute_bytes(data_budget_bytes),
                scratch=directory,
                threads=thread_count,
                reading=read_options,
            )
        )
        extra_names = [f"probability_{label}" for label in schema.classes if with_probabilities]
        extra_names += ["standard_deviation"] * with_std
        is_parquet = output_path.suffix.lower() == ".parquet"
        writer_bytes = Share.PARQUET_WRITER.compute_bytes(data_budget_bytes) if is_parquet else None
        batch_bytes = (Share.PARQUET_BATCH if is_parquet else Share.CSV_BATCH).compute_bytes(data_budget_bytes)
        max_batch_rows = max(1, min(_MAX_BATCH_BYTES, batch_bytes) // forest.row_bytes)
        with (
            _open_writer(staged_path, [schema.target_name, *extra_names], schema.classes, writer_bytes) as writer,
            create_progress_bar(None, "row", "predicting") as progress_bar,
        ):
            for batch in _iter_batches(table.blocks(), max_batch_rows, forest.features):
                outputs = _compute_outputs(forest, batch, thread_count, with_std)
                writer.write_rows(forest.decode_outputs(outputs), outputs[:, outputs.shape[1] - len(extra_names) :])
                row_count += len(batch)
                progress_bar.update(len(batch))
        if on_unseen:
            on_unseen(table.unseen_counts)
    return row_count


@contextmanager
def _open_writer(
    path: Path, column_names: Sequence[str], classes: Sequence[str], parquet_memory_bytes: int | None
) -> Iterator[CsvPredictionWriter | ParquetPredictionWriter]:
    """Yield a Parquet writer within `parquet_memory_bytes`, or a CSV writer if that is None."""
    if parquet_memory_bytes is None:
        with path.open("w", encoding="utf-8", newline="") as text_file:
            yield CsvPredictionWriter(text_file, column_names, classes)
        return
    with (
        path.open("wb") as file,
        closing(ParquetPredictionWriter(file, column_names, classes, parquet_memory_bytes)) as writer,
    ):
        yield writer
        writer.flush()


def _compute_outputs(forest: Any, batch: NDArray[Any], thread_count: int, with_std: bool) -> NDArray[Any]:
    if with_std:
        return np.column_stack(forest.mean_and_std(batch, thread_count))
    return np.asarray(forest.outputs(batch, thread_count))


def _prepare_forest(forest: Forest, memory_bytes: int) -> tuple[Forest, int]:
    """Load the kernels. Return the forest with its memory share set, and the data budget."""
    load_kernels(memory_bytes)
    replace(forest, trees=1).outputs(np.zeros((1, forest.features)))
    if not can_load_engines(data_budget_bytes := compute_data_budget(memory_bytes)):
        return replace(forest, memory_bytes=0), data_budget_bytes
    if must_preload_engines(data_budget_bytes):
        forest.load_engines()
        data_budget_bytes = compute_data_budget(memory_bytes)
    return replace(forest, memory_bytes=Share.MODEL.compute_bytes(data_budget_bytes)), data_budget_bytes


def _iter_batches(blocks: Iterator[NDArray[Any]], max_row_count: int, feature_count: int) -> Iterator[NDArray[Any]]:
    """Regroup `blocks` into batches of `max_row_count` rows. Each batch overwrites the previous one."""
    batch, filled_count = np.empty((max_row_count, feature_count)), 0
    for block in blocks:
        while len(block):
            copy_count = min(len(block), max_row_count - filled_count)
            batch[filled_count : filled_count + copy_count] = block[:copy_count]
            block, filled_count = block[copy_count:], (filled_count + copy_count) % max_row_count
            if filled_count == 0:
                yield batch
    yield batch[:filled_count]
