"""The column names, kinds and categories that a model stores, so that prediction reads a file as training did."""

from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from functools import cached_property
from itertools import pairwise
from typing import Any, Literal, NamedTuple, Self

from harness.datasets.cells.dates import FIELD_ORDERS
from harness.datasets.cells.notation import DECIMAL_MARKS
from harness.datasets.options import ColumnKind

NOTATIONS: dict[ColumnKind, tuple[str, ...]] = {"number": DECIMAL_MARKS, "date": FIELD_ORDERS, "text": ("",)}
_VERSION = 2
type AbsentEntries = Literal["zero", "missing", "unknown"]


class Column(NamedTuple):
    """The kind of one column, and what is needed to convert its cells to float64."""

    kind: ColumnKind
    notation: str = ""
    """The decimal mark of numbers, or the field order of dates."""
    labels: tuple[str, ...] = ()
    """The categories of text, in order. Numbers and dates have labels only where float64 would merge two of them:
    these are the exact values, and the column stores ranks among them."""


@dataclass(frozen=True)
class Schema:
    feature_names: tuple[str, ...]
    target_name: str
    classes: tuple[str, ...]
    """Empty for regression."""
    columns: tuple[Column, ...]
    """One for each feature."""
    decimal_mark: str | None = None
    """The decimal mark detected in the training file, if any."""
    order: tuple[str, ...] = ()
    """The names of all the training file's columns, if there was such a file."""
    has_header: bool = True
    version: int = _VERSION
    """Under version 1, any equal number matches a category in a prediction, as 3.10 does 3.1, and 007 does 7."""
    absent_entries: AbsentEntries = "zero"
    """What an entry that a sparse row omits means. It is not stored, since only imported models set it."""

    @property
    def column_names(self) -> tuple[str, ...]:
        """The names of all columns, in the training file's order if there was one."""
        return self.order or (*self.feature_names, self.target_name)

    @cached_property
    def names_by_column_count(self) -> dict[int, tuple[str, ...]]:
        """The column names to assume for a file without a header, keyed by its column count."""
        orders = (
            self.feature_names,
            tuple(name for name in self.column_names if name != self.target_name),
            self.column_names,
        )
        return {len(order): order for order in orders}

    def to_json(self) -> dict[str, Any]:
        """Return the schema as a JSON-serializable dict."""
        return {
            "version": self.version,
            "features": [
                {"name": name, "kind": column.kind, "notation": column.notation, "labels": list(column.labels)}
                for name, column in zip(self.feature_names, self.columns, strict=True)
            ],
            "target": self.target_name,
            "classes": list(self.classes),
            "decimal_mark": self.decimal_mark,
            "order": list(self.order),
            "has_header": self.has_header,
        }

    @classmethod
    def from_json(cls, document: object) -> Self:
        """Parse the result of `to_json`. Any other `document` raises ValueError."""
        if isinstance(document, dict):
            version = document.get("version")
            _require_valid(type(version) is int and 1 <= version <= _VERSION, f"its version is not 1 to {_VERSION}")
            document = {"order": [], "has_header": True} | document
        keys = "version features target classes decimal_mark order has_header"
        version, features, target, classes, decimal_mark, order, has_header = _get_required_fields(document, keys)
        _require_valid(isinstance(features, list) and len(features) > 0, "it has no list of features")
        fields = [_get_required_fields(feature, "name kind notation labels") for feature in features]
        names = _parse_unique_strings([*(name for name, *_ in fields), target], "column names")
        _require_valid(all(names), "a column has no name")
        _require_valid(len(_parse_unique_strings(classes, "classes")) != 1, "it has only one class")
        _require_valid(decimal_mark in (None, *DECIMAL_MARKS), "its decimal mark is unknown")
        _require_valid(
            isinstance(order, list) and all(isinstance(name, str) for name in order), "its order is not text"
        )
        _require_valid(not order or set(names) <= set(order), "its order lacks a column")
        _require_valid(isinstance(has_header, bool), "it does not say whether there was a header")
        columns = tuple(_parse_column(*feature) for feature in fields)
        return cls(names[:-1], target, tuple(classes), columns, decimal_mark, tuple(order), has_header, version)


def _parse_column(name: str, kind: Any, notation: Any, labels: Any) -> Column:
    _require_valid(isinstance(kind, str) and kind in NOTATIONS, f"the kind of {name!r} is unknown")
    _require_valid(notation in NOTATIONS[kind], f"the notation of {name!r} is unknown")
    texts = _parse_unique_strings(labels, f"labels of {name!r}")
    _require_valid(
        kind == "text" or _are_strictly_increasing(texts), f"the labels of {name!r} are not increasing numbers"
    )
    return Column(kind, notation, texts)


def _are_strictly_increasing(labels: tuple[str, ...]) -> bool:
    try:
        values = list(map(Decimal, labels))
    except InvalidOperation:
        return False
    return not any(value.is_nan() for value in values) and all(low < high for low, high in pairwise(values))


def _get_required_fields(document: Any, keys: str) -> list[Any]:
    _require_valid(isinstance(document, dict) and set(document) == set(keys.split()), f"expected the keys {keys}")
    return [document[key] for key in keys.split()]


def _parse_unique_strings(document: Any, description: str) -> tuple[str, ...]:
    _require_valid(
        isinstance(document, list) and all(isinstance(text, str) for text in document),
        f"the {description} are not text",
    )
    _require_valid(len(set(document)) == len(document), f"the {description} repeat")
    return tuple(document)


def _require_valid(condition: bool, cause: str) -> None:
    if not condition:
        raise ValueError(f"malformed schema: {cause}")
