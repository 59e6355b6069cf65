"""Short hashes of source code, which show when compiled kernels, checkpoints and cached runs are stale."""

import hashlib
import inspect
import sys
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from types import ModuleType

from sim.system.import_graph import load_source, locate_module

PROJECT_PACKAGES = ("sim", "algorithms", "harness")


def get_source_root(module: ModuleType) -> Path:
    """Return the directory of `module`'s top-level package, or its file if it is in no package."""
    directories = getattr(sys.modules.get(module.__name__.partition(".")[0]), "__path__", [])
    return Path(directories[0] if directories else inspect.getfile(module))


def compute_source_hash(path: Path) -> str:
    """Hash one Python file as it is now, or all those under a directory as they were at the first call."""
    return compute_short_hash([path.read_bytes()]) if path.is_file() else _compute_directory_hash(path)


@cache
def _compute_directory_hash(directory: Path) -> str:
    return compute_short_hash(file.read_bytes() for file in sorted(directory.rglob("*.py")))


def compute_project_hashes() -> dict[str, str]:
    """Return the hash of each project package, without importing any."""
    locations = {package: locate_module(package) for package in PROJECT_PACKAGES}
    return {
        package: compute_source_hash(location.directories[0]) for package, location in locations.items() if location
    }


def compute_modules_hash(module_names: Iterable[str]) -> str:
    """Hash the names and the source of the modules, in any order."""
    return compute_short_hash(name.encode() + load_source(name).digest for name in sorted(module_names))


def compute_short_hash(parts: Iterable[bytes]) -> str:
    """Return the first 12 hexadecimal digits of the SHA-256 of the concatenated `parts`."""
    return hashlib.sha256(b"".join(parts)).hexdigest()[:12]
