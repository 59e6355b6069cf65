"""Mondrian forests from a table: on both back ends, under a budget, and in a model's file."""

import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from algorithms import Forest, Shape, write_table
from algorithms.errors import ModelError
from algorithms.models.model_file import ModelWriter, read_model
from algorithms.mondrian import MondrianForest, MondrianSpec, check_mondrian_memory, grow_mondrian
from algorithms.mondrian.node_statistics import read_appendix, serialize_appendix
from algorithms.tables.table import Table
from sim import BudgetError, HostStorage
from sim.host.confine import run_confined
from tests.algorithms.training_helpers import SMALL_PAGE_BYTES, create_simulated_storage, generate_table
from tests.skips import require_measured_runs

SPEC = MondrianSpec(trees=3)


def grow_with_callback(
    on_tree, features, target, class_count, spec=SPEC, create_storage=None, layout="rows", **options
):
    with tempfile.TemporaryDirectory() as name:
        encoding = write_table(Path(name, "table"), features, target, class_count, layout)
        storage = create_storage(Path(name)) if create_storage else HostStorage(Path(name), 2**30)
        with storage.open("table", Path(name, "table"), np.int32) as file:
            grow_mondrian(storage, Table.over(file, encoding.shape), encoding, spec, on_tree, **options)
    assert storage.pinned_bytes == 0


def grow_mondrian_forest(features, target, class_count, *arguments, **options):
    trees_by_index = {}

    def on_tree(index, tree, appendix):
        trees_by_index[index] = type(tree)(*map(np.copy, tree)), serialize_appendix(appendix)

    grow_with_callback(on_tree, features, target, class_count, *arguments, **options)
    trees, appendices = zip(*(trees_by_index[index] for index in sorted(trees_by_index)), strict=True)
    return MondrianForest(
        trees.__getitem__, len(trees), features.shape[1], class_count, appendix=appendices.__getitem__
    )


@pytest.mark.parametrize("online", [False, True])
@pytest.mark.parametrize("class_count", [3, 0])
def test_the_forest_is_the_same_at_any_memory_back_end_layout_and_thread_count(class_count, online):
    data, spec = (
        (*generate_table(1, 500, 10, class_count, missing_fraction=0.05), class_count),
        replace(SPEC, online=online),
    )
    storages = [
        lambda directory: HostStorage(directory, 2**16, threads=2),
        lambda directory: HostStorage(None, 2**30, threads=5),
        lambda directory: create_simulated_storage(2**30),
        lambda directory: create_simulated_storage(32 * SMALL_PAGE_BYTES),
        lambda directory: create_simulated_storage(2**15, backing="swap"),
    ]
    hashes = {grow_mondrian_forest(*data, spec, storage).compute_hash() for storage in storages}
    assert hashes == {grow_mondrian_forest(*data, spec, layout="columns").compute_hash()}
    assert hashes != {grow_mondrian_forest(*data, replace(spec, seed=1)).compute_hash()}


def test_the_simulator_charges_for_rows_and_for_paging_and_online_trees_page_more():
    def run_simulation(memory_bytes, rows=2000, online=False):
        storage = create_simulated_storage(memory_bytes)
        grow_mondrian_forest(
            *generate_table(2, 2000, 6, 3), 3, replace(SPEC, online=online), lambda directory: storage, rows=rows
        )
        assert storage.peak_bytes <= memory_bytes
        return storage

    in_memory, paged_batch, online = run_simulation(2**24), run_simulation(2**16), run_simulation(2**16, online=True)
    assert 3 < in_memory.work_time_s / run_simulation(2**24, rows=500).work_time_s < 6
    assert in_memory.total("bytes_written") == 0 < paged_batch.total("bytes_written")
    assert in_memory.time_s < paged_batch.time_s < online.time_s
    paged = {row["array"] for row in online.get_counter_rows() if row["misses"]}
    assert paged >= {"table", "points", "tree", "links"}


def test_first_tree_skips_trees_and_rows_selects_a_table_prefix():
    features, target = generate_table(3, 200, 4, 2)
    complete, later = grow_mondrian_forest(features, target, 2), grow_mondrian_forest(features, target, 2, first_tree=2)
    assert (later.trees, later.appendix(0)) == (1, complete.appendix(2))
    assert (
        grow_mondrian_forest(features, target, 2, rows=50).compute_hash()
        == grow_mondrian_forest(features[:50], target[:50], 2).compute_hash()
    )
    with pytest.raises(ValueError, match="rows is 201, but must be from 1 to the table's 200"):
        grow_mondrian_forest(features, target, 2, rows=201)


def test_the_minimum_memory_is_reported_and_sufficient():
    with pytest.raises(BudgetError, match="the minimum here is 163,200"):
        check_mondrian_memory(163_199, SMALL_PAGE_BYTES, Shape(10**8, 100, 2))
    data = *generate_table(0, 20, 100, 2), 2
    assert (
        grow_mondrian_forest(*data, SPEC, lambda directory: create_simulated_storage(163_200)).compute_hash()
        == grow_mondrian_forest(*data).compute_hash()
    )


