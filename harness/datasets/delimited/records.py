"""Sample the first rows of a CSV file, split by each candidate separator."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from harness.datasets.cells.notation import is_number
from harness.datasets.limits import MAX_ROW_BYTES, check_column_count
from harness.errors import InputError

_SEPARATORS = ",;\t|"
_MAX_SAMPLE_ROWS, _MAX_SAMPLE_CELLS, _MIN_SAMPLE_ROWS = 200, 20_000, 12

csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_ROW_BYTES))


class Record(NamedTuple):
    line: int
    """The line that it starts on, from 1. A quoted cell can span lines."""
    next_line: int
    cells: list[str]

    @property
    def nonempty_count(self) -> int:
        return len(self.cells) - self.cells.count("")


class Sample(NamedTuple):
    separator: str
    is_aligned: bool
    """Whether a run of spaces is one separator."""
    records: list[Record]
    """The records that are not blank."""
    column_count: int
    """The most common cell count."""

    @property
    def regular_row_fraction(self) -> float:
        return sum(len(record.cells) == self.column_count for record in self.records) / max(1, len(self.records))


def parse_records(text: str, separator: str, first_line: int, *, skip_initial_space: bool) -> Iterator[Record]:
    """Yield every record of `text`, with stripped cells. `skip_initial_space` allows spaces before a quote."""
    reader = csv.reader(
        (match[0] for match in re.finditer(r".*\n", text)), delimiter=separator, skipinitialspace=skip_initial_space
    )
    line = first_line
    for cells in reader:
        yield Record(line, first_line + reader.line_num, list(map(str.strip, cells)))
        line = first_line + reader.line_num


def sample_separators(text: str, first_line: int, file_name: str, separator: str | None) -> list[Sample]:
    """Return a sample for `separator`, or for each candidate if it is None. `text` must end in a line feed."""
    # A separator that does not occur represents a table of one column.
    absent = [candidate for candidate in _SEPARATORS if candidate not in text][:1]
    candidates = separator or [candidate for candidate in _SEPARATORS if candidate in text] + absent
    samples = [
        _parse_sample(text, first_line, file_name, candidate, skip_initial_space=True)
        for candidate in candidates
        if candidate != " "
    ]
    # Spaces also occur inside names and cells, so they separate only where nothing else does.
    if separator in (None, " ") and all(sample.column_count == 1 for sample in samples):
        text = "".join(line.rstrip(" ") + "\n" for line in text.split("\n"))
        single_space_sample, aligned_sample = (
            _parse_sample(text, first_line, file_name, " ", skip_initial_space=skips_spaces)
            for skips_spaces in (False, True)
        )
        is_aligned = (
            aligned_sample.regular_row_fraction >= single_space_sample.regular_row_fraction
            and aligned_sample.records != single_space_sample.records
        )
        samples.append(aligned_sample._replace(is_aligned=True) if is_aligned else single_space_sample)
    if not all(sample.records for sample in samples):
        raise InputError(f"{file_name}: the file is empty" + f" below line {first_line - 1}" * (first_line > 1))
    return samples


def select_best_sample(samples: list[Sample], file_name: str) -> Sample:
    """Return the sample with the most plausible separator, without using column names. A tie is an InputError."""
    multicolumn_samples = [sample for sample in samples if sample.column_count > 1]
    if len(multicolumn_samples) < 2:
        return (multicolumn_samples or samples)[0]
    best, runner_up, *_ = sorted(multicolumn_samples, key=_score_sample, reverse=True)
    if _score_sample(best) == _score_sample(runner_up):
        raise InputError(
            f"{file_name}: both {best.separator!r} and {runner_up.separator!r} could separate the cells; "
            "give --separator or dataset.separator"
        )
    return best


def _score_sample(sample: Sample) -> tuple[bool, float]:
    """Rank `sample`. A wrong separator gives ragged rows, or leaves the right one inside the cells."""
    cells = [cell for record in sample.records[-_MIN_SAMPLE_ROWS:] for cell in record.cells[:100]]
    clean_count = sum(is_number(cell) or set(cell).isdisjoint(_SEPARATORS) for cell in cells)
    return sample.regular_row_fraction > 0.8, clean_count / len(cells)


def _parse_sample(text: str, first_line: int, file_name: str, separator: str, *, skip_initial_space: bool) -> Sample:
    records, cell_count = list[Record](), 0
    # A wrong separator can make the text malformed. The sample then ends there.
    with suppress(csv.Error):
        for record in parse_records(text, separator, first_line, skip_initial_space=skip_initial_space):
            check_column_count(len(record.cells) - 1, f"{file_name}, line {record.line}")
            if record.nonempty_count:
                records.append(record)
                cell_count += len(record.cells)
            if len(records) == _MAX_SAMPLE_ROWS or (
                cell_count > _MAX_SAMPLE_CELLS and len(records) >= _MIN_SAMPLE_ROWS
            ):
                break
    counts = Counter(len(record.cells) for record in records)
    return Sample(
        separator, False, records, max(counts, key=lambda column_count: (counts[column_count], column_count), default=1)
    )
