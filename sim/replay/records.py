"""The record types of a trace. A reader yields batches: arrays of extents, or arrays of objects."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

EXTENT = np.dtype([("offset", "u8"), ("size", "i8"), ("volume", "i4"), ("write", "u1")], align=True)
"""Bytes of a file or a disk. Volumes are numbered from zero, and `offset + size` is at most 2^64."""

OBJECT = np.dtype([("time", "<u4"), ("id", "<u8"), ("size", "<u4"), ("next", "<i8")])
"""An object that occupies one page of the cache. This is oracleGeneral's layout, so such a file needs no converting."""

MAX_EXTENT_BYTES = 2**30

type Batch = NDArray[Any]
"""A record of size zero refers to no page. The reader may overwrite a batch once the next is asked for."""

type Trace = Callable[[], Iterable[Batch]]
"""Each call reads the trace from its start."""
