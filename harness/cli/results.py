"""The arguments and output of the commands that read stored results: `compare` and `plot`."""

from pathlib import Path
from typing import Annotated

import typer

lazy from harness.analysis.postprocessing import redraw_figures, write_comparison

ResultsDirectoryArgument = Annotated[
    Path, typer.Argument(help="A results directory, as given to --out.", metavar="DIR")
]


def handle_compare(
    directory: ResultsDirectoryArgument,
    against: Annotated[
        str, typer.Option(help="The builder to compare the others with.", metavar="BUILDER")
    ] = "baseline",
) -> None:
    """Compare the builders of a result with one of them.

    It writes their times, time reductions and speed-ups into DIR as CSV, LaTeX and a figure.
    Confidence intervals need several seeds.
    """
    table = write_comparison(directory, against)
    print(f"{table.to_string(index=False)}\n\nWrote {directory / 'compare'}.csv, .tex, .png and .pdf.")


def handle_plot(directory: ResultsDirectoryArgument) -> None:
    """Draw a result's figures again, without running anything.

    To change them, first edit the `figure` section of resolved.yaml in DIR.
    """
    print(*redraw_figures(directory), sep="\n")
