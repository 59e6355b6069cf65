"""The arguments and output of `underwood replay`."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from harness.errors import InputError
from sim.units import format_size, parse_size
lazy from harness.commands.replay import replay_trace_file
lazy from sim import Device, MachineSpec

_MAX_BYTES_BY_OPTION = {"--memory": 2**60, "--page-size": 2**24, "--readahead": 2**28}


def _create_option(help_text: str, metavar: str) -> Any:
    return typer.Option(help=help_text, metavar=metavar)


def handle_replay(
    trace: Annotated[Path, typer.Argument(help="A trace: plain, gzip or zstd.", metavar="TRACE")],
    memory: Annotated[str, _create_option("The size of the cache, such as 128MiB.", "SIZE")],
    policy: Annotated[
        str, _create_option("The eviction policy: linux, mglru, lru, clock, fifo, belady, or a .py file.", "NAME")
    ] = "linux",
    device: Annotated[
        str | None, _create_option("Also simulate time and bytes on a device, such as hdd.", "NAME")
    ] = None,
    prefetch: Annotated[
        str, _create_option("The prefetcher: off, linux, linux-6-1, fixed, or a .py file.", "NAME")
    ] = "off",
    readahead: Annotated[str, _create_option("The prefetcher's largest window.", "SIZE")] = "128KiB",
    page_size: Annotated[str, _create_option("The page size.", "SIZE")] = "4KiB",
    format: Annotated[
        str | None,
        _create_option("oracleGeneral, msr, systor, alibaba, tencent, spc, fio or csv. [default: by content]", "NAME"),
    ] = None,
    columns: Annotated[
        str | None,
        _create_option("A CSV's columns, by name or number, with units: offset=lba:512,size=bytes,op=3", "MAP"),
    ] = None,
    curve: Annotated[Path | None, _create_option("Write LRU's miss ratio at every size, as CSV.", "FILE")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Count the misses of a trace in the simulated page cache."""
    spec = _create_machine_spec(memory, policy, device, "linux" if prefetch == "on" else prefetch, readahead, page_size)
    report, notes = replay_trace_file(trace, format, columns, spec, device is not None, curve)
    for note in notes:
        print(f"note: {note}", file=sys.stderr)
    print(json.dumps(report) if as_json else _format_report(report))


def _parse_size_option(option: str, text: str) -> int:
    try:
        size_bytes = parse_size(text)
    except ValueError as error:
        raise InputError(f"{option}: {error}") from error
    if not 0 < size_bytes <= _MAX_BYTES_BY_OPTION[option]:
        raise InputError(f"{option} must be above zero and at most {_MAX_BYTES_BY_OPTION[option]:,} bytes, not {text}")
    return size_bytes


def _create_machine_spec(
    memory: str, policy: str, device: str | None, prefetch: str, readahead: str, page_size: str
) -> MachineSpec:
    try:
        return MachineSpec(
            memory_bytes=_parse_size_option("--memory", memory),
            device=Device.named(device or "sata-ssd"),
            page_bytes=_parse_size_option("--page-size", page_size),
            policy=policy,
            prefetch=prefetch,
            readahead_bytes=_parse_size_option("--readahead", readahead),
        )
    except ValueError as error:
        raise InputError(str(error)) from error


def _format_report(report: dict[str, Any]) -> str:
    lines = [
        "cache     {memory} in pages of {page}, policy {policy}, prefetch {prefetch}",
        "requests  {requests:,} to {pages:,} pages, from {records:,} {format} records",
        "misses    {misses:,} ({miss_ratio:.2%}), in {missed_records:,} records",
    ]
    sizes = {"memory": report["memory_bytes"], "page": report["page_bytes"]}
    if "device" in report:
        lines += [
            "device    {device}: {read} in {reads:,} reads, {written} in {writes:,} writes",
            "time      {time_s:,.3f} s simulated, {io_time_s:,.3f} s of it waiting for the device",
        ]
        sizes |= {"read": report["bytes_read"], "written": report["bytes_written"]}
    lines.append("replayed  in {replay_s:.3f} s")
    return "\n".join(lines).format(**report, **{name: format_size(size) for name, size in sizes.items()})
