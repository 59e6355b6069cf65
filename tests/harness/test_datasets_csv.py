import csv
import gzip
import hashlib
import io
import tempfile
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy import inf, nan
from numpy.testing import assert_array_equal

from harness.datasets import read_table
from harness.errors import InputError
from tests.harness.reader_helpers import build_feature_csv

CLEAN = "size,town,label\n1.5,Oslo,yes\n-2.25,Bern,no\n,Oslo,no\n"


def read_csv(content, target="label", task=None):
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "table.csv")
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(path, target, task)


def capture_csv_error(*arguments, **options):
    with pytest.raises(InputError) as raised:
        read_csv(*arguments, **options)
    message = str(raised.value)
    assert "\n" not in message
    return message.partition("table.csv")[2]


def build_target_csv(cells):
    return "x;label\n" + "".join(f"1;{cell}\n" for cell in cells)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        gzip.compress(CLEAN.encode(), mtime=0),
        "\ufeff" + CLEAN,
        CLEAN.rstrip(),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\r\n", 2),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", "|"),
        CLEAN.replace(",", " "),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace("1.5", '"1,5"').replace("-2.25", '"-2,25"'),
        CLEAN.replace(",", " , "),
        CLEAN.replace(",Oslo", ',   "Oslo"'),
        CLEAN.replace("\n", ", \n"),
        CLEAN.replace("label", "label,"),
        CLEAN.replace("\n", '\n\n  \n,,\n"","",""\n'),
        CLEAN.replace("label", "LABEL"),
        "Towns, by label\n\n" + CLEAN,
        "label,,\nExported today,,\n,,\n" + CLEAN,
        "sep=;\n" + CLEAN.replace(",", ";"),
        "label,size,town\nyes,1.5,Oslo\nno,-2.25,Bern\nno,,Oslo\n",
        ",size,town,label\n0,1.5,Oslo,yes\n1,-2.25,Bern,no\n2,,Oslo,no\n",
    ],
)
def test_dialect_variants_give_the_same_table(content):
    dataset = read_csv(content)
    assert_array_equal(dataset.features, [[1.5, 1], [-2.25, 0], [nan, 1]])
    assert_array_equal(dataset.target, [1, 0, 0])
    assert (dataset.feature_names, dataset.classes) == (("size", "town"), ("no", "yes"))
    assert dataset.features.dtype == dataset.target.dtype == np.float64


def compute_epoch_seconds(*fields):
    return datetime(*fields, tzinfo=UTC).timestamp()


FEBRUARY_AND_JANUARY = [compute_epoch_seconds(2024, 2, 1), compute_epoch_seconds(2024, 1, 25)]


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1", "", "?", "NA", "n/a", "NaN", "NULL", "None", "-", "#N/A"], [1] + [nan] * 9),
        (["inf", "-Infinity", "1e-320"], [inf, -inf, 1e-320]),
        (["", "NA"], [nan, nan]),
        (["Some", "None", "NA", "?", "null"], [1, 0, nan, nan, nan]),
        (["NA", "EU", "AS", ""], [2, 1, 0, nan]),
        (["+", "-"], [0, 1]),
        (["Zu\u0308rich", "Z\u00fcrich", "Bern"], [1, 1, 0]),
        (["1_12", "11_2"], [1, 0]),
        (["1.2.10", "1.2.3"], [0, 1]),
        (["2", "3", "5+"] * 3, [0, 1, 2] * 3),
        (["red", "blue", "7"], [2, 1, 0]),
        (["1,234.5", "1,234", "12"], [1234.5, 1234, 12]),
        (["1.234,5", "1.234", "12"], [1234.5, 1234, 12]),
        (["$1 200", "($35.5)", "\u2212$2"], [1200, -35.5, -2]),
        (["9%", "10.5 %"], [9, 10.5]),
        ([2**53, 2**60], [2**53, 2**60]),
        ([2**53 + 1, "", 2**53, -5], [2, nan, 1, 0]),
        (["2024-02-01", "2024/1/25"], FEBRUARY_AND_JANUARY),
        (["1/2/2024", "25/1/2024"], FEBRUARY_AND_JANUARY),
        (["2/1/24", "1/25/24"], FEBRUARY_AND_JANUARY),
        (["Feb 1, 2024", "25-Jan-24"], FEBRUARY_AND_JANUARY),
        (["01.02.2024", "NaT"], [compute_epoch_seconds(2024, 2, 1), nan]),
        (["1970-01-01T02:00:01.5+02:00", "1970-01-01 12:01 AM"], [1.5, 60]),
        (["10:00", "9:30"], [36_000, 34_200]),
        (["2024-01-01 00:00:00.000000002", "2024-01-01 00:00:00.000000001"], [1, 0]),
    ],
)
def test_cells_convert_to_the_expected_values(cells, values):
    assert_array_equal(read_csv(build_feature_csv(cells)).features[:, 0], values)


