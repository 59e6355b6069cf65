"""ARFF, LIBSVM, .npy and zstd."""

import gzip
import io

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy import inf, nan
from numpy.testing import assert_array_equal
from scipy.io import arff
from sklearn.datasets import dump_svmlight_file, load_svmlight_file

from harness.datasets import limits, read_table, table
from tests.fuzz import fuzz_arff, fuzz_libsvm
from tests.harness.reader_helpers import (
    capture_input_error,
    check_reader_invariants,
    read_as_lists,
    read_content,
    read_with_schema,
)

CSV = 'size,town,day,label\n1.5,Oslo,2024-02-01,yes\n0,"St. John\'s, NL",2024-01-25,no\n,Oslo,,no\n'
HEADER = """@relation towns
@attribute size numeric
@attribute town {Oslo, 'St. John\\'s, NL', Rome}
@attribute day date
@attribute label {yes,no}
@data
"""
ARFF = HEADER + "1.5,Oslo,2024-02-01,yes\n0,'St. John\\'s, NL',2024-01-25,no\n?,Oslo,?,no\n"
NUMBERS = "label,f1,f2,f3\n1,0.5,0,-2\n-1,0,0,0\n1,0,3e-5,0\n"
LIBSVM = "+1 1:0.5 3:-2\n-1\n1 2:3e-5\n"


def compress_zstd(text):
    return pa.compress(text.encode(), "zstd", asbytes=True)


def encode_npy(array, **options):
    np.save(file := io.BytesIO(), array, **options)
    return file.getvalue()


@pytest.fixture(params=[7, 2**20])
def vary_chunk_size(request, monkeypatch):
    monkeypatch.setattr(
        table,
        "allocate_budget",
        lambda *arguments: limits.allocate_budget(*arguments)._replace(chunk_bytes=request.param),
    )


@pytest.mark.parametrize(
    "content",
    [
        compress_zstd(CSV),
        compress_zstd(CSV[:30]) + compress_zstd(CSV[30:]),
        ARFF,
        compress_zstd(ARFF),
        "\ufeff% A comment, with 'quotes\n\n" + ARFF.replace("\n", "\r\n\r\n% more\r\n"),
        ARFF.replace("@attribute", "@ATTRIBUTE\t").replace("numeric", "REAL [0, 10]").replace("@data", " @Data "),
        ARFF.replace("size", "'size'").replace("town {", '"town"{'),
        ARFF.replace("'St. John\\'s, NL'", '"St. John\'s, NL"'),
        ARFF.replace("{Oslo, 'St. John\\'s, NL', Rome}", "string"),
        ARFF.replace(",Oslo,", " , 'Oslo' , ").replace("yes\n", "yes % why\n").replace("?,no", "?,no, {1.0}"),
        HEADER + "1.5 Oslo\t2024-02-01 yes\n0 'St. John\\'s, NL' 2024-01-25 no\n? Oslo ? no\n",
        HEADER + "{0 1.5,2 2024-02-01}\n{ 1 'St. John\\'s, NL', 2 2024-01-25, 3 no }\n{0 ?, 2 ?, 3 no}, {1}\n",
        ARFF.replace(" date", " date \"MM/dd/yy 'at' h a\"")
        .replace("2024-02-01", "'02/01/24 at 12 AM'")
        .replace("2024-01-25", '"01/25/24 at 12 AM"'),
    ],
)
def test_arff_and_zstd_give_the_table_of_the_csv_file(content, vary_chunk_size):
    assert read_as_lists(content) == read_as_lists(CSV)


