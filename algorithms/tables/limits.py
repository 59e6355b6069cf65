"""The limits of a table. This module has no imports, so that readers can check them without loading numba."""

MAX_ROWS = 2**29
MAX_FEATURES = 2**15 - 1
MAX_CLASSES = 2**16 - 1
MAX_TARGET = 1e150
