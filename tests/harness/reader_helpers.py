"""Helpers that the reader's tests share."""

import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from harness.datasets import Reading, open_like, open_table
from harness.datasets.summary import summarize_file
from harness.errors import InputError


@contextmanager
def write_temporary_file(content):
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "table")
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        yield path


def read_content(content, target="label", task=None, ignore=(), **reading):
    """Return the schema, the features and the target."""
    with (
        write_temporary_file(content) as path,
        open_table(path, target, task, ignore=ignore, reading=Reading(**reading)) as table,
    ):
        return table.schema, *(np.concatenate(parts) for parts in zip(*table.blocks(), strict=True))


def read_as_lists(*arguments, **options):
    """Return the features, the target and the class count: all that a forest's hash depends on."""
    schema, features, target = read_content(*arguments, **options)
    return np.where(np.isnan(features), None, features).tolist(), target.tolist(), len(schema.classes)


def read_with_schema(content, schema, **reading):
    with write_temporary_file(content) as path, open_like(path, schema, reading=Reading(**reading)) as table:
        return np.concatenate(list(table.blocks()))


def build_feature_csv(cells, name="x", line_end="\n"):
    """Return CSV text with `cells` in the column `name`, beside alternating labels."""
    rows = (f"{cell};{'ab'[row % 2]}" for row, cell in enumerate(cells))
    return line_end.join([f"{name};label", *rows, ""])


def capture_input_error(*arguments, reader=read_content, **options):
    """Return the message of the InputError that `reader` raises, without the file's name."""
    with pytest.raises(InputError) as raised:
        reader(*arguments, **options)
    assert "\n" not in str(raised.value)
    return str(raised.value).partition("/table")[2]


def check_reader_invariants(content, target, format_name):
    """Assert that `content` gives a one-line error, or a table. One in `format_name` must predict identically."""
    try:
        with write_temporary_file(content) as path:
            has_format = summarize_file(path, target)["format"] == format_name
        schema, features, labels = read_content(content, target)
    except InputError as error:
        assert "\n" not in str(error)  # noqa: PT017
        return
    assert features.shape == (len(labels), len(schema.feature_names))
    if has_format:
        np.testing.assert_array_equal(read_with_schema(content, schema), features)
