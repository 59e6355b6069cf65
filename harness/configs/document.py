"""An unvalidated config: nested mappings, addressed by dotted keys, and the source location of each key."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, MappingNode, SequenceNode

from harness.configs.constraints import FILE_KEYS, MUTUALLY_EXCLUSIVE_KEYS
from harness.configs.files import EXPERIMENTS_DIRECTORY, parse_yaml, read_yaml_text
from harness.configs.yaml_limits import MAX_DEPTH, MAX_VALUES
from harness.errors import InputError

_MAX_KEY_DEPTH = 4

type Grid = dict[str, Any]
"""The list of values of each swept key."""


@dataclass
class Document:
    """A config's values and sweep grids. The files that it names are relative to `directory`."""

    values: dict[str, Any]
    """All settings except the sweep."""
    grids: list[Grid]
    locations: dict[str, str]
    """Where each dotted key was set. An axis is under `sweep.GRID.KEY`, and the file itself under the empty key."""
    directory: Path
    overrides: dict[str, Any] = field(default_factory=dict)
    """The value of each key that an argument has set, and no later argument has replaced."""

    def create_error(self, key: str, cause: str, grid_index: int = 0) -> InputError:
        """Return an InputError at the location that set `key`, or else its nearest ancestor."""
        parts = key.split(".")
        ancestors = [".".join(parts[:length]) for length in range(len(parts), -1, -1)]
        names = (candidate for name in ancestors for candidate in (f"sweep.{grid_index}.{name}", name))
        location = next(self.locations[name] for name in names if name in self.locations)
        return InputError(f"{location}: {key}: {cause}" if key else f"{location}: {cause}")

    def apply_override(self, text: str) -> None:
        """Apply `key=value`. A list sweeps the key, `null` unsets it, and any other value fixes it.

        It replaces the file's settings within `key`. Earlier overrides within `key` still apply.
        """
        key, equals, value_text = text.partition("=")
        location = f"argument {text if len(text) <= 200 else text[:199] + '…'!r}"
        if not (key and equals):
            raise InputError(f"{location}: an override has the form key=value, as in forest.trees=10")
        key, value = key.strip().removeprefix("sweep."), parse_yaml(value_text, location, show_line_numbers=False)
        _check_depth(key, location)
        if key == "dataset.path" and isinstance(value, str) and os.path.exists(value):  # noqa: PTH110 (it never raises)
            self.directory = Path()
        self._remove_conflicting_overrides(key, value, location)
        nested = [(name, item, self.locations[name]) for name, item in self.overrides.items() if is_within(name, key)]
        for override in [(key, value, location), *nested]:
            self._set_override(*override)

    def _remove_conflicting_overrides(self, key: str, value: Any, location: str) -> None:
        """Forget the earlier overrides that `key=value` replaces. A sweep can be replaced only through the same key."""
        self.overrides.pop(key, None)
        for earlier_key, earlier_value in list(self.overrides.items()):
            if not _is_replaced_by(earlier_key, key, value):
                continue
            if isinstance(earlier_value, list):
                raise InputError(
                    f"{location}: it would replace the sweep of {self.locations[earlier_key]}; drop one of them"
                )
            del self.overrides[earlier_key]

    def _set_override(self, key: str, value: Any, location: str) -> None:
        self.overrides = {name: item for name, item in self.overrides.items() if name != key} | {key: value}
        self.locations = {name: entry for name, entry in self.locations.items() if not is_within(name, key)} | {
            key: location
        }
        if value is None and get_value(self.values, key) is not None:
            self.values = copy_without_key(self.values, key)
        elif not isinstance(value, list) and (value is not None or not any(key in grid for grid in self.grids)):
            self.values = copy_with_value(self.values, key, value)
        for grid_index, grid in enumerate(self.grids):
            for axis in list(grid):
                if is_replaced_by_key(axis, key):
                    del grid[axis], self.locations[f"sweep.{grid_index}.{axis}"]
            if isinstance(value, list) or any(is_within(key, axis) for axis in grid):
                grid[key] = value if isinstance(value, list) else [value]
                self.locations[f"sweep.{grid_index}.{key}"] = location


def _is_replaced_by(earlier_key: str, key: str, value: Any) -> bool:
    """Whether `key=value`, or any value of its sweep, sets `earlier_key` or an alternative to it."""
    if not is_within(earlier_key, key):
        return is_replaced_by_key(earlier_key, key)
    conflicting_keys = [
        conflicting_key.removeprefix(f"{key}.") for conflicting_key in (earlier_key, *_list_alternatives(earlier_key))
    ]
    sections = value if isinstance(value, list) else [value]
    return any(
        get_value(section, conflicting_key) is not None for section in sections for conflicting_key in conflicting_keys
    )


def read_document(path: Path, overrides: Sequence[str] = ()) -> Document:
    """Read the config file at `path`, and apply the `key=value` `overrides`."""
    text = read_yaml_text(path)
    values = parse_yaml(text, str(path))
    if not isinstance(values, dict):
        raise InputError(f"{path}: a config is a YAML mapping with the keys dataset, forest, machine and sweep")
    locations = {"": str(path)} | {
        key: f"{path}, line {line}" for key, line in _iter_key_lines(YAML(typ="safe").compose(text))
    }
    return _build_document(values, locations, path.parent, overrides)


