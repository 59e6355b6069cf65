"""Boosting, against a reference implementation, and across memory sizes, back ends and thread counts."""

import os
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from algorithms import Forest, write_table
from algorithms.boosting import BoostingSpec, Report, grow_boosted, least_boosting_bytes
from algorithms.models.combination import Combination
from algorithms.tables.encoding import Shape
from algorithms.tables.table import Table
from sim import BudgetError, File, HostStorage
from tests.algorithms.training_helpers import SMALL_PAGE_BYTES, create_simulated_storage

METHODS = ["hist", "exact", "approx", "local"]


def create_host_factory(memory_bytes=2**30, threads=1):
    return lambda directory: HostStorage(directory, memory_bytes, threads=threads)


def train_boosted(features, target, class_count, spec, storage=None, layout="rows", max_bins=None, **options):
    """Return the trained forest. `storage` is a storage, or a function from a directory to one."""
    trees = dict(enumerate(options.get("earlier") or ()))

    def on_tree(index, tree):
        assert index == len(trees)
        trees[index] = tree

    with tempfile.TemporaryDirectory() as name:
        path, features = Path(name, "table"), np.asarray(features, float)
        encoding = write_table(path, features, np.asarray(target, float), class_count, layout, max_bins)
        storage = (
            (storage or create_host_factory())(Path(name)) if callable(storage or create_host_factory) else storage
        )
        files = list(Path(name).iterdir())
        try:
            with storage.open("table", path, np.int32) as file:
                combination = grow_boosted(
                    storage, Table.over(file, encoding.shape), encoding, spec, on_tree, **options
                )
        finally:
            assert storage.pinned_bytes == 0
            assert list(Path(name).iterdir()) == files
    return Forest(trees.__getitem__, len(trees), features.shape[1], class_count, combination)


def generate_mixed_table(row_count, class_count, seed=0, high_cardinality=False):
    """Return dense, sparse, one-hot and constant columns with missing values, and a target."""
    random = np.random.default_rng(seed)
    columns = [
        random.integers(-100, 100, row_count) / 10,
        random.integers(0, 5, row_count),
        random.random(row_count) < 0.4,
    ]
    columns += [
        *np.eye(4)[random.integers(4, size=row_count)].T,
        np.full(row_count, 5),
        random.integers(90, size=row_count) / 30,
    ]
    columns += [
        np.where(random.random(row_count) < 0.1, random.integers(-50, 50, row_count) / 9, fill) for fill in (0, np.nan)
    ]
    columns += [random.normal(size=row_count), random.normal(size=row_count).astype(np.float32)] * high_cardinality
    features = np.column_stack(columns)
    features[:, :2][random.random((row_count, 2)) < 0.05] = np.nan
    signal = np.nan_to_num(features, nan=1) @ np.resize([0.2, 1, -1, 2], features.shape[1]) + random.normal(
        size=row_count
    )
    edges = np.quantile(signal, np.linspace(0, 1, class_count + 1)[1:-1])
    return features, np.digitize(signal, edges) if class_count else signal


def compute_reference_tree(features, gradients, hessians, rows, spec, depth, propose_thresholds):
    """Return each row's leaf value, by brute force in float64 over the thresholds from `propose_thresholds`."""

    def compute_leaf_value(row_mask):
        step = np.sign(gradients[row_mask].sum()) * max(0, abs(gradients[row_mask].sum()) - spec.reg_alpha)
        bound = spec.max_delta_step or np.inf
        return np.clip(-step / (hessians[row_mask].sum() + spec.reg_lambda), -bound, bound)

    def compute_gain(row_mask):
        step = compute_leaf_value(row_mask)
        return (
            -2 * (gradients[row_mask].sum() * step + spec.reg_alpha * abs(step))
            - (hessians[row_mask].sum() + spec.reg_lambda) * step**2
        )

    best, bound = None, compute_gain(rows) + spec.gamma
    for column in features.T if depth else ():
        for threshold in propose_thresholds(column, hessians, rows):
            for left in (column <= threshold, ~(column > threshold))[: 1 + np.isnan(column).any()]:
                sides = rows & left, rows & ~left
                if min(hessians[side].sum() for side in sides) >= spec.min_child_weight:
                    children_gain = sum(map(compute_gain, sides))
                    best, bound = (sides, children_gain) if children_gain > bound + 1e-9 else (best, bound)
    if best is None:
        return rows * compute_leaf_value(rows) * spec.learning_rate
    return sum(
        compute_reference_tree(features, gradients, hessians, side, spec, depth - 1, propose_thresholds)
        for side in best
    )


