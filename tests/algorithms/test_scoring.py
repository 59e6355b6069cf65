import os
import pickle
import subprocess
import sys
import tracemalloc
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from algorithms import RandomForestRegressor
from algorithms.growing.split_search import ForestSpec
from algorithms.models.combination import Combination
from algorithms.out_of_bag import OutOfBagPredictor
from algorithms.scoring import direct_traversal, scorer
from algorithms.scoring.engines import QUICKSCORER, WALKER
from algorithms.scoring.node_encoding import HEADER_WORDS
from algorithms.scoring.paged import ENGINES, LAYOUTS, score_paged
from algorithms.scoring.ranking import MAX_COLUMN_THRESHOLDS
from algorithms.scoring.tree_groups import encode_groups
from sim import BudgetError, HostStorage, MachineSpec, SimulatedStorage
from tests.algorithms.forest_generators import (
    compute_reference_outputs,
    generate_forest,
    generate_forest_rows,
    generate_threshold_rows,
)
from tests.skips import require_disk

LEAF_COUNTS = [1, 2, 8, 9, 15, 16, 17, 64, 300, 1, 33]


@pytest.mark.parametrize("kind", ["regression", "classes", "boosted"])
@pytest.mark.parametrize("missing", [0, 0.1])
def test_every_engine_matches_the_reference_at_and_adjacent_to_thresholds(kind, missing):
    forest = generate_forest(LEAF_COUNTS, kind)
    with np.errstate(over="ignore"):
        row_arrays = [generate_forest_rows(forest, 300, missing).astype(dtype) for dtype in (np.float64, np.float32)]
    for rows in row_arrays:
        expected = compute_reference_outputs(forest, rows)
        for engine in (None, *ENGINES):
            for count in (0, 1, 2, 3, 128, 129, 300):
                assert_array_equal(replace(forest, engine=engine).outputs(rows[:count]), expected[:count])


