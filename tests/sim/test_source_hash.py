"""Kernel versions and import closure hashes change with the source that is reachable, and with no other."""

import ast
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import sim
from sim.system.import_graph import parse_source
from sim.system.source_hash import PROJECT_PACKAGES

ROOT = Path(sim.__file__).parents[1]


def run_script(directory, script):
    search_path = f"{directory}:{directory / 'site-packages'}:{ROOT}"
    environment = os.environ | {"UNDERWOOD_CACHE": str(directory / "cache"), "PYTHONPATH": search_path}
    command = [sys.executable, "-B", "-c", script]
    return subprocess.check_output(command, cwd=directory, env=environment, text=True, timeout=120).split()


def write_files(directory, text_by_path):
    for path, text in text_by_path.items():
        (directory / path).parent.mkdir(parents=True, exist_ok=True)
        (directory / path).write_text(text)


def append_comment(*paths):
    for path in paths:
        path.write_text(f"{path.read_text()}\n# Edited.\n")


@pytest.fixture
def project_copy(tmp_path):
    shutil.copytree(ROOT / "sim", tmp_path / "sim", ignore=shutil.ignore_patterns("__pycache__"))
    return tmp_path


def test_the_scanner_finds_every_import_that_ast_finds_in_the_project():
    for path in (path for package in PROJECT_PACKAGES for path in (ROOT / package).rglob("*.py")):
        expected = {
            (node.module, alias.name)
            for node in ast.walk(ast.parse(path.read_bytes()))
            if isinstance(node, ast.ImportFrom)
            for alias in node.names
        }
        assert expected <= {edge[:2] for edge in parse_source(path.read_bytes(), "").imports}, path


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("import a.b, c.d as e", {("a", "*"), ("c.d", "*")}),
        ("from . import a\r\nfrom ..b import *", {("top.inner", "a"), ("top.b", "*")}),
        ("from a import (  # (x)\n    b as c,\n    d,\n)", {("a", "b"), ("a", "d")}),
        ("from a \\\n    import b, \\\n    c", {("a", "b"), ("a", "c")}),
        ("try: import a; from b import c\nexcept ImportError: pass", {("a", "*"), ("b", "c")}),
        ("def f():\n    import a\nlazy from b import c", {("a", "*"), ("b", "c")}),
    ],
)
def test_the_scanner_reads_each_form_of_import(text, expected):
    assert {edge[:2] for edge in parse_source(text.encode(), "top.inner").imports} == expected


VERSIONS_SCRIPT = """
from sim.compiler.kernel_version import compute_kernel_version
from sim.machine.cache import flush_pages
from user_kernel import count
print(compute_kernel_version(flush_pages.py_func), compute_kernel_version(count.py_func))
"""
USER_KERNEL = "from sim import STEP, charge, kernel\n@kernel\ndef count(machine):\n    charge(machine, STEP, 1)\n"


def test_a_kernel_version_changes_only_with_project_source_that_it_can_reach(project_copy):
    write_files(project_copy, {"user_kernel.py": USER_KERNEL})
    original = run_script(project_copy, VERSIONS_SCRIPT)
    unreachable = ["host/cgroup.py", "host/storage.py", "simulated.py", "system/scratch.py", "policies/lru.py"]
    append_comment(*(project_copy / "sim" / path for path in unreachable))
    assert run_script(project_copy, VERSIONS_SCRIPT) == original

    append_comment(project_copy / "sim/machine/swap.py")
    after_swap = run_script(project_copy, VERSIONS_SCRIPT)
    assert after_swap[0] != original[0]
    assert after_swap[1] == original[1]

    append_comment(project_copy / "sim/machine/clock.py")
    assert set(run_script(project_copy, VERSIONS_SCRIPT)).isdisjoint(after_swap)


HELPER = "from sim import inline\n@inline\ndef get_value():\n    return {}\n"
USER_FILES = {
    "main.py": """
from importlib import import_module
from sim import kernel
from constants import VALUE
from installed import get_value as get_installed
from library import get_value as get_lazy
get_dynamic = import_module("dynamic").get_value
def create_kernel(get_argument):
    return kernel(lambda: (VALUE, get_installed(), get_lazy(), get_dynamic(), get_argument()))
""",
    "constants.py": "VALUE = {}\n",
    "site-packages/installed.py": HELPER,
    "library/used.py": HELPER,
    "dynamic.py": HELPER,
    "argument.py": HELPER,
    "library/unused.py": HELPER,
    "library/__init__.py": "lazy from .used import get_value\nlazy from .unused import get_value as get_other\n",
}
USER_SCRIPT = """
import argument, main
function = main.create_kernel(argument.get_value)
print(sum(function()), len(function.stats.cache_misses))
"""


def test_a_kernel_is_recompiled_after_an_edit_to_user_code_that_it_uses_and_to_no_other(tmp_path):
    write_files(tmp_path, {path: text.format(0) for path, text in USER_FILES.items()})
    assert run_script(tmp_path, USER_SCRIPT) == ["0", "1"]
    append_comment(tmp_path / "library/unused.py")
    assert run_script(tmp_path, USER_SCRIPT) == ["0", "0"]
    used_paths = ["constants.py", "site-packages/installed.py", "library/used.py", "dynamic.py", "argument.py"]
    for edit_count, path in enumerate(used_paths, 1):
        write_files(tmp_path, {path: USER_FILES[path].format(1)})
        assert run_script(tmp_path, USER_SCRIPT) == [str(edit_count), "1"], path


RELOAD_SCRIPT = """
import importlib, pathlib, constants, main
print(main.get_value())
pathlib.Path("constants.py").write_text("VALUE = 2")
importlib.reload(constants)
print(importlib.reload(main).get_value())
"""


def test_a_reloaded_module_does_not_run_stale_code(tmp_path):
    main = "from sim import kernel\nfrom constants import VALUE\n@kernel\ndef get_value():\n    return VALUE\n"
    write_files(tmp_path, {"constants.py": "VALUE = 1", "main.py": main})
    assert run_script(tmp_path, RELOAD_SCRIPT) == ["1", "2"]


def test_an_edit_changes_only_its_packages_hash(project_copy):
    script = "from sim.system.source_hash import *; print(*compute_project_hashes().values())"
    before = run_script(project_copy, script)
    append_comment(project_copy / "sim/host/cgroup.py")
    after = run_script(project_copy, script)
    assert [old == new for old, new in zip(before, after, strict=True)] == [False, True, True]
