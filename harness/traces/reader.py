"""A trace file of any format, as batches of records."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from harness.errors import InputError
from harness.traces.headers import PUBLIC_FORMATS
from harness.traces.layout import detect_layout
from harness.traces.oracle import read_objects
from harness.traces.stream import open_trace_stream
from harness.traces.text import LINE_END, read_text_records
from sim.replay.records import Batch

FORMATS = ("oracleGeneral", "msr", *PUBLIC_FORMATS, "fio", "csv")
_SNIFFED_BYTES = 96


@dataclass
class TraceFile:
    path: Path
    format: str | None = None
    """One of FORMATS. If None, `iter_batches` detects it from the content."""
    columns: str | None = None
    page_bytes: int = 4096
    notes: set[str] = field(default_factory=set)
    """Warnings about how the file was read."""

    def __post_init__(self) -> None:
        format_by_key = {name.lower(): name for name in FORMATS}
        if self.format is not None and self.format.lower() not in format_by_key:
            raise InputError(f"--format must be one of {', '.join(FORMATS)}, not {self.format!r}")
        self.format = self.format and format_by_key[self.format.lower()]
        if self.columns is not None and self.format not in (None, "csv"):
            raise InputError(f"--columns goes with csv only, not with {self.format}")

    def iter_batches(self) -> Iterator[Batch]:
        """Yield the trace's records from the start. A batch is valid only until the next one is requested."""
        with open_trace_stream(self.path) as stream:
            if not stream.head:
                raise InputError(f"{stream.name}, byte 0: the trace is empty")
            if self.format is None and self.columns is None and b"\0" in stream.head[:_SNIFFED_BYTES]:
                self.format = "oracleGeneral"
            if self.format == "oracleGeneral":
                yield from read_objects(stream, self.page_bytes, self.notes)
                return
            head = [line.decode("utf-8-sig", errors="replace") for line in LINE_END.split(stream.head, 200)[:200]]
            layout = detect_layout(stream.name, head, self.format, self.columns)
            self.format = layout.format
            for column in layout.omitted_columns:
                self.notes.add(f"{stream.name}: the column {column!r} is ignored, since --columns gives it no role")
            yield from read_text_records(stream, layout, self.notes)
