"""Text summaries of a sweep, for the command line."""

from typing import Any

import pandas as pd

from harness.analysis.measures import compute_measures, find_sweep_axes
from sim.units import format_duration, format_size

_COLUMN_FORMATS: dict[str, tuple[str, Any]] = {
    "time_s": ("time (s)", "{:,.2f}".format),
    "io_time_s": ("I/O (s)", "{:,.2f}".format),
    "cut": ("cut", "{:.1f}%".format),
    "bytes_read": ("read", format_size),
    "bytes_written": ("written", format_size),
    "peak_bytes": ("peak", format_size),
    "accuracy": ("accuracy", "{:.4f}".format),
}


def _list_key_columns(runs: pd.DataFrame) -> list[str]:
    return ["builder", *find_sweep_axes(runs), *["seed"] * (runs["seed"].nunique() > 1)]


def summarize_runs(runs: pd.DataFrame) -> str:
    """Return a table of the main measures of `runs`, followed by the unfinished runs and the totals."""
    measures = compute_measures(runs)
    table = measures[[*_list_key_columns(runs), "status"]].copy()
    for column, (heading, format_value) in _COLUMN_FORMATS.items():
        if measures[column].notna().any() or column == "time_s":
            table[heading] = ["" if pd.isna(value) else format_value(value) for value in measures[column]]
    bounds = measures["time_s_bound"].dropna()
    table.loc[bounds.index, "time (s)"] = [f"> {bound:,.2f}" for bound in bounds]
    if (runs["metric"] == "r2").all():
        table = table.rename(columns={"accuracy": "R²"})

    hashes = runs["forest_hash"].dropna().unique()
    forests_text = f"one forest, {hashes[0]}" if len(hashes) == 1 else f"{len(hashes)} different forests"
    footer = f"{(runs['status'] == 'ok').sum()} of {len(runs)} runs finished, with {forests_text}."
    return "\n".join([table.to_string(index=False), "", *list_unfinished_runs(runs), footer])


def list_unfinished_runs(runs: pd.DataFrame) -> list[str]:
    """Return a line with the settings, status and error of each run whose status is not ok."""
    keys = _list_key_columns(runs)
    return [
        f"{', '.join(f'{key}={run[key]}' for key in keys)}: {run['status']}: {run['error']}"
        for _, run in runs[runs["status"] != "ok"].iterrows()
    ]


def format_planned_runs(runs: pd.DataFrame) -> str:
    """Return the table that `--dry-run` prints, with each run's estimated time."""
    times = ["stored" if run["stored"] else format_duration(run["estimate_s"]) for _, run in runs.iterrows()]
    return runs[_list_key_columns(runs)].assign(estimate=times).to_string(index=False)
