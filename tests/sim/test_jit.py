import os
import subprocess
import sys
import time

import numba
import numpy as np
import pytest
from numba.core.errors import NumbaError

from sim import kernel

MAIN = """
import sys
from sim.compiler.decorators import notify_on_compile
from mine.outer import outer
with notify_on_compile(lambda: print("compiled", end=" ")):
    print(outer(1), "numba.np.linalg" in sys.modules)
"""
OUTER = "from sim import kernel\nfrom mine.inner import inner\n@kernel\ndef outer(x):\n    return inner(x)\n"
INNER = "from sim import inline\n@inline\ndef inner(x):\n    return x + {}\n"


def test_a_second_process_compiles_nothing_until_a_helper_in_another_file_changes(tmp_path):
    package = tmp_path / "mine"
    package.mkdir()
    (package / "__init__.py").touch()
    (package / "outer.py").write_text(OUTER)

    def run_with_increment(increment):
        (package / "apart.py").write_text(f"EDITED = {time.time_ns()}")  # No kernel can reach this file.
        (package / "inner.py").write_text(INNER.format(increment))
        environment = os.environ | {"UNDERWOOD_CACHE": str(tmp_path / "cache")}
        command = [sys.executable, "-B", "-c", MAIN]
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True).strip()

    assert [run_with_increment(1), run_with_increment(1), run_with_increment(2)] == [
        "compiled 2 True",
        "2 False",
        "compiled 3 True",
    ]  # Nor loads the compiler.
    assert not (package / "__pycache__").exists()  # So a read-only install works the same.


def test_processes_that_compile_at_once_share_the_work_and_leave_a_valid_cache(tmp_path):
    chain = "from sim import kernel\n@kernel\ndef k0(x):\n    return x\n"
    chain += "".join(f"@kernel\ndef k{n}(x):\n    return k{n - 1}(x) + 1\n" for n in range(1, 6))
    (tmp_path / "chain.py").write_text(chain)
    script = "import chain, sys; k = getattr(chain, sys.argv[1]); print(k(1), k(0.5), len(k.stats.cache_misses))"
    settings = {"cwd": tmp_path, "env": os.environ | {"UNDERWOOD_CACHE": str(tmp_path / "cache")}, "text": True}

    def run_kernels(*names):
        children = [subprocess.Popen([sys.executable, "-c", script, name], stdout=-1, **settings) for name in names]
        return [child.communicate(timeout=120)[0].split() for child in children]

    first, second, other = run_kernels("k5", "k5", "k2")
    assert (first[:2], second[:2], other[:2]) == (["6", "5.5"], ["6", "5.5"], ["3", "2.5"])
    assert int(first[2]) + int(second[2]) == 2
    assert run_kernels("k5") == [["6", "5.5", "0"]]


RECURSIVE = """
from sim import kernel
@kernel
def steps(x):
    if x < 1:
        return 0
    return 1 + steps(int(x) - 1)
@kernel
def caller(x):
    return steps(x)
def after(inner):
    return kernel(lambda x: inner(x) + 1)
print(steps(2), caller(3.5), after(after(caller))(3.5))
"""


def test_kernels_that_call_themselves_or_their_closures_run_in_the_first_process_and_the_next(tmp_path):
    (tmp_path / "recursive.py").write_text(RECURSIVE)
    environment = os.environ | {"UNDERWOOD_CACHE": str(tmp_path / "cache")}
    command = [sys.executable, "-c", "import recursive"]
    runs = [subprocess.check_output(command, cwd=tmp_path, env=environment, text=True, timeout=60) for _ in range(2)]
    assert runs == ["2 3 5\n"] * 2


def test_kernels_cannot_allocate():
    @kernel
    def allocate_zeros(length):
        return np.zeros(length).sum()

    assert numba.njit(allocate_zeros.py_func)(3) == 0
    with pytest.raises(NumbaError):
        allocate_zeros(3)


SINGLE_KERNEL = """
from sim import kernel
@kernel
def double(x):
    return 2 * x
print(double(2), double(0.25), len(double.stats.cache_misses))
"""
CORRUPTIONS = {
    "empty": lambda content: b"",
    "truncated": lambda content: content[: len(content) // 2],
    "zeroed": lambda content: bytes(len(content)),
    "zeroed-sector": lambda content: content[:-600] + bytes(512) + content[-88:],
}


def run_single_kernel(directory, cache_directory):
    (directory / "single.py").write_text(SINGLE_KERNEL)
    environment = os.environ | {"UNDERWOOD_CACHE": str(cache_directory)}
    command = [sys.executable, "-c", "import single"]
    return subprocess.run(command, cwd=directory, env=environment, text=True, capture_output=True, timeout=120)


@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
def test_a_corrupt_cache_file_is_compiled_again_and_replaced(pattern, tmp_path):
    assert run_single_kernel(tmp_path, tmp_path / "cache").stdout == "4 0.5 2\n"
    for name, corrupt in CORRUPTIONS.items():
        for path in (tmp_path / "cache").rglob(pattern):
            path.write_bytes(corrupt(path.read_bytes()))
        assert run_single_kernel(tmp_path, tmp_path / "cache").stdout == "4 0.5 2\n", name
    assert run_single_kernel(tmp_path, tmp_path / "cache").stdout == "4 0.5 0\n"


def test_a_cache_that_cannot_be_created_names_the_variable(tmp_path):
    (tmp_path / "file").touch()
    last_line = run_single_kernel(tmp_path, tmp_path / "file/cache").stderr.splitlines()[-1]
    assert last_line.endswith("Not a directory; set UNDERWOOD_CACHE to a writable directory")
