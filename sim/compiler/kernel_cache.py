"""The disk cache of compiled kernels. It has a directory for each kernel version, and in that, for each kernel.

A version's modification time is that of its last use. numba recompiles whatever is missing, so pruning can cost
time but never changes a result.
"""

import inspect
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache, NullCache
from numba.core.codegen import RuntimeLinker
from numba.core.compiler_lock import global_compiler_lock
from numba.core.runtime import rtsys

from sim.compiler.kernel_cache_files import ChecksummedCacheFile
from sim.compiler.kernel_version import compute_kernel_version
from sim.system.scratch import get_cache_directory, lock_directory, require_writable_cache

_MAX_UNUSED_AGE_S = 30 * 86400
_VERSION_PATTERN = re.compile(r"([0-9a-f]{12})+")
_locked_directories: set[str] = set()


def create_function_cache(function: Callable[..., Any]) -> Any:
    """Return the cache for `function`'s machine code.

    It stores nothing for code without a file, as in a notebook, or for a recursive function: numba cannot link a
    recursive call to an overload that came from disk.
    """
    is_recursive = function.__name__ in function.__code__.co_names
    return _DiskCache(function) if Path(inspect.getfile(function)).is_file() and not is_recursive else _NoCache()


class _NoCache(NullCache):  # type: ignore[misc]
    def acquire_compile_lock(self) -> AbstractContextManager[Any]:
        return global_compiler_lock  # type: ignore[no-any-return]


class _DiskCache(FunctionCache):  # type: ignore[misc]
    def __init__(self, function: Callable[..., Any]) -> None:
        """Use our locator, and leave other users of numba theirs."""
        previous_locators, numba.config.CACHE_LOCATOR_CLASSES = (
            numba.config.CACHE_LOCATOR_CLASSES,
            f"{__name__}.Locator",
        )
        try:
            super().__init__(function)
        finally:
            numba.config.CACHE_LOCATOR_CLASSES = previous_locators
        self._cache_file = ChecksummedCacheFile(self.cache_path, self._impl.filename_base, source_stamp=0)

    @contextmanager
    def acquire_compile_lock(self) -> Iterator[None]:
        """Two processes that compile one function at once can corrupt its cache.

        Locks are taken from caller to callee, and by one thread of a process at a time. That thread may re-enter a
        directory that it has locked: one function's closures share a directory, and one can call another.
        """
        self._impl.locator.ensure_cache_path()
        with global_compiler_lock, ExitStack() as exit_stack:
            if self.cache_path not in _locked_directories:
                exit_stack.enter_context(lock_directory(Path(self.cache_path)))
                _locked_directories.add(self.cache_path)
                exit_stack.callback(_locked_directories.remove, self.cache_path)
            yield

    def load_overload(self, signature: Any, context: Any) -> Any:
        """numba would first import all that compiling needs, SciPy included. Machine code needs only the runtime."""
        rtsys.initialize(context)
        compiled = self._load_overload(signature, context)
        if compiled is None:  # Fail before compiling: numba would wrap an error from saving a callee in a TypingError.
            require_writable_cache(Path(self.cache_path))
        return compiled

    def save_overload(self, signature: Any, compiled: Any) -> None:
        """Skip code with a recursive call: numba links that only while compiling, so it would crash when loaded."""
        variables = compiled.library._final_module.global_variables
        if not any(variable.name.startswith(RuntimeLinker.PREFIX) for variable in variables):
            super().save_overload(signature, compiled)


class Locator:
    """numba's cache locator interface: a function's machine code goes under its `compute_kernel_version`."""

    def __init__(self, function: Callable[..., Any], file: str) -> None:
        self._line, self._py_file = function.__code__.co_firstlineno, file
        self._directory = (
            get_cache_directory() / "kernels" / compute_kernel_version(function) / f"{function.__module__}-{self._line}"
        )
        update_last_use_time(self._directory.parent)

    @classmethod
    def from_function(cls, function: Callable[..., Any], file: str) -> Locator:
        return cls(function, file)

    def ensure_cache_path(self) -> None:
        prune_unused_versions(self._directory.parents[1])
        if not self._directory.is_dir():
            require_writable_cache(self._directory)

    def get_cache_path(self) -> str:
        return str(self._directory)

    def get_source_stamp(self) -> int:
        return 0

    def get_disambiguator(self) -> str:
        return str(self._line)


@cache
def update_last_use_time(version_directory: Path) -> None:
    """Mark `version_directory` as used now, so that it is not pruned."""
    with suppress(OSError):
        os.utime(version_directory)


@cache
def prune_unused_versions(kernels_directory: Path) -> None:
    """Remove the versions that no process has used for a month."""
    for version_directory in kernels_directory.glob("*"):
        with suppress(OSError):
            if (
                _VERSION_PATTERN.fullmatch(version_directory.name)
                and version_directory.stat().st_mtime < time.time() - _MAX_UNUSED_AGE_S
            ):
                shutil.rmtree(version_directory)
