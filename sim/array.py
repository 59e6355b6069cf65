"""An array on a simulated machine that is indexed like a numpy array, for trying an idea without writing a kernel."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from sim.access import Array, touch
from sim.compiler.decorators import kernel
from sim.machine.clock import charge
from sim.machine.state import STEP, Machine
from sim.simulated import SimulatedStorage


class SimulatedArray:
    """A copy of `data` that starts on the device, in row-major order.

    Any numpy index works. It accesses the elements in the order of the result, and returns a copy, never a view.
    That copy is ordinary memory, outside the budget: allocate a `storage.buffer` to account for it.
    """

    def __init__(self, storage: SimulatedStorage, data: ArrayLike, name: str = "array") -> None:
        self._storage, self._data = storage, np.array(data, order="C", ndmin=1)
        self.shape, self.dtype, self.ndim = self._data.shape, self._data.dtype, self._data.ndim
        self.size, self.nbytes = self._data.size, self._data.nbytes
        storage.record_bytes[name] = self._data.strides[0]
        self._file = storage.wrap_array(name, self._data.reshape(-1).view(np.uint8))
        # Each element's offset is the sum of one term for each axis. These views repeat the terms without memory.
        axes: tuple[NDArray[np.intp], ...] = np.indices(self.shape, sparse=True)
        self._axis_offsets = [
            np.broadcast_to(axis * stride, self.shape) for axis, stride in zip(axes, self._data.strides, strict=True)
        ]

    def __len__(self) -> int:
        return len(self._data)

    def __getitem__(self, index: Any) -> Any:
        self._record_access(index, write=False)
        return self._data[index].copy()

    def __setitem__(self, index: Any, values: ArrayLike) -> None:
        self._data[index] = values
        self._record_access(index, write=True)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("a simulated array can only be copied")
        return np.asarray(self[...], dtype)

    def __repr__(self) -> str:
        return f"SimulatedArray(shape={self.shape}, dtype={self.dtype})"

    def _record_access(self, index: Any, write: bool) -> None:
        offsets = np.ravel(sum(axis_offsets[index] for axis_offsets in self._axis_offsets))
        self._storage.run(_touch_elements, self._file.array, offsets, self.dtype.itemsize, write)


@kernel
def _touch_elements(machine: Machine, array: Array, offsets: NDArray[np.int64], size_bytes: int, write: bool) -> None:
    for offset in offsets:
        touch(machine, array, offset, offset + size_bytes, write)
        charge(machine, STEP, 1)
