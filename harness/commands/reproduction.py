"""`underwood reproduce`: the paper's experiments, at the size of a profile, with their verdicts and the report.

experiments/reproduction.yaml lists the experiments, each profile's changes to them, and the assumptions.
"""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from harness.analysis.postprocessing import write_report
from harness.commands.experiment import ExperimentResult, run_experiments
from harness.configs.document import Document, read_document
from harness.configs.files import EXPERIMENTS_DIRECTORY, parse_yaml, read_yaml_text
from harness.errors import InputError
from harness.execution.pool import Runner
from harness.results.directory import deduplicate_datasets, read_provenance, require_replaceable

MANIFEST_PATH = EXPERIMENTS_DIRECTORY / "reproduction.yaml"


@dataclass(frozen=True)
class Profile:
    name: str
    mode: str
    documents: dict[str, Document]
    skipped_experiments: list[str]
    assumptions: list[str]


class ReproductionResult(NamedTuple):
    results: list[ExperimentResult]
    claims: pd.DataFrame


def _read_experiment(name: str, profile_changes: list[str], overrides: list[str]) -> Document:
    document = read_document(EXPERIMENTS_DIRECTORY / f"{name}.yaml", profile_changes)
    document.overrides.clear()  # The user's overrides replace a profile's changes as they replace the file's settings.
    for override in overrides:
        document.apply_override(override)
    return document


def read_profile(name: str, mode: str, overrides: list[str] | None = None) -> Profile:
    """Return the profile `name` in `mode`, with `overrides` applied to each of its experiments."""
    manifest = parse_yaml(read_yaml_text(MANIFEST_PATH), MANIFEST_PATH.name)
    if name not in manifest["profiles"] or mode not in manifest["profiles"][name]:
        raise InputError(f"the profile is {' or '.join(manifest['profiles'])}, and the mode simulated or measured")
    profile = manifest["profiles"][name][mode]
    skipped, changes = profile.get("leave_out", []), profile.get("changes", {})
    documents = {
        experiment: _read_experiment(
            experiment, [*changes.get("all", []), *changes.get(experiment, [])], overrides or []
        )
        for experiment in manifest["experiments"]
        if experiment not in skipped
    }
    override_notes = [f"These changes were made on the command line: {', '.join(overrides)}."] if overrides else []
    return Profile(name, mode, documents, skipped, [*override_notes, *profile["assumptions"], *manifest["assumptions"]])


def run_reproduction(profile: Profile, output_directory: Path, runner: Runner) -> ReproductionResult:
    """Run the profile's experiments, evaluate their claims, and write the report to `output_directory`."""
    started_s = time.perf_counter()
    require_replaceable(output_directory, ["claims.csv", "report.html"])
    results = run_experiments(
        {output_directory / name: document for name, document in profile.documents.items()}, output_directory, runner
    )
    records = [read_provenance(result.directory) for result in results]
    run_times_s = {key: time_s for record in records for key, time_s in record["run_times_s"].items()}
    provenance = {key: value for key, value in records[0].items() if key not in ("axes", "run_times_s", "files")} | {
        "elapsed_s": round(time.perf_counter() - started_s, 1),
        "run_time_s": round(sum(run_times_s.values())),
        "unfinished": sum(record["unfinished"] for record in records),
        "datasets": deduplicate_datasets([source for record in records for source in record["datasets"]]),
        "profile": profile.name,
        "mode": profile.mode,
        "experiments": [result.directory.relative_to(output_directory).as_posix() for result in results],
        "left_out": profile.skipped_experiments,
        "assumptions": profile.assumptions,
    }
    return ReproductionResult(results, write_report(output_directory, provenance))
