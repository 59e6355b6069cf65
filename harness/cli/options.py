"""The options and exit statuses that several commands share."""

from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from harness.cli.read_options import create_option_parser
from harness.configs.constraints import check_max_features
from sim.units import parse_size

EXIT_RUNS_FAILED, EXIT_INVALID_INPUT = 1, 2


class LearningTask(StrEnum):
    classification, regression = "classification", "regression"


def _parse_max_features(text: str) -> Any:
    value: Any = text
    with suppress(ValueError):
        value = int(text) if text.isdecimal() else float(text)
    return check_max_features(value)


DataArgument = Annotated[Path, typer.Argument(help="A CSV, Parquet, .npy, ARFF or LIBSVM file.", metavar="DATA")]
TargetOption = Annotated[
    str,
    typer.Option(help="The column to predict: its name, first or last. With no header, its number.", metavar="COLUMN"),
]
TaskOption = Annotated[LearningTask | None, typer.Option(help="The learning task. [default: inferred from the target]")]
IgnoreOption = Annotated[
    list[str] | None, typer.Option(help="A column to exclude. It can be repeated.", metavar="COLUMN")
]
TreesOption = Annotated[int, typer.Option(min=1, max=100_000, metavar="N", help="The number of trees.")]
MaxDepthOption = Annotated[
    int | None,
    typer.Option(min=1, max=2**29, metavar="N", help="The maximum tree depth. [default: no limit; 6 for boosting]"),
]
MaxFeaturesOption = Annotated[
    Any,
    typer.Option(
        parser=create_option_parser(_parse_max_features),
        metavar="N",
        show_default=False,
        help="The features to try for a split: sqrt, all, a number, or a fraction such as 0.3. "
        "[default: sqrt for classification, all for regression]",
    ),
]
MinSamplesLeafOption = Annotated[
    int | None,
    typer.Option(
        min=1,
        max=2**29,
        metavar="N",
        show_default=False,
        help="The minimum number of bootstrap draws in a leaf, or of rows with class weights. [default: 1]",
    ),
]
MemoryOption = Annotated[
    int | None,
    typer.Option(
        parser=create_option_parser(parse_size),
        metavar="SIZE",
        help="The memory limit of the entire process, at least 256MiB. [default: 90% of what is free]",
    ),
]
JobsOption = Annotated[int | None, typer.Option(min=1, max=4096, metavar="N", help="Threads. [default: all cores]")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
