"""Find the table in the head of a CSV file: its separator, its first row, and whether that is a header.

Where the target's name is known, or the features' are, the header is the row that contains them. Otherwise the first
row is compared with those under it. No cell is converted here.
"""

from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from harness.datasets.cells.dates import FIELD_ORDERS, parse_timestamp
from harness.datasets.cells.missing import MISSING_IN_NUMBERS
from harness.datasets.cells.notation import is_number
from harness.datasets.column_names import (
    create_unknown_column_error,
    generate_column_names,
    normalize_name,
    parse_column_index,
)
from harness.datasets.delimited.records import Record, Sample, select_best_sample
from harness.datasets.options import Reading
from harness.datasets.reader import TargetOrSchema
from harness.datasets.schema import Schema
from harness.errors import InputError

_MAX_COMPARED_COLUMNS, _MAX_COMPARED_ROWS = 100, 20
_SKIP_LINES_HINT = "give --skip-lines or dataset.skip_lines"


class CsvLayout(NamedTuple):
    sample: Sample
    """Only the rows of data."""
    column_names: list[str]
    has_header: bool
    first_line: int
    """The line number of the header, or else of the first row."""
    first_data_line: int


class _HeaderEvidence(NamedTuple):
    """What the first row looks like. It can be both, or neither."""

    suggests_header: bool
    suggests_data: bool


def detect_layout(
    samples: list[Sample], file_name: str, target_or_schema: TargetOrSchema, reading: Reading
) -> CsvLayout:
    """Choose among `samples`, one for each candidate separator, and locate the header and the first data row."""
    search_row_count = 1 if reading.skip_lines is not None else None
    if reading.header is not False:
        if isinstance(target_or_schema, Schema):
            header_match = _find_header_by_features(samples, target_or_schema.feature_names, search_row_count)
        else:
            header_match = (
                _find_header_by_target(samples, file_name, target_or_schema, search_row_count)
                if _is_column_name(target_or_schema)
                else None
            )
        if header_match and (
            reading.header
            or isinstance(target_or_schema, Schema)
            or not _is_class_label(target_or_schema, *header_match)
        ):
            return _create_header_layout(*header_match)

    sample = select_best_sample(samples, file_name)
    first_row = sample.records[0] if search_row_count else _find_first_full_row(sample)
    location = f"{file_name}, line {first_row.line}"
    if isinstance(target_or_schema, Schema) and target_or_schema.has_header and reading.header is not False:
        raise create_unknown_column_error(target_or_schema.feature_names[0], first_row.cells, location)
    if reading.header if reading.header is not None else _is_header(first_row, sample, target_or_schema, location):
        return _create_header_layout(sample, first_row)
    for title_row in takewhile(lambda record: record is not first_row, sample.records):
        if not (
            title_row.cells[0].startswith(("#", "sep="))
            or (len(title_row.cells) == 1 and not is_number(title_row.cells[0]))
        ):
            raise InputError(
                f"{file_name}, line {title_row.line}: this could be a title or a row with gaps; {_SKIP_LINES_HINT}"
            )
    data_sample = sample._replace(records=[record for record in sample.records if record.line >= first_row.line])
    # Rows of empty cells are not in the sample, but a prediction counts them.
    title_end_line = max((record.next_line for record in sample.records if record.line < first_row.line), default=1)
    names = generate_column_names(_infer_column_count(data_sample, target_or_schema, location))
    return CsvLayout(data_sample, names, False, first_row.line, max(title_end_line, 1 + (reading.skip_lines or 0)))


def _is_column_name(target: str | None) -> bool:
    """Return whether `target` identifies a header. A number, `first` or `last` could also be a data cell."""
    return target is not None and not is_number(target) and parse_column_index(target, 1) is None


def _find_header_by_target(
    samples: list[Sample], file_name: str, target: str | None, search_row_count: int | None
) -> tuple[Sample, Record] | None:
    target_key, best = normalize_name(target or ""), None
    for sample in samples:
        for record in sample.records[:search_row_count]:
            if record.nonempty_count > 1 and target_key in map(normalize_name, record.cells):
                if len(record.cells) == sample.column_count:
                    return _check_title_rows(sample, record, file_name, target)
                best = best or (sample, record)
                if len(record.cells) > sample.column_count - 2:
                    break
    return _check_title_rows(*best, file_name, target) if best else None


def _check_title_rows(sample: Sample, header: Record, file_name: str, target: str | None) -> tuple[Sample, Record]:
    for title in takewhile(lambda record: record is not header, sample.records):
        is_full = len(title.cells) == len(header.cells) and title.nonempty_count > max(1, header.nonempty_count - 2)
        if is_full and not _is_class_label(target, sample, header):
            raise InputError(
                f"{file_name}, line {title.line}: this looks like the header, but {target!r} first appears on line "
                f"{header.line}; correct the target's name, or {_SKIP_LINES_HINT}"
            )
    return sample, header


def _is_class_label(target: str | None, sample: Sample, row: Record) -> bool:
    """Return whether `row`, which seems to name `target`, only has it as a class label, as other rows do."""
    index = list(map(normalize_name, row.cells)).index(normalize_name(target or ""))
    others = (record.cells for record in sample.records if record.cells != row.cells)
    return any(cells[index : index + 1] == [row.cells[index]] for cells in others) and any(map(is_number, row.cells))


