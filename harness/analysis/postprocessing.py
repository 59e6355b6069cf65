"""Write the figures, comparison, verdicts and report of a results directory. Nothing here starts a run."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import pandas as pd

from harness.analysis.claims import ClaimResult, evaluate_claim
from harness.analysis.comparison import save_comparison
from harness.analysis.figures import save_figures
from harness.analysis.report import ReportSection, render_report
from harness.configs.document import read_document
from harness.configs.figure import Presentation
from harness.configs.files import EXPERIMENTS_DIRECTORY
from harness.configs.validation import read_presentation
from harness.errors import InputError
from harness.results.atomic_commit import stage_and_commit
from harness.results.csv_tables import write_csv_table
from harness.results.directory import read_provenance, read_runs, serialize_provenance
from harness.results.manifest import PROVENANCE_FILE


def redraw_figures(directory: Path) -> list[Path]:
    """Redraw the figures in `directory`, and a reproduction's verdicts and report. Return the written paths."""
    provenance = read_provenance(directory)
    if "experiments" not in provenance:
        runs = read_runs(directory)
        with stage_and_commit(directory) as staging_directory:
            save_figures(runs, _load_presentation(directory).figure, staging_directory)
            return [directory / path.name for path in sorted(staging_directory.iterdir())]
    if any(not (directory / name).resolve().is_relative_to(directory.resolve()) for name in provenance["experiments"]):
        raise InputError(f"{directory}: provenance.json names an experiment outside the directory")
    written_paths = [path for name in provenance["experiments"] for path in redraw_figures(directory / name)]
    write_report(directory, provenance)
    return [*written_paths, directory / "claims.csv", directory / "report.html"]


def write_comparison(directory: Path, against: str) -> pd.DataFrame:
    """Compare the builders of the results in `directory` with `against`. Write the files, and return the text table."""
    runs = read_runs(directory)
    with stage_and_commit(directory) as staging_directory:
        return save_comparison(runs, against, staging_directory)


def _load_presentation(directory: Path) -> Presentation:
    return read_presentation(read_document(directory / "resolved.yaml"))


def write_report(directory: Path, provenance: dict[str, Any]) -> pd.DataFrame:
    """Evaluate the claims, write them with the report and `provenance`, and return them as a table."""
    sections, claim_results = [], []
    for name in provenance["experiments"]:
        runs, presentation = read_runs(directory / name), _load_presentation(directory / name)
        section_results = [evaluate_claim(key, claim, runs) for key, claim in presentation.claims.items()]
        sections.append(ReportSection(directory / name, presentation.figure, runs, section_results))
        claim_results += section_results
    for name in provenance["left_out"]:
        claims = read_presentation(read_document(EXPERIMENTS_DIRECTORY / f"{name}.yaml")).claims
        claim_results += [
            ClaimResult(key, claim.paper, "Not run in this mode.", "no data", []) for key, claim in claims.items()
        ]
    claim_results.sort(key=lambda result: (len(result.id), result.id))
    claims_table = pd.DataFrame(map(asdict, claim_results), columns=["id", "paper", "ours", "verdict"])
    with stage_and_commit(directory) as staging_directory:
        (staging_directory / PROVENANCE_FILE).write_bytes(serialize_provenance(provenance))
        write_csv_table(claims_table, staging_directory / "claims.csv")
        (staging_directory / "report.html").write_text(
            render_report(sections, claim_results, provenance), encoding="utf-8"
        )
    return claims_table
