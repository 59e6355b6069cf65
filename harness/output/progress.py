"""Progress bars and messages. Bars are shown in a terminal or a notebook, and not in logs."""

import sys
import threading
import warnings
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

lazy from tqdm import TqdmWarning
lazy from tqdm.auto import tqdm

lazy from sim.compiler.decorators import notify_on_compile

COMPILING_MESSAGE = "Compiling kernels. This happens once."


@cache
def print_compiling_message() -> None:
    """Print COMPILING_MESSAGE to stderr, once per process."""
    print(COMPILING_MESSAGE, file=sys.stderr)


def report_compilation() -> AbstractContextManager[None]:
    """Return a context in which the first kernel compilation prints COMPILING_MESSAGE."""
    return notify_on_compile(print_compiling_message)


@cache
def _create_bar_class() -> Any:
    # Without ipywidgets, the lazy import of `tqdm` warns and falls back to a text bar.
    with warnings.catch_warnings(action="ignore", category=TqdmWarning):
        # tqdm's default lock is a multiprocessing semaphore, which starts a resource tracker process.
        return type("Bar", (tqdm,), {"_lock": threading.RLock()})


def create_progress_bar(total: int | None, unit: str, description: str = "") -> Any:
    """Return a tqdm bar that counts `unit` up to `total`. None means that the total is unknown."""
    is_visible = total != 0 and ("ipykernel" in sys.modules or sys.stderr.isatty())
    return _create_bar_class()(
        desc=description, total=total, unit=unit, unit_scale=unit == "row", disable=not is_visible, leave=False
    )
