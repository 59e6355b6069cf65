"""The arguments and output of the commands that run experiments: `run`, `reproduce` and `fit-cpu`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from harness.cli.options import EXIT_RUNS_FAILED
from harness.errors import InputError
from sim.units import format_duration
lazy from harness.analysis.summary import format_planned_runs, list_unfinished_runs, summarize_runs
lazy from harness.commands import reproduction
lazy from harness.commands.cpu_fit import fit_slowdown
lazy from harness.commands.experiment import ExperimentResult, open_runner, preview_runs, run_experiment
lazy from harness.configs.document import Document, find_document
lazy from harness.execution.pool import LocalRunner, Runner
lazy from harness.results.directory import FAILED_ATTEMPT_DIRECTORY

OutputDirectoryOption = Annotated[
    Path | None,
    typer.Option(help="The results directory, required unless --dry-run. Runs stored there are reused.", metavar="DIR"),
]
OverridesArgument = Annotated[
    list[str] | None,
    typer.Argument(
        help="Config overrides, as in forest.trees=10. A list, as in forest.trees=[10,20], sweeps the key.",
        metavar="[KEY=VALUE]...",
    ),
]
JobsOption = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="Parallel simulated runs. [default: all cores]")
]
SchedulerOption = Annotated[
    str | None, typer.Option(help="Run on a Dask cluster, as in tcp://HOST:8786.", metavar="ADDRESS")
]
DryRunOption = Annotated[bool, typer.Option("--dry-run", help="List the runs with a time estimate, and run none.")]


class Profile(StrEnum):
    quick, paper = "quick", "paper"


class Mode(StrEnum):
    simulated, measured = "simulated", "measured"


def handle_run(
    config: Annotated[
        Path, typer.Argument(help="A YAML file, or a shipped experiment such as fig6.", metavar="CONFIG")
    ],
    overrides: OverridesArgument = None,
    out: OutputDirectoryOption = None,
    jobs: JobsOption = None,
    scheduler: SchedulerOption = None,
    dry_run: DryRunOption = False,
) -> None:
    """Run an experiment, and write its table and figures.

    The exit status is 0 if every run finished, 1 if one did not, and 2 if the input was invalid.
    """
    document = find_document(config, overrides or ())
    with open_runner(jobs, scheduler) as runner:
        if dry_run:
            return _print_dry_run({config.name: document}, out, runner)
        result = run_experiment(document, _require_output_directory(out), runner)
    print(summarize_runs(result.runs))
    return _report_results([result], result.directory)


def handle_reproduce(
    overrides: OverridesArgument = None,
    out: OutputDirectoryOption = None,
    profile: Annotated[Profile, typer.Option(help="quick uses generated data; paper, real data.")] = Profile.quick,
    mode: Annotated[Mode, typer.Option(help="measured runs on this host, under real cgroups.")] = Mode.simulated,
    jobs: JobsOption = None,
    scheduler: SchedulerOption = None,
    dry_run: DryRunOption = False,
) -> None:
    """Run the paper's experiments, and evaluate its claims.

    The paper is Slimani et al. 2023. The verdicts and the figures go into report.html.
    """
    selected_profile = reproduction.read_profile(profile.value, mode.value, overrides)
    with open_runner(jobs, scheduler) as runner:
        if dry_run:
            return _print_dry_run(selected_profile.documents, out, runner)
        results, claims = reproduction.run_reproduction(
            selected_profile, directory := _require_output_directory(out), runner
        )
    for claim in claims.itertuples():
        print(f"{claim.id:<4} {claim.verdict:<14} {claim.ours}")
    print("", *(line for result in results for line in list_unfinished_runs(result.runs)), sep="\n")
    return _report_results(results, directory / "report.html")


def _require_output_directory(out: Path | None) -> Path:
    if out is None:
        raise InputError("give the results directory, as in --out results")
    return out


def _print_dry_run(documents: dict[str, Document], out: Path | None, runner: Runner) -> None:
    tables, pending_count, estimate_s = preview_runs(list(documents.values()), out, runner)
    for name, table in zip(documents, tables, strict=True):
        print(f"{name}\n{format_planned_runs(table)}\n")
    estimate_text = f", in roughly {format_duration(estimate_s)} on {runner.core_count} cores" * (pending_count > 0)
    print(f"{sum(map(len, tables))} runs, of which {pending_count} would be computed{estimate_text}.")


def _report_results(results: list[ExperimentResult], output_path: Path) -> None:
    reused_count = sum(len(result.runs) for result in results) - results[0].computed_count
    print(f"{results[0].computed_count} computed, {reused_count} reused. Results: {output_path}")
    for result in results:
        if result.directory.name == FAILED_ATTEMPT_DIRECTORY:
            print(f"The earlier results in {result.directory.parent} are unchanged.")
    if any((result.runs["status"] != "ok").any() for result in results):
        raise typer.Exit(EXIT_RUNS_FAILED)


def handle_fit_cpu(overrides: OverridesArgument = None, jobs: JobsOption = None) -> None:
    """Fit the CPU speed of the machine called paper.

    It prints the machine.cpu.slowdown at which the baseline's slowdown matches the paper's first claim.
    """
    print(f"machine.cpu.slowdown={fit_slowdown(overrides or [], LocalRunner(jobs)):.3g}")
