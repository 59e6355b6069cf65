import json
import os
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy import nan
from numpy.testing import assert_array_equal

from harness.datasets import Schema, limits, open_like, open_table, read_table, table
from harness.errors import InputError
from tests.harness.reader_helpers import build_feature_csv

SMALL_MEMORY_BYTES = 48 * 2**20
build_crlf_csv = partial(build_feature_csv, line_end="\r\n")
TRAINING = "size,town,day,label\n1.5,Oslo,25/1/1970,yes\n2,Bern,1/1/1970,no\n"


@pytest.fixture
def write_file(tmp_path):
    def write_file(text, name="table.csv"):
        (tmp_path / name).write_bytes(text.encode())
        return tmp_path / name

    return write_file


def override_budget(monkeypatch, **changes):
    monkeypatch.setattr(
        table, "allocate_budget", lambda *arguments: limits.allocate_budget(*arguments)._replace(**changes)
    )


def read_result_or_error(path, **options):
    try:
        with open_table(path, "label", **options) as opened_table:
            features, target = (np.concatenate(parts) for parts in zip(*opened_table.blocks(), strict=True))
            return opened_table.schema, features.tobytes(), target.tolist()
    except InputError as error:
        return str(error)


def read_schema(path):
    with open_table(path, "label") as opened_table:
        return opened_table.schema


def read_prediction_features(path, schema):
    with open_like(path, schema) as opened_table:
        return np.concatenate(list(opened_table.blocks()))


@pytest.mark.parametrize(
    "text",
    [
        build_crlf_csv(["02"] * 9 + ["3"] * 9 + ["5+"] * 9),
        build_crlf_csv(["None"] * 9 + ["Some"]),
        build_crlf_csv(["NA"] * 9 + ["EU"]),
        build_crlf_csv([""] * 9 + [1, -0.0, "inf"]),
        build_crlf_csv(["1/2/2024"] * 9 + ["25/2/2024"]),
        build_crlf_csv(["1/2/2024"] * 9),
        build_crlf_csv(["13/1/2024"] * 9 + ["1/13/2024"]),
        build_crlf_csv(["2024-01-02"] * 9 + ["NA"] * 9 + ["soon"]),
        build_crlf_csv(["2024-01-02"] * 9 + [7] * 5),
        build_crlf_csv(["NA"] * 9 + ["1/1/2024"] * 9 + ["Jan 2, 2024 10:00"] * 3),
        build_crlf_csv(["1"] * 9 + ["-"] * 9 + ["1e999", " 2 ", "+3", '"4"']),
        build_crlf_csv([*range(9), 2**53, 2**53 + 1]),
        build_crlf_csv([*range(50), "oops", 3, "oops"]),
        build_crlf_csv([*range(9), "5%"]),
        build_crlf_csv([*range(250), "1.234", "1.234,5"]),
        build_crlf_csv(['"a\n\n1;b\n""c"""', "é", '5" pipe'] * 5),
        build_crlf_csv(['"a; ""b"""'] * 5 + [' "c"', '"d\n; ""e"""']),
        build_crlf_csv(["None", "", "None", "", 1]),
        build_crlf_csv(["None", ""] * 5 + ["Some"]),
        build_crlf_csv([*range(9), '"open', 1, 2]),
        build_crlf_csv([*range(9), "1;2;3"]),
        "Title\n\n,x,label\n" + "".join(f"{row},1,{row // 9},\n\n,,\n" for row in range(10)),
        ",x,label\n" + "".join(f"{row % 9},1,{row // 9}\n" for row in range(10)),
        "x,label\n" + "1,1\n" * 9 + "1,2.5\n",
        "x,label\n" + "1,1\n1,2\n" * 9 + "1,\n",
    ],
)
@pytest.mark.parametrize(("chunk_bytes", "thread_count"), [(5, 1), (23, 2)])
def test_the_chunk_size_changes_no_result_and_no_error(write_file, monkeypatch, text, chunk_bytes, thread_count):
    expected = read_result_or_error(write_file(text))
    override_budget(monkeypatch, chunk_bytes=chunk_bytes, thread_count=thread_count)
    assert read_result_or_error(write_file(text)) == expected


