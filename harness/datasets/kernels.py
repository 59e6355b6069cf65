"""Preload the reader's compiled code, for callers that measure their baseline memory before reading."""

from importlib import import_module

import numpy as np

from harness.datasets.delimited.tokenizer import (
    STRING_ROLE,
    Syntax,
    dictionary_encode_columns,
    downcast_numbers,
    has_simple_quoting,
    tokenize_chunk,
)
from harness.datasets.formats.libsvm_tokenizer import find_tokens

_SKIP_ARROW_PRELOAD_BYTES = 2**30


def load_kernels(memory_bytes: int = 0) -> None:
    """Load the reader's kernels, and also Arrow unless `memory_bytes` is so large that its footprint is negligible."""
    if memory_bytes < _SKIP_ARROW_PRELOAD_BYTES:
        import_module("harness.datasets.formats.detection")  # Selects Arrow's allocator, so it must come first.
        import_module("harness.datasets.formats.parquet_file")
    tokenized = tokenize_chunk(b"a\n", Syntax(ord(","), ord("."), False, False), np.array([STRING_ROLE], np.int8))
    assert tokenized
    dictionary_encode_columns(tokenized, np.zeros(1, np.intp))
    downcast_numbers(tokenized.numbers)
    has_simple_quoting(b'"a"\n', ",")
    find_tokens(b"1\n")