def compute_reference_outputs(features, target, class_count, spec, weights):
    def propose_thresholds(column, hessians, rows):
        selected = ~np.isnan(column) & (rows if spec.tree_method == "local" else True)
        values, indices = np.unique(column[selected], return_inverse=True)
        if spec.tree_method in ("hist", "exact") or not len(values):
            return np.unique(column[selected & rows])
        quantiles = np.bincount(indices, hessians[selected]).cumsum() * spec.max_bin // hessians[selected].sum()
        return [*values[np.diff(quantiles, prepend=0) > 0], values[-1]]

    expected = np.eye(class_count)[target][:, int(class_count == 2) :] if class_count else target[:, None]
    mean = np.average(expected, axis=0, weights=weights)
    scores = np.tile(np.log(mean / (1 - mean) if class_count == 2 else mean) if class_count else mean, (len(target), 1))
    link = Combination({0: "identity", 2: "logistic"}.get(class_count, "softmax"))
    for _ in range(spec.n_estimators):
        outputs = link.compute_outputs(scores, 1)[:, int(class_count == 2) :].copy()
        hessians = outputs * (1 - outputs) * (1 + (class_count > 2)) if class_count else np.ones_like(outputs)
        for output, selected in enumerate(zip((outputs - expected).T * weights, hessians.T * weights, strict=True)):
            scores[:, output] += compute_reference_tree(
                features, *selected, np.ones(len(target), bool), spec, spec.max_depth, propose_thresholds
            )
    return link.compute_outputs(scores, 1)


PENALTIES = {"reg_lambda": 3, "reg_alpha": 0.7, "gamma": 1.5, "max_delta_step": 0.9, "min_child_weight": 4}


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("class_count", "settings"), [(0, {}), (2, PENALTIES), (3, {"learning_rate": 0.8})])
def test_the_model_matches_the_reference_implementation(method, class_count, settings):
    features, target = generate_mixed_table(300, class_count)
    weights = np.random.default_rng(1).uniform(0.2, 3, 300)
    spec = BoostingSpec(2, max_depth=3, tree_method=method, max_bin=256 if method == "hist" else 7, **settings)
    outputs = train_boosted(features, target, class_count, spec, weights=weights).outputs(features)
    np.testing.assert_allclose(
        outputs, compute_reference_outputs(features, target, class_count, spec, weights), atol=2e-5
    )


SAMPLED = {"subsample": 0.7, "colsample_bytree": 0.8, "colsample_bylevel": 0.8, "colsample_bynode": 0.7, "seed": 3}
CASES = [
    (0, {"max_depth": 9}),
    (2, SAMPLED | {"early_stopping_rounds": 2}),
    (3, {"max_depth": 4, "max_bin": 32}),
    (0, {"max_depth": 0, "max_leaves": 12, "grow_policy": "lossguide"}),
    (3, {"tree_method": "exact", "max_depth": 3} | SAMPLED),
    (2, {"tree_method": "local", "max_bin": 5}),
    (0, {"max_bin": 300, "max_depth": 3}),
]


@pytest.mark.parametrize(("class_count", "settings"), CASES)
def test_the_model_is_the_same_at_any_memory_on_any_back_end_and_threads(class_count, settings):
    features, target = generate_mixed_table(
        12_001 if BoostingSpec(**settings).is_binned else 5001, class_count, high_cardinality=True
    )
    spec = BoostingSpec(3, **settings)
    min_bytes = least_boosting_bytes(4096, Shape(len(target), features.shape[1], class_count), spec)
    min_storage = create_simulated_storage(min_bytes)
    forests = [
        train_boosted(features, target, class_count, spec, storage)
        for storage in (create_host_factory(), create_host_factory(threads=2), min_storage)
    ]
    forests += [
        train_boosted(features, target, class_count, spec, create_host_factory(factor * min_bytes, 3), "columns")
        for factor in (1, 4)
    ]
    forests += [
        train_boosted(features, target, class_count, replace(spec, block_rows=512), create_host_factory(threads=4))
    ]
    assert len({(forest.compute_hash(), forest.combination) for forest in forests}) == 1
    assert min_storage.peak_bytes <= min_bytes
    with pytest.raises(BudgetError, match=f"the minimum here is {min_bytes:,}"):
        train_boosted(
            features, target, class_count, spec, create_simulated_storage(min_bytes - SMALL_PAGE_BYTES, page_bytes=4096)
        )


def test_scores_larger_than_the_features_are_streamed():
    features, target = generate_mixed_table(400_000, 3)
    spec, storage = BoostingSpec(2, max_depth=3), create_simulated_storage(2**20, page_bytes=4096, block_bytes=4096)
    forests = [
        train_boosted(features[:, :2], target, 3, spec, each)
        for each in (storage, create_host_factory(2**22, 2), create_host_factory(threads=2))
    ]
    assert len({forest.compute_hash() for forest in forests}) == 1
    written = sum(row["bytes_written"] for row in storage.get_counter_rows() if row["array"] == "scores")
    assert written > 2 * 400_000 * 12
    assert storage.peak_bytes <= 2**20
    exact = train_boosted(features[:, :2], target, 3, replace(spec, tree_method="exact"))
    np.testing.assert_allclose(forests[0].outputs(features[:999, :2]), exact.outputs(features[:999, :2]), atol=1e-6)


