"""Each compiled operation against its own Python body."""

import numba
import numpy as np
import pytest

from sim.compiler.instructions import compute_bit_length, count_ones, disable_unrolling, load_word, store_word
from sim.compiler.simd import (
    add_to_prefix,
    broadcast_scalar,
    count_trailing_zeros,
    load_lanes,
    select_greater,
    select_maximum,
    select_minimum,
    store_lanes,
    sum_lanes,
)


def transform_words(data):
    store_word(data, 3, count_ones(load_word(data, 1) & 2**62 - 1) - compute_bit_length(data[0]))


def transform_int16(data):
    store_lanes(data, 0, count_trailing_zeros(load_lanes(data, 1, 32) << 9) + broadcast_scalar(np.int16(-3), 32))


def transform_counts(data):
    for index in (0, 15, 21):
        add_to_prefix(data, index, index - 16)


def transform_floats(data):
    first, second = load_lanes(data, 0, 8), load_lanes(data, 8, 8)
    store_lanes(data, 0, select_maximum(first, second) / select_minimum(first, second))
    store_lanes(data, 8, select_greater(broadcast_scalar(np.float32(np.nan), 8), second))
    data[16] = sum_lanes(first / second)


@pytest.mark.parametrize(
    ("transform", "dtype"),
    [
        (transform_words, np.uint8),
        (transform_int16, np.int16),
        (transform_counts, np.int32),
        (transform_floats, np.float32),
    ],
)
def test_compiled_operations_match_their_python_bodies(transform, dtype):
    start = np.random.default_rng(0).permutation(np.arange(100, 140)).astype(dtype)
    expected, compiled = start.copy(), start.copy()
    transform(expected)
    numba.njit(transform)(compiled)
    assert expected.tolist() == compiled.tolist() != start.tolist()


@pytest.mark.skipif(numba.config.DISABLE_JIT, reason="it reads compiled code")
def test_a_loop_with_unrolling_disabled_has_one_copy_of_its_body():
    @numba.njit
    def sum_elements(data, length):
        sums = broadcast_scalar(np.float32(0), 8)
        for start in range(0, length, 8):
            disable_unrolling()
            sums = sums + load_lanes(data, start, 8)
        return sum_lanes(sums)

    assert sum_elements(np.ones(24, np.float32), 24) == 24
    assert sum_elements.inspect_llvm(sum_elements.signatures[0]).count("load <8 x float>") == 1