def test_an_arff_header_determines_kinds_and_the_task():
    header = "@relation r\n@attribute zip string\n@attribute doors {2,3,more}\n@attribute size {9,10}\n"
    labels = [f"{number}.5" for number in range(40)]
    header += f"@attribute label {{{','.join(labels)}}}\n@data\n"
    schema, features, _ = read_content(header + "".join(f"01,2,10,{label}\n" for label in labels) + "1,more,9,0.5\n")
    assert ([column.kind for column in schema.columns], len(schema.classes)) == (["text", "text", "number"], 40)
    assert features[-2:].tolist() == [[0, 0, 10], [1, 1, 9]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            ARFF + "% c\n1,Bern,?,no\n",
            ", line 11, column 'town': 'Bern' is not one of the values that the header lists",
        ),
        (ARFF + "big,Oslo,?,no\n", ", line 10, column 'size': 'big' is not a number"),
        (ARFF + "1,Oslo,17,no\n", ", line 10, column 'day': '17' is not a date"),
        (ARFF + "1,Oslo,?,?\n", ", line 10, column 'label': '?' marks a missing target"),
        (ARFF + "1,Oslo,no\n", ", line 10: there are 4 attributes, and this row has 3 cells"),
        (ARFF + "1,'Oslo,?,no\n", ", line 10: a quote does not close"),
        (ARFF + "1,Oslo,?,no,{5}\n", ", line 10: the row has the weight '5'"),
        (ARFF + "{4 1}\n", ", line 10: the index 4 is past the last attribute's, 3"),
        (ARFF + "{0 1, 0 2}\n", ", line 10: the index 0 comes twice"),
        (ARFF + "{0 1, 3\n", ", line 10: expected an index and a value"),
        (ARFF.replace("numeric", "relational"), ", line 2: the type of 'size', 'relational', is not"),
        (ARFF.replace("no}", "no"), ", line 5: the values of 'label' must be a list in braces"),
        (ARFF.replace(" date", " date dd.MM.yyyy"), ", line 7: '2024-02-01' is not a date in the format of 'day'"),
        (ARFF.replace(" date", " date ww"), ", line 4: 'ww' in a date format is not supported"),
        (ARFF.replace("town {", "size {"), ": 2 columns are named 'size'"),
        (HEADER, ": there are no rows"),
        (HEADER.removesuffix("@data\n"), ": the header does not end in a line with @data"),
        (compress_zstd(CSV)[:-4], ": the zstd data is truncated or corrupt"),
        (LIBSVM + "1 2:x\n", ", line 4: '2:x' is not index:value"),
        (LIBSVM + "1 2:1 7\n", ", line 4: '7' is not index:value"),
        (LIBSVM + "1 -2:1\n", ", line 4: '-2:1' is not index:value"),
        ("1,2 3:1\n", ", line 1: '1,2' is not index:value, as in 7:0.5; a row can have only one label"),
        (LIBSVM + "\n1 3:1 2:1 3:4\n", ", line 5: the index 3 comes twice"),
        (LIBSVM + "# c\n2:1\n", ", line 5, column 'label': 'nan' marks a missing target"),
    ],
)
def test_a_bad_file_gets_the_line_and_the_cause(content, message, vary_chunk_size):
    assert capture_input_error(content).startswith(message)


@pytest.mark.parametrize(
    "content",
    [
        LIBSVM,
        gzip.compress(LIBSVM.encode()),
        "# 1:2 made today\n\n" + LIBSVM.replace("\n", " # 9:9\r\n"),
        "1 qid:7 1:0.5 3:-2\n-1 qid:7\n1 qid:8 2:3e-5",
        " 1.0\t3:-2   1:.5 \n-1 2:0\n\n1 2:3E-05\n",
        "1 0:0.5 2:-2\n-1\n1 1:3e-5\n",
    ],
)
def test_libsvm_gives_the_table_of_the_csv_file(content, vary_chunk_size):
    assert read_as_lists(content) == read_as_lists(NUMBERS)


def test_a_libsvm_file_to_predict_may_have_fewer_or_more_columns_and_no_labels():
    schema = read_content(LIBSVM)[0]
    assert_array_equal(read_with_schema("0 1:7\n0\n", schema), [[7, 0, 0], [0, 0, 0]])
    assert_array_equal(read_with_schema("2:nan 3:-inf 4:1 99999999999:1\n", schema), [[0, nan, -inf]])
    assert_array_equal(read_with_schema(NUMBERS, schema), read_content(LIBSVM)[1])
    assert_array_equal(read_with_schema("0 1:7 2:8 3:9\n", read_content(LIBSVM, ignore=["f2"])[0]), [[7, 9]])
    assert "the index 0 is not in the training file" in capture_input_error("0 0:1\n", schema, reader=read_with_schema)
    assert "named f1, f2 and so on, but no 'size'" in capture_input_error(
        LIBSVM, read_content(CSV)[0], reader=read_with_schema
    )


