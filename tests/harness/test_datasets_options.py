"""Files with no header, ids, and the options that resolve an ambiguity."""

import gzip

import numpy as np
import pytest
from numpy import nan
from numpy.testing import assert_array_equal

from harness.datasets import open_like, open_table, read_table
from tests.harness.reader_helpers import (
    build_feature_csv,
    capture_input_error,
    read_as_lists,
    read_content,
    read_with_schema,
)

NAMES, ROWS = "size,town,label\n", "1.5,Oslo,yes\n-2.25,Bern,no\n,Oslo,no\n3,Bern,yes\n"


@pytest.mark.parametrize(
    ("content", "target"),
    [
        *((ROWS, target) for target in ("last", "3", "column3", "Column3")),
        (NAMES + ROWS, "last"),
        ("Towns, by label\n\n" + NAMES + ROWS, "last"),
        ("name,first,last\n" + ROWS, "last"),
        ("|1x3 junk\n# size, town, label\n" + ROWS.replace(",", ", "), "last"),
        ("sep=;\n" + ROWS.replace(",", ";").replace(".", ","), "last"),
        (ROWS.replace("\n", ",\r\n"), "last"),
        ("  1.5   Oslo  yes\n-2.25   Bern   no\n    ?   Oslo   no \n    3   Bern  yes\n", "last"),
        ("yes,1.5,Oslo\nno,-2.25,Bern\nno,,Oslo\nyes,3,Bern\n", "first"),
        (ROWS.replace("yes", "last").replace("no", "first"), "last"),
        ("1,1.5,Oslo\n0,-2.25,Bern\n0,,Oslo\n1,3,Bern\n", "1"),
    ],
)
def test_a_target_by_position_gives_the_clean_table_with_or_without_a_header(content, target):
    assert read_as_lists(content, target) == read_as_lists(NAMES + ROWS)


def test_the_numbers_that_pandas_writes_as_a_header_are_names():
    assert read_as_lists("0,1,2,3,4\n" + ROWS.replace("\n", ",,\n"), "2", ignore=["3", "4"]) == read_as_lists(
        NAMES + ROWS
    )


SECONDS_PER_DAY = 86_400


@pytest.mark.parametrize(
    ("content", "target", "option", "reading", "values"),
    [
        ("x,2020,y\n1,2,a\n3,4,b\n", "last", "--header", {"header": True}, [1, 3]),
        ("1x,a\n2,b\n3,a\n", "last", "--header", {"header": True}, [2, 3]),
        ("a,b\nc,d\n", "last", "--no-header", {"header": False}, [0, 1]),
        ("0,1,2\n1,1,3\n", "last", "--no-header", {"header": False}, [0, 1]),
        ("x,y\nu,label\n2,b\n3,c\n", "label", "--skip-lines", {"skip_lines": 1}, [2, 3]),
        ("Sales,,\n1,2,a\n3,4,b\n", "last", "--skip-lines", {"skip_lines": 1}, [1, 3]),
        ("7,,\n1,2,a\n3,4,b\n", "2", "--skip-lines", {"skip_lines": 1}, [1, 3]),
        ("a,a;b\nb,c;d\nb,c;d\n", "last", "--separator", {"separator": ",", "header": False}, [0, 1, 1]),
        (build_feature_csv(["1,234", "5"]), "label", "--decimal", {"decimal": ","}, [1.234, 5]),
        (build_feature_csv(["1,234", "5"]), "label", "--decimal", {"decimal": "."}, [1234, 5]),
        (
            build_feature_csv(["1/2/1970", "1/1/1970"]),
            "label",
            "--date-order",
            {"date_order": "dmy"},
            [31 * SECONDS_PER_DAY, 0],
        ),
        (
            build_feature_csv(["1/2/1970", "1/1/1970"]),
            "label",
            "--date-order",
            {"date_order": "mdy"},
            [SECONDS_PER_DAY, 0],
        ),
        (build_feature_csv(["10", "9", "9b"]), "label", "--type", {"types": (("X", "text"),)}, [0, 1, 2]),
    ],
)
def test_an_ambiguity_error_names_the_option_that_resolves_it(content, target, option, reading, values):
    assert option in capture_input_error(content, target)
    assert_array_equal(read_content(content, target, **reading)[1][:, 0], values)


@pytest.mark.parametrize(
    ("cells", "reading", "message"),
    [
        (["1,5", "2.5"], {"decimal": ","}, "line 3, column 'x': '2.5' is not a number in the given form, ','"),
        (["1/25/2024"] * 2, {"date_order": "dmy"}, "line 2, column 'x': '1/25/2024' is not a date in the given form"),
        (["2", "3", "5+"] * 3, {"types": (("x", "number"),)}, "line 4, column 'x': '5+' is not a number (3 cells"),
        (["1", "2"], {"types": (("x", "date"),)}, "line 2, column 'x': '1' is not a date"),
        (["2024-01-01"] * 2, {"types": (("x", "number"),)}, "line 2, column 'x': '2024-01-01' is not a number"),
        (["1", "2"], {"types": (("y", "text"),)}, "line 1: no column is named 'y'"),
    ],
)
def test_detection_never_overrides_an_option(cells, reading, message):
    assert capture_input_error(build_feature_csv(cells), **reading).startswith(", " + message)