@pytest.mark.parametrize("count", [1, 15, 16, 17, 255, 256, 257, 4096, 2 * MAX_COLUMN_THRESHOLDS + 1])
def test_a_feature_may_have_any_number_of_thresholds(count):
    forest = generate_forest([min(count, 2048) + 1], feature_count=1)
    trees = [forest.tree(0)._replace(threshold=forest.tree(0).threshold.copy()) for _ in range(-(-count // 2048))]
    for index, tree in enumerate(trees):
        tree.threshold[tree.feature >= 0] = (index + len(trees) * np.arange(min(count, 2048))) % count
        np.random.default_rng(index).shuffle(internal := tree.threshold[tree.feature >= 0])
        tree.threshold[tree.feature >= 0] = internal
    forest = replace(forest, tree=trees.__getitem__, trees=len(trees))
    rows = generate_threshold_rows(
        [*trees[0].threshold[:30], -1, count - 1, MAX_COLUMN_THRESHOLDS - 1, MAX_COLUMN_THRESHOLDS], (150, 1)
    )
    expected = compute_reference_outputs(forest, rows)
    for engine in ENGINES:
        assert_array_equal(replace(forest, engine=engine).outputs(rows), expected)


def test_trees_that_are_only_a_leaf_need_no_column():
    forest = generate_forest([1, 1, 1])
    rows = generate_forest_rows(forest, 5)
    for engine in ENGINES:
        assert_array_equal(replace(forest, engine=engine).outputs(rows), compute_reference_outputs(forest, rows))


@pytest.mark.parametrize("kind", ["regression", "classes", "boosted"])
def test_level_order_traversal_gives_the_same_result(kind, monkeypatch):
    forest = generate_forest(LEAF_COUNTS, kind)
    rows, ids = generate_forest_rows(forest, 5000), np.arange(5000)

    def compute_results(forest):
        oob_outputs = OutOfBagPredictor(forest, ForestSpec(), 5000, None, 2).predict_rows(rows, ids, None)
        return [oob_outputs, *(forest.outputs(rows[:count], 2) for count in (0, 1, 5000))]

    expected = compute_results(forest)
    monkeypatch.setattr(scorer, "_LEVEL_ORDER_MIN_NODES", 0)
    monkeypatch.setattr(direct_traversal, "EMPTY_QUEUES", None)
    for actual, expected_outputs in zip(compute_results(replace(forest, memory_bytes=0)), expected, strict=True):
        assert_array_equal(actual, expected_outputs)


def test_level_order_traversal_reaches_leaves_in_storage_order():
    rows, leaves, queues = (
        np.random.default_rng(0).random((900, 3)),
        np.empty(900, np.int32),
        direct_traversal.create_queues(900),
    )
    forest = RandomForestRegressor(1, random_state=0).fit(rows, rows.sum(axis=1)).forest_
    direct_traversal.find_row_leaves(forest.tree(0), rows, leaves, queues)
    assert (sorted(queues[0]), len(set(leaves)) > 5) == ([*range(900)], True)
    assert_array_equal(leaves[queues[0]], np.sort(leaves))


def test_outputs_are_identical_for_any_thread_count_memory_and_array_order():
    forest = generate_forest([40] * 70 + [900] + [40] * 5, "classes")
    rows = generate_forest_rows(forest, 5000)
    expected = forest.outputs(rows, 1)
    assert_array_equal(expected[:40], compute_reference_outputs(forest, rows[:40]))
    for engine in ENGINES:
        for memory_bytes in (0, 2**17, 2**19, None):
            small = replace(forest, memory_bytes=memory_bytes, engine=engine)
            for threads in (3, 1):
                assert_array_equal(small.outputs(rows, threads), expected)
            assert_array_equal(small.outputs(rows[:2], 1), expected[:2])
    assert_array_equal(forest.outputs(np.asfortranarray(rows)[::-1]), expected[::-1])


def test_a_forest_far_larger_than_its_memory_is_scored_within_it():
    single_tree_forest = generate_forest([500])
    forest, rows = (
        replace(single_tree_forest, tree=lambda index: single_tree_forest.tree(0), trees=600, memory_bytes=2**20),
        generate_forest_rows(single_tree_forest, 1000),
    )
    replace(single_tree_forest, engine="walker").outputs(rows)
    tracemalloc.start()
    outputs = replace(forest, engine="walker").outputs(rows, 2)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 2**20  # All the trees take 7 MB.
    assert_allclose(outputs, compute_reference_outputs(single_tree_forest, rows))


def test_the_faster_engine_is_selected_and_each_reports_unsupported_trees():
    shallow, deep = generate_forest([32] * 3), generate_forest([8, 5000])
    assert (shallow.scorer.engine, deep.scorer.engine) == (QUICKSCORER, WALKER)
    assert QUICKSCORER.refusal(shallow) is WALKER.refusal(deep) is None
    with pytest.raises(ValueError, match="tree 1: it has 5,000 leaves, and the limit is 4,096"):
        replace(deep, engine="quickscorer").outputs(generate_forest_rows(deep, 1))
    with pytest.raises(ValueError, match="one of quickscorer, walker"):
        replace(deep, engine="fast").outputs(generate_forest_rows(deep, 1))


def test_a_tree_that_no_engine_supports_is_traversed_directly():
    forest = generate_forest([20] * 9)
    forest.tree(1).threshold[0] = np.nan
    internal = np.flatnonzero(forest.tree(3).feature >= 0)
    forest.tree(3).left[internal[1]] = forest.tree(3).left[internal].max()
    rows = generate_forest_rows(forest, 400)
    assert "tree 1" in WALKER.refusal(forest)
    expected = compute_reference_outputs(forest, rows)
    for _ in range(10):
        assert_array_equal(forest.outputs(rows), expected)


def test_a_first_small_prediction_encodes_nothing_and_later_ones_encode_once(monkeypatch):
    calls, encode_groups_original = [], scorer.encode_groups
    monkeypatch.setattr(
        scorer, "encode_groups", lambda *arguments: calls.append(arguments) or encode_groups_original(*arguments)
    )
    forest = generate_forest([200] * 5)
    row = generate_forest_rows(forest, 1)
    first = forest.outputs(row)
    assert not calls
    assert all(forest.outputs(row) == first for _ in range(50))
    assert len(calls) == 1
    assert "scorer" not in vars(pickle.loads(pickle.dumps(forest)))


@pytest.mark.parametrize(
    ("combination", "sums", "expected"),
    [
        (Combination(), [1, 3], [0.25, 0.75]),
        (Combination("identity", (3000,)), [2], [3002]),
        (Combination("logistic", (1,)), [np.log(3) - 1], [0.25, 0.75]),
        (Combination("logistic"), [-800], [1, 0]),
        (Combination("sigmoid"), [-np.log(3)], [0.25]),
        (Combination("softmax", (1000, 1000, 0)), [0, np.log(3), 0], [0.25, 0.75, 0]),
        (Combination("exp"), [np.log(5)], [5]),
        (Combination("isolation"), [2], [0.25, 0.75]),
        (Combination("median", weights=(1, 5, 1, 2)), [1, 7, 2, 9], [7]),
    ],
)
def test_each_link_follows_its_formula(combination, sums, expected):
    assert_allclose(combination.compute_outputs(np.array([sums], float), 4), [expected])


def create_simulated_storage(memory_bytes):
    return SimulatedStorage(MachineSpec(memory_bytes=memory_bytes, prefetch="off"))


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("on_host", [False, True])
def test_a_paged_model_gives_the_same_outputs_on_both_back_ends(engine, layout, on_host, tmp_path):
    forest = generate_forest([*LEAF_COUNTS, 2000], "classes")
    rows = generate_forest_rows(forest, 200)
    storage = HostStorage(tmp_path, 2**22) if on_host else create_simulated_storage(2**17)
    if on_host:
        require_disk(tmp_path)
    outputs, cold_s, warm_s = score_paged(storage, forest, rows, engine, layout, tmp_path, 150)
    assert_array_equal(outputs, forest.outputs(rows))
    assert min(cold_s, warm_s) > 0
    assert storage.pinned_bytes == 0
    assert not list(tmp_path.iterdir())


def test_simulated_latency_follows_memory_and_layout(tmp_path):
    single_tree_forest = generate_forest([20_000], feature_count=30, thresholds=np.linspace(-0.1, 0.1, 9))
    tree, visits = single_tree_forest.tree(0), np.full(39_999, 2**30)
    for node in np.flatnonzero(tree.feature >= 0):
        visits[tree.left[node] : tree.left[node] + 2] = visits[node] // 2
    tree.weight[:] = np.where(tree.feature < 0, visits, 0)
    forest, rows = (
        replace(single_tree_forest, tree=lambda index: single_tree_forest.tree(0), trees=8),
        np.random.default_rng(0).normal(size=(40, 30)),
    )

    def measure_latencies_s(memory_bytes, layout):
        return score_paged(create_simulated_storage(memory_bytes), forest, rows, "walker", layout, tmp_path, 1)[1:]

    cold_s, warm_s = measure_latencies_s(2**24, "packed")
    assert cold_s > 20 * warm_s
    paged_latencies_s = {layout: measure_latencies_s(2**17, layout)[1] for layout in LAYOUTS}
    assert (
        10 * warm_s
        < paged_latencies_s["packed"]
        < min(paged_latencies_s["depth-first"], paged_latencies_s["breadth-first"])
    )
    assert measure_latencies_s(2**24, "packed") == (cold_s, warm_s)


def test_paged_scoring_rejects_unsupported_trees_layouts_and_budgets(tmp_path):
    deep, wide = generate_forest([5000]), generate_forest([900], feature_count=400)
    with pytest.raises(ValueError, match="5,000 leaves"):
        score_paged(
            create_simulated_storage(2**20), deep, generate_forest_rows(deep, 1), "quickscorer", "packed", tmp_path
        )
    with pytest.raises(ValueError, match="one of breadth-first"):
        score_paged(create_simulated_storage(2**20), deep, generate_forest_rows(deep, 1), "walker", "sorted", tmp_path)
    with pytest.raises(BudgetError, match="more memory"):
        score_paged(create_simulated_storage(2**16), wide, generate_forest_rows(wide, 1), "walker", "packed", tmp_path)


def test_the_engines_run_with_the_jit_disabled():
    program = """
from dataclasses import replace
from tests.algorithms.forest_generators import *
for kind in ("classes", "boosted"):
    forest = generate_forest([1, 40], kind)
    rows = generate_forest_rows(forest, 20)
    for engine in ("walker", "quickscorer"):
        assert (replace(forest, engine=engine).outputs(rows) == compute_reference_outputs(forest, rows)).all()
"""
    subprocess.run([sys.executable, "-Werror", "-c", program], env=os.environ | {"NUMBA_DISABLE_JIT": "1"}, check=True)


def test_an_estimator_never_predicts_with_trees_that_it_has_replaced():
    X = np.random.default_rng(0).normal(size=(300, 3))
    model = RandomForestRegressor()
    for seed in (0, 1):
        model.trees_, model.n_features_in_ = list(generate_forest([30] * 4, feature_count=3, seed=seed)), 3
        for rows in (X, X[:1], X[:2].tolist(), np.asfortranarray(X), (9 * X).astype(int)):
            assert_array_equal(model.predict(rows), compute_reference_outputs(model.forest_, np.array(rows))[:, 0])
    with pytest.raises(ValueError, match="2 features"):
        model.predict(X[:1, :2])
    model.feature_names_in_ = np.array(["a", "b", "c"], object)
    assert (
        model.predict(pd.DataFrame(X[:1], columns=["a", "b", "c"]))
        == compute_reference_outputs(model.forest_, X[:1])[0]
    )
    with pytest.raises(ValueError, match="same order"):
        model.predict(pd.DataFrame(X[:1], columns=["b", "a", "c"]))


def test_only_balanced_trees_use_lockstep_traversal_and_both_match_the_reference():
    rows = np.random.default_rng(0).random((300, 1))
    balanced, unbalanced = (
        RandomForestRegressor(1, bootstrap=False).fit(rows, target).forest_
        for target in (rows[:, 0], 2.0 ** rows[:, 0].argsort().argsort())
    )
    for forest, is_lockstep in (balanced, True), (unbalanced, False):
        (group,) = encode_groups(forest.tree, range(1), 1, WALKER)
        assert (group.words.data[HEADER_WORDS] < 0) == is_lockstep
        for count in (15, 16, 17, 144, 300):
            assert_array_equal(
                replace(forest, engine="walker").outputs(rows[:count]), compute_reference_outputs(forest, rows[:count])
            )
