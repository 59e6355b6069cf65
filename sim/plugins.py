"""Loading policy and prefetcher plug-ins. Each is one Python file, built in or the user's, found by name.

The event constants that a prefetcher receives are exported here, and defined in `sim.machine.state`.
"""

import importlib
import importlib.util
import pkgutil
import sys
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import numba

from sim.errors import PluginError
from sim.jit import compile_hook
from sim.machine.spec import MachineSpec
from sim.machine.state import (
    FAULT_AROUND,
    FAULT_CACHED,
    FAULT_MARKER,
    FAULT_MISS,
    FAULT_RETRY,
    FILE,
    PAGE,
    POLICY,
    READ_MARKER,
    READ_MISS,
    SWAP_HIT,
    SWAP_MISS,
    WINDOW,
)
from sim.system.source_hash import compute_source_hash

__all__ = [
    "FAULT_AROUND",
    "FAULT_CACHED",
    "FAULT_MARKER",
    "FAULT_MISS",
    "FAULT_RETRY",
    "READ_MARKER",
    "READ_MISS",
    "SWAP_HIT",
    "SWAP_MISS",
    "compile_policy",
    "compile_prefetcher",
    "find_plugin",
    "list_plugin_names",
    "requires_next_uses",
]

_PAGES_TYPE = numba.from_dtype(PAGE)[::1]
_NOTIFY_SIGNATURE = numba.void(numba.from_dtype(POLICY), _PAGES_TYPE, numba.int64)
_VICTIM_SIGNATURE = numba.int64(numba.from_dtype(POLICY), _PAGES_TYPE)
_PLAN_SIGNATURE = numba.void(numba.from_dtype(WINDOW), numba.from_dtype(FILE), _PAGES_TYPE, numba.int64, numba.int64)
_POLICY_HOOK_SIGNATURES = {
    "insert": _NOTIFY_SIGNATURE,
    "hit": _NOTIFY_SIGNATURE,
    "read": _NOTIFY_SIGNATURE,
    "cleaned": _NOTIFY_SIGNATURE,
    "victim": _VICTIM_SIGNATURE,
    "remove": _NOTIFY_SIGNATURE,
}


def list_plugin_names(package: str) -> list[str]:
    """Return the names of the built-in plug-ins in `package`."""
    modules = pkgutil.iter_modules(importlib.import_module(package).__path__)
    return sorted(module.name.replace("_", "-") for module in modules if not module.name.startswith("_"))


def find_plugin(package: str, name: str) -> ModuleType:
    """Return the module `name` of the plug-in `package`, or load the user's file if `name` ends in .py."""
    if name.endswith(".py"):
        if not Path(name).is_file():
            raise PluginError(f"there is no file {name}")
        return _load_plugin_file(Path(name).resolve(), compute_source_hash(Path(name)))
    if name not in list_plugin_names(package):
        raise PluginError(f"{name!r} is not a .py file, nor one of {', '.join(list_plugin_names(package))}")
    return importlib.import_module(f"{package}.{name.replace('-', '_')}")


@cache
def _load_plugin_file(path: Path, source_hash: str) -> ModuleType:
    """The module is named after its content, so that two files of one name never share compiled code."""
    spec = importlib.util.spec_from_file_location(f"underwood_plugin_{source_hash}", path)
    assert spec is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        exec(compile(path.read_bytes(), path, "exec"), vars(module))  # Bytecode on disk could be stale.
    except Exception as error:
        raise PluginError(f"{path.name} cannot be loaded: {type(error).__name__}: {error}") from error
    return module


def requires_next_uses(spec: MachineSpec) -> bool:
    """Return whether `spec.policy` needs each reference's next use. Raise PluginError if `spec` rules that out."""
    is_required = bool(getattr(find_plugin("sim.policies", spec.policy), "NEEDS_FUTURE", False))
    if is_required and (spec.prefetch != "off" or spec.block_bytes > spec.page_bytes):
        raise PluginError(f"{spec.policy} loads only what is asked for: it needs prefetch off, and blocks of one page")
    return is_required


def compile_policy(name: str) -> dict[str, int]:
    """Return the CACHE fields of a policy: its hooks' addresses (zero if undefined) and `max_order`."""
    definitions = vars(find_plugin("sim.policies", name))
    if name.endswith(".py") and not definitions.keys() & _POLICY_HOOK_SIGNATURES.keys():
        raise PluginError(f"{Path(name).name} defines none of {', '.join(_POLICY_HOOK_SIGNATURES)}")
    functions = vars(find_plugin("sim.policies", "fifo")) | definitions
    hooks = {
        f"{hook_name}_hook": _compile_plugin_hook(name, functions.get(hook_name), signature)
        for hook_name, signature in _POLICY_HOOK_SIGNATURES.items()
    }
    return hooks | {"max_order": functions.get("FOLIO_ORDER", 0)}


def compile_prefetcher(name: str) -> int:
    """Return the address of a prefetcher's `plan` hook, or zero if it has none."""
    plan = getattr(find_plugin("sim.prefetchers", name), "plan", None)
    if plan is None and name.endswith(".py"):
        raise PluginError(f"{Path(name).name} does not define plan(window, file, pages, page, event)")
    return _compile_plugin_hook(name, plan, _PLAN_SIGNATURE)


def _compile_plugin_hook(name: str, function: Any, signature: Any) -> int:
    try:
        return 0 if function is None else compile_hook(function, signature)
    except (numba.core.errors.NumbaError, TypeError) as error:
        lines = [line for line in str(error).splitlines() if line.strip() and "nopython" not in line]
        cause = lines[0][:160] if lines else type(error).__name__
        raise PluginError(f"{Path(name).name}: numba cannot compile {function.__name__}: {cause}") from error