def test_a_callback_error_stops_every_thread():
    emitted_indices = []

    def on_tree(index, tree, appendix):
        emitted_indices.append(index)
        if index == 1:
            raise OSError("the disk is full")

    with pytest.raises(OSError, match="disk is full"):
        grow_with_callback(
            on_tree,
            *generate_table(0, 300, 3, 2),
            2,
            MondrianSpec(10**5),
            lambda directory: HostStorage(directory, 2**30, threads=2),
        )
    assert len(emitted_indices) < 10**4


@pytest.mark.parametrize("low", [0.0, 1.0, -3.3, 1.7e18, 1e-300, 8e307])
def test_adjacent_float_values_are_separated_with_and_without_smoothing(low):
    features = np.array([[low], [np.nextafter(low, np.inf)]])
    forest = grow_mondrian_forest(features, np.array([0, 1]), 2, MondrianSpec(trees=20))
    assert forest.outputs(features).tolist() == Forest.outputs(forest, features).tolist() == [[1, 0], [0, 1]]


def test_unsmoothed_trees_match_the_mixture_on_training_rows():
    features, target = generate_table(4, 300, 8, 0, missing_fraction=0.1)
    forest = grow_mondrian_forest(features, target, 0)
    assert Forest.outputs(forest, features) == pytest.approx(forest.outputs(features))


def test_a_model_read_from_its_file_predicts_the_same_on_any_number_of_threads(tmp_path):
    features, target = generate_table(5, 600, 5, 0, missing_fraction=0.05)
    with (tmp_path / "model").open("w+b") as file:
        writer = ModelWriter(file, write_table(tmp_path / "table", features, target, 0))
        grow_with_callback(writer.add_tree, features, target, 0)
        writer.write_index({})
        file.seek(0)
        forest = MondrianForest.of(read_model(file)[0])
        assert np.array_equal(
            forest.mean_and_std(features + 0.1, 3),
            grow_mondrian_forest(features, target, 0).mean_and_std(features + 0.1),
        )
        assert forest.outputs(features[:0]).shape == (0, 1)
        with pytest.raises(ValueError, match="rows of 5 features"):
            forest.outputs(features[:, :4])


CORRUPT_VALUES = {"left": [-1, 0, 10**6], "right": [0, 10**6], "feature": [-2, 4], "count": [0, 7], "classes": [0]}
CORRUPT_VALUES |= {"time": [np.nan, np.inf, -1]}


def test_a_corrupt_appendix_is_rejected():
    features, target = generate_table(6, 40, 4, 2)
    forest = grow_mondrian_forest(features, target, 2, MondrianSpec(trees=1))
    valid = bytes(forest.appendix(0))
    corrupt_appendices = [
        b"",
        valid[:-8],
        valid + bytes(8),
        bytes(8) + valid[8:],
        valid[:16] + b"\xff" * 8 + valid[24:],
    ]
    for field, values in CORRUPT_VALUES.items():
        for value in values:
            corrupt_appendices.append(bytearray(valid))
            read_appendix(memoryview(corrupt_appendices[-1]), 4, 2)[0].headers.data[field][0] = value
    for data in corrupt_appendices:
        with pytest.raises(ModelError, match="tree 0 is not a valid Mondrian tree"):
            replace(forest, appendix=lambda index, data=data: memoryview(data)).outputs(features)
    with pytest.raises(ModelError):
        replace(forest, appendix=None).outputs(features)


CONFINED_SCRIPT = """
import sys
from pathlib import Path
import numpy as np
from algorithms import write_table
from algorithms.mondrian import MondrianSpec, grow_mondrian
from algorithms.mondrian.learner import Learner
from algorithms.tables.table import Table
from sim import HostStorage
from sim.host.confine import confined

directory, memory_bytes, random = Path(sys.argv[1]), int(sys.argv[2]), np.random.default_rng(0)
features, labels = random.random((20_000, 64), "f4"), random.integers(2, size=20_000)
labels[200:-20] = 0
encoding = write_table(directory / "table", features, random.permutation(20_000) % 2, 2)

def train_models(rows):
    storage = HostStorage(directory, memory_bytes)
    with storage.open("table", directory / "table", np.int32) as file:
        table = Table.over(file, encoding.shape)
        grow_mondrian(storage, table, encoding, MondrianSpec(1), lambda *tree: None, rows=rows)
    learner = Learner(MondrianSpec(2), 64, 2, memory_bytes)
    for part in (slice(rows - 20), slice(rows - 20, rows)):
        learner.add_rows([features[part]], labels[part])
    assert (learner.predict_rows(features[:20]).argmax(axis=1) == labels[:20]).all()

train_models(50)
with confined():
    train_models(20_000)
"""


def test_under_a_real_limit_trees_and_stored_rows_page_and_without_the_budget_the_run_is_killed(tmp_path):
    require_measured_runs(tmp_path)
    limit_bytes, command = 8 * 2**20, [sys.executable, "-c", CONFINED_SCRIPT, str(tmp_path)]
    paged = run_confined([*command, str(limit_bytes)], limit_bytes)
    assert (paged.status, paged.error) == ("ok", "")
    assert paged.bytes_written > 4 * limit_bytes
    assert run_confined([*command, str(2**30)], limit_bytes).status == "out-of-memory"


def test_growing_and_predicting_need_no_scikit_learn():
    code = "import sys; from algorithms.mondrian import *; sys.exit('sklearn' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
