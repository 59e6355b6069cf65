"""No command replaces or deletes a file that Underwood did not write, other than the one that `--out` names."""

import shutil
from pathlib import Path

import pandas as pd
import pytest

import harness
from harness.analysis.postprocessing import redraw_figures
from harness.commands.export import export_model
from harness.commands.predict import predict_file
from harness.commands.train import TrainingRequest, train_model
from harness.errors import InputError
from harness.results.atomic_commit import stage_and_commit
from harness.results.manifest import MANIFEST_FILE
from tests.harness.cli_helpers import SMALL_CONFIG, run_underwood
from tests.released_models import generate_rows

CONFIG = SMALL_CONFIG | {"builder": "on-demand", "record": {"miss_curve": True}, "sweep": {"forest.trees": [1, 2]}}
USER_TEXT = "user content\n"


@pytest.fixture(scope="module")
def first_result(tmp_path_factory):
    directory = tmp_path_factory.mktemp("result")
    harness.run(CONFIG, out=directory, jobs=1)
    return directory


@pytest.fixture
def result_directory(first_result, tmp_path):
    return Path(shutil.copytree(first_result, tmp_path / "out"))


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_a_figure_does_not_replace_the_data_set_of_the_same_name(tmp_path):
    for seed, name in enumerate(["dataset.csv", "other.csv"]):
        generate_rows(60, seed).drop(columns="mass").to_csv(tmp_path / name, index=False)
    (tmp_path / "exp.yaml").write_text(
        "dataset: {target: species}\nmachine: {memory: 1M}\nbuilder: on-demand\n"
        "sweep: {dataset.path: [dataset.csv, other.csv]}\n"
    )
    before = read_files(tmp_path)
    process = run_underwood("run", "exp.yaml", "--out", ".", cwd=tmp_path)
    assert (process.returncode, "dataset.csv is not Underwood's" in process.stderr) == (2, True), process.stderr
    assert read_files(tmp_path) == before


@pytest.mark.parametrize(
    "name",
    [
        "runs.csv",
        "trees.png",
        "counters.csv",
        "resolved.yaml",
        "provenance.json",
        "records",
        "records/run-0-miss-curve.csv",
    ],
)
def test_a_sweep_refuses_to_replace_a_users_file(name, first_result, tmp_path):
    shutil.copytree(first_result / ".runs", tmp_path / ".runs")
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text(USER_TEXT)
    before = read_files(tmp_path)
    with pytest.raises(InputError, match=f"{name} is not Underwood's"):
        harness.run(CONFIG, out=tmp_path, jobs=1)
    assert read_files(tmp_path) == before


def test_a_sweep_leaves_a_users_incoming_directory_unchanged(result_directory):
    (result_directory / ".incoming/new").mkdir(parents=True)
    (result_directory / ".incoming/new/mail").write_text(USER_TEXT)
    harness.run(CONFIG, out=result_directory, jobs=1)
    assert (result_directory / ".incoming/new/mail").read_text() == USER_TEXT


def test_a_figure_that_the_user_overwrote_is_neither_replaced_nor_removed(result_directory):
    (result_directory / "trees.png").write_text(USER_TEXT)
    for rewrite in (
        lambda: harness.run(CONFIG, out=result_directory, jobs=1),
        lambda: redraw_figures(result_directory),
    ):
        with pytest.raises(InputError, match=r"trees\.png was changed after"):
            rewrite()
    harness.run(CONFIG | {"figure": {"name": "renamed"}}, out=result_directory, jobs=1)
    assert [path.read_text() for path in result_directory.glob("trees.*")] == [USER_TEXT]


@pytest.mark.parametrize("name", ["runs.csv", "provenance.json", "resolved.yaml"])
def test_an_edited_result_is_restored_and_the_edit_is_backed_up(name, result_directory):
    (result_directory / name).write_text(USER_TEXT)
    harness.run(CONFIG, out=result_directory, jobs=1)
    assert len(harness.load(result_directory)) == 2
    assert [path.read_text() for path in result_directory.glob("*~")] == [USER_TEXT]


def test_compare_and_plot_replace_only_files_that_they_wrote(result_directory):
    for content in ("first", "second"):
        with stage_and_commit(result_directory) as staging_directory:
            (staging_directory / "compare.csv").write_text(content)
        redraw_figures(result_directory)
        harness.run(CONFIG, out=result_directory, jobs=1)
    assert not list(result_directory.glob("*~"))
    (result_directory / "compare.tex").write_text(USER_TEXT)
    with (
        pytest.raises(InputError, match=r"compare\.tex is not"),
        stage_and_commit(result_directory) as staging_directory,
    ):
        (staging_directory / "compare.tex").touch()


def test_a_result_without_a_manifest_is_replaced_without_backups(result_directory):
    (result_directory / MANIFEST_FILE).unlink()
    harness.run(CONFIG, "forest.trees=1", out=result_directory, jobs=1)
    assert len(harness.load(result_directory)) == 1
    assert not [*result_directory.glob("*~"), *result_directory.glob("trees.*")]


def test_reproduce_refuses_a_users_report_before_any_run(tmp_path):
    (tmp_path / "report.html").write_text(USER_TEXT)
    with pytest.raises(InputError, match=r"report\.html is not Underwood's"):
        harness.reproduce(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["report.html"]


def test_calibrate_does_not_replace_a_users_file_of_its_default_name(tmp_path):
    (tmp_path / "host.yaml").write_text(USER_TEXT)
    assert "host.yaml was not written by Underwood" in run_underwood("calibrate", cwd=tmp_path).stderr
    assert (tmp_path / "host.yaml").read_text() == USER_TEXT


@pytest.mark.parametrize("alias_template", ["absent/../{}", "absent/deeper/../../{}", "link/../{}"])
def test_no_path_alias_of_an_input_is_accepted_as_the_output(alias_template, tmp_path):
    (tmp_path / "directory").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "directory")
    data_path, model_path = tmp_path / "in.csv", tmp_path / "in.model"
    data_path.write_text(USER_TEXT)
    model_path.write_text(USER_TEXT)
    data_alias, model_alias = (tmp_path / alias_template.format(path.name) for path in (data_path, model_path))
    commands = [
        lambda: train_model(TrainingRequest(data_path, "y", None, [], {"trees": 1}, None, 1), data_alias, None),
        lambda: predict_file(model_path, data_path, data_alias, False, None, 1),
        lambda: predict_file(model_path, data_path, model_alias, False, None, 1),
        lambda: export_model(model_path, model_alias),
    ]
    for command in commands:
        with pytest.raises(InputError, match="also an input"):
            command()
    assert data_path.read_text() == model_path.read_text() == USER_TEXT


def test_training_removes_only_files_that_it_wrote_from_the_unfinished_directory(tmp_path):
    pd.DataFrame({"x": range(8), "y": list("abababab")}).to_csv(tmp_path / "in.csv", index=False)
    (tmp_path / "model.unfinished").mkdir()
    for name in ("field.journal", "field.trees"):
        (tmp_path / "model.unfinished" / name).write_text(USER_TEXT)
    train_model(TrainingRequest(tmp_path / "in.csv", "y", None, [], {"trees": 1}, None, 1), tmp_path / "model", None)
    assert [path.read_text() for path in (tmp_path / "model.unfinished").iterdir()] == [USER_TEXT] * 2
