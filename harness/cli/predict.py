"""The arguments and output of `underwood predict`."""

from pathlib import Path
from typing import Annotated

import typer

from harness.cli.options import DataArgument, JobsOption, MemoryOption
from harness.cli.read_options import add_read_options
from harness.datasets.options import DEFAULT_READING, Reading
from harness.processes import get_core_count
lazy from harness.commands.predict import predict_file


@add_read_options
def handle_predict(
    model: Annotated[Path, typer.Argument(help="A file that `train` wrote.", metavar="MODEL")],
    data: DataArgument,
    out: Annotated[Path, typer.Option(help="The CSV or .parquet file to write.", metavar="FILE")],
    proba: Annotated[bool, typer.Option("--proba", help="Add each class's probability.")] = False,
    std: Annotated[bool, typer.Option("--std", help="Add a Mondrian regression's standard deviation.")] = False,
    memory: MemoryOption = None,
    jobs: JobsOption = None,
    reading: Reading = DEFAULT_READING,
) -> None:
    """Predict each row of a file. Its columns are matched by name."""
    unseen_counts: dict[str, int] = {}
    thread_count = jobs or get_core_count()
    row_count = predict_file(model, data, out, proba, memory, thread_count, reading, std, unseen_counts.update)
    print(f"Wrote {row_count:,} predictions to {out}.")
    for name, count in unseen_counts.items():
        print(f"Column {name!r}: {count:,} of {row_count:,} values were never seen in training, and count as missing.")
