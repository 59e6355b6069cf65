"""The `underwood` command: its subcommands, signal handling and error reporting."""

import gc
import signal
import sys
from typing import Annotated
lazy from importlib.metadata import version

import typer

from harness.cli import authoring, data, experiments, export, host, predict, replay, results, size, train
from harness.cli.options import EXIT_INVALID_INPUT
from harness.errors import InputError
from sim.host.cgroup_discovery import remove_stale_resources
lazy from sim import BudgetError, HostError, PluginError
lazy from sim.errors import FormatError

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)

app.command("train")(train.handle_train)
app.command("predict")(predict.handle_predict)
app.command("export")(export.handle_export)
app.command("size")(size.handle_size)
app.command("data")(data.handle_data)
app.command("run")(experiments.handle_run)
app.command("reproduce")(experiments.handle_reproduce)
app.command("compare")(results.handle_compare)
app.command("plot")(results.handle_plot)
app.command("check-builder")(authoring.handle_check_builder)
app.command("schema")(authoring.handle_schema)
app.command("fit-cpu")(experiments.handle_fit_cpu)
app.command("replay")(replay.handle_replay)
app.command("calibrate")(host.handle_calibrate)
app.command("validate")(host.handle_validate)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"underwood {version('underwood')}")
        raise typer.Exit


VersionOption = Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version and exit.")]


@app.callback()
def _declare_global_options(version: VersionOption = False) -> None:
    """Study and train tree ensembles on machines with too little memory."""


def main() -> None:
    """Run the command in `sys.argv`. Invalid input prints one line and exits with status 2."""
    for signal_number in (signal.SIGTERM, signal.SIGHUP):  # Handle them like SIGINT, unless `nohup` ignores them.
        if signal.getsignal(signal_number) != signal.SIG_IGN:
            signal.signal(signal_number, signal.default_int_handler)
    try:
        remove_stale_resources()
        app()
    except Exception as error:
        if not isinstance(error, InputError | FormatError | BudgetError | HostError | PluginError | OSError):
            raise
        print(f"error: {error}", file=sys.stderr)
        sys.exit(EXIT_INVALID_INPUT)
    finally:
        gc.freeze()  # Skip the full garbage collection at interpreter exit.
