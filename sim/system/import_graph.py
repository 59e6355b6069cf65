"""The modules that a module can reach by importing, found in the source without importing anything.

Every process scans its kernels' modules at start-up, and `ast` is too slow for that. The regular expressions here also
match an import in a string or a comment, which can add a module to a result but never remove one.
"""

import hashlib
import importlib.util
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

ALL_ATTRIBUTES, NO_ATTRIBUTE = "*", ""

_IMPORT_PATTERN = re.compile(r"import(?<!\wimport)\b[ \t]*(?=(\((?:#.*|[^)#])*+\)|[^\n;#]*))")
_FROM_PATTERN = re.compile(r"\bfrom\b\s*([\w.]+)\s*$")
_CLAUSE_PATTERN = re.compile(r"([\w.]+|\*)(?:\s+as\s+(\w+))?")


class Import(NamedTuple):
    """One name of an import statement. `bound_name` is set only by a `lazy from` statement."""

    module_name: str
    attribute: str = ALL_ATTRIBUTES
    is_lazy: bool = False
    bound_name: str | None = None


class ModuleSource(NamedTuple):
    """The SHA-256 of a module's file, and its imports."""

    digest: bytes
    imports: list[Import]


class ModuleLocation(NamedTuple):
    """A namespace package has no `file`, and only a package has `directories`."""

    file: Path | None
    directories: tuple[Path, ...] = ()


_source_by_module_name: dict[str, tuple[object, ModuleSource]] = {}


def find_reachable_modules(
    roots: Iterable[Import],
    is_tracked: Callable[[str], bool],
    list_imports: Callable[[str], list[Import]] = lambda module_name: load_source(module_name).imports,
) -> set[str]:
    """Return the names of the modules that `roots` reach, within the top-level packages that `is_tracked` accepts.

    A name that a package's `__init__` imports lazily reaches only the module that defines it. A package imported as an
    object reaches all its modules. `list_imports` returns a module's edges.
    """
    reached: set[str] = set()
    expanded: set[tuple[str, str]] = set()
    pending = list(roots)
    while pending:
        module_name, attribute, _, _ = pending.pop()
        if (module_name, ALL_ATTRIBUTES) in expanded or (module_name, attribute) in expanded:
            continue
        if not is_tracked(module_name.partition(".")[0]) or not (location := locate_module(module_name)):
            expanded.add((module_name, ALL_ATTRIBUTES))
            continue
        reached.add(module_name)
        expanded.add((module_name, attribute if location.directories else ALL_ATTRIBUTES))
        imports = list_imports(module_name)
        pending += _select_package_imports(module_name, attribute, imports) if location.directories else imports
    return reached


def _select_package_imports(package_name: str, attribute: str, imports: list[Import]) -> list[Import]:
    """Return the edges to follow for one `attribute` of a package whose `__init__` has `imports`."""
    if attribute == ALL_ATTRIBUTES:
        return imports + [Import(f"{package_name}.{name}") for name in _list_submodule_names(package_name)]
    definitions = [edge for edge in imports if edge.bound_name == attribute]
    if attribute in _list_submodule_names(package_name) or f"{package_name}.{attribute}" in sys.modules:
        definitions.append(Import(f"{package_name}.{attribute}"))
    if definitions or attribute == NO_ATTRIBUTE:
        return definitions + [edge for edge in imports if not edge.is_lazy]
    return imports  # The `__init__` defines the attribute itself, and its code may use any lazy name.


def _list_submodule_names(package_name: str) -> frozenset[str]:
    location = locate_module(package_name)
    return _list_module_names(location.directories if location else ())


@cache
def _list_module_names(directories: tuple[Path, ...]) -> frozenset[str]:
    names = {path.name.removesuffix(".py") for directory in directories for path in directory.iterdir()}
    return frozenset(name for name in names - {"__init__", "__pycache__"} if name.isidentifier())


def locate_module(module_name: str) -> ModuleLocation | None:
    """Return where a module's source is, or None if there is none."""
    if (module := sys.modules.get(module_name)) is None:
        return _search_module(module_name)
    attributes = vars(module)
    return _create_location(attributes.get("__file__"), tuple(attributes.get("__path__", ())))


@cache
def _create_location(file: str | None, directories: tuple[str, ...]) -> ModuleLocation | None:
    source_file = Path(file) if file and file.endswith(".py") and Path(file).is_file() else None
    location = ModuleLocation(source_file, tuple(filter(Path.is_dir, map(Path, directories))))
    return location if any(location) else None


@cache
def _search_module(module_name: str) -> ModuleLocation | None:
    """Locate a module that is not imported. `find_spec` would import the parent of a dotted name."""
    parent_name, _, name = module_name.rpartition(".")
    if not parent_name:
        spec = importlib.util.find_spec(name) if name.isidentifier() else None
        return _create_location(spec.origin, tuple(spec.submodule_search_locations or ())) if spec else None
    parent = locate_module(parent_name)
    for path in (directory / name for directory in (parent.directories if parent else ())):
        as_package = _create_location(f"{path}/__init__.py", (str(path),))
        if (
            location := as_package
            if as_package and as_package.file
            else _create_location(f"{path}.py", ()) or as_package
        ):
            return location
    return None


def load_source(module_name: str) -> ModuleSource:
    """Return a module's source. It is read once for each execution of the module, which has a new `__spec__`.

    So an edit takes effect when the module is imported or reloaded, and not while the old code is still in use.
    """
    spec = getattr(sys.modules.get(module_name), "__spec__", None)
    entry = _source_by_module_name.get(module_name)
    if entry is None or entry[0] is not spec:
        file, directories = locate_module(module_name) or ModuleLocation(None)
        package_name = module_name if directories else module_name.rpartition(".")[0]
        source = parse_source(file.read_bytes() if file else b"", package_name)
        entry = _source_by_module_name[module_name] = spec, source
    return entry[1]


def parse_source(content: bytes, package_name: str) -> ModuleSource:
    """Hash a module's `content` and list its imports. Relative imports start from `package_name`."""
    text = content.decode(errors="replace").replace("\r\n", "\n").replace("\\\n", " ")
    return ModuleSource(hashlib.sha256(content).digest(), list(_iter_imports(text, package_name)))


def _iter_imports(text: str, package_name: str) -> Iterator[Import]:
    for statement in _IMPORT_PATTERN.finditer(text):
        prefix = text[text.rfind("\n", 0, statement.start()) + 1 : statement.start()]
        is_lazy = prefix.startswith("lazy ")
        clauses = _CLAUSE_PATTERN.findall(re.sub("#.*", "", statement[1]) if "#" in statement[1] else statement[1])
        if from_clause := _FROM_PATTERN.search(prefix):
            try:
                module_name = importlib.util.resolve_name(from_clause[1], package_name)
            except ImportError:
                continue
            for name, alias in clauses:
                yield Import(module_name, name, is_lazy, (alias or name) if is_lazy else None)
        elif prefix.strip() in ("", "lazy") or prefix.rstrip().endswith((":", ";")):
            for name, alias in clauses:  # Without an alias, `import a.b` binds all of `a`.
                yield Import(name if alias else name.partition(".")[0], is_lazy=is_lazy)
