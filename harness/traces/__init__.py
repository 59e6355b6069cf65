"""Trace files: reading them for replay, and writing a run's block trace or miss-ratio curve.

The imports are lazy, because the reader and the writer load numba.
"""

lazy from harness.traces.reader import TraceFile
lazy from harness.traces.writer import export_trace, write_curve

__all__ = ["TraceFile", "export_trace", "write_curve"]
