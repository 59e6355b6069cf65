"""Custom builders: their hooks, their options, and `underwood check-builder`."""

import re
from pathlib import Path

import numpy as np
import pytest

import harness
from algorithms import ForestSpec, find_builder
from harness.commands import builder_check
from sim import PluginError
from tests.algorithms.training_helpers import (
    compute_forest_hash,
    create_simulated_storage,
    generate_table,
    grow_temporary_forest,
)
from tests.harness.cli_helpers import EXAMPLE_BUILDER_PATH, SMALL_CONFIG, run_underwood

# Gini impurity or squared error in numpy, with ties broken as in the built-in search.
EXACT_SEARCH_SOURCE = """
import numpy as np

def search_split(candidate):
    values, inverse = np.unique(candidate.cells, return_inverse=True)
    sums = np.zeros((len(values), candidate.classes))
    np.add.at(sums, (inverse, candidate.labels.astype(int)), candidate.weights)
    left = sums.cumsum(axis=0)[:-1]
    right = sums.sum(axis=0) - left
    scores = (left**2).sum(axis=1) / left.sum(axis=1) + (right**2).sum(axis=1) / right.sum(axis=1)
    return scores.max(), values[scores.argmax()]
"""
WRAPPER_TEMPLATE = """
import time
import numpy as np
from algorithms.builders import on_demand
order_rows = None
def grow(growth):
    job, table = growth.job, growth.table.data
    {statement}
    on_demand.grow(growth)
"""


@pytest.fixture
def write_builder(tmp_path):
    def write_file(text, name="mine.py"):
        (tmp_path / name).write_text(text)
        return str(tmp_path / name)

    return write_file


def find_documented_builders():
    page = (Path(__file__).parents[2] / "docs/plugins.md").read_text()
    return re.findall(r"```python\n(# (\w+\.py)\n.*?)```", page, re.DOTALL)


def test_the_example_is_short_and_passes_every_check():
    assert len(EXAMPLE_BUILDER_PATH.read_text().splitlines()) < 80
    result = run_underwood("check-builder", EXAMPLE_BUILDER_PATH, "shrink=3")
    assert (result.returncode, [line.split()[0] for line in result.stdout.splitlines()]) == (0, ["ok"] * 5), (
        result.stdout
    )


def test_the_example_reads_less_than_combined_and_its_option_can_be_swept():
    sweep = [{"builder": ["combined"]}, {"builder": [EXAMPLE_BUILDER_PATH], "options.shrink": [2, 1e9]}]
    runs = harness.run(SMALL_CONFIG | {"sweep": sweep}, "dataset.rows=8000", "machine.n_over_m=16", "forest.trees=1")
    assert runs["builder"].tolist() == ["combined", "compacting", "compacting"]
    assert runs["forest_hash"].nunique() == 1
    assert runs["bytes_read"].idxmin() == 1
    assert harness.compare(runs, "combined")["speed_up"].notna().tolist() == [True, True]


@pytest.mark.parametrize(
    ("text", "name"), find_documented_builders(), ids=[name for _, name in find_documented_builders()]
)
def test_the_builders_in_the_docs_grow_good_forests(write_builder, text, name):
    path, (features, target) = write_builder(text, name), generate_table(0, 1500, 8, 2, missing_fraction=0.05)
    with grow_temporary_forest(features, target, 2, None, path, create_simulated_storage(40_000)) as forest:
        assert forest.score(features, target) > 0.75
        assert (forest.compute_hash() == compute_forest_hash(features, target, 2)) != find_builder(path).is_approximate


@pytest.mark.parametrize("spec", [ForestSpec(trees=2), ForestSpec(trees=1, max_depth=3, candidates="ranger")])
def test_an_exact_custom_search_grows_the_reference_forest(write_builder, spec):
    table = *generate_table(3, 400, 9, 3), 3, spec
    assert compute_forest_hash(
        *table, write_builder(EXACT_SEARCH_SOURCE), create_simulated_storage(2**20)
    ) == compute_forest_hash(*table)


