"""A kernel's version: the hash of all the source that it can inline, or read a constant from.

That is the import closure of its module, in this project and in the user's code. numba itself checks only the kernel's
file, and would run stale code after an edit to a helper.
"""

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numba
from numba.core.dispatcher import Dispatcher

from sim.system.import_graph import Import, find_reachable_modules, load_source, locate_module, parse_source
from sim.system.source_hash import PROJECT_PACKAGES, compute_modules_hash, compute_short_hash

_COMPILER_PACKAGE = "sim.compiler"
_INSTALL_DIRECTORY_NAMES = {"site-packages", "dist-packages"}
_LIBRARY_DIRECTORY = Path(numba.__file__).parents[1]
"""After `pip install --target`, the libraries are in a directory of any name."""


class _ImportClosure(NamedTuple):
    """The closure of one execution of a module, which its `namespace` and `spec` identify."""

    namespace: dict[str, Any]
    spec: object
    module_names: set[str]
    version: str


_kernel_packages = set(PROJECT_PACKAGES)
_closure_by_file: dict[str, _ImportClosure] = {}


def track_function_source(function: Callable[..., Any]) -> None:
    """Include `function`'s package in kernel versions even if it is installed, and read its module before any edit."""
    module_name = str(function.__module__)
    _kernel_packages.add(module_name.partition(".")[0])
    load_source(module_name)


def compute_kernel_version(function: Callable[..., Any]) -> str:
    """Return 12 hexadecimal digits that change with any source that can affect `function`'s machine code."""
    track_function_source(function)
    closure = _get_import_closure(function)
    namespace = function.__globals__
    global_values = [namespace[name] for name in function.__code__.co_names if name in namespace]
    unimported = set(_iter_defining_modules([function, *global_values], set())) - closure.module_names
    if not (reached := _find_modules(map(Import, unimported)) - closure.module_names):
        return closure.version
    return compute_short_hash([closure.version.encode(), compute_modules_hash(reached).encode()])


def _get_import_closure(function: Callable[..., Any]) -> _ImportClosure:
    """The function's module is read by its path, since a script or a plug-in may not be importable by name."""
    file, namespace = inspect.getfile(function), function.__globals__
    spec, closure = namespace.get("__spec__"), _closure_by_file.get(file)
    if closure is None or closure.namespace is not namespace or closure.spec is not spec:
        source = parse_source(Path(file).read_bytes(), getattr(spec, "parent", ""))
        # Any kernel can use the compiler's options, and the operators that it registers with numba.
        module_names = _find_modules([*source.imports, Import(_COMPILER_PACKAGE)])
        version = compute_short_hash([source.digest, compute_modules_hash(module_names).encode()])
        closure = _closure_by_file[file] = _ImportClosure(
            namespace, spec, module_names | {function.__module__}, version
        )
    return closure


def _iter_defining_modules(values: Iterable[object], visited_ids: set[int]) -> Iterator[str]:
    """Yield the modules of the functions in `values` and in their closure cells, which no import statement may name."""
    for value in values:
        if id(value) in visited_ids:
            continue
        visited_ids.add(id(value))
        if isinstance(value, ModuleType):
            yield value.__name__
        elif isinstance(value, Dispatcher):
            yield from _iter_defining_modules([value.py_func], visited_ids)
        elif isinstance(value, tuple):
            yield from _iter_defining_modules(value, visited_ids)
        elif isinstance(value, FunctionType):
            yield str(value.__module__)
            for cell in value.__closure__ or ():
                with suppress(ValueError):  # The cell is empty.
                    yield from _iter_defining_modules([cell.cell_contents], visited_ids)


def _find_modules(roots: Iterable[Import]) -> set[str]:
    return find_reachable_modules(roots, _is_tracked, _list_inlinable_imports)


def _list_inlinable_imports(module_name: str) -> list[Import]:
    """The compiler imports `sim.system` only to store machine code, so an edit there changes no kernel."""
    imports = load_source(module_name).imports
    if module_name.startswith(_COMPILER_PACKAGE):
        return [edge for edge in imports if not edge.module_name.startswith("sim.system")]
    return imports


def _is_tracked(package_name: str) -> bool:
    return package_name in _kernel_packages or _is_user_code(package_name)


@cache
def _is_user_code(package_name: str) -> bool:
    """Return whether a top-level module is neither in the standard library nor installed."""
    if package_name in sys.stdlib_module_names or not (location := locate_module(package_name)):
        return False
    path = location.file or location.directories[0]
    return _INSTALL_DIRECTORY_NAMES.isdisjoint(path.parts) and not path.is_relative_to(_LIBRARY_DIRECTORY)
