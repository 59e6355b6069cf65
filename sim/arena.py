"""Allocating a workspace's arrays from a storage's budget, and releasing them together."""

import math
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from sim.access import Array
from sim.storage import File, Storage

type ArrayShapes = Mapping[str, tuple[DTypeLike, tuple[int, ...]]]
"""The dtype and shape of each array, by name."""
CACHE_LINE_BYTES = 64


def round_up(count: int, multiple: int) -> int:
    """Return the smallest multiple of `multiple` that is at least `count`."""
    return -(-count // multiple) * multiple


def _compute_padded_bytes(dtype: DTypeLike, shape: tuple[int, ...]) -> int:
    return round_up(np.dtype(dtype).itemsize * math.prod(map(int, shape)), CACHE_LINE_BYTES)


def compute_arrays_bytes(shapes: ArrayShapes) -> int:
    """Return the size of the buffer that `Arena.allocate_arrays` takes for `shapes`."""
    return sum(_compute_padded_bytes(dtype, shape) for dtype, shape in shapes.values())


class Arena(ExitStack):
    """Zeroed arrays on `storage`. Closing the arena releases them, and any other context entered, in reverse order."""

    def __init__(self, storage: Storage) -> None:
        super().__init__()
        self.storage = storage
        self.files: list[File] = []
        """The files of the arrays that page."""

    def allocate_buffer(self, dtype: DTypeLike, *shape: int) -> NDArray[Any]:
        """Return an array of `shape` in a pinned buffer of exactly its size."""
        return self.enter_context(self.storage.buffer(dtype, math.prod(map(int, shape)))).data.reshape(shape)

    def allocate_arrays(self, shapes: ArrayShapes) -> dict[str, NDArray[Any]]:
        """Return the arrays of `shapes` by name, in one pinned buffer. Each starts at a CPU cache line."""
        data, arrays = self.allocate_buffer(np.uint8, compute_arrays_bytes(shapes)), {}
        for name, (dtype, shape) in shapes.items():
            arrays[name], data = np.ndarray(shape, dtype, data), data[_compute_padded_bytes(dtype, shape) :]
        return arrays

    def allocate_pageable(self, name: str, dtype: DTypeLike, length: int, is_pinned: bool) -> Array:
        """Return an array in a buffer if `is_pinned`, and otherwise one that pages, whose I/O counts under `name`."""
        if is_pinned:
            return Array(self.allocate_buffer(dtype, length))
        self.files.append(self.enter_context(self.storage.scratch(name, dtype, length)))
        return self.files[-1].array
