"""An experiment's tables and runs, against the memory of its host."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest

import harness
from harness.commands.experiment import open_plans
from harness.commands.size import estimate_training_costs
from harness.configs.document import create_document
from harness.configs.sweep import expand_sweep
from harness.execution import host_memory, tables
from harness.execution.pool import LocalRunner
from tests.harness.cli_helpers import SMALL_CONFIG

MIB = 2**20


@pytest.fixture
def set_available_bytes(monkeypatch):
    return lambda size_bytes: monkeypatch.setattr(host_memory, "get_available_bytes", lambda: size_bytes)


@pytest.fixture
def file_dataset(tmp_path):
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(60_000, 20))).add_prefix("x")
    table.assign(y=table["x0"] > 0).to_parquet(tmp_path / "table.parquet")
    return {"path": str(tmp_path / "table.parquet"), "target": "y"}


def prepare_table(dataset, directory):
    document = create_document(SMALL_CONFIG | {"dataset": dataset})
    (table,) = tables.prepare_tables(document, [expand_sweep(document)[0].config.dataset], directory / "table").values()
    return table


def test_each_kind_of_data_set_is_rejected_before_its_rows_are_loaded(file_dataset, set_available_bytes, monkeypatch):
    for name in ("generate", "load_named", "_gather_rows"):
        monkeypatch.setattr(tables, name, None)
    set_available_bytes(4 * MIB)
    message = r"dataset: building [\d,]+ rows of \d+ features takes about .* this host has 4 MiB available"
    for dataset in ({"generate": {}, "rows": 10**7}, {"name": "covertype", "rows": 100}, file_dataset):
        with pytest.raises(harness.InputError, match=message):
            harness.run(SMALL_CONFIG | {"dataset": dataset})
        with pytest.raises(harness.InputError, match=message):
            estimate_training_costs(dataset, "pi-4", {"trees": 2}, None, LocalRunner())


def test_a_sample_of_a_file_needs_memory_only_for_the_sampled_rows(file_dataset, set_available_bytes, tmp_path):
    set_available_bytes(4 * MIB)
    table = prepare_table(file_dataset | {"rows": 1000, "test_share": 0.01}, tmp_path)
    held_out_rows = np.sort(np.random.default_rng(0).permutation(60_000)[-600:])
    expected = pd.read_parquet(file_dataset["path"]).drop(columns="y").to_numpy()[held_out_rows]
    assert table.encoding.shape.rows == 1000
    assert np.array_equal(np.load(table.held_out_path)["features"], expected)


def test_columns_that_need_dictionaries_are_counted_before_encoding(file_dataset, set_available_bytes, tmp_path):
    set_available_bytes(20 * MIB)
    with pytest.raises(harness.InputError, match="encoding 48,000 rows of 20 features"):
        prepare_table(file_dataset, tmp_path)


@pytest.mark.parametrize("layout", ["rows", "columns"])
def test_the_estimate_is_close_to_the_peak_of_building_a_table(layout, set_available_bytes, tmp_path):
    dataset = {"generate": {"features": 30}, "layout": layout}
    prepare_table(dataset | {"rows": 100}, tmp_path)  # This loads the kernels.
    tracemalloc.start()
    prepare_table(dataset | {"rows": 200_000}, tmp_path)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    set_available_bytes(int(1.3 * peak_bytes))
    prepare_table(dataset | {"rows": 200_000}, tmp_path)
    set_available_bytes(peak_bytes)
    with pytest.raises(harness.InputError, match="building"):
        prepare_table(dataset | {"rows": 200_000}, tmp_path)


def test_a_run_that_does_not_fit_is_rejected_before_its_table_is_built(set_available_bytes, monkeypatch):
    monkeypatch.setattr(tables, "generate", None)
    set_available_bytes(100 * MIB)
    with pytest.raises(harness.InputError, match="a run on 3,000 rows of 15 features takes about"):
        harness.run(SMALL_CONFIG)


def test_only_as_many_workers_start_as_fit(set_available_bytes, tmp_path, monkeypatch):
    worker_counts = []

    def record_worker_count(worker_count):
        worker_counts.append(worker_count)
        raise InterruptedError

    monkeypatch.setattr("harness.execution.pool.ThreadPoolExecutor", record_worker_count)
    with open_plans([create_document(SMALL_CONFIG)], tmp_path, LocalRunner()) as (plan,):
        for task_count in (1.5, 3.5, 100):
            set_available_bytes(int(task_count * host_memory.estimate_task_bytes(plan.tasks[0])))
            with pytest.raises(InterruptedError):
                next(LocalRunner(8).run_tasks(plan.tasks))
    assert worker_counts == [1, 3, 8]
