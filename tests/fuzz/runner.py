"""The driver of the fuzzers. Each defines `check_input(data)`, which the tests also call, and a corpus `SEEDS`."""

import os
import sys
import time
from importlib import import_module

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.database import DirectoryBasedExampleDatabase

MUTATION_TOKENS = st.binary(max_size=4) | st.sampled_from(
    [b'"', b"\r", b"\n", b",", b" ", b"#", b"-", b".", b"0", b"9" * 20, b"1e999", b"null", b"[", b"\xff\xff\xff\x7f"]
)


@st.composite
def mutate_seed(draw, seeds, max_edit_count=3):
    data = bytearray(draw(st.sampled_from(seeds)))
    for _ in range(draw(st.integers(0, max_edit_count))):
        offset, token = draw(st.integers(0, len(data))), draw(MUTATION_TOKENS)
        data[offset : offset + draw(st.sampled_from([len(token), len(token), 0, 1, 5]))] = token
    return bytes(data)


def run_fuzzer(name):
    """Check random mutations. The command line gives the directory that keeps failing inputs, and the seconds to run.

    Kernels run as Python, where an index past an array's end is an error.
    """
    os.environ["NUMBA_DISABLE_JIT"] = "1"
    fuzzer = import_module(f"tests.fuzz.{name}")
    database, deadline_s = DirectoryBasedExampleDatabase(sys.argv[1]), time.monotonic() + float(sys.argv[2])

    @settings(database=database, derandomize=False, deadline=25_000, suppress_health_check=list(HealthCheck))
    @given(mutate_seed(fuzzer.SEEDS, max_edit_count=8))
    def check_mutation(data):
        fuzzer.check_input(data)

    while time.monotonic() < deadline_s:
        check_mutation()
