"""The arguments and output of `underwood data`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from harness.cli.options import IgnoreOption, JsonOption, MemoryOption, TaskOption
from harness.cli.read_options import add_read_options
from harness.datasets.options import DEFAULT_READING, Reading
lazy from harness.commands.data import inspect_file
lazy from harness.datasets import describe_catalog
lazy from harness.datasets.summary import format_aligned_table, format_summary


@add_read_options
def handle_data(
    file: Annotated[Path | None, typer.Argument(help="A file that `train` could read.", metavar="[FILE]")] = None,
    target: Annotated[str | None, typer.Option(help="The column to predict.", metavar="COLUMN")] = None,
    task: TaskOption = None,
    ignore: IgnoreOption = None,
    memory: MemoryOption = None,
    as_json: JsonOption = False,
    reading: Reading = DEFAULT_READING,
) -> None:
    """Show how a file is read, or list the public data sets.

    With no FILE, it lists the sets that a config can give as dataset.name.
    """
    if file is None:
        print(json.dumps(describe_catalog()) if as_json else format_aligned_table(describe_catalog()))
        return
    task_name: Any = task and task.value
    summary = inspect_file(file, target, task_name, ignore or (), reading, memory)
    print(json.dumps(summary) if as_json else format_summary(summary))