def test_deep_hist_trees_match_exact_trees_if_every_value_has_a_bin():
    features, target = generate_mixed_table(6000, 0)
    spec = BoostingSpec(2, max_depth=0, max_leaves=700)
    binned, exact = (train_boosted(features, target, 0, replace(spec, tree_method=each)) for each in ("hist", "exact"))
    assert [len(tree.vote_value) for tree in binned] == [700, 700]
    assert np.mean(abs(binned.outputs(features) - exact.outputs(features)) < 1e-6) > 0.99


def test_best_first_growth_gains_more_than_growth_by_levels():
    features, target = generate_mixed_table(2000, 0)
    specs = [
        BoostingSpec(1, max_depth=0, max_leaves=9, learning_rate=1, grow_policy=each)
        for each in ("depthwise", "lossguide")
    ]
    by_levels, best_first = (train_boosted(features, target**3, 0, spec) for spec in specs)
    assert len(by_levels.tree(0).vote_value) == len(best_first.tree(0).vote_value) == 9
    assert best_first.score(features, target**3) > by_levels.score(features, target**3)


@pytest.mark.parametrize(("method", "fill"), [("hist", np.nan), ("hist", 0), ("exact", np.nan)])
def test_work_falls_as_the_data_gets_sparser(method, fill):
    random, times_s = np.random.default_rng(0), []
    for density in (1, 0.1, 0.01):
        features = np.where(random.random((20_000, 40)) < density, random.integers(1, 99, (20_000, 40)), fill)
        storage, spec = create_simulated_storage(2**25), BoostingSpec(8, max_depth=3, tree_method=method)
        train_boosted(features, np.nansum(features, axis=1), 0, spec, storage)
        times_s.append(storage.phase_times_s["trees"])
    assert times_s[0] > 1.5 * times_s[1] > 2 * times_s[2]


@pytest.mark.parametrize("method", ["hist", "exact"])
@pytest.mark.parametrize(("class_count", "resumed_tree_count"), [(0, 2), (2, 3), (3, 7)])
def test_resumed_training_equals_uninterrupted_training(method, class_count, resumed_tree_count):
    features, target = generate_mixed_table(3000, class_count, high_cardinality=True)
    spec = BoostingSpec(5, tree_method=method, **SAMPLED)
    uninterrupted = train_boosted(features, target, class_count, spec, max_bins=1000)
    earlier = replace(uninterrupted, trees=resumed_tree_count, combination=Combination())
    resumed = train_boosted(
        features, target, class_count, spec, create_host_factory(2**20), "columns", 1000, earlier=earlier
    )
    assert (resumed.compute_hash(), resumed.combination) == (uninterrupted.compute_hash(), uninterrupted.combination)


@pytest.mark.parametrize("class_count", [0, 2, 3])
@pytest.mark.parametrize("method", ["hist", "approx"])
def test_early_stopping_ends_at_the_minimum_validation_loss(class_count, method):
    features, target = generate_mixed_table(1500, class_count, high_cardinality=True)
    spec, report = BoostingSpec(early_stopping_rounds=4, tree_method=method), Report()
    forest = train_boosted(features, target, class_count, spec, held_rows=500, report=report)
    rounds = int(np.argmin(report.losses)) + 1
    assert len(report.losses) == rounds + 4 < 100
    expected_forest = train_boosted(
        features[:1000], target[:1000], class_count, BoostingSpec(rounds, tree_method=method)
    )
    np.testing.assert_allclose(forest.outputs(features[:1000]), expected_forest.outputs(features[:1000]), atol=1e-9)
    outputs, expected = forest.outputs(features[1000:]), target[1000:]
    loss = (
        -np.log(outputs[range(500), expected]).mean()
        if class_count
        else np.sqrt(np.mean((outputs[:, 0] - expected) ** 2))
    )
    assert min(report.losses) == pytest.approx(loss, rel=1e-5)
    assert (
        train_boosted(
            features, target, class_count, spec, held_rows=500, earlier=replace(forest, trees=2)
        ).compute_hash()
        == forest.compute_hash()
    )


