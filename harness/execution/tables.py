"""From a config's data set to a training table on disk, and the rows held out from it.

A table is built in memory, so each step is first checked against the host's available memory.
"""

import hashlib
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from algorithms import write_table
from algorithms.tables.encoding import Shape
from harness.configs.document import Document
from harness.configs.files import find_file
from harness.configs.run import DatasetConfig
from harness.configs.sweep import Point
from harness.datasets import CATALOG, Dataset, generate, load_named, open_table
from harness.datasets.dataset import Floats
from harness.execution.host_memory import (
    describe_memory_shortage,
    estimate_encoding_bytes,
    estimate_run_bytes,
    estimate_sample_bytes,
)
from harness.execution.task import PreparedTable
from sim.host.memory import get_available_bytes

_MAX_GENERATED_CELLS = 2**30
_BLOCK_CELLS = 2**18
_GENERATOR_VECTOR_COUNT = 8
"""The arrays of one float64 for each row that `generate` allocates besides its table."""


class _RowSource(NamedTuple):
    """A data set whose shape is known, and whose rows may not be in memory."""

    row_count: int
    feature_count: int
    labels: tuple[str, ...]
    provenance: dict[str, str]
    iter_blocks: Callable[[], Iterable[tuple[Floats, Floats]]]
    """Yields the features and the target of consecutive rows."""


def prepare_tables(
    document: Document, configs: list[DatasetConfig], path_prefix: Path, local_points: Sequence[Point] = ()
) -> dict[DatasetConfig, PreparedTable]:
    """Write each distinct table once. The runs of `local_points` must fit in this host's memory too."""
    samples_by_source: dict[DatasetConfig, list[DatasetConfig]] = {}
    for config in dict.fromkeys(configs):
        sampling = {"layout": "rows"} | ({} if config.generate else {"rows": None, "seed": 0, "test_share": 0.2})
        samples_by_source.setdefault(config.model_copy(update=sampling), []).append(config)
    tables: dict[DatasetConfig, PreparedTable] = {}
    for source_config, samples in samples_by_source.items():
        check_memory = partial(_check_memory, document, samples, local_points)
        with _open_source(document, source_config, path_prefix.parent, check_memory) as source:
            for config in samples:
                tables[config] = _prepare_table(document, config, source, Path(f"{path_prefix}-{len(tables)}"))
        del source  # Free a data set that is in memory before the next one is loaded.
    return tables


@contextmanager
def _open_source(
    document: Document, config: DatasetConfig, scratch_directory: Path, check_memory: Callable[[int, int, int], None]
) -> Iterator[_RowSource]:
    """Before any rows are loaded, call `check_memory` with the row count, the feature count and the bytes to load."""
    if config.path is not None:
        with open_table(
            _find_file(document, config.path),
            config.target or "",
            config.task,
            memory_bytes=get_available_bytes(),
            scratch=scratch_directory,
            ignore=config.ignore or (),
            reading=config.build_read_options(),
        ) as table:
            feature_count = len(table.schema.feature_names)
            check_memory(table.rows, feature_count, 0)
            yield _RowSource(table.rows, feature_count, table.schema.classes, table.source, table.blocks)
    elif config.generate is not None:
        row_count, feature_count = math.ceil((config.rows or 0) / (1 - config.test_share)), config.generate.features
        if row_count * feature_count > _MAX_GENERATED_CELLS:
            raise document.create_error(
                "dataset.rows", f"a generated data set has at most {_MAX_GENERATED_CELLS:,} cells"
            )
        check_memory(row_count, feature_count, 8 * row_count * (feature_count + _GENERATOR_VECTOR_COUNT))
        yield _wrap_dataset(generate(row_count, seed=config.seed, **config.generate.model_dump()))
    else:
        if entry := CATALOG.get(config.name or ""):  # load_named explains an unknown name.
            check_memory(entry.row_count, entry.feature_count, 8 * entry.row_count * (entry.feature_count + 1))
        yield _wrap_dataset(load_named(config.name or ""))


