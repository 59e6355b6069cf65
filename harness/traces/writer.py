"""Writing block traces and miss-ratio curves."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from harness.errors import InputError
from sim.machine.events import Observer
from sim.observers.block_trace import BlockTrace
from sim.observers.miss_curve import MissCurve
from sim.system.atomic import write_atomically

FIO_FILE = "/underwood/device"
"""It does not exist, so that fio writes nowhere until its replay_redirect names a file."""

_OPERATIONS = ("read", "write")
# The head, the line for a request, and the tail.
_TEMPLATES_BY_FORMAT = {
    "csv": ("time_ns,op,offset_bytes,size_bytes\n", "{0},{1},{2},{3}\n", ""),
    "fio": (
        f"fio version 2 iolog\n{FIO_FILE} add\n{FIO_FILE} open\n",
        FIO_FILE + " {1} {2} {3}\n",
        f"{FIO_FILE} close\n",
    ),
}


@contextmanager
def export_trace(path: Path, format: Literal["csv", "fio"]) -> Iterator[Observer]:
    """Yield an observer that streams a run's device requests to `path`. Drain the storage before the block ends."""
    head, line, tail = _TEMPLATES_BY_FORMAT[format]
    with path.open("w", encoding="ascii", newline="\n") as file:

        def write_requests(requests: NDArray[Any]) -> None:
            rows = requests.tolist()
            file.write(
                "".join([line.format(time_ns, _OPERATIONS[kind], offset, size) for time_ns, kind, offset, size in rows])
            )

        file.write(head)
        yield BlockTrace(write_requests)
        file.write(tail)


def write_curve(curve: MissCurve, path: Path) -> None:
    """Write `curve` to `path` as CSV, with a row for each size at which the miss count falls.

    A row applies up to the next row's size, and the last row to all larger sizes.
    """
    misses, reference_count = curve.compute_miss_counts(), max(1, curve.reference_count)
    with (
        write_atomically(path, InputError) as staged_path,
        staged_path.open("w", encoding="ascii", newline="\n") as file,
    ):
        file.write("memory_bytes,pages,misses,miss_ratio\n")
        for page_count in map(int, np.flatnonzero(np.diff(misses, prepend=-1))):
            miss_count = misses[page_count]
            file.write(
                f"{page_count * curve.page_bytes},{page_count},{miss_count},{miss_count / reference_count:.9g}\n"
            )
