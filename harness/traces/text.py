"""Streaming a text trace, whose lines have a known layout, as batches of records."""

import codecs
import re
from collections.abc import Iterator
from functools import cache

import numpy as np

from harness.errors import InputError
from harness.traces import line_parser
from harness.traces.layout import ROLES, TraceLayout
from harness.traces.stream import TraceStream
from sim.jit import Record
from sim.machine.state import create_record
from sim.replay.page_index import FIRST_PAGE_ID, PageIndex
from sim.replay.records import EXTENT, MAX_EXTENT_BYTES, OBJECT, Batch

LINE_END = re.compile(rb"\r\n?|\n")

_BUFFER_BYTES = 2**18
_BATCH_RECORDS = 2**13
# The codes are SCSI's, in hexadecimal, for commands of 6, 10, 12 and 16 bytes.
_CSV_OPERATIONS = {
    line_parser.READ: "read r 28 08 8 a8 88 0x28 rs ra rm",
    line_parser.WRITE: "write w 2a 0a a aa 8a 0x2a ws wm",
    line_parser.NO_TRANSFER: "trim discard flush sync",
}
_FIO_OPERATIONS = {
    line_parser.READ: "read",
    line_parser.WRITE: "write",
    line_parser.NO_TRANSFER: "add open close sync datasync sync_file_range trim wait",
}
_OPERATIONS_BY_FORMAT = {
    "fio": _FIO_OPERATIONS,
    "tencent": {line_parser.READ: "0", line_parser.WRITE: "1"},
}


def read_text_records(stream: TraceStream, layout: TraceLayout, notes: set[str]) -> Iterator[Batch]:
    """Yield batches of the records of `stream`, in reused buffers. Warnings are added to `notes`."""
    grammar, volumes = _build_grammar(layout), PageIndex(1)
    extents, names = np.zeros(_BATCH_RECORDS, EXTENT), np.zeros(_BATCH_RECORDS, OBJECT)
    cursor = create_record(line_parser.CURSOR, line_count=layout.skipped_line_count)
    start = len(codecs.BOM_UTF8) * stream.head.startswith(codecs.BOM_UTF8)
    for _ in range(layout.skipped_line_count):
        end = LINE_END.search(stream.head, start)
        start = end.end() if end else len(stream.head)
    stream.read_into(memoryview(bytearray(start)))

    for text in _iter_line_chunks(stream, cursor, notes):
        cursor["offset"] = 0
        while cursor["offset"] < len(text):
            line_parser.parse_lines(text, grammar, cursor, extents, names)
            if cursor["error"]:
                cause = _describe_error(text, cursor, layout)
                raise InputError(f"{stream.name}, line {cursor['line_count'] + 1}: {cause}")
            record_count = cursor["record_count"]
            if "volume" in layout.roles:
                extents["volume"][:record_count] = volumes.assign_object_ids(names[:record_count]) - FIRST_PAGE_ID
            yield names[:record_count] if "id" in layout.roles else extents[:record_count]
    if skipped_count := cursor["unanswered_count"]:
        notes.add(f"{stream.name}: records with a blank IOType got no response and are skipped: {skipped_count:,}")


@cache
def load_kernels() -> None:
    """Load the line parser's compiled code, so that a caller can exclude that from its timing."""
    grammar, text = _build_grammar(TraceLayout("csv", ",", ())), np.zeros(0, np.uint8)
    line_parser.parse_lines(text, grammar, create_record(line_parser.CURSOR), np.zeros(0, EXTENT), np.zeros(0, OBJECT))


def _iter_line_chunks(stream: TraceStream, cursor: Record, notes: set[str]) -> Iterator[line_parser.Bytes]:
    buffer, carried_bytes = bytearray(_BUFFER_BYTES), 0
    text = np.frombuffer(buffer, np.uint8)
    while (size_bytes := carried_bytes + stream.read_into(memoryview(buffer)[carried_bytes:])) == len(buffer):
        stop = max(buffer.rfind(b"\n"), buffer.rfind(b"\r", 0, size_bytes - 1)) + 1  # A last \r may be half of \r\n.
        if stop == 0:
            raise InputError(f"{stream.name}, line {cursor['line_count'] + 1}: it is over {size_bytes:,} bytes long")
        yield text[:stop]
        carried_bytes = size_bytes - stop
        buffer[:carried_bytes] = buffer[stop:]
    lacks_line_end = size_bytes > 0 and buffer[size_bytes - 1] not in b"\r\n"
    buffer[size_bytes] = ord("\n")
    yield text[: size_bytes + lacks_line_end]
    if lacks_line_end:
        notes.add(f"{stream.name}, line {cursor['line_count']}: the last line has no line end, so it may be truncated")


def _build_grammar(layout: TraceLayout) -> line_parser.Grammar:
    operations = _OPERATIONS_BY_FORMAT.get(layout.format, _CSV_OPERATIONS)
    entries = [(rank, code, token) for code, names in operations.items() for rank, token in enumerate(names.split())]
    entries.sort()  # Common operations come first, since the search is linear.
    if layout.format == "systor":
        entries.append((len(entries), line_parser.NO_RESPONSE, ""))
    return line_parser.Grammar(
        delimiter=ord(layout.delimiter),
        roles=np.array([("", *ROLES).index(role) for role in layout.roles], np.int64),
        offset_unit_bytes=layout.unit_bytes.get("offset", 1),
        size_unit_bytes=layout.unit_bytes.get("size", 1),
        operation_hashes=np.array(
            [line_parser.hash_operation(np.frombuffer(token.encode(), np.uint8)) for *_, token in entries], "u8"
        ),
        operation_codes=np.array([code for _, code, _ in entries], np.int64),
        header=np.frombuffer(layout.header.encode(), np.uint8),
    )


def _describe_error(text: line_parser.Bytes, cursor: Record, layout: TraceLayout) -> str:
    field = text[cursor["field_start"] : cursor["field_stop"]][:40].tobytes().decode(errors="replace")
    return {
        line_parser.BAD_FIELD_COUNT: f"expected {len(layout.roles)} fields and found {cursor['field_count']}",
        line_parser.NOT_A_NUMBER: f"an offset or a size must be an integer from 0 to 2^64 - 1, not {field!r}",
        line_parser.BAD_OPERATION: f"the operation {field!r} is neither read nor write"
        + "; give --columns without op to take every line for a read" * (layout.format == "csv")
        + "; the format tencent has 0 and 1, and counts sectors, so give --columns for another"
        * (layout.format == "tencent"),
        line_parser.SIZE_TOO_LARGE: f"the request is larger than {MAX_EXTENT_BYTES:,} bytes; "
        "check the size's column and unit",
        line_parser.OFFSET_OVERFLOW: "the request ends beyond byte 2^64; check the offset's column and unit",
    }[int(cursor["error"])]
