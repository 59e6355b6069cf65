"""Labels and codes stay as written, repeated headers are no data, and distant timestamps do not overflow."""

import codecs
import gzip
import io
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy import nan
from numpy.testing import assert_array_equal

from harness.datasets import Schema, limits, table
from harness.datasets.summary import summarize_file
from tests.harness.reader_helpers import (
    capture_input_error,
    read_as_lists,
    read_content,
    read_with_schema,
    write_temporary_file,
)


@pytest.fixture(params=[(7, 1), (40, 2), (2**20, 1)], autouse=True)
def vary_chunk_size(request, monkeypatch):
    changes = dict(zip(("chunk_bytes", "thread_count"), request.param, strict=True))
    monkeypatch.setattr(
        table, "allocate_budget", lambda *arguments: limits.allocate_budget(*arguments)._replace(**changes)
    )


def encode_csv(features, labels, cell_format="{}"):
    rows = (",".join(map(cell_format.format, row)) for row in zip(features, labels, strict=True))
    return "\n".join(["x,label", *rows, ""])


def encode_parquet(features, labels, **options):
    pq.write_table(pa.table({"x": features, "label": labels}), file := io.BytesIO(), row_group_size=5, **options)
    return file.getvalue()


def encode_npy(features, labels):
    np.save(file := io.BytesIO(), np.rec.fromarrays([features, labels], names="x,label"))
    return file.getvalue()


def encode_arff(features, labels):
    attributes = (
        f"@attribute {name} {{{','.join(sorted(set(cells)))}}}" for name, cells in [("x", features), ("label", labels)]
    )
    return "\n".join(["@relation r", *attributes, "@data", encode_csv(features, labels).partition("\n")[2]])


ENCODERS = {
    "csv": encode_csv,
    "quoted csv": lambda *columns: encode_csv(*columns, '"{}"'),
    "padded csv": lambda *columns: encode_csv(*columns, " {} "),
    "parquet": encode_parquet,
    "npy": encode_npy,
    "arff": encode_arff,
}


def alternate_labels(cells):
    return ["ab"[index % 2] for index in range(len(cells))]


@pytest.mark.parametrize("encode", ENCODERS.values(), ids=ENCODERS)
@pytest.mark.parametrize(
    "labels", [["007", "010"], ["01", "001", "02"], ["7", "007"], ["3.1", "3.10", "3.2"], ["+1", "-1"], ["0.0", "1.0"]]
)
def test_labels_round_trip_as_written(encode, labels):
    labels = np.repeat(labels, 4).tolist()
    schema, _, target = read_content(encode(alternate_labels(labels), labels))
    assert [schema.classes[int(index)] for index in target] == labels


@pytest.mark.parametrize(
    ("labels", "options", "expected_classes"),
    [
        (["10", "02", "9"], {}, ("02", "9", "10")),
        (["1", "1.0", "0"], {}, ("0", "1")),
        (["1", "1.0", "0"], {"task": "classification"}, ("0", "1")),
        (["3.2", "3.20"], {"task": "classification"}, ("3.2", "3.20")),
        (["1.50", "2.25"], {"task": "classification"}, ("1.50", "2.25")),
        (["01", "001", "2"], {"types": (("label", "number"),)}, ("1", "2")),
        (["01", "001", "2"], {"task": "regression"}, ()),
        (["1.5", "1.50", "2.25"], {}, ()),
        (["1.125", "2.250"], {}, ()),
        ([f"{value / 8:.2f}" for value in range(50)], {}, ()),
        (
            [f"{value:03}" for value in range(50)],
            {"task": "classification"},
            tuple(f"{value:03}" for value in range(50)),
        ),
        ([*(f"1.{minor}" for minor in range(40))], {}, tuple(sorted(f"1.{minor}" for minor in range(40)))),
    ],
)
def test_numeric_labels_become_classes_or_regression_values(labels, options, expected_classes):
    schema, _, target = read_content(encode_csv(alternate_labels(labels), labels), **options)
    assert schema.classes == expected_classes
    assert [float(schema.classes[int(value)]) if schema.classes else value for value in target] == list(
        map(float, labels)
    )


@pytest.mark.parametrize("encode", [encode_parquet, encode_npy])
def test_a_low_cardinality_string_column_is_text_if_numbers_would_merge_values(encode):
    assert read_content(encode(["1.2", "1.20", "1", "1.0"], list("abab")))[0].columns[0].labels == (
        "1",
        "1.0",
        "1.2",
        "1.20",
    )
    assert read_content(encode(list("ab") * 3, ["1.2", "2.5"] * 3))[0].classes == ("1.2", "2.5")
    amounts = [f"{value / 4:.2f}" for value in range(40)] + ["1.5"]
    assert_array_equal(np.column_stack(read_content(encode(amounts, amounts))[1:]).T, [list(map(float, amounts))] * 2)


@pytest.mark.parametrize("encode", ENCODERS.values(), ids=ENCODERS)
@pytest.mark.parametrize(
    "codes",
    [
        ["01", "001", "02"],
        ["3.1", "3.10", "3.2", "4"],
        [*map(str, range(50)), "-1", "007"],
        [f"2.{minor}" for minor in range(40)],
    ],
)
def test_codes_in_a_feature_stay_distinct_in_training_and_prediction(encode, codes):
    content = encode(codes, alternate_labels(codes))
    schema, features, _ = read_content(content)
    assert [schema.columns[0].labels[int(code)] for code in features[:, 0]] == codes
    assert_array_equal(read_with_schema(content, schema), features)