def test_a_custom_search_can_split_off_missing_values_and_cannot_make_an_empty_leaf(write_builder):
    path = write_builder(
        "def search_split(candidate, *, index=0):\n    return -5.0, sorted(set(candidate.cells))[index]\n"
    )
    features, target = np.array([[np.nan]] * 20 + [[1.0]] * 20), np.repeat([0, 1], 20)
    with grow_temporary_forest(features, target, 2, None, path) as forest:
        assert forest.predict(np.array([[np.nan], [-7.0], [9.0]])).tolist() == [0, 1, 1]
    with grow_temporary_forest(features, target, 2, None, path, index=-1) as forest:
        assert [len(tree.feature) for tree in forest] == [1, 1]


def test_charged_work_takes_simulated_time(write_builder):
    path = write_builder(
        WRAPPER_TEMPLATE.format(statement="from sim import STEP, charge; charge(job.storage.machine, STEP, 2 * 10**9)")
    )
    runs = harness.run(SMALL_CONFIG | {"sweep": {"builder": ["on-demand", path]}})
    assert runs["work_time_s"].diff()[1] == pytest.approx(2.0)


@pytest.mark.parametrize(
    ("statement", "check", "message"),
    [
        ("growth.root.identity += 1", "forest", "another forest than ours"),
        ("job.storage.buffer('u1', 100)", "budget", "never closed"),
        ("job.enter_context(job.storage.buffer('i4', table.rows * table.columns))", "budget", "does not fit"),
        ("growth.root.identity += job.storage.machine is None", "back ends", "different forests"),
        ("copy = np.empty(len(table.file.array.data), 'i4'); table.file.read(0, copy)", "hidden copy", "outside the"),
        ("growth.root.identity += int(table.file.array.data[:99].any())", "hidden copy", "from Python"),
        ("np.sort(np.random.default_rng(0).random(10**7))", "charged work", "call sim.charge"),
        ("import os; os.abort()", "forest", "signal 6"),
    ],
)
def test_each_check_catches_its_fault(write_builder, monkeypatch, statement, check, message):
    monkeypatch.setattr(builder_check, "CHECKS", {check: None})
    (result,) = harness.check_builder(write_builder(WRAPPER_TEMPLATE.format(statement=statement))).itertuples()
    assert (result.check, result.passed) == (check, False)
    assert message in result.seen


def test_a_builder_that_says_it_is_approximate_may_grow_another_forest(write_builder, monkeypatch):
    monkeypatch.setattr(builder_check, "CHECKS", {"forest": None})
    for change, should_pass in [("1", True), ("time.time_ns() % 10**6", False)]:
        text = WRAPPER_TEMPLATE.format(statement=f"growth.root.identity += {change}") + "APPROXIMATE = True\n"
        assert harness.check_builder(write_builder(text))["passed"].tolist() == [should_pass]


def test_an_installed_package_offers_its_builder_by_an_entry_point(write_builder, tmp_path, monkeypatch):
    write_builder("from algorithms.builders.on_demand import grow\n", "lab_builder.py")
    (tmp_path / "lab-1.0.dist-info").mkdir()
    write_builder("Metadata-Version: 2.1\nName: lab\nVersion: 1.0\n", "lab-1.0.dist-info/METADATA")
    write_builder("[underwood.builders]\nlab = lab_builder\n", "lab-1.0.dist-info/entry_points.txt")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    runs = harness.run(SMALL_CONFIG | {"sweep": {"builder": ["combined", "lab"]}})
    assert runs["time_s"][0] == runs["time_s"][1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x = 1", "defines none of build, grow"),
        ("def grow(:", "cannot be loaded: SyntaxError"),
        ("grow = None", "not a function"),
        ("def grow(growth, *, size): ...", "needs a default for size"),
    ],
)
def test_a_file_that_is_not_a_builder_is_rejected_with_the_cause(write_builder, text, message):
    with pytest.raises(PluginError, match=message):
        find_builder(write_builder(text))