def _find_header_by_features(
    samples: list[Sample], features: Sequence[str], search_row_count: int | None
) -> tuple[Sample, Record] | None:
    """Return the first row that names the largest number of `features`, with its sample, or None."""
    feature_keys = set(map(normalize_name, features))

    def score_candidate(candidate: tuple[Sample, Record]) -> tuple[int, bool]:
        sample, record = candidate
        return len(feature_keys.intersection(map(normalize_name, record.cells))), len(
            record.cells
        ) == sample.column_count

    best = max(
        ((sample, record) for sample in samples for record in sample.records[:search_row_count]), key=score_candidate
    )
    return best if score_candidate(best)[0] else None


def _find_first_full_row(sample: Sample) -> Record:
    min_cell_count = sample.column_count - _has_trailing_separators(sample)
    wide_rows = [
        row for row in sample.records if len(row.cells) >= min_cell_count and not any(row.cells[sample.column_count :])
    ]
    return next(
        (
            row
            for row in wide_rows
            if 2 * row.nonempty_count > min_cell_count and not row.cells[0].startswith(("# ", "sep="))
        ),
        wide_rows[0],
    )


def _has_trailing_separators(sample: Sample) -> bool:
    return not any(record.cells[-1] for record in sample.records if len(record.cells) == sample.column_count)


def _is_header(first_row: Record, sample: Sample, target_or_schema: TargetOrSchema, location: str) -> bool:
    evidence = _collect_header_evidence(first_row, sample)
    if (
        isinstance(target_or_schema, str)
        and normalize_name(target_or_schema) in map(normalize_name, first_row.cells)
        and not _is_class_label(target_or_schema, sample, first_row)
    ):
        is_position = (
            target_or_schema.isdecimal()
            and 0 <= (parse_column_index(target_or_schema, sample.column_count) or 0) < sample.column_count
        )
        if evidence.suggests_header or not is_position:
            return True
    if evidence.suggests_header != evidence.suggests_data:
        return evidence.suggests_header
    if isinstance(target_or_schema, str) and parse_column_index(target_or_schema, 1) is None:
        return True  # The target's name is wrong, and the error for that says more.
    if isinstance(target_or_schema, Schema) and not evidence.suggests_header:
        return False
    raise InputError(
        f"{location}: this could be the header or a row of data; give --header or --no-header (dataset.header)"
    )


def _collect_header_evidence(first_row: Record, sample: Sample) -> _HeaderEvidence:
    rows = [
        record.cells
        for record in sample.records
        if record.line > first_row.line and len(record.cells) == sample.column_count
    ]
    # pandas names unnamed columns 0, 1, 2 and so on.
    if len(first_row.cells) > 2 and first_row.cells in (
        [str(start + index) for index in range(len(first_row.cells))] for start in (0, 1)
    ):
        return _HeaderEvidence(True, len(first_row.cells) < 5)
    evidence, _ = _compare_with_rows(first_row, rows, sample.column_count)
    first_cells = sorted(map(normalize_name, first_row.cells))
    other_rows = [
        row
        for row in rows
        if normalize_name(row[0]) not in first_cells or sorted(map(normalize_name, row)) != first_cells
    ]
    if len(other_rows) < len(rows):
        # The copies of the first row are duplicate data, or else the headers of concatenated files.
        evidence_without_copies, value_column_count = _compare_with_rows(first_row, other_rows, sample.column_count)
        if evidence_without_copies == _HeaderEvidence(suggests_header=True, suggests_data=False):
            return _HeaderEvidence(suggests_header=True, suggests_data=value_column_count < 2)
    return evidence


def _compare_with_rows(first_row: Record, rows: list[list[str]], column_count: int) -> tuple[_HeaderEvidence, int]:
    """Return the evidence, and the number of columns in which `first_row` has text above numbers or dates."""
    value_column_count, is_value, recurs, is_above_classes = 0, False, False, False
    for index in list(range(min(len(first_row.cells), column_count)))[-_MAX_COMPARED_COLUMNS:]:
        cell, cells_below = (
            first_row.cells[index],
            [row[index] for row in rows if row[index].lower() not in MISSING_IN_NUMBERS],
        )
        if cell.lower() in MISSING_IN_NUMBERS:
            continue
        if _is_number_or_date(cell):
            is_value = True
        elif 2 * sum(map(_is_number_or_date, cells_below[:_MAX_COMPARED_ROWS])) > len(cells_below[:_MAX_COMPARED_ROWS]):
            value_column_count += cell not in cells_below
        else:
            recurs |= cell in cells_below
            is_above_classes |= len(cells_below) >= 10 * len(set(cells_below)) > 0
    return _HeaderEvidence(
        value_column_count > 0 or (is_above_classes and not recurs), is_value or recurs
    ), value_column_count


def _is_number_or_date(cell: str) -> bool:
    return is_number(cell) or any(parse_timestamp(cell, order) is not None for order in FIELD_ORDERS)


def _create_header_layout(sample: Sample, header: Record) -> CsvLayout:
    # Rows may have empty cells past the last column, so a trailing separator is harmless on any line.
    names = list(header.cells)
    while not names[-1]:
        names.pop()
    data_sample = sample._replace(records=[record for record in sample.records if record.line > header.line])
    return CsvLayout(data_sample, names, True, header.line, header.next_line)


def _infer_column_count(sample: Sample, target_or_schema: TargetOrSchema, location: str) -> int:
    """Return the column count. An empty last column is a trailing separator, unless training had one there."""
    if not _has_trailing_separators(sample):
        return sample.column_count
    if not isinstance(target_or_schema, Schema) or sample.column_count not in target_or_schema.names_by_column_count:
        return sample.column_count - 1
    shorter_names = target_or_schema.names_by_column_count.get(sample.column_count - 1)
    if shorter_names and shorter_names != target_or_schema.names_by_column_count[sample.column_count][:-1]:
        raise InputError(f"{location}: the rows end in a separator, or else their last column is empty; add a header")
    return sample.column_count
