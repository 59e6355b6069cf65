"""Running a function on several threads.

`run_parallel` distributes independent jobs. `WorkerPool` runs a fixed number of workers that may wait for each other.
"""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed, wait
from functools import cache

_MAX_THREADS, _THREAD_NAME_PREFIX = 4096, "underwood"


@cache
def _get_thread_pool(process_id: int) -> ThreadPoolExecutor:
    """Return the process's pool, since starting a thread takes as long as scoring thousands of rows.

    The pool starts a thread only when none is idle. A forked child inherits no threads, so it gets a new pool.
    """
    return ThreadPoolExecutor(_MAX_THREADS, _THREAD_NAME_PREFIX)


def run_parallel(jobs: Sequence[int], thread_count: int, worker: Callable[[Iterator[int]], None]) -> None:
    """Call `worker` once on each of up to `thread_count` threads, including this one, with one shared job iterator."""
    pending_jobs = iter(jobs)

    def run_worker() -> None:
        try:
            worker(pending_jobs)
        finally:
            for _ in pending_jobs:  # After an error or Ctrl-C, the other threads stop at their next job.
                pass

    futures = [_get_thread_pool(os.getpid()).submit(run_worker) for _ in range(min(thread_count, len(jobs)) - 1)]
    try:
        run_worker()
    finally:
        if futures:
            wait(futures)
    for future in futures:
        future.result()


class WorkerPool(ThreadPoolExecutor):
    """Dedicated threads. The shared pool may queue a call behind another, which would deadlock workers at a barrier."""

    def __init__(self, thread_count: int) -> None:
        super().__init__(thread_count, _THREAD_NAME_PREFIX)
        self.thread_count = thread_count

    def run_workers(
        self,
        worker: Callable[[int], object],
        worker_count: int | None = None,
        cancel: Callable[[BaseException], object] | None = None,
    ) -> None:
        """Call `worker` with each index below `worker_count`, by default `thread_count`. Either all start or none does.

        A single worker runs on this thread. Otherwise this thread only waits, so it handles Ctrl-C at once. It passes
        that or a worker's error to `cancel`, shuts the pool down once the workers return, and raises it.
        """
        worker_count = worker_count or self.thread_count
        if worker_count == 1:
            worker(0)
            return
        start_barrier = threading.Barrier(worker_count)

        def run_worker(worker_index: int) -> None:
            start_barrier.wait()
            worker(worker_index)

        try:
            futures = [self.submit(run_worker, worker_index) for worker_index in range(worker_count)]
            for future in as_completed(futures) if cancel else futures:
                future.result()
        except BaseException as error:
            start_barrier.abort()
            if cancel:
                cancel(error)
            self.shutdown()
            raise
