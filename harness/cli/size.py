"""The arguments and output of `underwood size`."""

import json
from dataclasses import asdict
from typing import Annotated, Any

import typer

from harness.cli.options import (
    DataArgument,
    IgnoreOption,
    JsonOption,
    MaxDepthOption,
    MaxFeaturesOption,
    MinSamplesLeafOption,
    TargetOption,
    TaskOption,
    TreesOption,
)
from harness.cli.read_options import add_read_options, create_option_parser
from harness.datasets.options import DEFAULT_READING, Reading
from sim.units import parse_duration
lazy from harness.commands import size
lazy from harness.execution.pool import LocalRunner


@add_read_options
def handle_size(
    data: DataArgument,
    target: TargetOption,
    machine: Annotated[
        str, typer.Option(help="pi-zero-2, pi-4, pi-5, laptop, or a machine's YAML file.", metavar="NAME")
    ],
    trees: TreesOption = 100,
    within: Annotated[
        float | None,
        typer.Option(
            parser=create_option_parser(parse_duration),
            metavar="TIME",
            help="Find the minimum memory that meets this deadline, as in 2h.",
        ),
    ] = None,
    task: TaskOption = None,
    ignore: IgnoreOption = None,
    max_depth: MaxDepthOption = None,
    max_features: MaxFeaturesOption = None,
    min_samples_leaf: MinSamplesLeafOption = 1,
    timeout: Annotated[
        float | None,
        typer.Option(
            parser=create_option_parser(parse_duration),
            metavar="TIME",
            show_default=False,
            help="Stop each simulation after this much real time. "
            "[default: 20s, or up to 10min while --within is undecided]",
        ),
    ] = None,
    jobs: Annotated[
        int | None, typer.Option(min=1, max=4096, metavar="N", help="Parallel simulations. [default: all cores]")
    ] = None,
    as_json: JsonOption = False,
    reading: Reading = DEFAULT_READING,
) -> None:
    """Find how much memory a machine needs to train a forest.

    It simulates each builder at up to seven memory sizes, and prints the time and the bytes written.
    """
    dataset: dict[str, Any] = {"path": str(data), "target": target, "task": task and task.value, "ignore": ignore}
    dataset |= asdict(reading) | {"types": dict(reading.types)}
    forest: dict[str, Any] = {"trees": trees, "max_depth": max_depth, "min_samples_leaf": min_samples_leaf}
    if max_features is not None:
        forest["max_features"] = max_features
    timeout_s = None if timeout is None else max(timeout, 0.001)
    result = size.estimate_training_costs(dataset, machine, forest, timeout_s, LocalRunner(jobs), within)
    if as_json:
        costs, verdicts = result.costs, dict[str, Any](least_memory_bytes=None)
        if within is not None:
            costs = costs.assign(meets_deadline=size.evaluate_deadline(result, within))
            verdicts["least_memory_bytes"] = size.find_min_memory(result, within)
            verdicts["undecided_builders"] = size.list_undecided_builders(result, within)
        print(json.dumps(result._asdict() | {"costs": json.loads(costs.to_json(orient="records"))} | verdicts))
    else:
        print(size.format_sizing(result, machine, within))
