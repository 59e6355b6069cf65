"""Infer a file's schema: select the columns, profile them, and encode the target."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import chain
from typing import NamedTuple

import numpy as np

from algorithms.tables.limits import MAX_FEATURES
from harness.datasets.column_names import find_column_indices, reject_duplicate_names, resolve_column
from harness.datasets.columns.codes import CodeRules
from harness.datasets.columns.conversion import ColumnConverter, find_near_duplicates
from harness.datasets.columns.ids import ID_SAMPLE_ROWS, find_id_columns
from harness.datasets.columns.scanner import TableScanner
from harness.datasets.columns.target import ClassLimitChecker, TargetEncoding, infer_target
from harness.datasets.columns.type_inference import ColumnProfiler
from harness.datasets.dataset import Floats, Task
from harness.datasets.formats.detection import open_reader
from harness.datasets.limits import ReaderBudget
from harness.datasets.options import ColumnKind, Reading
from harness.datasets.reader import InputFile, TableReader
from harness.datasets.schema import NOTATIONS, Column, Schema
from harness.errors import InputError


class InferredTable(NamedTuple):
    reader: TableReader
    scanner: TableScanner
    schema: Schema
    """With no target, its target's name is empty."""
    target: TargetEncoding | None
    explicitly_typed: frozenset[str]
    """The features whose kinds were given as options."""

    def find_id_features(self, row_count: int) -> list[str]:
        """Return the features that look like ids, except those whose kind an option gives."""

        def read_sample(indices: Sequence[int]) -> Floats:
            converters, parts = [ColumnConverter(self.schema.columns[index]) for index in indices], list[Floats]()
            for batch in self.scanner.iter_batches():
                parts.append(
                    np.column_stack(
                        [
                            converter(batch.get_column(index))
                            for index, converter in zip(indices, converters, strict=True)
                        ]
                    )
                )
                if sum(map(len, parts)) >= ID_SAMPLE_ROWS:
                    break
            return np.concatenate(parts)[:ID_SAMPLE_ROWS]

        return [
            name for name in find_id_columns(self.schema, row_count, read_sample) if name not in self.explicitly_typed
        ]


@contextmanager
def infer_schema(
    input_file: InputFile,
    target: str | None,
    task: Task | None,
    budget: ReaderBudget,
    ignore: Sequence[str],
    reading: Reading,
) -> Iterator[InferredTable]:
    """Open `input_file`, profile all columns but those in `ignore`, and yield the schema with its scanner."""
    with closing(open_reader(input_file, target, budget, reading)) as reader:
        features, target_positions = _select_columns(reader, target, ignore)
        budget.require_min_memory(len(reader.column_names))
        kind_overrides = {
            resolve_column(name, reader.column_names, reader.has_header, reader.header_location): kind
            for name, kind in reading.types
        }
        kinds = {**reader.declared_kinds, **kind_overrides}
        if task is None and any(target_position in reader.nominal_columns for target_position in target_positions):
            task = "classification"
        # As a regression target dates are seconds, but as classes they keep their text.
        class_positions = [] if task == "regression" else target_positions
        kinds.update(
            (position, "text")
            for position in class_positions
            if kinds.get(position, reader.stored_kinds.get(position)) == "date"
        )
        text_columns = {
            position
            for position, kind in kinds.items()
            if kind == "text" or kind != reader.stored_kinds.get(position, kind)
        }
        # Classes that parse as numbers keep their text, unless the file or an option declares them numeric.
        text_label_positions = [
            position
            for position in class_positions
            if position not in reader.stored_kinds
            and position not in kind_overrides
            and (position not in kinds or position in reader.nominal_columns)
        ]
        text_columns.update(text_label_positions if task else ())

        def create_profiler(position: int) -> ColumnProfiler:
            has_known_kind = position in kinds or (position in target_positions and not class_positions)
            rules = (
                None
                if has_known_kind
                else CodeRules(position in reader.string_columns, bool(task) and position in class_positions)
            )
            return ColumnProfiler(
                reader.decimal_mark,
                reading,
                parse_dates=position not in class_positions,
                kind=kinds.get(position),
                code_rules=rules,
            )

        def resolve_column_kind(position: int) -> Column:
            if position in scanner.profilers:
                return scanner.infer_column(position)
            return Column(reader.stored_kinds[position], NOTATIONS[reader.stored_kinds[position]][0])

        with closing(TableScanner(reader, features, target_positions, text_columns, budget)) as scanner:
            check_target = (
                ClassLimitChecker(
                    task,
                    _format_column_location(reader, target_positions[0]),
                    lambda: scanner.profilers[target_positions[0]],
                )
                if class_positions
                else None
            )
            if text_label_positions and not task:
                scanner.read_few_labels_as_text()
            scanner.profile_columns(
                [
                    position
                    for position in target_positions + features
                    if position not in reader.stored_kinds or position in text_columns
                ],
                create_profiler,
                check_target,
            )
            encoding = None
            for target_position in target_positions:
                profiler = scanner.profilers.get(target_position) or create_profiler(target_position)
                if (
                    text_label_positions
                    and target_position in reader.string_columns
                    and profiler.has_few_recurring_values
                ):
                    task = "classification"
                encoding = _resolve_target(
                    reader, scanner, target_position, resolve_column_kind(target_position), profiler, task
                )
                if text_label_positions and encoding.classes and encoding.column.kind == "number":
                    encoding = encoding._replace(
                        classes=profiler.list_numeric_tokens(encoding.column) or encoding.classes
                    )
                if target_position not in kinds and (near_duplicates := find_near_duplicates(encoding.classes)):
                    raise InputError(
                        f"{_format_column_location(reader, target_position)}: the classes "
                        f"{near_duplicates[0][:60]!r} and {near_duplicates[1][:60]!r} look like one; "
                        "spell them alike, or keep both with --type COLUMN=text or dataset.types"
                    )
            schema = Schema(
                tuple(reader.column_names[position] for position in features),
                "".join(reader.column_names[target_position] for target_position in target_positions),
                encoding.classes if encoding else (),
                tuple(map(resolve_column_kind, features)),
                reader.decimal_mark,
                tuple(reader.column_names),
                reader.has_header,
            )
            scanner.profilers.clear()
            yield InferredTable(
                reader,
                scanner,
                schema,
                encoding,
                frozenset(reader.column_names[position] for position in kind_overrides),
            )


