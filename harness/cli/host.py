"""The arguments and output of the commands that measure this host: `calibrate` and `validate`."""

from pathlib import Path
from typing import Annotated

import typer

from harness.cli.options import EXIT_RUNS_FAILED
from harness.errors import InputError
lazy from harness.commands import calibration, validation
lazy from harness.configs.document import find_document


def handle_calibrate(
    out: Annotated[
        Path | None,
        typer.Option(help="The file to write. Its disk is the one measured. [default: host.yaml]", metavar="FILE"),
    ] = None,
) -> None:
    """Measure this host's disk and CPU, into a machine file."""
    if out is None:
        out = Path("host.yaml")
        if out.exists(follow_symlinks=False) and not calibration.is_calibration_file(out):
            raise InputError(f"{out} was not written by Underwood; move it, or name the file to write with --out")
    calibration.calibrate_host(out)
    print(f"{out.read_text(encoding='utf-8')}\nWrote {out}. A config uses it with `machine: {out}`.")


def handle_validate(
    out: Annotated[Path, typer.Option(help="The results directory. Its disk is measured.", metavar="DIR")],
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            help="A config that replaces the default one, and overrides.", metavar="[CONFIG] [KEY=VALUE]..."
        ),
    ] = None,
) -> None:
    """Check the simulator against this host.

    It calibrates, runs each point both simulated and under a real cgroup, and compares the two.
    """
    overrides = list(arguments or ())
    has_config = overrides and ("=" not in overrides[0] or Path(overrides[0]).is_file())
    config = Path(overrides.pop(0)) if has_config else validation.DEFAULT_CONFIG
    table, directory = validation.run_validation(find_document(config, overrides), out)
    print(f"{validation.summarize_validation(table)}\nResults: {directory}")
    if (table["status"] != "ok").any():
        raise typer.Exit(EXIT_RUNS_FAILED)
