"""Tables, models, results and cached runs: a fixture of each is read, and a damaged or newer file is rejected."""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import harness
from algorithms import ForestSpec, Shape, check_table, grow_forest, write_table
from algorithms.models import model_file
from algorithms.models.model_file import read_model
from algorithms.tables import file as table_file
from harness.commands.predict import predict_file
from harness.execution import run_cache
from harness.execution.run_cache import RunCache
from harness.results import directory
from sim import MachineSpec, SimulatedStorage
from sim.errors import FormatError
from sim.system.checksummed_json import encode_checksummed_json, read_checksummed_json
from tests.fuzz.fuzz_models import repair_checksums
from tests.harness.cli_helpers import run_underwood

FIXTURE_DIRECTORY = Path(__file__).with_name("formats")
FEATURES = np.column_stack([np.arange(24) / 4, np.arange(24) % 3])
CLASSES = (np.arange(24) >= 8).astype(int) + (np.arange(24) >= 16)
SHAPE = Shape(24, 2, 3)
VERSIONS = {
    "model": model_file.VERSION,
    "table": table_file.VERSION,
    "results": directory.FORMAT_VERSION,
    "store": run_cache.FORMAT_VERSION,
}


def copy_cached_run(directory_path):
    """Copy the fixture to the run cache's directory, which git ignores, and return the cached run's path."""
    shutil.copytree(FIXTURE_DIRECTORY / "store-1", directory_path / ".runs", dirs_exist_ok=True)
    return next(directory_path.glob(".runs/*.json"))


def damage_file(path, relative_offset, xor_mask):
    """XOR one byte with `xor_mask` or, if that is 0, truncate there. Return whether the file is still equal as JSON."""
    content = bytearray(original := path.read_bytes())
    offset = int(relative_offset * len(content))
    content[offset] ^= xor_mask
    path.write_bytes(content if xor_mask else content[:offset])
    try:
        return json.loads(path.read_bytes()) == json.loads(original)
    except ValueError:
        return False


DAMAGE_STRATEGIES = {"relative_offset": st.floats(0, 1, exclude_max=True), "xor_mask": st.integers(0, 255)}


def test_each_version_has_its_fixture_file():
    assert all(
        (FIXTURE_DIRECTORY / f"{name}-{version}").exists()
        for name, latest_version in VERSIONS.items()
        for version in range(1, latest_version + 1)
    )


def test_the_fixture_model_predicts_as_it_did():
    with (FIXTURE_DIRECTORY / "model-1").open("rb") as file:
        forest, about = read_model(file)
        assert forest.predict(np.array([[0.5, 0], [3, 1], [5.5, 2]])).tolist() == [0, 1, 2]
        assert forest.compute_hash() == about["forest_hash"]


def test_the_fixture_model_still_describes_its_columns(tmp_path):
    (tmp_path / "new.csv").write_text("b,a\n2,5.5\n0,0.5\n")
    predict_file(FIXTURE_DIRECTORY / "model-1", tmp_path / "new.csv", tmp_path / "out.csv", False, None, 1)
    assert (tmp_path / "out.csv").read_text() == "y\nr\np\n"


def test_the_fixture_table_is_accepted_and_has_the_cells_that_we_write_today(tmp_path):
    check_table(FIXTURE_DIRECTORY / "table-1", SHAPE)
    write_table(tmp_path / "table", FEATURES, CLASSES, 3)
    assert (tmp_path / "table").read_bytes() == (FIXTURE_DIRECTORY / "table-1").read_bytes()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["table", "table.json"]


def test_the_fixture_results_and_cached_run_are_read(tmp_path):
    (run,) = harness.load(FIXTURE_DIRECTORY / "results-1").itertuples()
    assert (run.builder, run.status, run.rows) == ("on-demand", "ok", 100)
    assert RunCache(tmp_path).find_run(copy_cached_run(tmp_path).stem, None).row["forest_hash"] == run.forest_hash


@pytest.mark.parametrize(
    "path", sorted(FIXTURE_DIRECTORY.parents[1].glob("results/**/runs.csv")), ids=lambda path: path.parent.name
)
def test_the_published_results_have_their_checksums(path):
    assert len(harness.load(path.parent)) == len(pd.read_csv(path))


@settings(max_examples=40)
@given(name=st.sampled_from(["table-1", "table-1.json"]), **DAMAGE_STRATEGIES)
def test_a_damaged_table_reaches_no_kernel(name, relative_offset, xor_mask):
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory_path = Path(temporary_directory)
        for path in FIXTURE_DIRECTORY.glob("table-1*"):
            shutil.copy(path, directory_path)
        if not damage_file(directory_path / name, relative_offset, xor_mask):
            storage = SimulatedStorage(MachineSpec(2**20))
            with pytest.raises(FormatError, match=r"damaged or cut short|newer"):
                grow_forest(storage, directory_path / "table-1", SHAPE, ForestSpec(1), "on-demand", directory_path)
            assert storage.time_s == 0


