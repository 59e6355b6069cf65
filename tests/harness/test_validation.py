import pandas as pd
import pytest

from harness.commands import validation
from harness.configs.document import read_document
from harness.errors import InputError
from tests.harness.cli_helpers import require_cgroups, run_underwood

CONFIG = """\
dataset: {generate: {features: 49}, rows: 30000}
forest: {trees: 1, max_depth: 5}
machine: {prefetch: off}
builder: on-demand
sweep: {machine.n_over_m: [0.5, 4]}
"""


def test_validation_compares_both_runs_of_each_point_and_resumes(tmp_path, monkeypatch):
    require_cgroups(tmp_path)
    config, output_directory = tmp_path / "points.yaml", tmp_path / "out"
    config.write_text(CONFIG)
    process = run_underwood("validate", config, "--out", output_directory)
    assert process.returncode == 0, process.stderr
    assert "2 of 2 points finished both ways" in process.stdout
    table = pd.read_csv(output_directory / "validation.csv")
    assert table["n_over_m"].tolist() == [0.5, 4]
    assert table["predicted_bytes_read"].tolist() == pytest.approx(table["measured_bytes_read"].tolist(), rel=0.4)
    assert (table[["predicted_time_s", "measured_time_s"]] > 0).all(axis=None)
    assert table[["kernel", "mglru", "file_system", "readahead"]].notna().all(axis=None)
    assert (output_directory / "validation.png").read_bytes().startswith(b"\x89PNG")

    monkeypatch.setattr("harness.execution.pool.measure_task", None)
    monkeypatch.setattr(validation.Calibration, "run_probes", None)
    resumed_table, _ = validation.run_validation(read_document(config), output_directory)
    assert resumed_table["measured_bytes_read"].tolist() == table["measured_bytes_read"].tolist()

    # The machine file is one that any config can use.
    assert (
        run_underwood(
            "run", config, f"machine={output_directory / 'machine.yaml'}", "--out", tmp_path / "run"
        ).returncode
        == 0
    )


def test_validation_does_not_replace_a_users_machine_file(tmp_path):
    (tmp_path / "points.yaml").write_text(CONFIG)
    (tmp_path / "machine.yaml").write_text("memory: 1GiB")
    with pytest.raises(InputError, match=r"machine\.yaml was not written by Underwood"):
        validation.run_validation(read_document(tmp_path / "points.yaml"), tmp_path)
    assert (tmp_path / "machine.yaml").read_text() == "memory: 1GiB"


def test_a_point_whose_two_runs_disagree_on_the_forest_fails():
    run = {"status": "ok", "bytes_read": 10, "time_s": 2.0, "bytes_written": 0, "forest_hash": "a"}
    assert validation._compare_rows(run | {"bytes_read": 12}, run)["bytes_read_error"] == 0.2
    assert validation._compare_rows(run | {"forest_hash": "b"}, run)["status"] == "failed"
