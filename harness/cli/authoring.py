"""The arguments and output of the tools for writing builders and configs: `check-builder` and `schema`."""

from typing import Annotated

import typer

from harness.cli.options import EXIT_RUNS_FAILED
lazy from harness.commands import builder_check
lazy from harness.configs.files import parse_yaml
lazy from harness.configs.schema import format_schema


def handle_check_builder(
    builder: Annotated[str, typer.Argument(help="A .py file, or an installed builder's name.", metavar="BUILDER")],
    options: Annotated[
        list[str] | None, typer.Argument(help="Values for the builder's options.", metavar="[OPTION=VALUE]...")
    ] = None,
) -> None:
    """Test a custom builder.

    It checks the forest, the memory budget and both back ends, and looks for hidden copies and uncharged work.
    """
    pairs = (option.removeprefix("options.").partition("=") for option in options or ())
    values = {name: parse_yaml(text, f"the option {name}", show_line_numbers=False) for name, _, text in pairs}
    passed = True
    for result in builder_check.check_builder(builder, values):
        print(f"{'ok' if result.passed else 'FAILED':<7}{result.check:<14}{result.seen}", flush=True)
        passed &= result.passed
    raise typer.Exit(0 if passed else EXIT_RUNS_FAILED)


def handle_schema() -> None:
    """Print the JSON Schema of a config, for editors."""
    print(format_schema(), end="")
