"""Finding the runs of a sweep that are not in the run cache, and computing them.

Equal runs are computed once. If a builder grows one tree at a time, runs that differ only in their tree count are one
task: the simulator's counters are read after each smaller count, which gives exactly the shorter run's result.
"""

import math
import shutil
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from algorithms import find_builder
from harness.execution.pool import Runner, TaskResult
from harness.execution.run_cache import CachedRun, RunCache, compute_run_key
from harness.execution.task import Task
from harness.execution.time_estimate import estimate_task_time_s
from harness.output.progress import create_progress_bar
from sim.plugins import requires_next_uses

_MODES = ("simulated", "measured")


class Schedule:
    """The cached and the pending runs among `tasks`."""

    def __init__(self, tasks: Sequence[Task], output_directory: Path, runner: Runner) -> None:
        self.run_cache, self._runner = RunCache(output_directory), runner
        backings = {task.machine.backing for task in tasks if task.mode == "measured"}
        host_digests = runner.list_host_digests(output_directory, "swap" in backings) if backings else []
        # A run's id is its cache key without the host digest, which is unknown until a host has measured it.
        self._run_ids = {task.directory: compute_run_key(task) for task in tasks}
        self._results: dict[str, tuple[str, CachedRun]] = {}
        pending: dict[str, Task] = {}
        for task in tasks:
            run_id = self._run_ids[task.directory]
            keys = [compute_run_key(task, digest) for digest in host_digests] if task.mode == "measured" else [run_id]
            if hits := [(key, run) for key in keys if (run := self.run_cache.find_run(key, task.timeout_s))]:
                self._results[run_id] = hits[0]
            elif run_id not in pending or _get_timeout_s(task) > _get_timeout_s(pending[run_id]):
                pending[run_id] = task
        self.computed_count = len(pending)
        self.pending_tasks = _sort_tasks(_merge_prefixes(list(pending.values())))

    def is_cached(self, task: Task) -> bool:
        """Return whether the task's result is available."""
        return self._run_ids[task.directory] in self._results

    def get_result(self, task: Task) -> tuple[str, CachedRun]:
        """Return the cache key and the result of a task that was cached or has been computed."""
        return self._results[self._run_ids[task.directory]]

    def estimate_time_s(self) -> float:
        """Return a rough wall-clock time for the pending tasks."""
        simulated_s, measured_s = ([*map(estimate_task_time_s, self._list_pending_tasks(mode))] for mode in _MODES)
        return max([sum(simulated_s) / self._runner.core_count, *simulated_s]) + sum(measured_s)

    def run_pending_tasks(self, on_task_done: Callable[[], None] = lambda: None) -> None:
        """Run the simulated tasks in parallel, and then the measured ones, one at a time on each host."""
        with create_progress_bar(self.computed_count, "run") as progress_bar:
            for tasks in filter(None, map(self._list_pending_tasks, _MODES)):
                with closing(self._runner.run_tasks(tasks)) as results:
                    for result in results:
                        self._store_result(result)
                        shutil.rmtree(result.task.directory, ignore_errors=True)
                        progress_bar.update(len(result.rows))
                        on_task_done()

    def _store_result(self, result: TaskResult) -> None:
        """Cache each row as a separate run, with the fraction of the elapsed time that its additional trees took."""
        task = result.task
        for (previous_count, tree_count), row in zip(pairwise((0, *task.tree_counts)), result.rows, strict=False):
            run_task = _replace_tree_count(task, tree_count) if task.prefix_tree_counts else task
            elapsed_s = result.elapsed_s * (tree_count - previous_count) / task.model.tree_count
            key = compute_run_key(run_task, result.host_digest)
            self._results[compute_run_key(run_task)] = key, self.run_cache.add_run(key, run_task, row, elapsed_s)

    def _list_pending_tasks(self, mode: str) -> list[Task]:
        return [task for task in self.pending_tasks if task.mode == mode]


def _sort_tasks(tasks: list[Task]) -> list[Task]:
    """Sort longest first, to balance the cores. One task of each kernel key leads, so that they compile in parallel."""
    tasks = sorted(tasks, key=estimate_task_time_s, reverse=True)
    longest_by_key = {task.kernel_key: task for task in reversed(tasks)}
    return sorted(tasks, key=lambda task: longest_by_key[task.kernel_key] is not task)


def _get_timeout_s(task: Task) -> float:
    return task.timeout_s or math.inf


def _replace_tree_count(task: Task, tree_count: int) -> Task:
    return replace(task, model=task.model.replace_spec(trees=tree_count))


def _can_share_prefix(task: Task) -> bool:
    return (
        task.mode == "simulated"
        and task.timeout_s is None
        and not task.record.is_enabled
        and task.model.tree_count > 1
        and not requires_next_uses(task.machine)
        and find_builder(task.model.builder).is_tree_by_tree
    )


def _merge_prefixes(tasks: list[Task]) -> list[Task]:
    """Replace each group of tasks that differ only in their tree count by its longest task."""
    groups: dict[str, list[Task]] = {}
    for task in tasks:
        group_key = compute_run_key(_replace_tree_count(task, 0) if _can_share_prefix(task) else task)
        groups.setdefault(group_key, []).append(task)
    sorted_groups = (sorted(group, key=lambda task: task.model.tree_count) for group in groups.values())
    return [
        replace(longest, prefix_tree_counts=tuple(task.model.tree_count for task in prefixes))
        for *prefixes, longest in sorted_groups
    ]
