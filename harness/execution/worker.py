"""A child process that simulates tasks in sequence, so that a run that crashes or hangs affects no other run."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from algorithms import BUILDERS
from harness.execution.task import Task
from harness.execution.workload import evaluate_model
from harness.processes import ChildExitError, ChildProcess, ParentConnection
from harness.results.row import ResultRow, create_failure_row
from sim import BudgetError
from sim.compiler.decorators import notify_on_compile
lazy from harness.execution.simulated import Simulation, warm_up_simulated_task

_GRACE_PERIOD_S = 5
_loaded_kernel_keys: set[str] = set()
"""Built-in builders' kernels, loaded outside the timeout. A user's builder could hang, so it loads within it."""


class Worker:
    """The parent's handle on one worker process."""

    def __init__(self) -> None:
        self._process = ChildProcess(__name__)

    @property
    def is_alive(self) -> bool:
        return self._process.is_alive

    def simulate_task(self, task: Task) -> list[ResultRow]:
        """Return a row for each of `task.prefix_tree_counts`, then one for the complete forest."""
        rows = self._request_rows(task)
        if rows[-1]["status"] == "timeout":
            self.close()
        return rows if rows[-1]["status"] == "ok" else rows * (len(task.prefix_tree_counts) + 1)

    def close(self) -> None:
        self._process.kill()

    def _request_rows(self, task: Task) -> list[ResultRow]:
        self._process.send_request(task)
        try:
            return list(self._process.receive_response())
        except ChildExitError as error:
            if error.exit_code == -signal.SIGALRM:
                return [_create_timeout_row(task, 0.0)]
            return [create_failure_row(f"the worker process ended with {error}")]


def _create_timeout_row(task: Task, time_s: float) -> ResultRow:
    return {"status": "timeout", "error": f"stopped after {task.timeout_s:g} s", "min_time_s": time_s}


@contextmanager
def _enforce_timeout(timeout_s: float, on_timeout: Callable[[], None]) -> Iterator[None]:
    """Call `on_timeout` from another thread. If compiled code never releases the GIL, SIGALRM ends the process."""
    timer = threading.Timer(timeout_s, on_timeout)
    timer.start()
    signal.setitimer(signal.ITIMER_REAL, timeout_s + _GRACE_PERIOD_S)
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
        signal.setitimer(signal.ITIMER_REAL, 0)


def _simulate_task(task: Task, send_response: Callable[[list[ResultRow]], None]) -> list[ResultRow]:
    def report_timeout() -> None:
        send_response([_create_timeout_row(task, simulation.time_s)])
        os._exit(0)

    task.directory.mkdir()
    simulation = Simulation(task)
    if task.timeout_s is None:
        rows = simulation.run_task()
    else:
        if task.model.builder in BUILDERS and task.kernel_key not in _loaded_kernel_keys:
            warm_up_simulated_task(task, task.directory)
            _loaded_kernel_keys.add(task.kernel_key)
        with _enforce_timeout(task.timeout_s, report_timeout):
            rows = simulation.run_task()
    return [row | evaluate_model(task, tree_count) for row, tree_count in zip(rows, task.tree_counts, strict=True)]


def _serve_tasks() -> None:
    parent = ParentConnection()
    while parent.wait_for_request():
        try:
            with notify_on_compile(parent.report_compilation):
                rows = _simulate_task(parent.receive_request(), parent.send_response)
        except BudgetError as error:
            rows = [{"status": "out-of-memory", "error": str(error)}]
        except Exception as error:
            rows = [create_failure_row(error)]
        parent.send_response(rows)


if __name__ == "__main__":
    _serve_tasks()
