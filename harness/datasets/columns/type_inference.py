"""Infer a column's kind (number, date or text) from its cells, one batch at a time, for any file format.

Tokens that every notation treats alike form a group, and the inference needs only the groups' counts. Distinct tokens
are also stored while they fit in memory, for categories and ranks. So the memory budget can turn a result into an
error, but never into another result.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from sys import getsizeof

from harness.datasets.cells.dates import FIELD_ORDERS, parse_timestamp
from harness.datasets.cells.float_parsing import parse_plain_number
from harness.datasets.cells.missing import MISSING_IN_NUMBERS, MISSING_IN_TEXT
from harness.datasets.cells.notation import DECIMAL_MARKS, extract_unit, parse_number
from harness.datasets.columns.codes import MAX_LOW_CARDINALITY, CodeDetector, CodeRules
from harness.datasets.columns.conversion import BOOLEAN_VALUES, parse_cell
from harness.datasets.limits import MAX_EXACT_INTEGER
from harness.datasets.options import ColumnKind, Reading
from harness.datasets.reader import CellError, TimestampColumn
from harness.datasets.schema import NOTATIONS, Column

_SPREADSHEET_ERRORS = frozenset({"#DIV/0!", "#VALUE!", "#REF!", "#NUM!", "#NAME?"})
_MAY_BE_PARSEABLE = re.compile("[0-9]|inf|true|false", re.IGNORECASE)
_ENTRY_BYTES = 120  # A distinct cell's overhead in the dictionaries of the profiler and the converter.


class TooManyValuesError(Exception):
    """The column needs all of its distinct cells, and they do not fit."""


@dataclass(eq=False)
class TokenGroup:
    value_id_by_notation: dict[str, int]
    """For each notation that parses these cells, an id. Two notations have the same id if they give the same value."""
    unit: str
    first_cell: str
    first_row: int
    cell_count: int = 0
    distinct_count: int = 0
    """An overestimate once the profiler has dropped its tokens."""


class ColumnProfiler:
    def __init__(
        self,
        decimal_mark: str | None,
        reading: Reading,
        *,
        parse_dates: bool = True,
        kind: ColumnKind | None = None,
        training_column: Column | None = None,
        code_rules: CodeRules | None = None,
    ) -> None:
        """`decimal_mark` is that of the rest of the file, and disambiguates cells such as 1,234.

        `kind` or `training_column` fixes the kind. With `code_rules`, a column of numbers is text if they are codes.
        """
        self.code_detector = None if code_rules is None else CodeDetector(code_rules)
        self._decimal_mark, self._parses_dates, self._training_column = decimal_mark, parse_dates, training_column
        self._given_kind = training_column.kind if training_column else kind
        self._given_notations: dict[ColumnKind, str | None] = {"number": reading.decimal, "date": reading.date_order}
        self._groups: dict[object, TokenGroup] = {}
        self._group_by_token: dict[str, TokenGroup | None] = {}
        self._conflicting_orders: dict[str, set[str]] | None = None
        """For each field order that parses all timestamp chunks, the orders that give different values."""
        self._has_all_tokens = self._are_plain_numbers = True
        self._has_large_value = self._could_merge = self._has_spreadsheet_error = False
        self.numeric_cell_count = self.size_bytes = 0
        """The caller counts the cells that come as numbers, for all columns at once."""

    def add_timestamps(self, cells: TimestampColumn) -> None:
        """Narrow the possible field orders to those that also parse `cells`."""
        previous_conflicts = (
            {order: set[str]() for order in FIELD_ORDERS}
            if self._conflicting_orders is None
            else self._conflicting_orders
        )
        self._conflicting_orders = {
            order: previous_conflicts[order].union(
                other for other, other_values in cells.seconds_by_order.items() if other_values is not values
            )
            for order, values in cells.seconds_by_order.items()
            if order in previous_conflicts
        }

    def classify_token(self, cell: str, find_row: Callable[[], int]) -> TokenGroup | None:
        """Return the group of `cell`, or None if it is missing. The caller updates the group's `cell_count`."""
        if cell in self._group_by_token:
            return self._group_by_token[cell]
        group = None if cell.lower() in MISSING_IN_NUMBERS else self._add_token(cell, find_row)
        if self._has_all_tokens:
            self._group_by_token[cell] = group
            self.size_bytes += getsizeof(cell) + _ENTRY_BYTES
        return group

    def _add_token(self, cell: str, find_row: Callable[[], int]) -> TokenGroup:
        unit, value_id_by_notation = self._parse_token(cell) if _MAY_BE_PARSEABLE.search(cell) else ("", {})
        self._has_spreadsheet_error |= cell in _SPREADSHEET_ERRORS
        self._are_plain_numbers = self._are_plain_numbers and parse_plain_number(cell) is not None
        if self.code_detector:
            self.code_detector.add_cells([cell])
        key = (unit, *value_id_by_notation.items())
        if (group := self._groups.get(key)) is None:
            group = self._groups[key] = TokenGroup(value_id_by_notation, unit, cell, find_row())
        group.distinct_count += 1
        return group

    def _parse_token(self, cell: str) -> tuple[str, dict[str, int]]:
        """Return the `unit` and the `value_id_by_notation` of the group of `cell`."""
        values = {
            decimal_mark: value
            for decimal_mark in DECIMAL_MARKS
            if (value := parse_number(cell, decimal_mark)) is not None
        }
        unit = extract_unit(cell) if values else ""
        if self._training_column and cell.lower() in BOOLEAN_VALUES:
            values = dict.fromkeys(DECIMAL_MARKS, BOOLEAN_VALUES[cell.lower()])
        is_date = not values and self._parses_dates
        if is_date:
            values = {order: value for order in FIELD_ORDERS if (value := parse_timestamp(cell, order)) is not None}
        for value in set(values.values()):
            is_large = value.copy_abs() >= MAX_EXACT_INTEGER
            self._has_large_value |= is_large
            # Values that are each the shortest form of their float64 cannot share one.
            self._could_merge |= (is_large or is_date) and value != Decimal(repr(float(value)))
        return unit, {notation: list(values.values()).index(value) for notation, value in values.items()}

    @property
    def can_drop_tokens(self) -> bool:
        """Whether the cells so far are numbers or dates, too varied to be labels."""
        return len(self._group_by_token) > MAX_LOW_CARDINALITY and not self.is_text

    @property
    def is_text(self) -> bool:
        """Whether the cells so far make this a text column."""
        return not self.numeric_cell_count and self._conflicting_orders is None and self._infer_kind() == "text"

    def drop_tokens(self) -> None:
        """Free the distinct tokens. If they are needed later, TooManyValuesError is raised."""
        self._group_by_token, self._has_all_tokens, self.size_bytes = {}, False, 0

    def needs_text_pass(self) -> bool:
        """Return whether the cells that came as numbers or dates must be read again as text, for a uniform view."""
        if self._conflicting_orders is not None:
            is_mixed = (
                self._groups
                or self.numeric_cell_count
                or not self._parses_dates
                or self._given_kind not in (None, "date")
            )
            return bool(is_mixed) or self._resolve_date_order() is None
        if not self.numeric_cell_count or not (self._groups or self._given_kind == "date"):
            return False
        groups = list(self._groups.values())
        # Under 5% of the cells cannot make a column text, so those that are not numbers are already errors.
        is_number = 20 * sum(group.cell_count for group in groups) < self.numeric_cell_count
        if self._given_kind == "number" or (is_number and not self._given_kind):
            self._reject_groups(
                [group for group in groups if group.value_id_by_notation.keys().isdisjoint(DECIMAL_MARKS)], "number"
            )
        return True

    def _resolve_date_order(self) -> str | None:
        """Return the field order of the cells that came as dates, or None if it is ambiguous."""
        alternatives, preferred = self._conflicting_orders or {}, self._get_preferred_notation("date")
        if preferred in alternatives or self._given_notations["date"]:
            return preferred if preferred in alternatives else None
        return next((order for order in alternatives if alternatives[order].isdisjoint(alternatives)), None)

    def infer_column(self) -> Column:
        """Return the column's kind, notation and labels, or raise CellError at its first invalid cell."""
        if self.numeric_cell_count:
            return self._training_column or Column("number", self._decimal_mark or ".")
        if order := self._resolve_date_order():
            return Column("date", order)
        kind = self._infer_kind()
        if kind == "text":
            return Column("text", "", self._list_categories())
        notation = self._resolve_notation(kind)
        if self._training_column:
            return self._training_column._replace(notation=notation)
        if kind == "number" and self._are_codes(Column(kind, notation)):
            return Column("text", "", self._list_categories())
        labels = self.list_exact_values(Column(kind, notation)) if self._has_all_tokens or self._could_merge else ()
        return Column(kind, notation, labels if len(set(map(float, labels))) < len(labels) else ())

    def _are_codes(self, column: Column) -> bool:
        if not (self.code_detector and self.code_detector.may_be_codes):
            return False
        if not self._has_all_tokens:
            raise TooManyValuesError("numbers that may be codes (--type resolves that)")
        return self.code_detector.are_codes(self._list_present_cells(), lambda cell: parse_cell(cell, column))

    def _list_present_cells(self) -> list[str]:
        return [cell for cell, group in self._group_by_token.items() if group]

    @property
    def has_few_recurring_values(self) -> bool:
        """Whether the cells that came as text have at most 32 distinct values, and three cells for each."""
        cell_count = sum(group.cell_count for group in self._groups.values())
        return (
            0 < sum(group.distinct_count for group in self._groups.values()) <= min(MAX_LOW_CARDINALITY, cell_count / 3)
        )

    def list_numeric_tokens(self, column: Column) -> tuple[str, ...]:
        """Return the tokens in numeric order, or () if two have the same value or none came as text."""
        cells = self._list_present_cells()
        cell_by_value = {value: cell for cell in cells if (value := parse_cell(cell, column)) is not None}
        is_one_to_one = self._has_all_tokens and len(cell_by_value) == len(cells)
        return tuple(cell for _, cell in sorted(cell_by_value.items())) if is_one_to_one else ()

    def list_exact_values(self, column: Column) -> tuple[str, ...]:
        """Return the distinct values in order, where float64 may not show them exactly."""
        if column.kind == "text":
            return column.labels
        if column.kind == "number" and not self._has_large_value:
            return ()
        if not self._has_all_tokens:
            raise TooManyValuesError("values that float64 could merge, so they must be ranked")
        values = (parse_cell(cell, column) for cell in self._list_present_cells())
        return tuple(map(str, sorted({value for value in values if value is not None})))

    def _list_parseable_groups(self, notation: str) -> list[TokenGroup]:
        return [group for group in self._groups.values() if notation in group.value_id_by_notation]

    def _find_best_notation(self, kind: ColumnKind) -> str:
        def score_notation(notation: str) -> tuple[int, bool]:
            return sum(
                group.distinct_count for group in self._list_parseable_groups(notation)
            ), notation == self._get_preferred_notation(kind)

        return max(NOTATIONS[kind], key=score_notation)

    def _get_preferred_notation(self, kind: ColumnKind) -> str | None:
        if given_notation := self._given_notations[kind]:
            return given_notation
        training_notation = self._training_column.notation if self._training_column else None
        # A point is also the default for a column with no decimal mark, so it is no evidence.
        return (
            training_notation
            if kind == "date"
            else self._decimal_mark or (training_notation if training_notation == "," else None)
        )

    def _infer_kind(self) -> ColumnKind:
        if self._given_kind:
            return self._given_kind
        if not any(group.value_id_by_notation for group in self._groups.values()):
            return "text"
        if self._is_majority(self._list_parseable_groups(self._find_best_notation("number"))):
            return "number"
        return "date" if self._is_majority(self._list_parseable_groups(self._find_best_notation("date"))) else "text"

    def _is_majority(self, parsed_groups: list[TokenGroup]) -> bool:
        """Return whether the cells outside `parsed_groups` are errors, rather than evidence of a text column."""
        cell_count = sum(group.cell_count for group in self._groups.values())
        distinct_count = sum(group.distinct_count for group in self._groups.values())
        unparsed_count = cell_count - sum(group.cell_count for group in parsed_groups)
        # A few recurring labels, such as 2, 3, 4 and 5+, are categories even if most look like numbers.
        are_labels = (
            self.has_few_recurring_values
            and unparsed_count >= max(2, cell_count / 20)
            and not self._has_spreadsheet_error
        )
        is_majority = (
            2 * unparsed_count <= cell_count
            or 2 * sum(group.distinct_count for group in parsed_groups) > distinct_count
        )
        return bool(parsed_groups) and not are_labels and is_majority

    def _resolve_notation(self, kind: ColumnKind) -> str:
        """Return the notation that parses every cell, or raise CellError if there is none or it is ambiguous."""
        groups, best = list(self._groups.values()), self._given_notations[kind] or self._find_best_notation(kind)
        self._reject_groups([group for group in groups if best not in group.value_id_by_notation], kind)
        alternatives = [
            alternative
            for alternative in NOTATIONS[kind]
            if len(self._list_parseable_groups(alternative)) == len(groups)
        ]
        # 1.234 has a decimal point unless something shows a decimal comma, as when it comes as a number.
        is_unambiguous = best == self._get_preferred_notation(kind) or (best == "." and self._are_plain_numbers)
        for alternative in () if is_unambiguous else alternatives:
            if outlier := next(
                (
                    group
                    for group in groups
                    if group.value_id_by_notation[alternative] != group.value_id_by_notation[best]
                ),
                None,
            ):
                ambiguity, fix = _AMBIGUITY_MESSAGES[kind]
                raise CellError(outlier.first_row, f"{ambiguity}, and no other cell resolves it; give {fix}")
        if outlier := next((group for group in groups if group.unit != groups[0].unit), None):
            cause = f"is not in the same unit as {groups[0].first_cell!r} above it; write the column in one unit"
            raise CellError(outlier.first_row, cause)
        return best

    def _list_categories(self) -> tuple[str, ...]:
        if not self._has_all_tokens:
            raise TooManyValuesError("text")
        labels = {cell for cell in self._group_by_token if cell.lower() not in MISSING_IN_TEXT}
        # Beside EU and AS, or DE and ZA, NA is a region code.
        if len(labels) == 1 or not all(len(label) == 2 and label.isalpha() and label.isupper() for label in labels):
            labels.discard("NA")
        return tuple(sorted(labels))

    def _reject_groups(self, invalid_groups: Sequence[TokenGroup], kind: ColumnKind) -> None:
        if not invalid_groups:
            return
        invalid_count = sum(group.cell_count for group in invalid_groups)
        count_note = f" ({invalid_count:,} cells are not)" if invalid_count > 1 else ""
        if self._given_notations[kind] and not invalid_groups[0].value_id_by_notation.keys().isdisjoint(
            NOTATIONS[kind]
        ):
            raise CellError(
                invalid_groups[0].first_row,
                f"is not a {kind} in the given form, {self._given_notations[kind]!r}{count_note}",
            )
        if self._given_kind:
            raise CellError(
                invalid_groups[0].first_row, f"is not a {kind}{count_note}; correct it, or empty it to mark it missing"
            )
        raise CellError(
            invalid_groups[0].first_row,
            f"is not a {kind} like the rest of the column{count_note}; correct it, empty it to mark it missing, "
            "or give --type COLUMN=text or dataset.types",
        )


_AMBIGUITY_MESSAGES = {
    "number": ("could have a decimal mark or a thousands separator", "--decimal or dataset.decimal"),
    "date": ("does not show which is the day and which the month", "--date-order or dataset.date_order"),
}