@contextmanager
def match_schema(
    input_file: InputFile, schema: Schema, budget: ReaderBudget, reading: Reading
) -> Iterator[tuple[TableScanner, list[Column]]]:
    """Yield a scanner over the features of `schema`, and each feature's column with this file's notation."""
    _check_type_overrides(input_file.name, schema, reading.types)
    with closing(open_reader(input_file, schema, budget, reading)) as reader:
        positions = find_column_indices(
            schema.feature_names, _resolve_column_names(reader, schema), reader.header_location, "feature"
        )
        budget.require_min_memory(len(reader.column_names))
        training_columns = dict(zip(positions, schema.columns, strict=True))
        text_columns = {
            position
            for position, training_column in training_columns.items()
            if training_column.labels
            or training_column.kind == "text"
            or training_column.kind != reader.stored_kinds.get(position, training_column.kind)
        }
        profiled_positions = [
            position
            for position in positions
            if training_columns[position].kind != "text"
            and (position in text_columns or position not in reader.stored_kinds)
        ]
        with closing(TableScanner(reader, positions, [], text_columns, budget)) as scanner:
            scanner.profile_columns(
                profiled_positions,
                lambda position: ColumnProfiler(
                    reader.decimal_mark, reading, training_column=training_columns[position]
                ),
            )
            columns = [
                scanner.infer_column(position) if position in scanner.profilers else training_columns[position]
                for position in positions
            ]
            scanner.profilers.clear()
            yield scanner, columns


def create_no_rows_error(reader: TableReader) -> InputError:
    """Return the error for a file that has no data rows."""
    return InputError(f"{reader.file_name}: there are no rows" + " under the header" * reader.has_header)


def _format_column_location(reader: TableReader, position: int) -> str:
    return f"{reader.file_name}, column {reader.column_names[position]!r}"


def _resolve_target(
    reader: TableReader,
    scanner: TableScanner,
    position: int,
    column: Column,
    profiler: ColumnProfiler,
    task: Task | None,
) -> TargetEncoding:
    blocks = map(ColumnConverter(column), scanner.iter_target_chunks())
    if (first_block := next(blocks, None)) is None:
        raise create_no_rows_error(reader)
    with scanner.locate_errors(position):
        return infer_target(
            chain([first_block], blocks), column, profiler, task, _format_column_location(reader, position)
        )


def _select_columns(reader: TableReader, target: str | None, ignore: Sequence[str]) -> tuple[list[int], list[int]]:
    """Return the positions of the features, and of the target if there is one."""
    location, names = reader.header_location, reader.column_names
    reject_duplicate_names(names, location)
    target_positions = [] if target is None else [resolve_column(target, names, reader.has_header, location, "target")]
    excluded = {resolve_column(name, names, reader.has_header, location) for name in ignore}
    if excluded.intersection(target_positions):
        raise InputError(f"{location}: {target!r} is the target, so it cannot be ignored")
    excluded.update(target_positions)
    features = [position for position, name in enumerate(names) if name and position not in excluded]
    if not features:
        raise InputError(
            f"{location}: there is no feature column" + f", only the target {target!r}" * bool(target_positions)
        )
    # With no target yet, one of them will be.
    if (feature_count := len(features) - (not target_positions)) > MAX_FEATURES:
        raise InputError(f"{reader.file_name}: {feature_count:,} features are more than the limit of {MAX_FEATURES:,}")
    return features, target_positions


def _resolve_column_names(reader: TableReader, schema: Schema) -> Sequence[str]:
    """Return the file's column names. If either file has no header, the training file's order assigns them."""
    if reader.has_header and (schema.has_header or not set(schema.feature_names).isdisjoint(reader.column_names)):
        return reader.column_names
    if len(reader.column_names) not in schema.names_by_column_count:
        counts = " or ".join(f"{count:,}" for count in sorted(schema.names_by_column_count))
        raise InputError(
            f"{reader.header_location}: there are {len(reader.column_names):,} columns, "
            f"and to match them by position there must be {counts}: "
            "those of the training file, with or without its target, or only the features"
        )
    return schema.names_by_column_count[len(reader.column_names)]


def _check_type_overrides(name: str, schema: Schema, types: Sequence[tuple[str, ColumnKind]]) -> None:
    """Raise InputError if `types` gives a feature another kind than it had in training."""
    kinds = {feature: column.kind for feature, column in zip(schema.feature_names, schema.columns, strict=True)}
    for requested, kind in types:
        feature = schema.column_names[resolve_column(requested, schema.column_names, schema.has_header, "the model")]
        if kinds.get(feature, kind) != kind:
            raise InputError(
                f"{name}: the model learned {feature!r} as {kinds[feature]}, so it cannot be read as {kind}"
            )
