"""oracleGeneral: records of 24 bytes with no header, laid out as `OBJECT`."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from harness.errors import InputError
from harness.traces.stream import TraceStream
from sim.replay.records import OBJECT, Batch

_BATCH_RECORDS = 2**14
_NO_NEXT_ACCESS = 2**63 - 1


def read_objects(stream: TraceStream, page_bytes: int, notes: set[str]) -> Iterator[Batch]:
    """Yield batches of the records of `stream`, in one reused buffer. Warnings are added to `notes`."""
    objects, total_count = np.empty(_BATCH_RECORDS, OBJECT), 0
    buffer = objects.view(np.uint8).data
    while size_bytes := stream.read_into(buffer):
        record_count, extra_bytes = divmod(size_bytes, OBJECT.itemsize)
        batch = objects[:record_count]
        # Lost or added bytes misalign all later records, so after the first batch only the last one is checked.
        if record_count and (total_count == 0 or _is_invalid_next_access(int(batch["next"][-1]))):
            for index in np.flatnonzero(_is_invalid_next_access(batch["next"]))[:1]:
                raise InputError(
                    f"{stream.name}, byte {(total_count + index) * OBJECT.itemsize:,}: this is no oracleGeneral "
                    f"record, since its next access is {batch['next'][index]}; a text trace must be in UTF-8"
                )
        if extra_bytes:
            raise InputError(
                f"{stream.name}, byte {(total_count + record_count) * OBJECT.itemsize:,}: the trace is truncated, "
                f"{extra_bytes} bytes into an oracleGeneral record of {OBJECT.itemsize}"
            )
        if total_count == 0 and (batch["size"] != page_bytes).any():
            notes.add(f"each object takes one page of {page_bytes:,} bytes, whatever its size in the trace")
        total_count += record_count
        yield batch


def _is_invalid_next_access(next_access: Any) -> Any:
    """Return where `next_access` is implausible. Writers mark "never" and "unknown" with -1, -2 or 2^63 - 1."""
    return (next_access < -2) | ((next_access >= 2**48) & (next_access != _NO_NEXT_ACCESS))
