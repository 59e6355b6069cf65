"""Oversized configs are rejected quickly, and no output interprets a name as a formula or markup."""

import csv
import io
import json
import subprocess
import sys

import matplotlib as mpl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.text import Text

import harness
from harness.analysis.figures import save_figures
from harness.commands.predict import predict_file
from harness.commands.train import TrainingRequest, train_model
from harness.configs.figure import FigureConfig
from harness.configs.files import parse_yaml
from harness.output.spreadsheet import escape_cell, unescape_cell
from harness.results.csv_tables import read_csv_table, write_csv_table
from tests.harness.test_analysis import PAIRED_RUNS

BASE_CONFIG = "dataset: {generate: {}, rows: 100}\nmachine: {memory: 1M}\n"


def generate_alias_chain(template):
    return "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {template.replace('@', f'*a{n}')}\n" for n in range(30))


OVERSIZED_CONFIGS = [
    (generate_alias_chain("[@, @, @]"), "at most 20,000 values"),
    (generate_alias_chain("{<<: [@, @, @]}"), "at most 20,000 values"),
    (f"a: &a {'x' * 2000}\nb: [{'*a, ' * 1000}]", "1 MiB of text, counting aliases"),
    (generate_alias_chain("[[@]]"), "at most 32 levels"),
    ("a: " + "[" * 500_000, "at most 32 levels"),
    ("sweep: &a {b: *a}", "line 1: the alias *a is within its own anchor"),
    ("a: [" + "1," * 500_000 + "]", "at most 20,000 values"),
    ("%YAML 1.1\n---\na: 1" + ":1" * 100_000, "at most 3,000 characters"),
    ("#" * 2**21, "at most 1 MiB"),
    (BASE_CONFIG + f"sweep:\n  ? {'a.' * 1400}a\n  : [1]", "at most 32 levels"),
    (BASE_CONFIG + "sweep:\n" + "".join(f"  k{n}: [1, 2]\n" for n in range(99)), "has over 10^15 runs"),
    (
        BASE_CONFIG + f"repeats: 2\nsweep: {{forest.seed: {[*range(300)]}, dataset.seed: {[*range(300)]}}}",
        "has 180,000 runs",
    ),
    (BASE_CONFIG + "claims: {C: {paper: a, ours: '{b:99999999999}', values: {b: {of: cut}}}}", "a number below 100"),
]
RESOURCE_LIMITED_SCRIPT = """
import json, resource, sys, psutil, harness
run = harness.run
def set_limit(kind, limit): resource.setrlimit(kind, (int(limit), resource.getrlimit(kind)[1]))
set_limit(resource.RLIMIT_AS, psutil.Process().memory_info().vms + 2**28)
for config in [*sys.argv[1:], "/dev/zero", {"sweep": {"forest.seed": range(10**12)}}]:
    set_limit(resource.RLIMIT_CPU, sum(psutil.Process().cpu_times()[:2]) + 10)
    try: run(config)
    except harness.InputError as error: print(json.dumps(str(error)))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")
def test_oversized_configs_are_rejected_within_256_mib_and_ten_seconds_each(tmp_path):
    paths = [tmp_path / f"{index}.yaml" for index in range(len(OVERSIZED_CONFIGS))]
    for path, (text, _) in zip(paths, OVERSIZED_CONFIGS, strict=True):
        path.write_text(text)
    result = subprocess.run([sys.executable, "-c", RESOURCE_LIMITED_SCRIPT, *paths], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    messages = [message for _, message in OVERSIZED_CONFIGS] + ["at most 1 MiB", "a range may have at most"]
    for message, line in zip(messages, result.stdout.splitlines(), strict=True):
        assert (message in json.loads(line), len(line) < 400) == (True, True), line


def test_aliases_and_merges_within_the_limits_work():
    text = "a: &a {x: [1, 2]}\nb: {<<: *a, y: &y 3}\nc: [*a, *y]\nd: " + "[" * 31 + "]" * 31
    assert list(parse_yaml(text, "").values())[1:3] == [{"x": [1, 2], "y": 3}, [{"x": [1, 2]}, 3]]


def is_formula(cell):
    try:
        return float(cell) is None
    except ValueError:
        has_operand = cell not in ("=", "@") and cell.strip("+-/")
        return bool(has_operand and cell.lstrip().startswith(tuple("=+-@"))) or cell.startswith(("\t", "\r"))


def read_cells(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file))


@given(st.text("=+-@'\" \t\r\n,;1.ea", min_size=1, max_size=6))
def test_no_heading_or_cell_of_a_table_is_a_formula(tmp_path_factory, name):
    path = tmp_path_factory.getbasetemp() / "names.csv"
    table = pd.DataFrame({"builder": [name, "b"], name: [-1.5, None]})
    write_csv_table(table, path)
    assert read_cells(path) == [["builder", escape_cell(name)], [escape_cell(name), "-1.5"], ["b", ""]]
    assert (is_formula(escape_cell(name)), unescape_cell(escape_cell(name))) == (False, name)
    pd.testing.assert_frame_equal(read_csv_table(path), table)


def test_predicted_labels_and_their_headings_are_not_formulas(tmp_path):
    labels = ["=1+1", "a\r=2+2", "-3", "@x"]
    pd.DataFrame({"x": range(200), "+y": [label for label in labels for _ in range(50)]}).to_parquet(
        tmp_path / "data.parquet"
    )
    train_model(
        TrainingRequest(tmp_path / "data.parquet", "+y", None, [], {"trees": 3}, None, 1), tmp_path / "model", None
    )
    predict_file(tmp_path / "model", tmp_path / "data.parquet", tmp_path / "out.csv", True, None, 1)
    rows = read_cells(tmp_path / "out.csv")
    assert (len(rows), {unescape_cell(row[0]) for row in rows}) == (201, {"+y", *labels})
    assert not any(is_formula(cell) for row in rows for cell in row)


def test_names_are_literal_in_a_figure_saved_with_custom_rc_params():
    name = r"_$\nonsense{$ 5%"
    runs = pd.concat([PAIRED_RUNS.assign(dataset=name), PAIRED_RUNS.assign(dataset=f"{name}!")]).replace(
        {"combined": name}
    )
    with mpl.rc_context({"text.usetex": True}):
        figure = harness.plot(runs, x="dataset", y="time_s", x_label=name)
    figure.savefig(io.BytesIO(), format="png", dpi=20)
    visible_texts = [text for text in figure.findobj(Text) if text.get_text() == name and text.get_visible()]
    assert len(visible_texts) >= 3  # A tick, the axis's label and the legend.
    assert not any(text.get_parse_math() or text.get_usetex() for text in visible_texts)


def test_a_figure_never_overwrites_a_results_table(tmp_path):
    (tmp_path / "runs.csv").write_text("the runs")
    assert save_figures(PAIRED_RUNS, FigureConfig(name="runs", panels=[{"y": "time_s"}]), tmp_path) == "runs-figure"
    assert (tmp_path / "runs.csv").read_text() == "the runs"
