"""Read-only file mappings, which can be larger than the machine's memory.

Linux charges a private writable mapping to its commit limit, and refuses one that is larger than RAM and swap together.
A shared read-only mapping is backed by its file alone, so it is never charged.
"""

import mmap

import numpy as np
from numpy.typing import NDArray


class ReadOnlyMapping(mmap.mmap):
    """A mapping that presents itself to numpy as writable, because numba compiles each kernel again for read-only
    arrays. The pages are still protected: a write is a segmentation fault, and never reaches the file.
    """

    def __new__(cls, descriptor: int, size_bytes: int = 0, offset: int = 0) -> ReadOnlyMapping:
        """`size_bytes=0` maps the whole file. `offset` is a multiple of `mmap.ALLOCATIONGRANULARITY`."""
        return super().__new__(cls, descriptor, size_bytes, access=mmap.ACCESS_READ, offset=offset)

    def get_bytes(self) -> NDArray[np.uint8]:
        """Return an array over the mapping, which stays mapped until the last view of that array is freed."""
        return np.asarray(_WritableInterface(np.frombuffer(self, np.uint8)))


class _WritableInterface:
    def __init__(self, array: NDArray[np.uint8]) -> None:
        self._array = array
        self.__array_interface__ = array.__array_interface__ | {"data": (array.ctypes.data, False)}
