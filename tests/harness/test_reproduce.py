"""`underwood reproduce`, its report, and the fit."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pandas as pd
import pytest

import harness
from harness.commands.cpu_fit import fit_slowdown
from harness.commands.reproduction import read_profile
from harness.configs.sweep import expand_sweep
from harness.execution.pool import LocalRunner
from harness.results.directory import read_provenance, serialize_provenance
from sim.system.checksummed_json import compute_file_checksum
from tests.harness.cli_helpers import INSTALLED_ENVIRONMENT, run_underwood
from tests.how_to import run_how_to_page

CLAIMS = [f"C{number}" for number in range(1, 13)]


@pytest.fixture(scope="module")
def quick_directory(tmp_path_factory):
    run_how_to_page("reproduce", directory := tmp_path_factory.mktemp("reproduce"), INSTALLED_ENVIRONMENT)
    return directory / "out/quick"


def test_a_shipped_experiment_can_be_overridden_on_the_command_line(quick_directory):
    runs = harness.load(quick_directory.parent / "hdd")
    assert (set(runs["device"]), set(runs["status"]), runs["forest_hash"].nunique()) == ({"hdd"}, {"ok"}, 1)


def test_every_claim_is_evaluated_and_says_that_its_data_is_generated(quick_directory):
    claims = pd.read_csv(quick_directory / "claims.csv")
    assert (claims.columns.tolist(), claims["id"].tolist()) == (["id", "paper", "ours", "verdict"], CLAIMS)
    assert claims["ours"].str.endswith("(generated data, not a reproduction)").all()
    verdicts = claims.set_index("id")["verdict"]
    assert verdicts[["C8", "C10", "C11", "C12"]].tolist() == ["holds", "reported", "reported", "holds"]


def test_every_figure_has_its_points_and_is_in_a_self_contained_page(quick_directory):
    page, names = (quick_directory / "report.html").read_text(), list(read_profile("quick", "simulated").documents)
    for name in names:
        assert (quick_directory / name / f"{name}.pdf").read_bytes().startswith(b"%PDF")
        assert pd.read_csv(quick_directory / name / f"{name}.csv")["mean"].notna().all()
    assert page.count('<img src="data:image/png;base64,') == len(names)
    assert set(re.findall(r'(?:src|href)="(.{5})', page)) == {"data:"}
    assert str(quick_directory) not in page

    points, runs = (
        pd.read_csv(quick_directory / "fig6/fig6.csv"),
        harness.load(quick_directory / "fig6").set_index(["builder", "n_over_m"]),
    )
    time_reduction = 100 * (1 - runs["time_s"]["combined", 4] / runs["time_s"]["baseline", 4])
    assert points.query("builder == 'combined' and n_over_m == 4")["mean"].tolist() == pytest.approx([time_reduction])


def test_plot_reevaluates_claims_from_the_tables_and_escapes_html(quick_directory, tmp_path):
    output_directory = Path(shutil.copytree(quick_directory, tmp_path / "copy", ignore=shutil.ignore_patterns(".runs")))
    provenance = read_provenance(output_directory)
    changes = {"experiments": ["fig6"], "left_out": ["cases"], "assumptions": ["<script>alert(1)</script>"]}
    (output_directory / "provenance.json").write_bytes(serialize_provenance(provenance | changes))
    runs = pd.read_csv(output_directory / "fig6/runs.csv", dtype={"forest_hash": str})
    runs.loc[runs["builder"] == "combined", ["forest_hash", "accuracy"]] = "other", 0.1
    runs.to_csv(output_directory / "fig6/runs.csv", index=False)
    provenance = read_provenance(output_directory / "fig6")
    provenance["files"]["runs.csv"] = compute_file_checksum(output_directory / "fig6/runs.csv")
    (output_directory / "fig6/provenance.json").write_bytes(serialize_provenance(provenance))
    assert run_underwood("plot", output_directory).returncode == 0
    assert pd.read_csv(output_directory / "claims.csv")["verdict"].tolist()[-2:] == ["no data", "does not hold"]
    assert "&lt;script&gt;alert(1)" in (output_directory / "report.html").read_text()


def test_the_report_renders_in_chromium(quick_directory, tmp_path):
    chromium = shutil.which("chromium") or pytest.skip("needs chromium on PATH")
    probe = "<script>onload = () => document.title = [...document.images].map(each => each.naturalWidth > 0)</script>"
    page = re.sub(r"<meta http-equiv.*>", probe, (quick_directory / "report.html").read_text())
    (tmp_path / "page.html").write_text(page)
    flags = ["--headless", "--disable-gpu", "--no-first-run", "--disable-background-networking", "--disable-sync"]
    flags += [
        "--disable-component-update",
        "--disable-quic",
        f"--user-data-dir={tmp_path / 'profile'}",
        *["--no-sandbox"] * (os.geteuid() == 0),
    ]
    dom = subprocess.run(
        [chromium, *flags, "--dump-dom", (tmp_path / "page.html").as_uri()], capture_output=True, text=True, timeout=120
    ).stdout
    assert re.search("<title>(.*)</title>", dom)[1].split(",") == ["true"] * page.count("<img")


@pytest.mark.parametrize("profile", ["quick", "paper"])
@pytest.mark.parametrize("mode", ["simulated", "measured"])
def test_each_profile_is_valid_and_every_figure_varies_something(profile, mode):
    for document in read_profile(profile, mode).documents.values():
        configs = [point.config for point in expand_sweep(document)]
        assert {config.mode for config in configs} == {mode}
        assert len({config.model_dump_json() for config in configs}) == len(configs) > 1
        assert all((config.dataset.generate is not None) == (profile == "quick") for config in configs)


def test_the_paper_profile_has_complete_data_sets_and_full_forests():
    configs = [
        point.config
        for document in read_profile("paper", "simulated").documents.values()
        for point in expand_sweep(document)
    ]
    assert {(config.dataset.rows, config.forest.max_depth) for config in configs} == {(None, None)}
    assert min(config.forest.trees for config in configs) == 25
    assert len({config.dataset.name for config in configs}) == 4


def test_the_fitted_cpu_makes_the_baseline_25_times_as_slow():
    overrides = ["dataset={generate: {}, rows: 8000}", "forest.trees=2"]
    slowdown = fit_slowdown(overrides, LocalRunner())
    runs = harness.run("motivation", *overrides, "machine.n_over_m=[0.25, 8]", f"machine.cpu.slowdown={slowdown}")
    assert runs["time_s"][1] / runs["time_s"][0] == pytest.approx(25, rel=0.02)