def _wrap_dataset(dataset: Dataset) -> _RowSource:
    row_count, feature_count = dataset.features.shape
    block_row_count = max(1, _BLOCK_CELLS // feature_count)
    ranges = [slice(start, start + block_row_count) for start in range(0, row_count, block_row_count)]
    blocks = [(dataset.features[rows], dataset.target[rows]) for rows in ranges]
    return _RowSource(row_count, feature_count, dataset.classes, dataset.source, lambda: blocks)


def _find_file(document: Document, path_text: str) -> Path:
    path = find_file(path_text, document.directory, Path(), Path(os.environ.get("UNDERWOOD_DATA", "")))
    if path is None:
        cause = f"no file {path_text!r} beside the config, in the current directory or in UNDERWOOD_DATA"
        raise document.create_error("dataset.path", cause)
    return path


def _count_sample_rows(document: Document, config: DatasetConfig, row_count: int) -> tuple[int, int]:
    """Return how many of a data set's rows are for training, and how many are held out."""
    held_out_count = max(1, round(row_count * config.test_share))
    training_count = config.rows or row_count - held_out_count
    if not 0 < training_count < row_count:
        cause = f"the data set has {row_count:,} rows: too few to train on {max(1, training_count):,} and hold some out"
        raise document.create_error("dataset.rows", cause)
    return training_count, min(held_out_count, row_count - training_count)


def _check_memory(
    document: Document,
    samples: list[DatasetConfig],
    local_points: Sequence[Point],
    row_count: int,
    feature_count: int,
    source_bytes: int,
) -> None:
    """Raise InputError if building one of the `samples`, or one of the runs, would not fit in available memory."""
    sizes = {}
    for sample in samples:
        training_count, held_out_count = _count_sample_rows(document, sample, row_count)
        shape = Shape(training_count, feature_count, 0, sample.layout)
        sizes[sample] = shape, 8 * held_out_count * (feature_count + 1)
        sample_bytes = estimate_sample_bytes(shape, held_out_count, row_count)
        _require_memory(document, "building", shape, source_bytes + sample_bytes + estimate_encoding_bytes(shape, 0))
    run_sizes = []
    for point in (point for point in local_points if point.config.dataset in sizes):
        config, (shape, held_out_bytes) = point.config, sizes[point.config.dataset]
        method = point.builder if config.model == "forest" else config.model
        machine = config.machine.build_spec(shape.nominal_bytes, document.directory)
        run_sizes.append((shape, estimate_run_bytes(shape, held_out_bytes, method, machine, config.mode)))
    if run_sizes:
        _require_memory(document, "a run on", *max(run_sizes, key=lambda size: size[1]))


def _require_memory(document: Document, action: str, shape: Shape, required_bytes: int) -> None:
    if message := describe_memory_shortage(action, shape, required_bytes):
        raise document.create_error("dataset", message)


def _gather_rows(source: _RowSource, *selections: NDArray[np.intp]) -> list[tuple[Floats, Floats]]:
    """Return the features and the target at each sorted array of row indices, from one pass over the source."""
    samples = [(np.empty((len(indices), source.feature_count)), np.empty(len(indices))) for indices in selections]
    start = 0
    for block_features, block_target in source.iter_blocks():
        for indices, (features, target) in zip(selections, samples, strict=True):
            rows = slice(*np.searchsorted(indices, [start, start + len(block_target)]))
            features[rows], target[rows] = block_features[indices[rows] - start], block_target[indices[rows] - start]
        start += len(block_target)
    return samples


def _count_float64_columns(features: Floats) -> int:
    """Return how many columns have a value that float32 cannot represent."""
    is_inexact = np.zeros(features.shape[1], bool)
    for block in np.array_split(features, 1 + features.size // _BLOCK_CELLS):
        with np.errstate(over="ignore"):
            is_inexact |= ((block.astype(np.float32) != block) & ~np.isnan(block)).any(axis=0)
    return int(is_inexact.sum())


def _prepare_table(document: Document, config: DatasetConfig, source: _RowSource, path: Path) -> PreparedTable:
    """Write one sample. Training rows are a prefix of a seeded permutation, and held-out rows a suffix.

    So a larger sample contains a smaller one, and both are scored on the same rows. Rows keep the file's order.
    """
    training_count, held_out_count = _count_sample_rows(document, config, source.row_count)
    permutation = np.random.default_rng(config.seed).permutation(source.row_count)
    selections = np.sort(permutation[:training_count]), np.sort(permutation[-held_out_count:])
    (training_features, training_target), (features, target) = _gather_rows(source, *selections)

    shape = Shape(training_count, source.feature_count, len(source.labels), config.layout)
    encoding_bytes = estimate_encoding_bytes(shape, _count_float64_columns(training_features))
    _require_memory(document, "encoding", shape, encoding_bytes)
    encoding = write_table(path, training_features, training_target, shape.classes, config.layout)
    np.savez(path.with_suffix(".npz"), features=features, target=target)
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256")
    digest.update(repr(encoding.shape).encode())
    for array in (features, target, *encoding.dictionaries):
        digest.update(array.data)
    name = config.name or (Path(config.path).name if config.path else "generated")
    return PreparedTable(
        name, path, encoding, path.with_suffix(".npz"), source.provenance, digest.hexdigest(), source.labels
    )
