"""The reader behind `data`, `train`, `predict`, `size` and an experiment, and its limits."""

import gzip
import io
import json
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

from harness.cli.application import app
from harness.configs.document import create_document
from harness.configs.sweep import build_resolved_config, expand_sweep
from harness.datasets import limits
from harness.errors import InputError
from harness.execution.tables import prepare_tables
from tests.harness.reader_helpers import capture_input_error

ROWS = [(row / 8, f"1/{row % 9 + 1}/2024", row % 4, "ab"[row % 3 == 0]) for row in range(60)]
CLEAN = "size,day,zip,label\n" + "".join(
    f"{size},2024-0{day[2]}-01,z{code},{label}\n" for size, day, code, label in ROWS
)
MESSY = "Title;;;;\n" + "".join(
    f"{row};{size};{day};{code};{label}\r\n".replace(".", ",") for row, (size, day, code, label) in enumerate(ROWS)
)
OPTIONS = ["--no-header", "--skip-lines", "1", "--separator", ";", "--decimal", ",", "--date-order", "dmy"]
OPTIONS += ["--type", "4=text"]
KEYS = {"header": False, "skip_lines": 1, "separator": ";", "decimal": ",", "date_order": "dmy", "types": {"4": "text"}}


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    (tmp_path / "clean.csv").write_text(CLEAN)
    (tmp_path / "messy.csv").write_text(MESSY)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def run_command(*arguments):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_read_options_give_the_forest_and_predictions_of_the_clean_file(working_directory):
    hashes = set()
    for name, options, target_options in [("clean", [], ["--target", "label"]), ("messy", OPTIONS, ["--target", "5"])]:
        target_options += ["--ignore", "first"] * bool(options)
        output = run_command("train", f"{name}.csv", *target_options, *options, "--trees", "3", "--out", name, "--json")
        hashes.add(json.loads(output)["forest_hash"])
        run_command("predict", name, f"{name}.csv", *options, "--proba", "--out", f"{name}.out")
    assert len(hashes) == 1
    assert (working_directory / "messy.out").read_text().splitlines()[1:] == (
        working_directory / "clean.out"
    ).read_text().splitlines()[1:]


def test_an_experiment_takes_the_same_options_and_writes_them_back(working_directory):
    messy = {"path": "messy.csv", "target": "last", "ignore": 1} | KEYS
    sweep = [{"dataset.seed": [0]}, {"dataset.name": ["adult"]}]
    document = create_document({"dataset": messy, "machine": {"n_over_m": 1}, "sweep": sweep})
    points = expand_sweep(document)
    assert expand_sweep(create_document(build_resolved_config(document, points))) == points
    clean = type(points[0].config.dataset)(path="clean.csv", target="label")
    tables = prepare_tables(document, [points[0].config.dataset, clean], working_directory / "table")
    assert len({table.digest for table in tables.values()}) == 1 < len(tables)
    with pytest.raises(InputError, match="`header` goes with `path` only"):
        expand_sweep(create_document({"dataset": {"name": "adult", "header": True}, "machine": {"n_over_m": 1}}))


def test_size_forwards_the_read_options(working_directory):
    with pytest.raises(InputError, match="'column1': it looks like an id"):
        run_command("size", "messy.csv", "--target", "last", "--machine", "pi-4", *OPTIONS)


def test_data_prints_the_inferred_schema(working_directory):
    (working_directory / "messy.csv").write_text(MESSY + "60;?;1/1/2024;;a\n")
    assert run_command("data", "messy.csv", "--target", "last", *OPTIONS).splitlines() == [
        "CSV, separated by ';', with no header, from line 2.",
        "61 rows of 4 features. N = 1.19 KiB.",
        "The target is 'column5', with 2 classes: 'a', 'b'.",
        "",
        "column   type    missing  note",
        "column1  number  0        looks like an id; decimal comma",
        "column2  number  1        decimal comma",
        "column3  date    0        day first",
        "column4  text    1        4 categories: '0', '1', '2', '3'",
    ]
    summary = json.loads(run_command("data", "clean.csv", "--json"))
    assert (summary["rows"], summary["nominal_bytes"], summary["target"], len(summary["columns"])) == (60, 960, None, 4)
    assert "covertype" in run_command("data")