@pytest.mark.parametrize("target", ["income", "yes", "no", "4", "0"])
def test_a_name_or_a_class_as_the_target_of_a_file_with_no_header_says_what_to_give(target):
    assert "there is no header row, so give first, last or a number from 1 to 3" in capture_input_error(ROWS, target)


@pytest.mark.parametrize(
    "content", ["no,7,Oslo\n,,Rome\n", "7,Oslo\n,Rome\n", "Title\nkind,size,town\nno,7,Oslo\n,,Rome\n"]
)
def test_a_model_from_a_file_with_no_header_takes_columns_in_order_with_or_without_the_target(content):
    schema = read_content("yes,1.5,Oslo\nno,2,Bern\nno,3,Bern\n", "first")[0]
    assert_array_equal(read_with_schema(content, schema), [[7, 1], [nan, nan]])
    assert "there are 4 columns, and to match them by position there must be 2 or 3" in capture_input_error(
        "1,2,3,4\n" * 2, schema, reader=read_with_schema, header=False
    )
    assert "the rows end in a separator, or else" in capture_input_error("7,Oslo,\n", schema, reader=read_with_schema)


def test_a_model_with_names_reads_a_file_without_them_only_when_told_to():
    schema, features, _ = read_content(NAMES + ROWS)
    assert "give --no-header" in capture_input_error(ROWS, schema, reader=read_with_schema)
    assert_array_equal(read_with_schema(",,\n" + ROWS, schema, header=False), [[nan, nan], *features])
    assert_array_equal(read_with_schema(NAMES + ROWS, schema, types=(("town", "text"),)), features)
    assert "learned 'size' as number" in capture_input_error(
        NAMES + ROWS, schema, reader=read_with_schema, types=(("size", "text"),)
    )


@pytest.mark.parametrize(
    ("content", "name", "kind"),
    [
        (build_feature_csv(range(40, 0, -2), "PassengerId"), "PassengerId", "number"),
        (build_feature_csv(range(2**60, 2**60 + 30), "user_id"), "user_id", "number"),
        (build_feature_csv([f"u{row}" for row in range(20)], "id"), "id", "text"),
        (build_feature_csv([f"name {row}" for row in range(100)]), "x", "text"),
        (build_feature_csv(range(1, 30)).partition("\n")[2], "column1", "number"),
    ],
)
def test_an_id_column_must_be_ignored_or_typed_explicitly(content, name, kind):
    assert capture_input_error(content, "last").startswith(f", column {name!r}: it looks like an id")
    assert read_content(content, "last", types=((name, kind),))[0].feature_names == (name,)


@pytest.mark.parametrize(
    ("name", "cells"), [("day", range(200)), ("store_id", [*range(50)] * 2), ("acid", np.arange(50) / 7)]
)
def test_a_counter_a_repeated_id_and_an_amount_are_features(name, cells):
    assert_array_equal(read_content(build_feature_csv(cells, name))[1][:, 0], cells)


def test_classes_that_differ_in_case_or_a_period_need_an_explicit_type():
    for other in ("<=50k", "<=50K."):
        content = f"x,label\n1,<=50K\n2,{other}\n3,a\n4,A\n"
        assert f"the classes '<=50K' and {other!r} look like one" in capture_input_error(content)
        assert len(read_content(content, types=(("label", "text"),))[0].classes) == 4


def test_a_prediction_matches_a_category_case_insensitively_unless_ambiguous():
    schema = read_content(build_feature_csv(["Oslo", "Bern", "BERN", "Na"]))[0]
    assert_array_equal(read_with_schema("x\nOSLO\nOslo.\nbern\nBern\nNA\n", schema)[:, 0], [3, 3, nan, 1, nan])


def test_the_raw_adult_files_give_the_prepared_table(real_data):
    prepared = read_table(real_data("adult.csv.gz"), "income")
    with (
        open_table(real_data("raw/adult.data.gz"), "last") as train,
        open_like(real_data("raw/adult.test.gz"), train.schema) as test,
    ):
        features, target = zip(*train.blocks(), strict=True)
        assert_array_equal(np.concatenate([*features, *test.blocks()]), prepared.features)
        assert_array_equal(np.concatenate(target), prepared.target[:32_561])


def test_a_block_traces_hexadecimal_codes_are_two_classes(real_data):
    path = real_data("raw/cloudPhysicsIO.csv.gz")
    dataset, rows = read_table(path, "op"), gzip.decompress(path.read_bytes()).split()[1:]
    assert (dataset.classes, dataset.target.tolist()) == (("28", "2a"), [b",2a," in row for row in rows])
