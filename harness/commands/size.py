"""`underwood size`: what training would cost on a machine, at each amount of memory, from the simulator.

Each builder is simulated with a few trees and with twice as many. The difference gives a tree's cost, and the rest is
fixed. A simulation that reaches its timeout gives only a lower bound, which may leave a deadline undecided.
"""

import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from algorithms import BUILDERS, ForestSpec, check_memory, find_builder
from harness.commands.experiment import open_plans
from harness.configs.document import create_document
from harness.errors import InputError
from harness.execution.pool import Runner
from harness.execution.task import Task
from harness.output.progress import create_progress_bar
from harness.results.row import ResultRow
from sim import BudgetError
from sim.system.scratch import get_cache_directory, open_scratch_directory
from sim.units import format_duration, format_size

INTERPRETER_BYTES = 160 * 2**20
"""The memory that `underwood train` uses besides M, rounded up."""
MEDIAN_ERROR, MAX_ERROR = 0.13, 0.72
"""The relative errors of the simulator's times in results/validation."""
DEFAULT_TIMEOUTS_S = (20, 100, 600)
"""Wall-clock limits for one simulation, which is retried with the next one while the deadline is undecided."""
_TRIAL_TREE_COUNT, _N_OVER_M, _MIN_MEMORY_BYTES = 2, (0.25, 0.5, 1, 2, 4, 8, 16), 2**20


class SizingResult(NamedTuple):
    costs: pd.DataFrame
    """A row for each builder and M. Where `stopped`, the simulation timed out, and `time_s` is a lower bound."""
    table_bytes: int
    room_bytes: int
    """The machine's maximum M."""
    cores: int


class _TrainingCost(NamedTuple):
    time_s: float
    bytes_written: float
    stopped: bool
    """Whether the simulation timed out, so that `time_s` is a lower bound and `bytes_written` is NaN."""


def estimate_training_costs(
    dataset: dict[str, Any],
    machine: str,
    forest: dict[str, Any],
    timeout_s: float | None,
    runner: Runner,
    within_s: float | None = None,
) -> SizingResult:
    """Return each builder's extrapolated training time and bytes written at several values of M.

    Without `max_features` in `forest`, use scikit-learn's default. `timeout_s=None` means DEFAULT_TIMEOUTS_S.
    """
    settings = {
        "dataset": dataset | {"test_share": 1e-9},
        "forest": forest,
        "machine": {"name": machine, "prefetch": "on"},
        "sweep": {"builder": BUILDERS},  # Planning checks that each one's simulation fits on this host.
    }
    document = create_document(settings)
    document.locations[""] = "the options"
    with (
        open_scratch_directory(get_cache_directory(), InputError) as directory,
        open_plans([document], directory, runner) as (plan,),
    ):
        full_task = plan.tasks[0]
        if "max_features" not in forest and not full_task.table.shape.classes:
            full_task = replace(full_task, model=full_task.model.replace_spec(max_features="all"))
        max_memory_bytes = full_task.machine.memory_bytes - INTERPRETER_BYTES
        memory_sizes = _list_memory_sizes(full_task, max_memory_bytes)
        if not memory_sizes:
            raise InputError(
                f"{machine} has too little memory: Python and its libraries take {format_size(INTERPRETER_BYTES)}"
            )
        costs = _simulate_costs(
            full_task, memory_sizes, DEFAULT_TIMEOUTS_S if timeout_s is None else [timeout_s], within_s, runner
        )
    rows = [
        {"builder": name, "memory_bytes": size} | costs[name, size]._asdict()
        for name in BUILDERS
        for size in memory_sizes
    ]
    return SizingResult(
        pd.DataFrame(rows), full_task.table.shape.nominal_bytes, max_memory_bytes, plan.points[0].config.machine.cores
    )


