import hashlib
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy import inf, nan
from numpy.testing import assert_array_equal

from harness.datasets import open_like, open_table, read_table
from harness.errors import InputError


@pytest.fixture
def write_parquet(tmp_path):
    def write_parquet(columns, **options):
        path = tmp_path / "it's [a]*.parquet"
        pq.write_table(pa.table(columns), path, **options)
        return path

    return write_parquet


@pytest.mark.parametrize("row_group_size", [1, 3])
@pytest.mark.parametrize(
    ("cells", "arrow_type", "values"),
    [
        ([True, None, False], pa.bool_(), [1, nan, 0]),
        ([-128, None, 7], pa.int8(), [-128, nan, 7]),
        ([2**53 + 1, None, 2**53], pa.int64(), [1, nan, 0]),
        ([2**64 - 1, 5, 2**64 - 2], pa.uint64(), [2, 0, 1]),
        ([2**60, None, 1], pa.int64(), [2**60, nan, 1]),
        ([0.5, None, inf], pa.float32(), [0.5, nan, inf]),
        ([1e300, nan, None], pa.float64(), [1e300, nan, nan]),
        ([Decimal("0.070"), None, Decimal("-1.234")], pa.decimal128(9, 3), [0.07, nan, -1.234]),
        ([date(1970, 1, 2), None, date(1969, 12, 31)], pa.date32(), [86_400, nan, -86_400]),
        ([1_700_000_000_123_456_000, None, 0], pa.timestamp("ns", "Europe/Oslo"), [1_700_000_000.123456, nan, 0]),
        ([1500, None, 0], pa.timestamp("ms"), [1.5, nan, 0]),
        ([time(1), None, time(0)], pa.time32("ms"), [3600, nan, 0]),
        ([timedelta(minutes=1), None, timedelta()], pa.duration("us"), [60, nan, 0]),
        (["Oslo", None, " Bern"], pa.large_string(), [1, nan, 0]),
        (["Oslo", "?", "Bern"], pa.dictionary(pa.int8(), pa.string()), [1, nan, 0]),
        (["10", None, "9"], pa.string(), [10, nan, 9]),
        ([None] * 3, pa.null(), [nan] * 3),
    ],
)
def test_each_type_converts_to_the_expected_values(write_parquet, cells, arrow_type, values, row_group_size):
    path = write_parquet({"a.b": pa.array(cells, arrow_type), "label": [3, 3, 1]}, row_group_size=row_group_size)
    dataset = read_table(path, "LABEL")
    assert_array_equal(dataset.features[:, 0], values)
    assert (dataset.target.tolist(), dataset.classes) == ([1, 1, 0], ("1", "3"))
    assert dataset.source == {"file": path.name, "sha256": hashlib.sha256(path.read_bytes()).hexdigest()}


def test_csv_and_parquet_of_one_table_are_interchangeable(tmp_path):
    frame = pd.DataFrame(
        {
            "size": [0.1, nan, 3],
            "id": [2**53 + 1, 2**53, 1],
            "flag": [True, False, True],
            "town": pd.Categorical(["Oslo", None, "Bern"], ["Rome", "Oslo", "Bern"]),
            "seen": [datetime(2024, 2, 1, 8, 30, 0, 123_456, UTC), None, datetime(1999, 1, 1, 0, 0, 0, 1, UTC)],
            "label": [date(2024, 1, 1), date(2024, 1, 2), date(2024, 1, 1)],
        },
        index=[7, 3, 5],
    )
    paths = tmp_path / "table.csv", tmp_path / "table.parquet"
    frame.to_csv(paths[0], index=False)
    frame.to_parquet(paths[1])
    expected = read_table(paths[0], "label")
    for training_path, prediction_path in (paths, paths[::-1]):
        with open_table(training_path, "label") as table, open_like(prediction_path, table.schema) as prediction_table:
            assert (table.schema.feature_names, table.schema.classes) == (expected.feature_names, expected.classes)
            assert_array_equal(np.concatenate([block for block, _ in table.blocks()]), expected.features)
            assert_array_equal(np.concatenate(list(prediction_table.blocks())), expected.features)


def test_columns_whose_pages_do_not_fit_together_stay_aligned(write_parquet):
    values = np.random.default_rng(0).random((150_000, 8))
    path = write_parquet({f"x{index}": values[:, index] for index in range(8)})
    with open_table(path, "x7", memory_bytes=32 * 2**20) as table:
        assert_array_equal(np.concatenate([np.column_stack(block) for block in table.blocks()]), values)


@pytest.mark.parametrize("cells", [[[1], [2]], [{"x": 1, "y": 2}] * 2, [b"a", b"b"]])
def test_a_nested_or_binary_column_is_named_and_can_be_ignored(write_parquet, cells):
    path = write_parquet({"odd": cells, "x": [5, 6], "label": ["a", "b"]})
    with pytest.raises(InputError, match=r"column 'odd': its type, .* is not a number, a date or text"):
        read_table(path, "label")
    with open_table(path, "label", ignore=["odd"]) as table:
        assert [block.tolist() for block, _ in table.blocks()] == [[[5], [6]]]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"x": [1, 2], "label": [1, None]}, "row 2, column 'label': '' marks a missing target"),
        ({"x": ["1", "2", "x"], "label": [1, 2, 1]}, "row 3, column 'x': 'x' is not a number"),
        ({"x": [1], "labels": [1]}, "did you mean 'labels'"),
        ({"label": [1, 2]}, "there is no feature column"),
        ({"x": pa.array([], pa.int64()), "label": pa.array([], pa.int64())}, "there are no rows"),
    ],
)
def test_an_invalid_table_gets_the_location_and_the_cause(write_parquet, columns, message):
    with pytest.raises(InputError, match=message):
        read_table(write_parquet(columns), "label")


@pytest.mark.parametrize("stop_offset", [4, 100, -1])
def test_a_truncated_file_is_refused(write_parquet, stop_offset):
    path = write_parquet({"x": range(100), "label": [0, 1] * 50})
    path.write_bytes(path.read_bytes()[:stop_offset])
    with pytest.raises(InputError, match="the Parquet data is truncated or corrupt"):
        read_table(path, "label")