@pytest.mark.parametrize("template", ["${}.50", "1/2/2024 10:00:00.{:04}"])
def test_numbers_and_dates_need_no_memory_for_their_distinct_values(write_file, monkeypatch, template):
    last = template.replace("1/2", "25/2").format(0)
    path = write_file(build_crlf_csv([*map(template.format, range(500)), last]))
    expected = read_result_or_error(path)
    override_budget(monkeypatch, chunk_bytes=500, dictionary_bytes=10_000)
    assert read_result_or_error(path) == expected
    assert not isinstance(expected, str)


def test_values_that_would_merge_are_refused_when_their_ranks_do_not_fit(write_file, monkeypatch):
    override_budget(monkeypatch, chunk_bytes=500, dictionary_bytes=10_000)
    assert "column 'x': it contains values that float64 could merge" in read_result_or_error(
        write_file(build_crlf_csv(range(2**60, 2**60 + 500)))
    )


def test_an_id_column_is_named_and_can_be_ignored(write_file):
    path = write_file("id,x,label\n" + "".join(f"user{row},1,{row % 2}\n" for row in range(100_000)))
    assert "column 'id': it contains text, and has more distinct values than fit" in read_result_or_error(
        path, memory_bytes=SMALL_MEMORY_BYTES
    )
    assert read_result_or_error(path, memory_bytes=SMALL_MEMORY_BYTES, ignore=["ID"])[0].feature_names == ("x",)
    assert "no column is named 'idd'; did you mean 'id'?" in read_result_or_error(path, ignore=["idd"])
    assert "cannot be ignored" in read_result_or_error(path, ignore=["label"])
    assert "there is no feature column" in read_result_or_error(path, ignore=["id", "x"])


def test_insufficient_memory_and_an_absent_scratch_directory_are_reported(write_file, tmp_path):
    assert "needs at least 30" in read_result_or_error(write_file(TRAINING), memory_bytes=2**20)
    assert "absent: cannot write a scratch copy" in read_result_or_error(
        write_file(TRAINING), scratch=tmp_path / "absent"
    )


def test_a_wide_table_keeps_its_column_order_and_states_the_memory_that_it_needs(write_file):
    row = ",".join(map(str, range(1200)))
    path = write_file(",".join(f"x{index}" for index in range(1200)) + f",label\n{row},a\n{row},b\n")
    assert_array_equal(read_table(path, "label").features, [range(1200)] * 2)
    assert "reading 1,201 columns needs at least" in read_result_or_error(path, memory_bytes=31 * 2**20)


def test_a_pipe_is_read_like_a_file(write_file, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    writer = threading.Thread(target=write_file, args=(TRAINING, "pipe"))
    writer.start()
    assert read_result_or_error(tmp_path / "pipe") == read_result_or_error(write_file(TRAINING))
    writer.join()


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        (TRAINING, [[1.5, 1, 24 * 86_400], [2, 0, 0]]),
        ("size town day \n1 Oslo 1970-01-02 \n  \n", [[1, 1, 86_400]]),
        ("Title\nDAY;extra;Town;size;extra\n2/1/1970;x;Oslo;0,5;y\n", [[0.5, 1, 86_400]]),
        ("size,town,day,label\n1,Rome,1970-01-02,\n,,,\n\n3,7,NA,new\n", [[1, nan, 86_400], [nan] * 3, [3, nan, nan]]),
    ],
)
def test_a_prediction_finds_columns_by_name_and_keeps_every_row(write_file, text, rows):
    schema = read_schema(write_file(TRAINING))
    assert_array_equal(read_prediction_features(write_file(text), schema), rows)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("size,day\n1,1970-01-01\n", "line 1: no column is named 'town'"),
        ("1,2,3\n4,5,6\n", "seems to lack a header row"),
        ("size,Town,TOWN,day\n1,a,b,\n", "the feature 'town' could be 'Town' or 'TOWN'"),
        ("size,size,town,day\n1,2,a,\n", "2 columns are named 'size'"),
        ("size,town,day\nbig,Oslo,\n", "line 2, column 'size': 'big' is not a number"),
        ("size,town,day\n1,Oslo,17\n", "line 2, column 'day': '17' is not a date"),
    ],
)
def test_a_prediction_refuses_a_file_that_does_not_match(write_file, text, message):
    schema = read_schema(write_file(TRAINING))
    with pytest.raises(InputError, match=message):
        read_prediction_features(write_file(text), schema)