@pytest.mark.parametrize(
    "cells",
    [
        ["1.5", "1.50", "2.25"],
        ["1.1", "1.10", "2.05"],
        ["1.1", "1.10", "-3"],
        ["1", "1.0", "+1"],
        ["005", "010", "120", "1500"],
        ["01", "02", "3", "12"],
        ["003.5", "012.25", "0"],
        ["0.10", "0.25", "1.1"],
    ],
)
def test_amounts_and_padded_measurements_stay_numbers(cells):
    assert read_content(encode_csv(cells, alternate_labels(cells)))[1][:, 0].tolist() == list(map(float, cells))


@pytest.mark.parametrize("cells", [["1.1", "1.10", "4.99"], ["1.5", "01.5", "2"]])
def test_ambiguous_codes_are_refused_until_a_type_is_given(cells):
    content = encode_csv(cells, "aba")
    assert capture_input_error(content).startswith(
        f", column 'x': {cells[0]!r} and {cells[1]!r} could be two codes or one number"
    )
    assert read_content(content, types=(("x", "number"),))[1][:, 0].tolist() == list(map(float, cells))
    assert len(read_content(content, types=(("x", "text"),))[0].columns[0].labels) == 3


def test_an_error_has_its_line_after_code_detection_stopped_early():
    cells = ["1.10", "2.00", *range(20)]
    assert capture_input_error(encode_csv(cells, [*"ab" * 10, "a", "?"])).startswith(", line 23, column 'label'")


def test_a_prediction_matches_codes_as_written_unless_the_model_is_from_the_first_release():
    schema = read_content(encode_csv(["007", "2", "3.1", "a", "b", "c", "d"], "abababa"))[0]
    content = "x\n7\n02\n3.10\n2.0\n007\n"
    assert_array_equal(read_with_schema(content, schema)[:, 0], [nan, nan, nan, 1, 0])
    assert_array_equal(
        read_with_schema(content, Schema.from_json(schema.to_json() | {"version": 1}))[:, 0], [0, 1, 2, 1, 0]
    )


HEADER, ROWS = "rooms,étage,label\n", "1,0,flat\n2,1,house\n3,,flat\n"


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize(
    "part",
    [
        HEADER + ROWS,
        "\ufeff" + HEADER + ROWS,
        (HEADER + ROWS).replace("\n", "\r\n"),
        '\ufeff"rooms","étage","label"\r\n' + ROWS,
        " rooms , étage , label,\n" + ROWS,
        HEADER.upper() + ROWS,
        HEADER + HEADER + ROWS + HEADER,
        "\ufeff" + ROWS,
    ],
)
def test_concatenated_files_give_their_data_rows(part, compress):
    content = b"".join(compress(text.encode()) for text in (HEADER + ROWS, part, part))
    schema, features, _ = read_content(HEADER + ROWS * 3)
    assert read_as_lists(content) == read_as_lists(HEADER + ROWS * 3)
    assert_array_equal(read_with_schema(content, schema), features)


@pytest.mark.parametrize("separator", [",", ";", "\t", "|", " ", "   "])
def test_a_repeated_header_is_recognized_without_the_name_of_the_target(separator):
    content = ((HEADER + ROWS.replace(",,", ",4,")) * 3).replace(",", separator)
    assert read_as_lists(content, "last") == read_as_lists(HEADER + ROWS.replace(",,", ",4,") * 3)
    with write_temporary_file(content) as path:
        assert summarize_file(path)["rows"] == 9


def test_a_repeated_header_adds_no_row_to_a_prediction_from_one_column():
    schema = read_content("x,label\n1,a\n2,b\n")[0]
    assert_array_equal(read_with_schema(b"x\nx\n1\n\nx\n2\n" + codecs.BOM_UTF8 + b"x", schema)[:, 0], [1, nan, 2])


def test_names_may_have_quotes_and_line_breaks_and_cells_may_contain_the_header():
    assert read_as_lists('"a ""b""\nc",label\n1,p\n2,q\n' * 2)[0] == [[1], [2]] * 2
    assert read_content('x,label\n"a\nx,label\nb",p\nx,q\n')[0].columns[0].labels == ("a\nx,label\nb", "x")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (HEADER + ROWS + "étage,rooms,label\n" + ROWS, ", line 5: this row repeats the header with the columns in"),
        ((HEADER + ROWS) * 2 + "4,1,\n", ", line 9, column 'label': '' marks a missing target"),
        ("0,1,2,3,4\n5,5,5,5,1\n0,1,2,3,4\n", ", line 3: this row repeats the header, and could also be data"),
        (("town,label\n" + "Oslo,a\nBern,b\n" * 15) * 2, ", line 1: this could be the header or a row of data"),
    ],
)
def test_an_ambiguous_concatenation_is_rejected_with_its_line(content, message):
    assert capture_input_error(content, "last").startswith(message)


def test_a_row_that_equals_a_numeric_header_is_data_on_request():
    assert read_as_lists("0,1,2\n5,5,1\n0,1,2\n", "last", header=True)[0] == [[5, 5], [0, 1]]


@pytest.mark.parametrize("store_schema", [True, False])
@pytest.mark.parametrize("is_int96", [True, False])
def test_distant_timestamps_equal_their_csv_text(is_int96, store_schema):
    times = [datetime(year, 1, 2, 3, 4, 5, tzinfo=UTC) for year in (1, 1000, 1677, 2020, 2263, 9999)]
    times.append(datetime(2020, 1, 1, 0, 0, 0, 123_456, UTC))
    options = {"use_deprecated_int96_timestamps": is_int96, "store_schema": store_schema}
    content = encode_parquet(times, alternate_labels(times), **options)
    schema, features, _ = read_content(content)
    assert features[:, 0].tolist() == [time.timestamp() for time in times]
    assert_array_equal(read_with_schema(encode_csv(map(datetime.isoformat, times), "a" * 7), schema), features)
    assert read_content(content, "x")[0].classes[-1].startswith("9999-01-02 03:04:05")
