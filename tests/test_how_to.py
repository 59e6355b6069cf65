"""The how-to pages' commands run as they are written. tests/harness/test_reproduce.py runs the fourth page."""

import json

import pandas as pd
import pytest

from harness.datasets import generate
from tests.harness.cli_helpers import INSTALLED_ENVIRONMENT
from tests.how_to import run_how_to_page


@pytest.fixture
def data_directory(tmp_path):
    """A directory with a small generated covertype.csv."""
    data = generate(600, features=8, classes=3, seed=0, noise=0, missing=0)
    table = pd.DataFrame(data.features).add_prefix("x").assign(Cover_Type=[f"type {label:g}" for label in data.target])
    table.to_csv(tmp_path / "covertype.csv", index=False)
    return tmp_path


def test_a_builder_is_checked_and_compared_over_five_seeds(tmp_path):
    checks, summary = run_how_to_page("write-a-builder", tmp_path, INSTALLED_ENVIRONMENT)
    assert [line.split()[0] for line in checks.splitlines()] == ["ok"] * 5
    assert "45 of 45 runs finished, with 5 different forests" in summary
    rows = pd.read_csv(tmp_path / "out/mine/compare.csv").query("builder == 'by_label'")
    assert (rows["seeds"].tolist(), (rows["speed_up_low"] < rows["speed_up_high"]).all()) == ([5, 5, 5], True)
    assert r"by\_label" in (tmp_path / "out/mine/compare.tex").read_text()
    assert (tmp_path / "out/mine/compare.pdf").read_bytes().startswith(b"%PDF")


def test_a_pi_and_a_machine_file_are_sized(data_directory):
    assert "within 30 min: baseline 1 MiB" in run_how_to_page("size-for-a-pi", data_directory, INSTALLED_ENVIRONMENT)[0]
    sizes = json.loads((data_directory / "sizes.json").read_text())
    assert (sizes["room_bytes"], sizes["least_memory_bytes"]["streaming"]) == ((1024 - 300 - 160) * 2**20, 2**20)


def test_a_file_is_inspected_trained_on_and_predicted_within_a_budget(data_directory):
    assert "600" in run_how_to_page("larger-than-memory", data_directory, INSTALLED_ENVIRONMENT)[0]
    expected, predicted = (
        pd.read_csv(data_directory / name)["Cover_Type"] for name in ("covertype.csv", "predictions.csv")
    )
    assert (expected == predicted).mean() > 0.98
