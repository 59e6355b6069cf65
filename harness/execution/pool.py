"""Running tasks on this host: simulated ones on as many cores as its memory allows, and measured ones one at a time."""

import threading
import time
from collections.abc import Generator
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, Protocol

from algorithms import BUILDERS
from harness.execution.host import compute_host_digest, lock_host
from harness.execution.host_memory import compute_worker_count
from harness.execution.measured import measure_task, warm_up_measured_task
from harness.execution.task import Task
from harness.execution.worker import Worker
from harness.processes import get_core_count
from harness.results.row import ResultRow
from sim.host.confine import check_host
from sim.plugins import compile_policy, compile_prefetcher
lazy from harness.execution.simulated import warm_up_simulated_task


class TaskResult(NamedTuple):
    """The rows of a finished task. Its record files, if any, are in `task.records_directory`."""

    task: Task
    rows: list[ResultRow]
    elapsed_s: float
    host_digest: str = ""
    """The digest of the host that measured the task. Empty for a simulated one."""


class Runner(Protocol):
    """An executor of tasks: this host, or a cluster."""

    @property
    def core_count(self) -> int: ...

    def list_host_digests(self, directory: Path, requires_swap: bool) -> list[str]:
        """Return the digests of the hosts that would measure a run. Raise HostError if one cannot."""

    def run_tasks(self, tasks: list[Task]) -> Generator[TaskResult]:
        """Start `tasks`, which have one mode, in order, and yield each result as it completes."""


class WorkerPool:
    """One worker process for each calling thread."""

    def __init__(self) -> None:
        self._workers: dict[int, Worker] = {}
        self._lock, self._closed = threading.Lock(), False

    def run_task(self, task: Task) -> TaskResult:
        """Measure `task`, or simulate it in the calling thread's worker, which is restarted if it has exited."""
        started_s = time.perf_counter()
        if task.mode == "measured":
            return TaskResult(
                task, [measure_task(task)], time.perf_counter() - started_s, compute_host_digest(task.directory.parent)
            )
        with self._lock:
            if self._closed:
                raise CancelledError
            worker = self._workers.get(threading.get_ident())
            if worker is None or not worker.is_alive:
                worker = self._workers[threading.get_ident()] = Worker()
        return TaskResult(task, worker.simulate_task(task), time.perf_counter() - started_s)

    def close(self) -> None:
        """Kill the workers. Later simulated tasks raise CancelledError."""
        with self._lock:
            self._closed = True
        for worker in self._workers.values():
            worker.close()


def check_measurement_host(directory: Path, requires_swap: bool) -> str:
    """Return this host's digest. Raise HostError if it cannot enforce a memory limit."""
    check_host(requires_swap)
    return compute_host_digest(directory)


class LocalRunner:
    """A `Runner` on this host, with at most `jobs` workers. The default is one per core."""

    def __init__(self, jobs: int | None = None) -> None:
        self.core_count = jobs or get_core_count()
        self._loaded_kernel_keys: set[tuple[str, str]] = set()

    def list_host_digests(self, directory: Path, requires_swap: bool) -> list[str]:
        """Return this host's digest. Raise HostError if it cannot measure a run."""
        return [check_measurement_host(directory, requires_swap)]

    def run_tasks(self, tasks: list[Task]) -> Generator[TaskResult]:
        """Start `tasks`, which have one mode, in order, and yield each result as it completes."""
        _compile_kernels(tasks, self._loaded_kernel_keys)
        workers = WorkerPool()
        if tasks[0].mode == "measured":
            for task in tasks:
                with lock_host():
                    result = workers.run_task(task)
                yield result
            return
        with ThreadPoolExecutor(compute_worker_count(tasks, self.core_count)) as executor, closing(workers):
            for future in as_completed([executor.submit(workers.run_task, task) for task in tasks]):
                yield future.result()


def _compile_kernels(tasks: list[Task], loaded_kernel_keys: set[tuple[str, str]]) -> None:
    """Compile the policies, so that an invalid one fails at once, and the kernels of measured or time-limited tasks.

    Keys in `loaded_kernel_keys` are skipped, and new ones are added to it.
    """
    for policy, prefetch in {(task.machine.policy, task.machine.prefetch) for task in tasks}:
        compile_policy(policy)
        compile_prefetcher(prefetch)
    timed_tasks = (_replace_plugin_builder(task) for task in tasks if task.mode == "measured" or task.timeout_s)
    for key, task in {(task.mode, task.kernel_key): task for task in timed_tasks}.items():
        if key not in loaded_kernel_keys:
            warm_up_task = warm_up_measured_task if task.mode == "measured" else warm_up_simulated_task
            warm_up_task(task, task.directory.parent)
            loaded_kernel_keys.add(key)


def _replace_plugin_builder(task: Task) -> Task:
    """Return `task` with a built-in builder and its default options.

    A plug-in builder runs only in workers, and shares most of its kernels with `combined`.
    """
    builder = task.model.builder if task.model.builder in BUILDERS else "combined"
    return replace(task, model=replace(task.model, builder=builder, options={}))