def _list_memory_sizes(task: Task, max_memory_bytes: int) -> list[int]:
    """Return the values of M to simulate, in descending order. Each is half of the previous one."""
    shape, spec, memory_sizes = task.table.shape, task.model.spec, []
    assert isinstance(spec, ForestSpec)
    largest_bytes = min(max_memory_bytes, max(_MIN_MEMORY_BYTES, int(shape.nominal_bytes / _N_OVER_M[0])))
    for memory_bytes in (largest_bytes >> shift for shift in range(len(_N_OVER_M))):
        with suppress(BudgetError):
            check_memory(memory_bytes, task.block_bytes, shape, spec)
            memory_sizes += [memory_bytes] * (memory_bytes >= _MIN_MEMORY_BYTES)
    return memory_sizes


def _simulate_costs(
    full_task: Task, memory_sizes: list[int], timeouts_s: Sequence[float], within_s: float | None, runner: Runner
) -> dict[tuple[str, int], _TrainingCost]:
    """Return the cost of each builder at each M. After a timeout, a builder is not simulated with a smaller M."""
    costs: dict[tuple[str, int], _TrainingCost] = {}
    latest_costs = dict.fromkeys(BUILDERS, _TrainingCost(0.0, 0.0, stopped=False))
    with create_progress_bar(len(memory_sizes), "size", "simulating") as progress_bar:
        for memory_bytes in memory_sizes:
            min_times_s = {name: cost.time_s for name, cost in latest_costs.items() if not cost.stopped}
            latest_costs |= _simulate_builders(full_task, memory_bytes, min_times_s, timeouts_s, within_s, runner)
            costs |= {(name, memory_bytes): cost for name, cost in latest_costs.items()}
            progress_bar.update()
    return costs


def _simulate_builders(
    full_task: Task,
    memory_bytes: int,
    min_times_s: dict[str, float],
    timeouts_s: Sequence[float],
    within_s: float | None,
    runner: Runner,
) -> dict[str, _TrainingCost]:
    """Return the cost at one M of each builder in `min_times_s`, which has its time with more memory."""
    costs: dict[str, _TrainingCost] = {}
    rows: dict[str, dict[int, ResultRow]] = {name: {} for name in min_times_s}
    tasks = [task for name in min_times_s for task in _create_trial_tasks(full_task, name, memory_bytes)]
    for timeout_s in timeouts_s:
        if not tasks:
            break
        for task, task_rows, *_ in runner.run_tasks([replace(task, timeout_s=timeout_s) for task in tasks]):
            rows[task.model.builder] |= zip(task.tree_counts, task_rows, strict=True)
            shutil.rmtree(task.directory, ignore_errors=True)
        for name in rows:
            costs[name] = cost = _extrapolate_cost(rows[name], full_task.model.tree_count)
            if cost.stopped:
                costs[name] = cost._replace(time_s=max(cost.time_s, min_times_s[name]))
        tasks = [
            task
            for task in tasks
            if rows[task.model.builder][task.model.tree_count]["status"] == "timeout"
            and within_s is not None
            and costs[task.model.builder].time_s <= within_s
        ]
    return costs


def _create_trial_tasks(task: Task, builder: str, memory_bytes: int) -> list[Task]:
    is_tree_by_tree = find_builder(builder).is_tree_by_tree
    small_count = _TRIAL_TREE_COUNT * (1 if is_tree_by_tree else 4)
    tree_counts = [small_count, 2 * small_count] if task.model.tree_count > 2 * small_count else [task.model.tree_count]
    return [
        replace(
            task,
            model=replace(task.model.replace_spec(trees=tree_count), builder=builder, options={}),
            machine=replace(task.machine, memory_bytes=memory_bytes),
            prefix_tree_counts=tuple(tree_counts[:-1]) * is_tree_by_tree,
            directory=task.directory.with_name(f"{builder}-{memory_bytes}-{tree_count}"),
        )
        for tree_count in (tree_counts[-1:] if is_tree_by_tree else tree_counts)
    ]


