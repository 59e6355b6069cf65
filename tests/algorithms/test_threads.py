import threading
import time

import pytest

from sim.system.threads import WorkerPool, run_parallel


def test_an_error_on_another_thread_stops_this_one_at_its_next_job():
    caller, finished_jobs = threading.current_thread(), []

    def run_jobs(jobs):
        if threading.current_thread() is not caller:
            raise OSError("the disk is full")
        for job in jobs:
            finished_jobs.append(job)
            time.sleep(0.01)

    with pytest.raises(OSError, match="the disk is full"):
        run_parallel(range(1000), 2, run_jobs)
    assert len(finished_jobs) < 1000


def test_workers_run_concurrently_and_a_single_worker_runs_on_the_calling_thread():
    barrier, arrivals, threads = threading.Barrier(3, timeout=30), {}, []
    with WorkerPool(3) as pool:
        pool.run_workers(lambda index: arrivals.update({index: barrier.wait()}))
        pool.run_workers(lambda index: threads.append(threading.current_thread()), 1)
    assert sorted(arrivals) == sorted(arrivals.values()) == [0, 1, 2]
    assert threads == [threading.current_thread()]


def test_a_workers_error_cancels_the_others_and_is_raised_after_they_return():
    barrier, stop_event, was_cancelled = threading.Barrier(2, timeout=30), threading.Event(), []

    def run_worker(index):
        barrier.wait()
        if index == 1:
            raise OSError("the disk is full")
        was_cancelled.append(stop_event.wait(30))

    with pytest.raises(OSError, match="the disk is full"):
        WorkerPool(2).run_workers(run_worker, cancel=lambda error: stop_event.set())
    assert was_cancelled == [True]