def find_document(name: str | os.PathLike[str], overrides: Sequence[str] = ()) -> Document:
    """Read the file `name`, or else the shipped experiment of that name: `fig6` is experiments/fig6.yaml."""
    path, shipped_paths = Path(name).expanduser(), {file.stem: file for file in EXPERIMENTS_DIRECTORY.glob("*.yaml")}
    return read_document(path if path.is_file() else shipped_paths.get(str(path), path), overrides)


def create_document(values: Mapping[str, Any], overrides: Sequence[str] = ()) -> Document:
    """Return the document of a Python mapping. It may contain paths, tuples, ranges, and numpy scalars and arrays."""

    def to_json_value(value: Any) -> Any:
        if isinstance(value, range) and value[MAX_VALUES:]:
            raise InputError(f"config: a range may have at most {MAX_VALUES:,} values")
        if isinstance(value, range) or hasattr(value, "tolist"):
            return list(value) if isinstance(value, range) else value.tolist()
        return os.fspath(value)

    try:
        return _build_document(
            json.loads(json.dumps(dict(values), default=to_json_value)), {"": "config"}, Path(), overrides
        )
    except TypeError, ValueError:
        raise InputError("config: it may hold only mappings, lists, texts, numbers, booleans, paths and None") from None
    except RecursionError:
        raise InputError("config: it is nested too deeply") from None


def _build_document(
    values: dict[str, Any], locations: dict[str, str], directory: Path, overrides: Sequence[str]
) -> Document:
    sweep = values.pop("sweep", None) or {}
    document = Document(values, [], locations, directory)
    for grid_index, grid in enumerate(sweep if isinstance(sweep, list) else [sweep]):
        if not isinstance(grid, dict):
            raise document.create_error(
                "sweep", "must map keys to lists of values, as in `builder: [baseline, combined]`"
            )
        document.grids.append({})
        for key, axis_values in _flatten_mapping(grid):
            _check_depth(key, locations.get("sweep", locations[""]))
            if key in document.grids[-1]:
                raise document.create_error(key, "is swept twice", grid_index)
            document.grids[-1][key] = axis_values
            locations.setdefault(
                f"sweep.{grid_index}.{key}", locations.get(f"sweep.{key}", locations.get("sweep", locations[""]))
            )
    for override in overrides:
        document.apply_override(override)
    return document


def _check_depth(key: str, location: str) -> None:
    if key.count(".") >= MAX_DEPTH:
        raise InputError(f"{location}: a dotted key may be at most {MAX_DEPTH} levels deep")


def is_within(key: str, section: str) -> bool:
    """Return whether the dotted `key` is `section` or one of its descendants."""
    return key == section or key.startswith(f"{section}.")


def is_replaced_by_key(key: str, later_key: str) -> bool:
    """Return whether setting `later_key` discards the value of `key`."""
    return any(is_within(key, replaced) for replaced in (later_key, *_list_alternatives(later_key)))


def get_value(values: Any, key: str) -> Any:
    """Return the value of a dotted key in nested mappings, or None if it is not set."""
    for name in key.split("."):
        values = values.get(name) if isinstance(values, dict) else None
    return values


def copy_without_key(values: dict[str, Any], key: str) -> dict[str, Any]:
    """Return a copy in which the dotted key is not set."""
    name, _, rest = key.partition(".")
    if not rest:
        return {other: value for other, value in values.items() if other != name}
    return values | {name: copy_without_key(values[name], rest)} if isinstance(values.get(name), dict) else values


def copy_with_value(values: dict[str, Any], key: str, value: Any) -> dict[str, Any]:
    """Return a copy in which the dotted key is set, and the keys that it excludes are cleared."""
    cleared = _list_alternatives(key)
    if cleared and is_within(key, "dataset") and key != "dataset.path":
        cleared += [f"dataset.{name}" for name in FILE_KEYS]
    for other in cleared if value is not None else ():
        values = _set_nested_value(values, other.split("."), None)
    return _set_nested_value(values, key.split("."), value)


def _list_alternatives(key: str) -> list[str]:
    groups = [group for group in MUTUALLY_EXCLUSIVE_KEYS if any(is_within(key, member) for member in group)]
    return [member for group in groups for member in group if not is_within(key, member)]


def _set_nested_value(section: Any, parts: list[str], value: Any) -> dict[str, Any]:
    """A scalar section is short for the mapping with that `name`, so that `device: hdd` can take `device.rpm`."""
    if not isinstance(section, dict):
        section = {} if section is None else {"name": section}
    return {**section, parts[0]: _set_nested_value(section.get(parts[0]), parts[1:], value) if parts[1:] else value}


def _flatten_mapping(mapping: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in mapping.items():
        if isinstance(value, dict) and prefix.count(".") < _MAX_KEY_DEPTH:
            yield from _flatten_mapping(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _iter_key_lines(node: Any, prefix: str = "") -> Iterator[tuple[str, int]]:
    if isinstance(node, SequenceNode) and prefix == "sweep.":
        for grid_index, grid in enumerate(node.value):
            yield from _iter_key_lines(grid, f"sweep.{grid_index}.")
    elif isinstance(node, MappingNode) and prefix.count(".") <= _MAX_KEY_DEPTH:
        for key, value in node.value:
            yield f"{prefix}{key.value}", key.start_mark.line + 1
            if value.start_mark.index > key.start_mark.index:  # An alias has the marks of its anchor.
                yield from _iter_key_lines(value, f"{prefix}{key.value}.")
