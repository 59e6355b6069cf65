"""Running tasks on a Dask cluster. Its workers need the same Underwood version, and share no files with the launcher.

A task's table and plug-ins are part of the task graph, so the scheduler can send them again when a worker is lost.
"""

import pickle
import warnings
from collections.abc import Generator
from concurrent.futures import CancelledError
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from algorithms.tables.file import get_metadata_path
from harness.errors import InputError
from harness.execution.host import lock_host
from harness.execution.host_memory import describe_memory_shortage, estimate_task_bytes
from harness.execution.pool import TaskResult, WorkerPool, check_measurement_host
from harness.execution.run_cache import compute_code_digest
from harness.execution.task import Task
from harness.results.row import ResultRow, create_failure_row
from sim.system.scratch import find_disk_directory, open_scratch_directory

try:
    import distributed
except ImportError:
    raise InputError('--scheduler needs Dask: install Underwood with its extra, as in pip install ".[dask]"') from None

_CONNECT_TIMEOUT_S, _FIRST_WORKER_TIMEOUT_S = 10, 300
_worker_pool = WorkerPool()


class DaskRunner:
    """A `Runner` that submits tasks to the Dask scheduler at `address`."""

    def __init__(self, address: str) -> None:
        self._address = address
        try:
            distributed.comm.resolve_address(address)
            self._client: Any = distributed.Client(address, timeout=_CONNECT_TIMEOUT_S, set_as_default=False)
        except (OSError, ValueError) as error:
            raise InputError(f"no Dask scheduler answers at {address}: {error}") from None

    @property
    def core_count(self) -> int:
        return max(1, sum(self._client.nthreads().values()))

    def close(self) -> None:
        """Disconnect from the scheduler."""
        self._client.close()

    def list_host_digests(self, directory: Path, requires_swap: bool) -> list[str]:
        """Return the distinct digests of the workers' hosts. Each worker uses its local directory."""
        self._wait_for_worker()
        return sorted(set(self._client.run(_check_worker_host, requires_swap).values()))

    def run_tasks(self, tasks: list[Task]) -> Generator[TaskResult]:
        """Submit `tasks` in order of priority, and yield each result as it completes."""
        self._wait_for_worker()
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # Dask warns of large graphs.
            paths = {path for task in tasks for path in _list_input_files(task)}
            files = {path: self._client.submit(bytes, path.read_bytes(), pure=False) for path in paths}
            futures = {}
            for index, task in enumerate(tasks):
                arguments = (
                    pickle.dumps(task),
                    compute_code_digest(task),
                    [files[path] for path in _list_input_files(task)],
                )
                futures[self._client.submit(_run_remote_task, *arguments, pure=False, priority=-index)] = task
        for future in distributed.as_completed(futures, loop=self._client.loop):
            yield self._collect_result(future, futures[future])

    def _collect_result(self, future: Any, task: Task) -> TaskResult:
        try:
            rows, elapsed_s, host_digest, records = future.result()
        except CancelledError:
            raise InputError(f"the Dask scheduler at {self._address} is gone; the same command resumes") from None
        except Exception as error:
            return TaskResult(task, [create_failure_row(error)] * len(task.tree_counts), 0.0)
        task.records_directory.mkdir(parents=True)
        for name, content in records.items():
            (task.records_directory / Path(name).name).write_bytes(content)
        return TaskResult(task, rows, elapsed_s, host_digest)

    def _wait_for_worker(self) -> None:
        try:
            self._client.wait_for_workers(1, timeout=_FIRST_WORKER_TIMEOUT_S)
        except TimeoutError:
            raise InputError(f"the Dask scheduler at {self._address} has no worker; start one") from None


def _list_input_files(task: Task) -> list[Path]:
    table = task.table
    return [table.path, get_metadata_path(table.path), table.held_out_path, *map(Path, task.plugin_paths)]


def _check_worker_host(requires_swap: bool, dask_worker: Any) -> str:
    return check_measurement_host(Path(dask_worker.local_directory), requires_swap)


def _run_remote_task(
    pickled_task: bytes, code_digest: str, contents: list[bytes]
) -> tuple[list[ResultRow], float, str, dict[str, bytes]]:
    """On a Dask worker, run a task. Return its rows, elapsed time, host digest and record files."""
    task: Task = pickle.loads(pickled_task)
    with (
        lock_host() if task.mode == "measured" else nullcontext(),
        open_scratch_directory(
            find_disk_directory(Path(distributed.get_worker().local_directory)), InputError
        ) as directory,
    ):
        task = _write_input_files(task, contents, directory)
        if compute_code_digest(task) != code_digest:
            raise InputError(
                "a worker's code differs from the launcher's; install the same Underwood and plug-ins there"
            )
        if message := describe_memory_shortage("a run on", task.table.shape, estimate_task_bytes(task)):
            raise InputError(message)
        result = _worker_pool.run_task(task)
        records = {path.name: path.read_bytes() for path in task.records_directory.glob("*")}
        return result.rows, result.elapsed_s, result.host_digest, records


def _write_input_files(task: Task, contents: list[bytes], directory: Path) -> Task:
    """Write the task's input files to `directory`, and return a task that refers to those copies."""
    copies = {}
    for index, (path, content) in enumerate(zip(_list_input_files(task), contents, strict=True)):
        copies[str(path)] = directory / f"{index}-{path.name}"
        copies[str(path)].write_bytes(content)
    table = replace(task.table, path=copies[str(task.table.path)], held_out_path=copies[str(task.table.held_out_path)])
    copies[str(get_metadata_path(task.table.path))].replace(get_metadata_path(table.path))
    policy, prefetch, builder = (
        str(copies.get(name, name)) for name in (task.machine.policy, task.machine.prefetch, task.model.builder)
    )
    return replace(
        task,
        table=table,
        model=replace(task.model, builder=builder),
        machine=replace(task.machine, policy=policy, prefetch=prefetch),
        directory=directory / "run",
    )