def test_other_columns_disambiguate_the_decimal_mark():
    assert_array_equal(read_csv("a;b;label\n1,234;0,5;x\n2;1;y\n").features[:, 0], [1.234, 2])
    assert_array_equal(read_csv("a;b;label\n1,234;0.5;x\n2;1;y\n").features[:, 0], [1234, 2])
    assert_array_equal(read_csv("a;b;label\n1.234;0,5;x\n2;1;y\n").features[:, 0], [1234, 2])


@pytest.mark.parametrize(
    ("cells", "task", "values", "classes"),
    [
        (["10", "2", "2.0", "-0"], None, [2, 1, 1, 0], ("0", "2", "10")),
        (["None", "Mild"], None, [1, 0], ("Mild", "None")),
        (["NA", "EU"], None, [1, 0], ("EU", "NA")),
        (["1", "2.5"], None, [1, 2.5], ()),
        (["1", "2"], "regression", [1, 2], ()),
        (["1.5", "0.5"], "classification", [1, 0], ("0.5", "1.5")),
        (range(32), None, range(32), tuple(map(str, range(32)))),
        ([2**53 + 1, 2**53], None, [1, 0], (str(2**53), str(2**53 + 1))),
        ([2**60 + 1, 7], None, [1, 0], ("7", str(2**60 + 1))),
    ],
)
def test_the_target_becomes_classes_or_regression_values(cells, task, values, classes):
    dataset = read_csv(build_target_csv(cells), task=task)
    assert (dataset.target.tolist(), dataset.classes) == (list(values), classes)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", ": the file is empty"),
        ("\n , \n", ": the file is empty"),
        ("x,label\n\n", ": there are no rows under the header"),
        ("label\na\nb\n", ", line 1: there is no feature column"),
        ("x,x,label\n1,2,a\n", ", line 1: 2 columns are named 'x'"),
        ("x,labels\n1,a\n", ", line 1: no column is named 'label'; did you mean 'labels'?"),
        ("x,y\n1,a\n", ", line 1: no column is named 'label'; the columns are 'x', 'y'"),
        ("1,a\n2,b\n", ", line 1: no column is named 'label'; there is no header row, so give first, last"),
        ("x,y\n1,label\n2,b\n3,c\n", ", line 1: this looks like the header, but 'label' first appears on line 2"),
        ("Label,LABEL\n1,a\n", ", line 1: the target 'label' could be 'Label' or 'LABEL'"),
        (",x,label\n7,1,a\n3,2,b\n", ", line 1: column 1 has no name"),
        ('Title\nx,label\n"a\nb",c\n\n1,b,3\n', ", line 6: the header has 2 cells and this row has 3"),
        ("x,y,label\n1,2,a\n1,b\n", ", line 3: the header has 3 cells and this row has 2"),
        ('x,label\n1,a\n2,"b\n3,c\n', ", line 3: a quote does not close"),
        ("x,label\n1,a\n2,é\n".encode("latin-1"), ", line 3: this is not UTF-8 text"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-4], ": the gzip data is truncated or corrupt"),
        ("Title\n\nx,label\n1,a\n,\n1.2x,b\n3,a\n", ", line 6, column 'x': '1.2x' is not a number"),
        (build_feature_csv([1, "1_0"]), ", line 3, column 'x': '1_0' is not a number"),
        (build_feature_csv([0, 1, "#DIV/0!"] * 5), ", line 4, column 'x': '#DIV/0!' is not a number"),
        (build_feature_csv(["1,234", "5"]), ", line 2, column 'x': '1,234' could have a decimal mark or a thousands"),
        (build_feature_csv(["5%", "0.5"]), ", line 3, column 'x': '0.5' is not in the same unit as '5%'"),
        (
            build_feature_csv(["1/1/2024", "1/2/2024"]),
            ", line 3, column 'x': '1/2/2024' does not show which is the day",
        ),
        (build_feature_csv(["2024-02-28", "2024-02-30"]), ", line 3, column 'x': '2024-02-30' is not a date"),
        (build_target_csv(["a", "b", ""]), ", line 4, column 'label': '' marks a missing target"),
        (build_target_csv(["yes", "NA", "no"]), ", line 3, column 'label': 'NA' marks a missing target"),
        (build_target_csv(["1.5", "inf"]), ", line 3, column 'label': 'inf' is not finite"),
        (build_target_csv(["1.5", "-2e150"]), ", line 3, column 'label': '-2e150' is beyond 1e+150"),
        (build_target_csv(["a", "a"]), ", column 'label': every row has the class 'a'"),
        (
            build_target_csv(range(33)),
            ", column 'label': 33 distinct integers could be classes or regression values; set dataset",
        ),
    ],
)
def test_an_invalid_file_gets_one_line_with_the_location_and_the_cause(content, message):
    assert capture_csv_error(content).startswith(message)


