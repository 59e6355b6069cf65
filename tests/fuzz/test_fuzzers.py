"""The fuzzers' checks, on mutations of their seed inputs."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.fuzz import fuzz_models, fuzz_sizes, fuzz_traces
from tests.fuzz.runner import mutate_seed


@pytest.mark.parametrize("fuzzer", [fuzz_sizes, fuzz_traces, fuzz_models], ids=["sizes", "traces", "models"])
@settings(max_examples=250)
@given(data=st.data())
def test_mutated_input_is_read_safely_or_refused_clearly(fuzzer, data):
    fuzzer.check_input(data.draw(mutate_seed(fuzzer.SEEDS)))
