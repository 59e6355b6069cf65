"""A reproduction's report: one self-contained HTML page that embeds its figures and their points."""

import base64
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import pandas as pd

from harness.analysis.claims import ClaimResult
from harness.analysis.style import GENERATED_DATA_NOTICE
from harness.analysis.summary import list_unfinished_runs
from harness.configs.figure import FigureConfig
from sim.units import format_duration


class ReportSection(NamedTuple):
    """The part of the report that shows one experiment."""

    directory: Path
    figure: FigureConfig
    runs: pd.DataFrame
    claim_results: list[ClaimResult]


def render_report(sections: list[ReportSection], claim_results: list[ClaimResult], provenance: dict[str, Any]) -> str:
    """Return the report's HTML."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.filters |= {
        "embedded": _encode_data_uri,
        "duration": format_duration,
        "unfinished": list_unfinished_runs,
    }
    has_generated_data = any((section.runs["dataset"] == "generated").any() for section in sections)
    return environment.get_template("report.html").render(
        sections=sections,
        claim_results=claim_results,
        provenance=provenance,
        notice=GENERATED_DATA_NOTICE * has_generated_data,
    )


def _encode_data_uri(path: Path, media_type: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(path.read_bytes()).decode()}"
