"""Keeping timed work on one core."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def pin_to_one_core() -> Iterator[None]:
    """Pin to the last allowed core. Disk latency can differ by a third between cores, and each caches charges."""
    assert sys.platform == "linux"
    allowed_cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(allowed_cores)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed_cores)
