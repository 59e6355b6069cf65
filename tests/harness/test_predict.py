"""What `underwood predict` writes and reports, and how it reads sparse rows for an imported model."""

import csv
import io
import itertools
import json
import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import dump_svmlight_file
from sklearn.ensemble import GradientBoostingClassifier
from typer.testing import CliRunner
from xgboost import XGBClassifier

import algorithms
from algorithms.models.model_file import ModelWriter
from harness.cli.application import app
from harness.commands.parquet_predictions import ParquetPredictionWriter
from harness.errors import InputError
from harness.output.spreadsheet import escape_cell, escape_formula, unescape_cell


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_command(*arguments):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def train_model(**columns):
    pd.DataFrame(columns).to_csv("train.csv", index=False)
    run_command("train", "train.csv", "--target", "y", "--trees", "3", "--out", "model")


def read_rows(path):
    with open(path, encoding="utf-8", newline="") as file:  # noqa: PTH123
        return list(csv.reader(file))


@pytest.mark.parametrize(
    ("labels", "expected_in_csv"),
    [
        (["+", "-", "+/-", "--", "'+", "'=a"], ["+", "-", "+/-", "--", "'+", "'=a"]),
        (["=1+1", "-A1", "@x", "-3", "é"], ["'=1+1", "'-A1", "'@x", "-3", "é"]),
        (["=x", "'=x"], ["'=x", "''=x"]),
    ],
)
def test_csv_escapes_only_formulas_and_parquet_escapes_nothing(labels, expected_in_csv):
    train_model(x=np.repeat(range(len(labels)), 30), y=np.repeat(labels, 30))
    for path in ("out.csv", "out.parquet"):
        run_command("predict", "model", "train.csv", "--proba", "--out", path)
    header, *rows = read_rows("out.csv")
    table = pq.read_table("out.parquet")
    assert [row[0] for row in rows[::30]] == expected_in_csv
    assert (table.column_names, table["y"].type) == (header, pa.string())
    assert table["y"].to_pylist() == np.repeat(labels, 30).tolist()
    assert_array_equal(np.column_stack(table.columns[1:]), [list(map(float, row[1:])) for row in rows])


def test_parquet_holds_regression_values_and_can_be_empty(tmp_path):
    train_model(x=range(50), y=np.arange(50) / 7)
    (tmp_path / "empty.csv").write_text("x,y\n")
    for data, path in [("train.csv", "out.csv"), ("train.csv", "out.PARQUET"), ("empty.csv", "empty.parquet")]:
        run_command("predict", "model", data, "--out", path)
    assert pq.read_table("out.PARQUET")["y"].to_pylist() == [float(row[0]) for row in read_rows("out.csv")[1:]]
    assert pq.read_table("empty.parquet").to_pydict() == {"y": []}


def test_row_groups_are_independent_of_batches_and_the_footer_is_bounded():
    indices, values = np.arange(10_000) % 3, np.arange(10_000.0)[:, None]
    writer = ParquetPredictionWriter(file := io.BytesIO(), ["y", "p"], ["a", "b", "c"], 32 * 4000)
    for rows in (slice(10), slice(10, 9000), slice(9000, None)):
        writer.write_rows(indices[rows], values[rows])
    writer.flush()
    writer.close()
    assert pq.read_metadata(file).num_row_groups == 3
    assert pq.read_table(file).to_pydict() == {"y": ["abc"[index] for index in indices], "p": values[:, 0].tolist()}

    writer = ParquetPredictionWriter(io.BytesIO(), ["y", "p"], [], 32 * 500)
    with pytest.raises(InputError, match=r"footer for 2 columns .* raise --memory"):
        writer.write_rows(indices, values)
    writer.close()


MEASURE_WRITER_SCRIPT = """
import json, os, sys
import numpy as np
import harness.datasets.formats.detection
from harness.commands.parquet_predictions import ParquetPredictionWriter
import psutil

def get_private_bytes():
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared

indices, values = np.arange(10_000) % 2, np.random.default_rng(0).random((10_000, 20))
initial_bytes = peak_bytes = get_private_bytes()
with open(os.devnull, "wb") as file:
    writer = ParquetPredictionWriter(file, list(map(str, range(21))), ["a" * 1000, "b" * 1000], 16 * 2**20)
    for _ in range(200):
        writer.write_rows(indices, values)
        peak_bytes = max(peak_bytes, get_private_bytes())
    writer.close()
print(json.dumps([peak_bytes - initial_bytes, "pandas" in sys.modules]))
"""


def test_the_parquet_writer_stays_within_its_memory_and_does_not_import_pandas(request):
    output = subprocess.check_output([sys.executable, "-c", MEASURE_WRITER_SCRIPT], cwd=request.config.rootpath)
    growth_bytes, imports_pandas = json.loads(output)
    assert (growth_bytes < 16 * 2**20, imports_pandas) == (True, False), growth_bytes


