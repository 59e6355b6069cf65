import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from algorithms import BUILDERS, ForestSpec, Shape, check_memory, find_builder
from algorithms.builders import on_demand
from algorithms.growing.hashing import compute_bootstrap_weight, create_tree_keys
from algorithms.growing.loaded import LoadedRows
from sim import BudgetError, HostStorage
from tests.algorithms.training_helpers import (
    SMALL_PAGE_BYTES,
    compute_forest_hash,
    create_simulated_storage,
    generate_table,
    grow_temporary_forest,
)


@settings(max_examples=120)
@given(
    seed=st.integers(0, 2**32),
    row_count=st.sampled_from([1, 7, 300, 1500]),
    feature_count=st.sampled_from([1, 3, 12, 70]),
    class_count=st.sampled_from([0, 2, 9]),
    missing_fraction=st.sampled_from([0, 0.2]),
    spec=st.builds(
        ForestSpec,
        trees=st.just(2),
        max_depth=st.sampled_from([None, None, 3]),
        min_samples_leaf=st.sampled_from([1, 5]),
        candidates=st.sampled_from(["varying", "ranger"]),
    ),
    memory_bytes=st.sampled_from([16_000, 24_000, 60_000, 200_000]),
    layout=st.sampled_from(["rows", "columns"]),
    options=st.fixed_dictionaries(dict.fromkeys(find_builder("on-demand").options, st.booleans())),
)
def test_all_builders_grow_the_same_forest_within_any_budget(
    seed, row_count, feature_count, class_count, missing_fraction, spec, memory_bytes, layout, options
):
    table = *generate_table(seed, row_count, feature_count, class_count, missing_fraction), class_count, spec
    expected = compute_forest_hash(*table, "baseline")
    for builder in BUILDERS:
        storage, builder_options = (
            create_simulated_storage(memory_bytes),
            options if find_builder(builder).options else {},
        )
        assert compute_forest_hash(*table, builder, storage, layout, **builder_options) == expected
        assert storage.peak_bytes <= memory_bytes


@pytest.mark.parametrize("builder", BUILDERS)
@pytest.mark.parametrize("layout", ["rows", "columns"])
def test_host_storage_grows_the_same_forest_and_removes_its_scratch_files(builder, layout, tmp_path):
    table = *generate_table(1, 20_000, 6, 0, 0.1), 0, ForestSpec(trees=2)
    assert compute_forest_hash(*table, builder, HostStorage(tmp_path, 2**18), layout) == compute_forest_hash(*table)
    assert not list(tmp_path.iterdir())


def test_the_forest_is_the_same_with_the_jit_off():
    script = (
        "from tests.algorithms.training_helpers import *\n"
        "for classes, builder in [(3, 'reorganized'), (0, 'combined')]:\n"
        "    table = *generate_table(5, 300, 5, classes, 0.1), classes, ForestSpec(trees=2, max_depth=5), builder\n"
        "    storage = create_simulated_storage(16_000)\n"
        "    print(compute_forest_hash(*table), compute_forest_hash(*table, storage), storage.time_s)\n"
    )
    root, command = Path(__file__).parents[2], [sys.executable, "-W", "error", "-c", script]
    interpreted, compiled = (
        subprocess.check_output(command, cwd=root, env=os.environ | {"NUMBA_DISABLE_JIT": disable_jit}, text=True)
        for disable_jit in "10"
    )
    assert interpreted == compiled
    assert len(interpreted.split()) == 6


def test_the_forest_of_a_fixed_table_is_the_same_on_every_platform():
    rows = np.arange(500)
    features = np.column_stack([rows * 7 % 31, rows * 11 % 97 / 10, rows % 2])
    assert compute_forest_hash(features, rows * rows % 7 % 3, 3) == "fe276b335b07a243"
    assert compute_forest_hash(features, rows * rows % 13 / 7, 0) == "0c0dedc5a161d880"


def serialize_trees(spec):
    with grow_temporary_forest(*generate_table(2, 200, 5, 3), 3, spec) as forest:
        return [b"".join(array.tobytes() for array in tree) for tree in forest]


def test_fewer_trees_are_a_prefix_of_more_and_two_seeds_share_none():
    ten_trees = serialize_trees(ForestSpec(trees=10, seed=0))
    assert serialize_trees(ForestSpec(trees=5, seed=0)) == ten_trees[:5]
    assert len(set(ten_trees + serialize_trees(ForestSpec(trees=10, seed=1)))) == 20


def test_bootstrap_weights_are_poisson():
    weights = [compute_bootstrap_weight(create_tree_keys(0, 0, 1)[1], row) for row in range(20_000)]
    assert np.bincount(weights)[:4] / len(weights) == pytest.approx([0.368, 0.368, 0.184, 0.061], abs=0.01)


