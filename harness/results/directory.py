"""The results directory: runs.csv, resolved.yaml, provenance.json and the figures. docs/results.md defines them."""

import json
import platform
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pandas as pd

from harness.configs.files import write_yaml
from harness.errors import InputError
from harness.processes import get_core_count
from harness.results.atomic_commit import commit_files, lock_and_recover
from harness.results.csv_tables import read_csv_table
from harness.results.manifest import PROVENANCE_FILE, Manifest
from sim.errors import FormatError
from sim.system.checksummed_json import compute_file_checksum, encode_checksummed_json, read_checksummed_json
from sim.system.source_hash import compute_project_hashes

FORMAT_VERSION = 1
FAILED_ATTEMPT_DIRECTORY, RECORDS_DIRECTORY = "failed-attempt", "records"

_RECOVERY_HINT = "run the sweep again, which reuses its stored runs"
_INTEGER_COLUMN_SUFFIXES = ("bytes", "bytes_read", "bytes_written", "pages", "pages_used", "cgroup_version")


def normalize_runs(runs: pd.DataFrame, axes: list[str]) -> pd.DataFrame:
    """Return `runs` with nullable integer counts, and with the swept columns `axes` in `attrs["axes"]`."""
    runs = runs.astype(
        {name: "Int64" for name in runs.columns if name.endswith(_INTEGER_COLUMN_SUFFIXES) and "." not in name}
    )
    runs.attrs["axes"] = axes
    return runs


def serialize_provenance(provenance: dict[str, Any]) -> bytes:
    """Return the content of provenance.json."""
    return encode_checksummed_json(provenance, FORMAT_VERSION)


def read_provenance(directory: Path) -> dict[str, Any]:
    """Return the provenance of the results in `directory`. Raise InputError if it is absent or damaged."""
    with _open_results(directory) as provenance:
        return provenance


def read_runs(directory: Path) -> pd.DataFrame:
    """Return the table in runs.csv. Raise InputError if it does not match its checksum."""
    with _open_results(directory) as provenance:
        if "axes" not in provenance:
            raise InputError(f"{directory} holds no single sweep: give a directory with a runs.csv")
        path = directory / "runs.csv"
        if not path.is_file() or compute_file_checksum(path) != provenance["files"][path.name]:
            raise InputError(f"{path} is damaged, cut short or edited; {_RECOVERY_HINT}")
        return normalize_runs(read_csv_table(path), provenance["axes"])


@contextmanager
def _open_results(directory: Path) -> Iterator[dict[str, Any]]:
    """Yield the provenance of `directory`, which is locked against commits meanwhile."""
    with lock_and_recover(directory) if directory.is_dir() else nullcontext():
        yield _parse_provenance(directory)


def _parse_provenance(directory: Path) -> dict[str, Any]:
    try:
        return read_checksummed_json(directory / PROVENANCE_FILE, FORMAT_VERSION, _RECOVERY_HINT)
    except FileNotFoundError, NotADirectoryError:
        raise InputError(f"{directory} holds no results: give the directory that `--out` named") from None
    except FormatError as error:
        raise InputError(str(error)) from None


def collect_provenance(datasets: list[dict[str, str]], elapsed_s: float) -> dict[str, Any]:
    """Return the versions, host and data sets of a result. It has no path or host name, so it can be published."""
    return {
        "finished": datetime.now(UTC).isoformat(timespec="seconds"),
        "elapsed_s": round(elapsed_s, 1),
        "underwood": version("underwood"),
        "source": compute_project_hashes(),
        "python": platform.python_version(),
        "libraries": {name: version(name) for name in ("numpy", "numba", "pyarrow", "pandas", "matplotlib")},
        "host": {"system": platform.system(), "kernel": platform.release(), "cpu": platform.machine()}
        | {"cores": get_core_count()},
        "datasets": deduplicate_datasets(datasets),
    }


def deduplicate_datasets(datasets: list[dict[str, str]]) -> list[dict[str, str]]:
    """Return the distinct entries of `datasets`, in order."""
    return list({json.dumps(source): source for source in datasets}.values())


def require_replaceable(output_directory: Path, file_names: list[str]) -> None:
    """Raise InputError if committing `file_names`, the config or the provenance would replace a user's file."""
    if output_directory.is_dir():
        with lock_and_recover(output_directory):
            files = map(Path, [*file_names, "resolved.yaml", PROVENANCE_FILE])
            Manifest.from_directory(output_directory).require_replaceable(files)


def commit_results(
    staging_directory: Path,
    output_directory: Path,
    table_name: str,
    runs: pd.DataFrame,
    config: dict[str, Any],
    provenance: dict[str, Any],
) -> Path:
    """Add the config and the provenance to the staged files, commit them all, and return their directory.

    `table_name` is the file name of `runs`. If the previous result has fewer unfinished runs, it stays, and the files
    go to FAILED_ATTEMPT_DIRECTORY.
    """
    write_yaml(config, staging_directory / "resolved.yaml")
    files = sorted(file.relative_to(staging_directory) for file in staging_directory.rglob("*.*"))
    checksums = {file.as_posix(): compute_file_checksum(staging_directory / file) for file in files}
    provenance = provenance | {"unfinished": int((runs["status"] != "ok").sum()), "files": checksums}
    (staging_directory / PROVENANCE_FILE).write_bytes(serialize_provenance(provenance))

    with ExitStack() as exit_stack:
        exit_stack.enter_context(lock_and_recover(output_directory))
        if (output_directory / table_name).exists() and provenance["unfinished"] > _read_previous_provenance(
            output_directory
        ).get("unfinished", 0):
            output_directory /= FAILED_ATTEMPT_DIRECTORY
            output_directory.mkdir(exist_ok=True)
            exit_stack.enter_context(lock_and_recover(output_directory))
        commit_files(
            staging_directory, output_directory, _list_previous_files(output_directory, table_name) - set(files)
        )
    return output_directory


def _read_previous_provenance(directory: Path) -> dict[str, Any]:
    try:
        return _parse_provenance(directory)
    except InputError:
        return {}


def _list_previous_files(directory: Path, table_name: str) -> set[Path]:
    """Return the files of the previous result in `directory`, if that result has the table `table_name`."""
    listed_names = set(_read_previous_provenance(directory).get("files", ()))
    existing_files = (
        file.relative_to(directory) for file in [*directory.glob("*.*"), *directory.glob(f"{RECORDS_DIRECTORY}/*.*")]
    )
    return {file for file in existing_files if table_name in listed_names and file.as_posix() in listed_names}