def escape_as_first_release(cell):
    is_number = re.fullmatch(r"[+-](\d+(\.\d*)?|\.\d+)([eE][+-]?\d+)?", cell)
    return f"'{cell}" if re.match(r"'*([\t\r\n]|\s*[=@+-])", cell) and not is_number else cell


def test_cells_escaped_now_or_by_the_first_release_load_unchanged():
    cells = ["".join(parts) for length in range(5) for parts in itertools.product("'+-=@ \t1a", repeat=length)]
    assert [unescape_cell(escape_cell(cell)) for cell in cells] == cells
    assert [unescape_cell(escape_as_first_release(cell)) for cell in cells] == cells
    assert all(escape_formula(escape_cell(cell)) == escape_cell(cell) for cell in cells)


def test_unseen_values_are_counted_for_each_column(tmp_path):
    train_model(town=["Oslo", "Bern"] * 9, soil=["clay", "sand"] * 9, size=range(18), y=["a", "b"] * 9)
    (tmp_path / "new.csv").write_text("size,soil,town\n-1,clay,Rome\n9,loam,Rome\n3,NA,OSLO\n4,?,Riga\n5,,Bern\n")
    assert run_command("predict", "model", "new.csv", "--out", "out.csv").splitlines()[1:] == [
        "Column 'town': 3 of 5 values were never seen in training, and count as missing.",
        "Column 'soil': 1 of 5 values were never seen in training, and count as missing.",
    ]
    assert len(run_command("predict", "model", "train.csv", "--out", "out.csv").splitlines()) == 1


@pytest.fixture
def sparse_rows(tmp_path):
    """Write one table as LIBSVM, sparse ARFF and dense CSV, and return its sparse matrix and labels."""
    random = np.random.default_rng(0)
    dense = random.normal(size=(300, 3)).round(2) * (random.random((300, 3)) < 0.6)
    labels = (dense[:, 0] == 0).astype(int)
    dump_svmlight_file(dense, labels, "rows.libsvm")
    header = "@relation r\n" + "".join(f"@attribute f{index} numeric\n" for index in range(3)) + "@data\n"
    rows = [",".join(f"{index} {value}" for index, value in enumerate(row) if value) for row in dense]
    (tmp_path / "rows.arff").write_text(header + "".join(f"{{{row}}}\n" for row in rows))
    pd.DataFrame(dense).add_prefix("f").to_csv("rows.csv", index=False)
    return scipy.sparse.csr_matrix(dense), labels


def save_imported_model(source, monkeypatch, absent_entries):
    """With `absent_entries` None, the file lacks that key, as the first release's do."""
    write_index = ModelWriter.write_index

    def write_index_with_key(writer, metadata):
        metadata["imported"].pop("absent_entries", None)
        write_index(
            writer, {"imported": metadata["imported"] | ({"absent_entries": absent_entries} if absent_entries else {})}
        )

    monkeypatch.setattr(ModelWriter, "write_index", write_index_with_key)
    algorithms.import_model(source).save("model", ["f0", "f1", "f2"])


def predict_probabilities(path):
    run_command("predict", "model", path, "--proba", "--out", "out.csv")
    return pd.read_csv("out.csv").to_numpy()[:, 1:]


@pytest.mark.parametrize("path", ["rows.libsvm", "rows.arff"])
@pytest.mark.parametrize(
    ("estimator_class", "absent_entries"),
    [(XGBClassifier, "missing"), (GradientBoostingClassifier, "zero"), (GradientBoostingClassifier, None)],
)
def test_absent_entries_mean_what_they_did_to_the_source_library(
    sparse_rows, monkeypatch, path, estimator_class, absent_entries
):
    source = estimator_class(n_estimators=5).fit(*sparse_rows)
    save_imported_model(source, monkeypatch, absent_entries)
    assert_allclose(predict_probabilities(path), source.predict_proba(sparse_rows[0]), atol=1e-6)


def test_a_released_xgboost_model_refuses_only_rows_with_absent_entries(sparse_rows, monkeypatch, tmp_path):
    source = XGBClassifier(n_estimators=5).fit(*sparse_rows)
    save_imported_model(source, monkeypatch, None)
    for path in ("rows.libsvm", "rows.arff"):
        with pytest.raises(InputError, match=r"line \d+: this sparse row omits .* import the model and save it again"):
            predict_probabilities(path)
    assert_allclose(predict_probabilities("rows.csv"), source.predict_proba(sparse_rows[0].toarray()), atol=1e-6)
    (tmp_path / "full.libsvm").write_text("1 0:1 1:0 2:3\n")
    assert_allclose(predict_probabilities("full.libsvm"), source.predict_proba([[1, 0, 3]]), atol=1e-6)
