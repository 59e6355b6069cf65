"""The intrinsics that are specialized by CPU feature."""

import os
import platform
import subprocess
import sys

import llvmlite.binding
import pytest

from tests.skips import skip_as_inapplicable

CHECK_SCRIPT = """
import numba, numpy as np
from algorithms.boosting.intrinsics import write_bit_indices, shuffle_bytes
from sim.compiler.simd import load_lanes, store_lanes, load_word_lanes

def run_intrinsics(words, rows, table, indices):
    store_lanes(indices, 0, shuffle_bytes(load_lanes(table, 0), load_word_lanes(indices, 0)))
    count = 0
    for index in range(len(words)):
        count = write_bit_indices(words[index], 65536 - 64 * (len(words) - index), rows, count)
    return count

results = []
for function in run_intrinsics, numba.njit(run_intrinsics):
    random = np.random.default_rng(0)
    words = np.append(random.integers(2**64, size=6, dtype=np.uint64), np.array([0, 2**63, 2**64 - 1], np.uint64))
    rows, indices = np.zeros(640, np.uint16), random.integers(16, size=64, dtype=np.uint8)
    count = function(words, rows, random.integers(256, size=16, dtype=np.uint8), indices)
    results.append((rows[:count].tolist(), indices.tolist()))
assert results[0] == results[1]
"""


@pytest.mark.parametrize("features", ["", "+avx2"])
def test_cpus_with_fewer_features_give_the_same_results(features):
    if features and not (platform.machine() == "x86_64" and llvmlite.binding.get_host_cpu_features()["avx2"]):
        skip_as_inapplicable("this processor has no AVX2")
    cpu_environment = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": features}
    subprocess.run([sys.executable, "-c", CHECK_SCRIPT], env=os.environ | cpu_environment, check=True)