def test_libsvm_from_scikit_learn_round_trips(vary_chunk_size):
    rng = np.random.default_rng(0)
    features, target = rng.normal(size=(30, 9)).round(9) * (rng.random((30, 9)) < 0.4), rng.random(30).round(9)
    dump_svmlight_file(features, target, file := io.BytesIO(), comment="a: b", query_id=np.arange(30) // 4)
    assert read_as_lists(file.getvalue()) == (features.tolist(), target.tolist(), 0)


@pytest.mark.parametrize("dtype", ["<f8", ">f4", "f2", "i1", ">i8", "u8", "U3", "S3"])
@pytest.mark.parametrize("order", "CF")
def test_a_matrix_has_numbered_columns(dtype, order, vary_chunk_size):
    content = encode_npy(np.array([[1, 2, 3], [0, 5, 6], [1, 8, 9]]).astype(dtype, order))
    assert read_as_lists(content, "first") == read_as_lists(content, "1") == ([[2, 3], [5, 6], [8, 9]], [1, 0, 1], 2)
    schema = read_content(content, "column1")[0]
    assert read_with_schema(encode_npy(np.array([[4, 7]], dtype)), schema).tolist() == [[4, 7]]


def test_records_keep_their_names_dates_text_and_large_integers(vary_chunk_size):
    rows = [(1.5, "Oslo", "2024-02-01", "yes"), (0, "St. John's, NL", "2024-01-25", "no"), (nan, "Oslo", "NaT", "no")]
    assert read_as_lists(
        encode_npy(np.array(rows, [("size", "f4"), ("town", "U20"), ("day", "M8[s]"), ("label", "S3")]))
    ) == (read_as_lists(CSV))
    assert read_as_lists(encode_npy(np.array([[5, 0], [2**53 + 1, 1], [2**53, 0]])), "last")[0] == [[0], [2], [1]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (encode_npy(np.array([[None, 1]])), ": the array contains Python objects, which are not loaded"),
        (encode_npy(np.zeros(3)), ": the array's shape is (3,)"),
        (encode_npy(np.zeros((0, 3))), ": there are no rows"),
        (encode_npy(np.zeros((2, 2), complex)), ", column 'column2': its type, 'complex128', is not a number"),
        (encode_npy(np.zeros((2, 2)))[:-1], ": the array has 32 bytes and the file has 31"),
        (encode_npy(np.zeros((2, 2)))[:40], ": the .npy header cannot be read"),
        (encode_npy(np.array([[1, 0.5], [2, inf]])), ", row 2, column 'column2': 'inf' is not finite"),
    ],
)
def test_a_bad_array_gets_the_cause(content, message):
    assert capture_input_error(content, "last").startswith(message)


def test_options_for_csv_are_refused_for_other_formats():
    assert capture_input_error(ARFF, header=False).startswith(": this is not a CSV file")
    assert read_as_lists("1 10:30\n0 11:00\n", "first", separator=" ")[0] == [[37_800], [39_600]]
    assert read_as_lists("1970-01-01 00:01\t0\n1970-01-01 00:02\t1\n", "last")[0] == [[60], [120]]


def test_long_comments_and_long_runs_of_spaces_take_linear_time():
    assert read_as_lists("% A long description\n" * 10_000 + ARFF) == read_as_lists(CSV)
    spaces = " " * 500_000
    assert "follows the row's last cell" in capture_input_error(ARFF + f"1,Oslo,?,no {{1{spaces}2\n")
    assert read_as_lists(f"x,label\na{spaces}b,yes\nc,no\n")[0] == [[0], [1]]


def mutate_sample(sample, parts):
    """Return a strategy that mutates `sample`: up to three times, one of `parts` replaces up to three bytes."""

    def apply_changes(changes):
        content = sample
        for index, length, part in changes:
            content = content[:index] + part + content[index + length :]
        return content

    change = st.tuples(st.sampled_from(range(len(sample) + 1)), st.integers(0, 3), st.sampled_from(parts))
    return st.lists(change, min_size=1, max_size=3).map(apply_changes)


@settings(max_examples=150)
@given(
    st.sampled_from(fuzz_arff.SEEDS).flatmap(
        lambda seed: mutate_sample(seed.decode(), [*"'\"{}%,\\? \t\n\0é", "", "9", "1e999", "@data\n", " yyyy"])
    )
)
def test_mutated_arff_gives_a_table_or_an_input_error(content):
    fuzz_arff.check_input(content.encode())


@settings(max_examples=150)
@given(mutate_sample(LIBSVM, [*":#-+.e, \t\n\0é", "", "0", "99", "nan", " qid:1", "1e999"]))
def test_mutated_libsvm_gives_a_table_or_an_input_error(content):
    fuzz_libsvm.check_input(content.encode())


@settings(max_examples=100)
@given(
    mutate_sample(
        encode_npy(np.eye(3)), [b"", b"-", b"9", b"(", b"'", b"O", b"U", b"V", b"\0", b"\xff", b"True", b"[]"]
    )
)
def test_mutated_npy_gives_a_table_or_an_input_error(content):
    check_reader_invariants(content, "last", "NumPy")


@pytest.mark.parametrize(("name", "target"), [("credit-g.arff", "class"), ("vote.arff", "Class")])
def test_wekas_files_match_an_independent_reader(real_data, name, target):
    dataset, (rows, metadata) = read_table(real_data(f"raw/{name}"), target), arff.loadarff(real_data(f"raw/{name}"))
    assert [*dataset.feature_names, target] == metadata.names()
    for values, column in zip([*dataset.features.T, dataset.target], metadata.names(), strict=True):
        if metadata[column][0] == "nominal":
            labels = sorted(set(rows[column]) - {b"?"})
            assert_array_equal(values, [nan if cell == b"?" else labels.index(cell) for cell in rows[column]])
        else:
            assert_array_equal(values, rows[column])


def test_a_ranking_file_matches_an_independent_reader(real_data):
    dataset = read_table(real_data("raw/rank.train.gz"), "label")
    features, target = load_svmlight_file(real_data("raw/rank.train.gz"))
    assert_array_equal(dataset.features, features.toarray())
    assert_array_equal(dataset.target, target)
