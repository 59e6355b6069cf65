"""Running configs: validate them, compute the runs that are not cached, and write each config's results."""

import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from harness.analysis.figures import list_figure_files, save_figures
from harness.analysis.measures import require_column
from harness.configs.document import Document
from harness.configs.sweep import build_resolved_config, expand_sweep
from harness.errors import InputError
from harness.execution.plan import Plan, create_plans
from harness.execution.pool import LocalRunner, Runner
from harness.execution.schedule import Schedule
from harness.execution.time_estimate import estimate_task_time_s
from harness.output.progress import report_compilation
from harness.results.csv_tables import write_csv_table
from harness.results.directory import RECORDS_DIRECTORY, collect_provenance, commit_results, require_replaceable
from harness.results.runs_table import build_runs_table
from sim.system.scratch import get_cache_directory, open_disk_scratch_directory, open_scratch_directory
lazy from harness.execution.cluster import DaskRunner


@dataclass(frozen=True)
class ExperimentResult:
    runs: pd.DataFrame
    directory: Path
    """The requested directory, or its failed-attempt subdirectory if the previous result is more complete."""
    computed_count: int
    """The number of runs that were not cached, over all the configs that ran together."""


@contextmanager
def open_runner(jobs: int | None = None, scheduler: str | None = None) -> Iterator[Runner]:
    """Yield a runner on the Dask cluster at `scheduler`, or else one with `jobs` workers on this host."""
    if scheduler is None:
        yield LocalRunner(jobs)
        return
    with closing(DaskRunner(scheduler)) as cluster:
        yield cluster


@contextmanager
def open_plans(documents: Sequence[Document], output_directory: Path, runner: Runner) -> Iterator[list[Plan]]:
    """Yield a plan for each document.

    Their files are in a scratch directory in `output_directory`, or in the cache directory if that is not on disk.
    """
    sweeps = [(document, expand_sweep(document)) for document in documents]
    machines = [point.config.machine for _, points in sweeps for point in points if point.config.mode == "measured"]
    if machines:  # Refuse before any data is read.
        runner.list_host_digests(output_directory, requires_swap=any(machine.backing == "swap" for machine in machines))
    with (
        open_disk_scratch_directory(output_directory, InputError) as scratch_directory,
        report_compilation(),
    ):
        plans = create_plans(sweeps, scratch_directory, runs_locally=isinstance(runner, LocalRunner))
        for plan in plans:
            for axis in plan.points[0].config.figure.x or ():
                require_column(_build_settings_table(plan), axis, "the figure's x")
        yield plans


def run_experiment(document: Document, output_directory: Path, runner: Runner | None = None) -> ExperimentResult:
    """Run one config, and write its results to `output_directory`."""
    return run_experiments({output_directory: document}, output_directory, runner or LocalRunner())[0]


def run_experiments(
    documents: Mapping[Path, Document], output_directory: Path, runner: Runner
) -> list[ExperimentResult]:
    """Run configs with one shared run cache in `output_directory`. The keys of `documents` are their directories."""
    started_s = time.perf_counter()
    with open_plans(list(documents.values()), output_directory, runner) as plans:
        for plan, directory in zip(plans, documents, strict=True):
            figure_files = list_figure_files(_build_settings_table(plan), plan.points[0].config.figure)
            require_replaceable(directory, ["runs.csv", *figure_files])
        schedule = Schedule([task for plan in plans for task in plan.tasks], output_directory, runner)
        schedule.run_pending_tasks()
        elapsed_s = time.perf_counter() - started_s
        return [
            _write_results(plan, schedule, directory, elapsed_s)
            for plan, directory in zip(plans, documents, strict=True)
        ]


def compute_runs(document: Document, runner: Runner) -> pd.DataFrame:
    """Run a config in a scratch directory, and return its runs table."""
    with (
        open_scratch_directory(get_cache_directory(), InputError) as output_directory,
        open_plans([document], output_directory, runner) as (plan,),
    ):
        schedule = Schedule(plan.tasks, output_directory, runner)
        schedule.run_pending_tasks()
        return _build_results_table(plan, schedule)


def preview_runs(
    documents: Sequence[Document], output_directory: Path | None, runner: Runner
) -> tuple[list[pd.DataFrame], int, float]:
    """Return each config's runs with time estimates, the number of uncached runs, and their estimated total time."""
    with (
        open_scratch_directory(get_cache_directory(), InputError) as scratch_directory,
        open_plans(documents, scratch_directory, runner) as plans,
    ):
        schedule = Schedule(
            [task for plan in plans for task in plan.tasks], output_directory or scratch_directory, runner
        )
        tables = []
        for plan in plans:
            is_cached, times_s = [*map(schedule.is_cached, plan.tasks)], [*map(estimate_task_time_s, plan.tasks)]
            tables.append(_build_settings_table(plan).assign(stored=is_cached, estimate_s=times_s))
        return tables, schedule.computed_count, schedule.estimate_time_s()


def _build_settings_table(plan: Plan) -> pd.DataFrame:
    return build_runs_table(plan.describe_runs(), plan.points)


def _build_results_table(plan: Plan, schedule: Schedule) -> pd.DataFrame:
    rows = []
    for index, (settings, task) in enumerate(zip(plan.describe_runs(), plan.tasks, strict=True)):
        rows.append({**settings, **schedule.get_result(task)[1].row, "run": index})
        rows[-1].pop("counters", None)
    return build_runs_table(rows, plan.points)


def _write_results(plan: Plan, schedule: Schedule, output_directory: Path, elapsed_s: float) -> ExperimentResult:
    runs, results = _build_results_table(plan, schedule), [schedule.get_result(task) for task in plan.tasks]
    with open_scratch_directory(output_directory, InputError) as staging_directory:
        write_csv_table(runs, staging_directory / "runs.csv")
        counters = [
            {"run": run_index, **row}
            for run_index, (_, run) in enumerate(results)
            for row in run.row.get("counters", [])
        ]
        if counters:
            table = pd.DataFrame(counters).rename(columns={"level": "depth"})
            write_csv_table(table.convert_dtypes(), staging_directory / "counters.csv")
        for run_index, (key, run) in enumerate(results):
            for name in run.records:
                (staging_directory / RECORDS_DIRECTORY).mkdir(exist_ok=True)
                shutil.copy(
                    schedule.run_cache.get_record_path(key, name),
                    staging_directory / RECORDS_DIRECTORY / f"run-{run_index}-{name}",
                )
        save_figures(runs, plan.points[0].config.figure, staging_directory)
        run_times_s = {key: round(run.elapsed_s, 2) for key, run in results}
        provenance = collect_provenance(plan.sources, elapsed_s) | {
            "axes": runs.attrs["axes"],
            "run_times_s": run_times_s,
        }
        directory = commit_results(
            staging_directory,
            output_directory,
            "runs.csv",
            runs,
            build_resolved_config(plan.document, plan.points),
            provenance,
        )
    return ExperimentResult(runs, directory, schedule.computed_count)
