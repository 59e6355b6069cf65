"""`underwood replay`: run a trace file through the simulated page cache."""

from pathlib import Path
from typing import Any

from harness.errors import InputError
from harness.traces import TraceFile, text, write_curve
from sim import BudgetError, MachineSpec, PluginError
from sim.observers.miss_curve import MissCurve
from sim.replay import engine
from sim.replay.engine import ReplayResult

_COUNTERS = ("bytes_read", "bytes_written", "reads", "writes", "prefetched_pages", "prefetched_pages_used")


def replay_trace_file(
    trace: Path,
    trace_format: str | None,
    columns: str | None,
    spec: MachineSpec,
    simulate_device: bool,
    curve: Path | None,
) -> tuple[dict[str, Any], list[str]]:
    """Return the report that `--json` prints, and the reader's notes. Write the miss-ratio curve to `curve`, if set."""
    file = TraceFile(trace, trace_format, columns, spec.page_bytes)
    if not trace.exists():
        raise InputError(f"there is no file {trace}")
    if (simulate_device or spec.prefetch != "off") and not trace.is_file():
        raise InputError(f"--device and --prefetch read the trace twice, so {trace} must be a regular file")
    if curve and (not curve.parent.is_dir() or curve.is_dir() or (curve.exists() and curve.samefile(trace))):
        raise InputError(f"--curve must name a file other than the trace, in a directory that exists, not {curve}")

    text.load_kernels()
    miss_curve = MissCurve(spec.page_bytes) if curve else None
    try:
        result = engine.replay_trace(file.iter_batches, spec, simulate_device, miss_curve)
    except (PluginError, BudgetError) as error:
        raise InputError(str(error)) from error
    if curve and miss_curve:
        write_curve(miss_curve, curve)
    return {"format": file.format} | _build_report(spec, result), sorted(file.notes)


def _build_report(spec: MachineSpec, result: ReplayResult) -> dict[str, Any]:
    report = {name: getattr(spec, name) for name in ("policy", "prefetch", "memory_bytes", "page_bytes")}
    report |= {name: value for name, value in vars(result).items() if name != "storage"}
    report["miss_ratio"] = result.misses / max(1, result.requests)
    if storage := result.storage:
        report |= {"device": spec.device.name, "time_s": storage.time_s, "io_time_s": storage.io_time_s}
        report |= {name: storage.total(name) for name in _COUNTERS}
    return report