def test_data_escapes_control_characters(working_directory):
    (working_directory / "odd.csv").write_text("\x1b[2Jx,y\n1,\x1b[0m\n")
    assert "\x1b" not in run_command("data", "odd.csv")


READ_UNDER_RLIMITS = """
import resource, sys
from pathlib import Path
from harness.datasets import load_kernels, open_table
from harness.errors import InputError
import harness.datasets.formats.csv_file, harness.datasets.formats.parquet_file, psutil

load_kernels()
resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + 2**28,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
for path in sys.argv[1:]:
    try:
        with open_table(Path(path), "last", "classification", threads=1):
            print("accepted")
    except InputError as error:
        print(error)
"""


def create_oversized_gzip(start, repeated):
    """Return gzip data that expands to about 4 GiB, far more than can be read under the resource limits."""
    return gzip.compress(start.encode(), 1) + gzip.compress(repeated.encode() * (2**24 // len(repeated))) * 256


def create_npy_header(shape):
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), {"descr": "<f4", "fortran_order": False, "shape": shape})
    return file.getvalue()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap on memory")
def test_a_file_over_a_limit_is_rejected_in_bounded_time_and_memory(tmp_path):
    classes = "x,y\n" + "".join(f"1,{row}\n" for row in range(140_000))
    cases = {
        create_oversized_gzip("x,y\n1,", "a"): "line 2: the row is longer than 2 MB",
        create_oversized_gzip('x,y\n1,a\n2,"', "b\n"): "line 3: a quote does not close",
        create_oversized_gzip("", "1," * 500_000 + "\n"): "line 1: there are more than 65,536 columns",
        create_oversized_gzip("x,y\n" + "1,a\n" * 9, "," * 1_900_000 + "a\n"): "more than 65,536 columns",
        create_oversized_gzip("", "1," * 40_000 + "1\n"): "40,000 features are more than the limit of 32,767",
        create_oversized_gzip(classes, "1,1\n"): "over 131,070 classes are more than the limit of 65,535",
        create_oversized_gzip(classes.replace("1,", "1,c"), "1,c\n"): "over 131,070 classes",
        create_oversized_gzip("@relation r\n", "@attribute x real\n"): "there are more than 65,536 columns",
        create_oversized_gzip(
            "1 1:1 2000000000:1\n", "0 1:1\n"
        ): "line 1: the index 2000000000 is past the limit of 32,767",
        create_npy_header((2**29 + 1, 2)): "there are more than 536,870,912 rows",
        create_npy_header((2, 2**40)): "there are more than 65,536 columns",
        create_npy_header((2**28, 2**10)): "it is truncated",
    }
    paths = [tmp_path / str(number) for number in range(len(cases))]
    for path, content in zip(paths, cases, strict=True):
        path.write_bytes(content)
    output = subprocess.check_output([sys.executable, "-c", READ_UNDER_RLIMITS, *paths], text=True).splitlines()
    assert [line for line, message in zip(output, cases.values(), strict=True) if message not in line] == []


def test_every_format_has_the_limit_on_rows(monkeypatch):
    monkeypatch.setattr(limits, "MAX_ROWS", 3)
    pq.write_table(pa.table({"x": [1] * 4, "label": [0, 1] * 2}), parquet := io.BytesIO())
    for content in ("x,label\n" + "1,a\n1,b\n" * 2, "0 1:1\n1 1:1\n" * 2, parquet.getvalue()):
        assert capture_input_error(content) == ": there are more than 3 rows, which is the limit"