def _extrapolate_cost(rows: dict[int, ResultRow], tree_count: int) -> _TrainingCost:
    """Extrapolate linearly to `tree_count` from `rows`, which has the results of one or two tree counts."""
    if failed := [row for row in rows.values() if row["status"] not in ("ok", "timeout")]:
        raise InputError(f"a simulation failed: {failed[0]['error']}")
    if any(row["status"] == "timeout" for row in rows.values()):
        time_s = max(row.get("time_s") or row["min_time_s"] for row in rows.values())
        return _TrainingCost(time_s, np.nan, stopped=True)
    (small_count, first), (large_count, last) = min(rows.items()), max(rows.items())
    remaining_ratio = (tree_count - large_count) / max(1, large_count - small_count)

    def extrapolate_value(name: Literal["time_s", "bytes_written"]) -> float:
        first_value, last_value = first[name] or 0, last[name] or 0
        return last_value + remaining_ratio * max(0, last_value - first_value)

    return _TrainingCost(extrapolate_value("time_s"), extrapolate_value("bytes_written"), stopped=False)


def evaluate_deadline(sizing: SizingResult, within_s: float) -> pd.Series[bool]:
    """Return whether each row of `costs` meets the deadline. The value is NA where only a lower bound does."""
    is_within = (sizing.costs["time_s"] <= within_s).astype("boolean")
    return is_within.mask(is_within & sizing.costs["stopped"])


def find_min_memory(sizing: SizingResult, within_s: float) -> dict[str, int | None]:
    """Return, for each builder, the smallest simulated M that is known to meet the deadline, or None."""
    passing_costs = sizing.costs[evaluate_deadline(sizing, within_s).fillna(False)]
    min_sizes = passing_costs.groupby("builder")["memory_bytes"].min()
    return {builder: int(min_sizes[builder]) if builder in min_sizes else None for builder in BUILDERS}


def list_undecided_builders(sizing: SizingResult, within_s: float) -> list[str]:
    """Return the builders that may meet the deadline with less memory than `find_min_memory` gives."""
    return list(sizing.costs["builder"][evaluate_deadline(sizing, within_s).isna()].unique())


def _describe_deadline(sizing: SizingResult, within_s: float) -> list[str]:
    undecided, amounts = list_undecided_builders(sizing, within_s), []
    for builder, memory_bytes in find_min_memory(sizing, within_s).items():
        if memory_bytes is None:
            amounts.append(f"{builder} {'unknown' if builder in undecided else 'none'}")
        else:
            amounts.append(f"{builder} {format_size(memory_bytes)}{' (unknown below that)' * (builder in undecided)}")
    lines = [f"The least M tried that finishes within {format_duration(within_s)}: {', '.join(amounts)}."]
    if undecided:
        lines.append("Where it is unknown, a simulation timed out before it could tell; give a longer --timeout.")
    return lines


def format_sizing(sizing: SizingResult, machine: str, within_s: float | None) -> str:
    """Return the text that `underwood size` prints."""

    def format_cell(cost: Any) -> str:
        time = format_duration(cost.time_s)
        return f"over {time}" if cost.stopped else f"{time}, {format_size(cost.bytes_written)}"

    table = sizing.costs.assign(cell=[format_cell(cost) for cost in sizing.costs.itertuples()])
    table = table.pivot(index="memory_bytes", columns="builder", values="cell")[list(BUILDERS)].sort_index(
        ascending=False
    )
    table_size, max_memory, interpreter_size = map(
        format_size, (sizing.table_bytes, sizing.room_bytes, INTERPRETER_BYTES)
    )
    lines = [
        f"The table takes N = {table_size}. {machine} has room for M = {max_memory}, "
        f"after {interpreter_size} for Python.",
        f"Time on 1 core of {sizing.cores}, and bytes written, without reading the data's file:\n",
        table.rename(index=format_size).rename_axis(index=None, columns="M").to_string(),
        "",
    ]
    if within_s is not None:
        lines += _describe_deadline(sizing, within_s)
    lines.append(
        f"On a calibrated host, the simulator's times are off by {MEDIAN_ERROR:.0%} at the median and "
        f"{MAX_ERROR:.0%} at worst.\nThe shipped machines' CPU costs are estimates, so expect more there, or use "
        "`underwood calibrate`."
    )
    return "\n".join(lines)
