"""Summarize how the reader interprets a file, for `underwood data FILE`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from harness.datasets.columns.conversion import BlockConverter, find_near_duplicates
from harness.datasets.columns.schema_inference import create_no_rows_error, infer_schema
from harness.datasets.dataset import Task
from harness.datasets.formats.detection import open_input_file
from harness.datasets.limits import allocate_budget
from harness.datasets.options import DEFAULT_READING, Reading
from harness.datasets.schema import Column
from sim.units import format_size

_MAX_DISPLAYED_LABELS = 4


def summarize_file(
    path: Path,
    target: str | None = None,
    task: Task | None = None,
    *,
    memory_bytes: int | None = None,
    scratch: Path | None = None,
    ignore: Sequence[str] = (),
    reading: Reading = DEFAULT_READING,
) -> dict[str, Any]:
    """Read the file as training would, and return what `--json` prints. An id column is flagged, not rejected."""
    budget = allocate_budget(memory_bytes, scratch)
    with (
        open_input_file(path, budget) as input_file,
        infer_schema(input_file, target, task, budget, ignore, reading) as inferred,
    ):
        schema, row_count = inferred.schema, 0
        missing_counts = np.zeros(len(schema.columns), np.int64)
        for block in map(BlockConverter(schema.columns), inferred.scanner.iter_batches()):
            missing_counts += np.isnan(block).sum(axis=0)
            row_count += len(block)
        if not row_count:
            raise create_no_rows_error(inferred.reader)
        id_features = inferred.find_id_features(row_count)
    return {
        "format": inferred.reader.format_description,
        "rows": row_count,
        # Without a target, one of the columns will be it.
        "nominal_bytes": 4 * row_count * (len(schema.columns) + (target is not None)),
        "target": schema.target_name or None,
        "task": None if target is None else "classification" if schema.classes else "regression",
        "classes": list(schema.classes),
        "columns": [
            {
                "name": name,
                "type": column.kind,
                "missing": missing_count,
                "is_id": name in id_features,
                "note": _format_column_note(column),
            }
            for name, column, missing_count in zip(
                schema.feature_names, schema.columns, missing_counts.tolist(), strict=True
            )
        ],
    }


def format_summary(summary: dict[str, Any]) -> str:
    """Format the result of `summarize_file` for a terminal."""
    columns, size = summary["columns"], format_size(summary["nominal_bytes"])
    noun = "features" if summary["target"] else "columns"
    lines = [f"{summary['format']}.", f"{summary['rows']:,} rows of {len(columns):,} {noun}. N = {size}."]
    if summary["target"]:
        task = (
            f"with {_format_labels(summary['classes'], 'class', 'classes')}" if summary["classes"] else "for regression"
        )
        lines.append(f"The target is {summary['target']!r}, {task}.")
    cells = [
        {
            "column": _format_column_name(column["name"]),
            "type": column["type"],
            "missing": f"{column['missing']:,}",
            "note": "; ".join(filter(None, ["looks like an id" * column["is_id"], column["note"]])),
        }
        for column in columns
    ]
    return "\n".join([*lines, "", format_aligned_table(cells)])


def format_aligned_table(rows: list[dict[str, str]]) -> str:
    """Format `rows` as left-aligned columns, with their keys as the header."""
    widths = {key: max(len(key), *(len(row[key]) for row in rows)) for key in rows[0]}
    lines = [{key: key for key in widths}, *rows]
    return "\n".join("  ".join(row[key].ljust(width) for key, width in widths.items()).rstrip() for row in lines)


def _format_column_note(column: Column) -> str:
    if column.kind == "text":
        near_duplicates = find_near_duplicates(column.labels)
        warning = (
            f"; {near_duplicates[0][:20]!r} and {near_duplicates[1][:20]!r} count as two" if near_duplicates else ""
        )
        return _format_labels(column.labels, "category", "categories") + warning
    notation = {",": "decimal comma", "dmy": "day first", "mdy": "month first"}.get(column.notation)
    return ", ".join(filter(None, [notation, "stored as ranks" * bool(column.labels)]))


def _format_labels(labels: Sequence[str], singular: str, plural: str) -> str:
    displayed = [repr(label[:20]) for label in labels[:_MAX_DISPLAYED_LABELS]] + ["and more"] * (
        len(labels) > _MAX_DISPLAYED_LABELS
    )
    return (
        f"{len(labels):,} {singular if len(labels) == 1 else plural}: {', '.join(displayed)}" if labels else "no values"
    )


def _format_column_name(name: str) -> str:
    """Truncate `name`, and escape it if it has control characters, which a terminal would interpret."""
    return name[:60] if name.isprintable() else repr(name[:60])