def test_regression_refuses_text_and_values_that_would_merge():
    assert "'a' is text, and regression needs numbers" in capture_csv_error(build_target_csv("ab"), task="regression")
    assert "less than float64 can represent" in capture_csv_error(
        build_target_csv([2**53, 2**53 + 1]), task="regression"
    )


def test_an_invalid_cell_late_in_the_file_is_located():
    assert capture_csv_error(build_feature_csv([*range(30_000), "oops"])).startswith(", line 30002, column 'x': 'oops'")


def test_a_large_file_may_have_quoted_cells_that_look_like_rows():
    dataset = read_csv("x,note,label\n" + ('1,"' + "2,b,0\n" * 500 + '3,c",1\n2,b,0\n') * 6000)
    assert dataset.target.tolist() == [1, 0] * 6000


def test_the_limits_on_classes_features_and_row_length_are_stated():
    assert len(read_csv(build_target_csv(range(65_535)), task="classification").classes) == 65_535
    assert "65,536 classes" in capture_csv_error(build_target_csv(range(65_536)), task="classification")
    assert "32,768 features" in capture_csv_error("".join(f"x{number}," for number in range(32_768)) + "label\n")
    assert capture_csv_error(build_feature_csv(["a", "b" * 3_000_000])).startswith(
        ", line 3: the row is longer than 2 MB"
    )


def test_paths_and_column_names_stay_text(tmp_path):
    path = tmp_path / "it's [a]*.csv"
    path.write_text('"a""; DROP TABLE t; --",A,a,it\'s\n1,2,3,x\n4,5,6,y\n')
    (tmp_path / "it's a.csv").write_text("another file\n")
    dataset = read_table(path, "it's")
    assert dataset.feature_names == ('a"; DROP TABLE t; --', "A", "a")
    assert_array_equal(dataset.features, [[1, 2, 3], [4, 5, 6]])
    assert dataset.source == {"file": path.name, "sha256": hashlib.sha256(path.read_bytes()).hexdigest()}


def test_an_absent_file_is_named(tmp_path):
    with pytest.raises(InputError, match=r"absent\.csv: cannot read the file: No such file"):
        read_table(tmp_path / "absent.csv", "label")


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.floats(), st.text('ab ,;"\n', max_size=4)), min_size=2, max_size=6),
    st.sampled_from(",;\t|"),
    st.sampled_from(".,"),
)
def test_written_values_round_trip_exactly(table, separator, decimal_mark):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator)
    writer.writerow(["x", "note", "label"])
    writer.writerows([repr(x).replace(".", decimal_mark), f"<{note}>", f"0{decimal_mark}5"] for x, note in table)
    dataset = read_csv(text.getvalue())
    assert_array_equal(dataset.features[:, 0], [x for x, _ in table])
    assert not np.isnan(dataset.features[:, 1]).any()


@settings(max_examples=50)
@given(st.lists(st.sampled_from([*',,,;\n\n\n" \t\r\0.-', "1", "2", "a", "NA", "label", "1,a\n"]), max_size=14))
def test_any_text_gives_a_table_or_an_input_error(fragments):
    try:
        dataset = read_csv("x,label\n1,b\n" + "".join(fragments))
    except InputError:
        return
    assert dataset.features.shape == (len(dataset.target), 1)


def test_real_numbers_match_an_independent_reader(real_data):
    path = real_data("casp.csv.gz")
    dataset = read_table(path, "rmsd")
    expected = np.loadtxt(path, delimiter=",", skiprows=1)
    assert_array_equal(np.column_stack([dataset.features, dataset.target]), expected)


def test_the_raw_wearable_file_has_one_bad_cell_and_otherwise_equals_the_clean_one(real_data):
    path = real_data("raw/wearable-semicolons.csv.gz")
    with pytest.raises(InputError, match=r"line 122078, column 'z4': '-144.*' is not a number"):
        read_table(path, "class")
    lines = gzip.decompress(path.read_bytes()).split(b"\n")
    cells = lines[122_077].split(b";")
    lines[122_077] = b";".join([*cells[:-2], b"-144", cells[-1]])
    assert_array_equal(
        read_csv(b"\n".join(lines), "class").features, read_table(real_data("wearable.csv.gz"), "class").features
    )


@pytest.mark.parametrize(
    "cells", [("08:00-12:00", "09:00-11:00"), ("1€50", "15€0"), ("10 % 5", "1%05"), ('a, "b"', 'a,"b"')]
)
def test_cells_that_only_resemble_values_or_padding_stay_distinct_text(cells):
    first, second = (cell.replace('"', '""') for cell in cells)
    assert read_csv(f'x,label\n"{first}",a\n,\n"{second}", "b"\n').features[:, 0].tolist() == list(np.argsort(cells))


def test_a_no_break_space_makes_no_separate_category():
    assert read_csv(build_feature_csv(["New York", "New\xa0York", "New\u202fYork"])).features[:, 0].tolist() == [
        0,
        0,
        0,
    ]
