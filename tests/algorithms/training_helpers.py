"""Growing a forest from arrays, for tests."""

import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from algorithms import ForestSpec, grow_forest, load_forest, write_table
from sim import HostStorage, MachineSpec, SimulatedStorage

SMALL_PAGE_BYTES = 512


def create_simulated_storage(memory_bytes, **settings):
    """Return simulated storage with small pages, so that small tables reach every out-of-core path."""
    settings = {"page_bytes": SMALL_PAGE_BYTES, "block_bytes": SMALL_PAGE_BYTES} | settings
    return SimulatedStorage(MachineSpec(memory_bytes, **settings))


@contextmanager
def grow_temporary_forest(
    features, target, class_count, spec=None, builder="on-demand", storage=None, layout="rows", **options
):
    spec = spec or ForestSpec(trees=2)
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        encoding = write_table(
            directory / "table", np.asarray(features, float), np.asarray(target, float), class_count, layout
        )
        storage = storage or HostStorage(directory, 2**30)
        grow_forest(storage, directory / "table", encoding.shape, spec, builder, directory, options)
        assert storage.pinned_bytes == 0
        yield load_forest(directory, spec.trees, encoding)


def compute_forest_hash(*arguments, **settings):
    with grow_temporary_forest(*arguments, **settings) as forest:
        return forest.compute_hash()


def generate_table(seed, row_count, feature_count, class_count, missing_fraction=0.0):
    """Return features and a target. Columns are constant, binary, small integers, float32 or float64."""
    rng = np.random.default_rng(seed)
    generators = [
        lambda: rng.normal(size=row_count),
        lambda: rng.integers(-3, 4, row_count),
        lambda: rng.random(row_count) < 0.1,
        lambda: rng.normal(size=row_count).astype(np.float32),
        lambda: np.full(row_count, 5),
    ]
    table = np.column_stack(
        [generators[index]() for index in rng.integers(len(generators), size=feature_count)]
    ).astype(float)
    signal = table.sum(axis=1) + rng.normal(size=row_count)
    table[rng.random(table.shape) < missing_fraction] = np.nan
    return table, np.floor(signal) % class_count if class_count else signal