@pytest.mark.parametrize(
    ("training_cells", "cells", "values"),
    [
        (["1", "2"], ["3", "", '""', "4"], [3, nan, nan, 4]),
        (["1,5", "2"], ["1,234"], [1.234]),
        (["2", "3", "5+"] * 3, ["3", "2.0", "4"], [1, 0, nan]),
        (["FALSE", "TRUE"], ["true", "0"], [1, 0]),
        (["0", "1"], ["True", "False"], [1, 0]),
        ([2**53, 2**53 + 1], [2**53 + 1, 5, 2**60], [1, -0.5, 1.5]),
    ],
)
def test_a_prediction_reads_cells_as_training_did(write_file, training_cells, cells, values):
    schema = read_schema(write_file(build_crlf_csv(training_cells)))
    assert_array_equal(
        read_prediction_features(write_file("x\n" + "".join(f"{cell}\n" for cell in cells)), schema)[:, 0], values
    )


def test_a_schema_round_trips_through_json(write_file):
    schema = read_schema(write_file(TRAINING))
    assert Schema.from_json(json.loads(json.dumps(schema.to_json()))) == schema


@pytest.mark.parametrize("invalid_value", [None, True, 7, "?", [], ["a", "a"], [1, 2], {}, [[]], ["NaN"]])
def test_a_malformed_schema_raises_value_error(write_file, invalid_value):
    document = read_schema(write_file(TRAINING)).to_json()
    allowed = [("decimal_mark", None), ("target", "?"), ("classes", []), ("name", "?"), ("labels", [])]
    allowed += [("order", []), ("has_header", True)]
    feature = document["features"][0]
    malformed = [document | {key: invalid_value} for key in document if (key, invalid_value) not in allowed]
    malformed += [
        document | {"features": [feature | {key: invalid_value}]}
        for key in feature
        if (key, invalid_value) not in allowed
    ]
    for case in [invalid_value, *malformed]:
        with pytest.raises(ValueError, match="malformed schema"):
            Schema.from_json(case)


MEASURE_PEAK_MEMORY = """
import json, re, sys
from pathlib import Path
from harness.datasets import Schema, load_kernels, open_like, open_table

def read_private_bytes():
    return 1024 * int(re.search(r"RssAnon:\\s+(\\d+)", Path("/proc/self/status").read_text())[1])

load_kernels()
before = peak = read_private_bytes()
with open_table(Path(sys.argv[1]), "label", memory_bytes=48 * 2**20) as table:
    for _ in table.blocks():
        peak = max(peak, read_private_bytes())
rows = table.rows
with open_like(Path(sys.argv[1]), table.schema, memory_bytes=48 * 2**20) as table:
    for _ in table.blocks():
        peak = max(peak, read_private_bytes())
heavy = {"pandas", "matplotlib"}.intersection(sys.modules)
print(json.dumps([peak - before, rows, sorted(heavy)]))
"""


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_memory_does_not_grow_with_the_file_and_nothing_heavy_is_imported(tmp_path, suffix):
    rng = np.random.default_rng(0)
    columns = {f"x{number}": rng.integers(0, 1000, 20_000) for number in range(20)}
    part = pa.table(columns | {"town": rng.choice(["Oslo", "Bern"], 20_000), "label": rng.integers(0, 2, 20_000)})
    lines = part.to_pandas().to_csv(header=False, index=False)
    peaks = []
    for repeats in (8, 40):
        path = tmp_path / f"table{suffix}"
        if suffix == ".csv":
            path.write_text(",".join(part.column_names) + "\n" + lines * repeats)
        else:
            pq.write_table(pa.concat_tables([part] * repeats), path)
        root = Path(table.__file__).parents[2]
        peak, rows, heavy = json.loads(
            subprocess.check_output([sys.executable, "-c", MEASURE_PEAK_MEMORY, path], cwd=root)
        )
        assert (rows, heavy) == (repeats * len(part), [])
        peaks.append(peak)
    assert peaks[1] < min(SMALL_MEMORY_BYTES, peaks[0] + 12 * 2**20)