@pytest.mark.parametrize("method", ["hist", "exact"])
def test_samples_have_their_sizes_and_follow_the_seed(method):
    features = np.random.default_rng(0).random((4000, 10))
    target, spec = features.sum(axis=1), BoostingSpec(4, tree_method=method, subsample=0.25, colsample_bytree=0.3)
    forest, other = (train_boosted(features, target, 0, replace(spec, seed=seed)) for seed in (0, 1))
    used = [frozenset(tree.feature[tree.feature >= 0]) for tree in (*forest, *other)]
    assert {len(each) for each in used} == {3}
    assert len(set(used)) > 5
    assert all(900 < tree.weight.sum() < 1100 for tree in forest)
    tree = train_boosted(
        features, target, 0, BoostingSpec(1, max_depth=3, tree_method=method, colsample_bylevel=0.1)
    ).tree(0)
    assert [len(set(tree.feature[2**depth - 1 : 2 ** (depth + 1) - 1])) for depth in range(3)] == [1, 1, 1]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    "values",
    [
        [1.0, np.nextafter(1.0, 2)],
        [np.float32(1), np.nextafter(np.float32(1), np.float32(2))],
        [-np.inf, np.inf],
        [np.inf, np.nan],
        [np.nan, -np.inf],
        [0.0, 5e-324],
    ],
)
def test_adjacent_float_values_are_separated(method, values):
    features, spec = (
        np.array(values, float)[:, None],
        BoostingSpec(1, tree_method=method, learning_rate=1, reg_lambda=0),
    )
    np.testing.assert_allclose(train_boosted(features, [3000, 3001], 0, spec).predict(features), [3000, 3001])


def test_bins_are_uniform_on_a_sorted_table_and_preserve_a_rare_value():
    values = np.arange(100_000.0)
    features, spec = np.column_stack([values, values == 77_777]), BoostingSpec(1, max_depth=8, max_bin=16, reg_lambda=0)
    tree = train_boosted(features, values + 1e9 * features[:, 1], 0, spec).tree(0)
    assert tree.feature[0] == 1
    np.testing.assert_allclose(np.sort(tree.threshold[tree.feature == 0]), np.arange(1, 16) * 6250, atol=1000)


@pytest.mark.parametrize("scale", [1e-140, 1e140])
def test_the_targets_scale_does_not_matter(scale):
    features, target = generate_mixed_table(500, 0)
    unscaled, scaled = (
        train_boosted(features, target * factor, 0, BoostingSpec(3, max_depth=3)) for factor in (1, scale)
    )
    np.testing.assert_allclose(scaled.predict(features) / scale, unscaled.predict(features), atol=1e-5)


def test_one_outlier_does_not_round_the_other_targets_to_zero():
    features = np.arange(200.0)[:, None]
    target = np.append(features[:-1, 0] // 50, 1e12)
    predicted = train_boosted(features, target, 0, BoostingSpec(150)).predict(features)
    np.testing.assert_allclose(predicted[:190], target[:190], atol=0.05)


def test_a_failed_read_ends_every_thread_with_its_error(monkeypatch):
    features, target = generate_mixed_table(100_000, 2)
    report, read = Report(), File.read

    def read_or_fail(self, start, out):
        if report.losses:
            raise OSError("the disk is unavailable")
        read(self, start, out)

    monkeypatch.setattr(File, "read", read_or_fail)
    with pytest.raises(OSError, match="the disk is unavailable"):
        train_boosted(
            features, target, 2, BoostingSpec(early_stopping_rounds=1), create_host_factory(2**21, 2), report=report
        )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"subsample": 0}, "subsample must be above 0 and at most 1, not 0"),
        ({"n_estimators": True}, "n_estimators must be an integer"),
        ({"gamma": np.nan}, "gamma must be a number that is not negative"),
        ({"tree_method": "gpu_hist"}, "tree_method must be one of hist, exact, approx, local"),
        ({"block_rows": 300}, "block_rows must be a multiple of 256"),
        ({"scale_pos_weight": 2}, "scale_pos_weight needs a target with two classes"),
        (
            {"early_stopping_rounds": 1, "validation_fraction": 1e-9},
            "the validation set has no row with a positive weight",
        ),
        ({"learning_rate": 1e9}, "the scores have overflowed"),
    ],
)
def test_invalid_parameters_are_rejected_with_the_constraint(settings, message):
    with pytest.raises(ValueError, match=message):
        train_boosted(*generate_mixed_table(50, 0), 0, BoostingSpec(**settings))


def compute_model_hashes():
    specs = BoostingSpec(2, max_depth=3, **SAMPLED), BoostingSpec(1, max_depth=2, tree_method="local")
    return [
        train_boosted(*generate_mixed_table(300, class_count), class_count, spec).compute_hash()
        for class_count in (0, 2, 3)
        for spec in specs
    ]


def test_the_model_is_the_same_with_the_jit_disabled():
    code = "from tests.algorithms.test_boosting import *; print(compute_model_hashes())"
    printed = subprocess.check_output(
        [sys.executable, "-c", code], env=os.environ | {"NUMBA_DISABLE_JIT": "1"}, text=True
    )
    assert printed.strip() == str(compute_model_hashes())