def test_an_empty_bootstrap_is_drawn_again():
    with grow_temporary_forest([[1.0]], [4.5], 0, ForestSpec(trees=20)) as forest:
        assert forest.predict(np.zeros((1, 1))).tolist() == [4.5]


def test_on_demand_moves_through_its_three_cases_as_nodes_shrink(monkeypatch):
    sizes = {"chunks": [], "columns": [], "subtree": []}

    def record_calls(owner, name, case):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda first, node: sizes[case].append(node.count) or original(first, node))

    record_calls(on_demand, "split_in_chunks", "chunks")
    record_calls(LoadedRows, "split", "columns")
    record_calls(LoadedRows, "finish_subtree", "subtree")
    compute_forest_hash(
        *generate_table(3, 5000, 60, 3), 3, ForestSpec(trees=1), storage=create_simulated_storage(100_000)
    )
    assert min(sizes["chunks"]) > max(sizes["columns"]) >= min(sizes["columns"]) > max(sizes["subtree"])


def measure_bytes_read(builder, memory_bytes, spec, layout="rows", feature_count=30, **options):
    storage = create_simulated_storage(memory_bytes, prefetch="off")
    rng = np.random.default_rng(0)
    features = rng.normal(size=(4000, feature_count)).round(1)
    target = (features[:, :3] + rng.normal(0, 0.3, (4000, 3)) > 0) @ [1, 2, 4]
    compute_forest_hash(features, target, 8, spec, builder, storage, layout, **options)
    return storage.total("bytes_read")


def test_with_ample_memory_every_builder_reads_the_table_just_once():
    for builder in BUILDERS:
        assert measure_bytes_read(builder, 2**24, ForestSpec(trees=3)) == pytest.approx(
            4000 * 31 * 4, abs=SMALL_PAGE_BYTES
        )


def test_under_memory_pressure_each_builder_reads_less_than_its_predecessor():
    read_bytes = {builder: measure_bytes_read(builder, 4000 * 31 * 4 // 8, ForestSpec(trees=6)) for builder in BUILDERS}
    assert read_bytes["baseline"] > read_bytes["reorganized"] > read_bytes["on-demand"] > read_bytes["combined"]


def test_cached_columns_are_not_read_again():
    settings = {
        "spec": ForestSpec(trees=1, max_features=8),
        "layout": "columns",
        "feature_count": 9,
        "load_subtrees": False,
    }
    cached_bytes, uncached_bytes = (
        measure_bytes_read("on-demand", 40_000, keep_columns=keep, **settings) for keep in (True, False)
    )
    assert cached_bytes < 0.8 * uncached_bytes


def test_memory_does_not_grow_with_the_trees():
    peaks = []
    for tree_count in (3, 30):
        storage = create_simulated_storage(2**24)
        compute_forest_hash(*generate_table(4, 2000, 3, 9), 9, ForestSpec(trees=tree_count), storage=storage)
        peaks.append(storage.peak_bytes)
    assert peaks[1] < 1.1 * peaks[0]


@pytest.mark.parametrize(
    ("feature_count", "class_count", "max_features"), [(2, 2, "sqrt"), (900, 2, "all"), (3, 800, "sqrt")]
)
def test_the_stated_minimum_is_enough_for_every_builder_and_a_byte_less_is_refused(
    feature_count, class_count, max_features
):
    spec = ForestSpec(trees=2, max_depth=2, max_features=max_features)
    table = *generate_table(0, 600, feature_count, class_count), class_count, spec
    with pytest.raises(BudgetError) as error_info:
        check_memory(0, SMALL_PAGE_BYTES, Shape(600, feature_count, class_count), spec)
    min_bytes = int(str(error_info.value).split()[-1].replace(",", ""))
    assert {compute_forest_hash(*table, builder, create_simulated_storage(min_bytes)) for builder in BUILDERS} == {
        compute_forest_hash(*table)
    }
    with pytest.raises(BudgetError, match=f"the minimum here is {min_bytes:,}"):
        compute_forest_hash(*table, "combined", create_simulated_storage(min_bytes - 1))


def test_a_simulated_run_is_deterministic():
    table, storages = (
        generate_table(6, 2000, 8, 3),
        [create_simulated_storage(30_000), create_simulated_storage(30_000)],
    )
    for storage in storages:
        compute_forest_hash(*table, 3, replace(ForestSpec(), trees=2), "combined", storage)
    assert storages[0].time_s == storages[1].time_s
    assert storages[0].get_counter_rows() == storages[1].get_counter_rows()