def test_a_table_is_refused_without_its_record_or_with_another_shape(tmp_path):
    with pytest.raises(FormatError, match="copy both files"):
        check_table(Path(shutil.copy(FIXTURE_DIRECTORY / "table-1", tmp_path)), SHAPE)
    with pytest.raises(FormatError, match="was written with the shape"):
        check_table(FIXTURE_DIRECTORY / "table-1", Shape(24, 2, 2))


@settings(max_examples=40)
@given(name=st.sampled_from(["runs.csv", "provenance.json"]), **DAMAGE_STRATEGIES)
def test_damaged_results_are_refused(name, relative_offset, xor_mask):
    with tempfile.TemporaryDirectory() as temporary_directory:
        shutil.copytree(FIXTURE_DIRECTORY / "results-1", temporary_directory, dirs_exist_ok=True)
        if not damage_file(Path(temporary_directory, name), relative_offset, xor_mask):
            with pytest.raises(harness.InputError, match=rf"{name} is (damaged|in format)"):
                harness.load(temporary_directory)


@settings(max_examples=40)
@given(pattern=st.sampled_from(["*.json", "*.csv"]), **DAMAGE_STRATEGIES)
def test_a_damaged_cached_run_or_record_is_computed_again(pattern, relative_offset, xor_mask):
    with tempfile.TemporaryDirectory() as temporary_directory:
        path = copy_cached_run(Path(temporary_directory))
        if not damage_file(next(path.parent.glob(pattern)), relative_offset, xor_mask):
            assert RunCache(Path(temporary_directory)).find_run(path.stem, None) is None


def test_newer_files_ask_for_an_upgrade_and_a_newer_cached_run_is_computed_again(tmp_path):
    shutil.copytree(FIXTURE_DIRECTORY, tmp_path, dirs_exist_ok=True)
    run = copy_cached_run(tmp_path)
    for path in (tmp_path / "table-1.json", tmp_path / "results-1/provenance.json", run):
        path.write_bytes(encode_checksummed_json(read_checksummed_json(path, 1, ""), 99))
    with pytest.raises(FormatError, match="format 99, which is newer"):
        check_table(tmp_path / "table-1", SHAPE)
    with pytest.raises(harness.InputError, match="format 99, which is newer"):
        harness.load(tmp_path / "results-1")
    assert RunCache(tmp_path).find_run(run.stem, None) is None


def test_a_model_whose_trees_share_their_bytes_is_refused(tmp_path):
    content = (FIXTURE_DIRECTORY / "model-1").read_bytes()
    first_entry = content.rpartition(b'"trees": [')[2].partition(b"]")[0] + b"]"
    (tmp_path / "model").write_bytes(repair_checksums(content.replace(first_entry, first_entry + b", " + first_entry)))
    with (tmp_path / "model").open("rb") as file, pytest.raises(FormatError, match="damaged"):
        read_model(file)


def write_missing_fixtures(directory_path):
    pd.DataFrame(FEATURES, columns=["a", "b"]).assign(y=np.array([*"pqr"])[CLASSES]).to_csv(
        directory_path / "data.csv", index=False
    )
    run_underwood(
        "train",
        directory_path / "data.csv",
        "--target",
        "y",
        "--trees",
        "3",
        "--max-features",
        "all",
        "--out",
        directory_path / "model",
        check=True,
    )
    write_table(directory_path / "table", FEATURES, CLASSES, 3)
    config = {"dataset": {"generate": {"features": 3}, "rows": 100}, "forest": {"trees": 1, "max_depth": 1}}
    config |= {"machine": {"memory": "1M"}, "builder": "on-demand", "record": {"miss_curve": True}}
    harness.run(config, out=directory_path / "out")
    (directory_path / "out/.runs").rename(directory_path / "store")
    (directory_path / "results").mkdir()
    for name in ("runs.csv", "provenance.json"):
        shutil.copy(directory_path / "out" / name, directory_path / "results")
    for name, version in VERSIONS.items():
        if not (FIXTURE_DIRECTORY / f"{name}-{version}").exists():
            for path in directory_path.glob(f"{name}*"):
                shutil.move(path, FIXTURE_DIRECTORY / f"{name}-{version}{path.suffix}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        write_missing_fixtures(Path(temporary_directory))
