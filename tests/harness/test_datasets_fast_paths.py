"""Compare each vectorized or compiled parser with its scalar reference implementation."""

import csv
import io
import itertools
import math
import random
import re
import subprocess
import sys
from collections import Counter
from datetime import datetime
from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from harness.datasets.arrow_columns import parse_numbers_or_dates
from harness.datasets.cells.dates import FIELD_ORDERS, parse_timestamp
from harness.datasets.cells.float_parsing import parse_plain_number
from harness.datasets.columns.token_cache import TokenCache
from harness.datasets.delimited.tokenizer import (
    NUMBER_ROLE,
    STRING_ROLE,
    Syntax,
    dictionary_encode_columns,
    has_simple_quoting,
    tokenize_chunk,
)
from harness.datasets.reader import create_batch, encode_as_text
from tests.harness.reader_helpers import read_content

COMMA_SYNTAX = Syntax(ord(","), ord("."), False, True)
DATE_FORMATS = [
    "{t.year:04}-{t:%m-%d}",
    "{t.year:04}-{t:%m-%dT%H:%M:%S}-03:30",
    "{t.year:04}/{t.month}/{t.day} {t.hour}:{t:%M} UTC",
    "{t.month}/{t.day}/{t.year:04} {t:%I:%M %p}",
    "{t:%d/%m/%y}",
    "{t:%y-%m-%d}",
    "{t:%d.%m}.{t.year:04}",
    "{t:%a, %B} {t.day}th, {t.year:04}",
    "{t:%d-%b-%y %H:%M:%S.%f}",
    "{t:%H:%M:%S},5",
]
date_cells = st.builds(
    lambda template, t: template.format(t=t),
    st.sampled_from(DATE_FORMATS),
    st.datetimes(max_value=datetime(2100, 1, 1)),
)
mutated_dates = st.builds(
    lambda cell, index, digit: cell[: index % len(cell)] + digit + cell[index % len(cell) + 1 :],
    date_cells,
    st.integers(0, 30),
    st.sampled_from("0369"),
)


def parse_with_both_parsers(column):
    expected = {order: [parse_timestamp(cell, order) for cell in column] for order in FIELD_ORDERS}
    actual = getattr(parse_numbers_or_dates(pa.array(column), None), "seconds_by_order", {})
    return {order: list(map(float, values)) for order, values in expected.items() if None not in values}, {
        order: values.tolist() for order, values in actual.items()
    }


@settings(max_examples=150)
@given(st.lists(date_cells, min_size=1, max_size=4))
def test_the_array_date_parser_matches_the_scalar_parser(column):
    expected, actual = parse_with_both_parsers(column)
    assert actual == expected


@settings(max_examples=200)
@given(mutated_dates)
def test_an_invalid_date_is_not_parsed(cell):
    expected, actual = parse_with_both_parsers([cell])
    assert actual in (expected, {})


@settings(max_examples=100)
@given(
    st.lists(st.lists(st.text('a1,"\n', max_size=3), min_size=3, max_size=3), min_size=1, max_size=4),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["\n", "\n\n", ",\n"]),
)
def test_the_tokenizer_finds_the_cells_that_were_written(rows, quoting, line_end):
    text = io.StringIO()
    for row in rows:
        csv.writer(line := io.StringIO(), quoting=quoting, lineterminator="\n").writerow(row)
        text.write(line.getvalue()[:-1] + line_end)
    tokenized = tokenize_chunk(text.getvalue().encode(), COMMA_SYNTAX, np.full(3, STRING_ROLE, np.int8))
    assert list(map(tokenized.decode_tokens, tokenized.token_ids.T)) == rows


def test_simple_quoting_matches_a_regular_expression():
    cell, rng = r'(?:(?:"[^"\n]*")+|[^",\n]*)', random.Random(0)
    simple_quoting = re.compile(rf"(?:{cell}[,\n])*")
    parts = ['"', '"a,é",', '""', "a", "#", ",", ",", "\n", '"bcdefghi"\n', "\xa2"]
    texts = ["".join(rng.choices(parts, k=rng.randint(1, 7))) + "\n" for _ in range(5000)]
    assert [has_simple_quoting(text.encode(), ",") for text in texts] == [
        bool(simple_quoting.fullmatch(text)) for text in texts
    ]


@pytest.mark.parametrize(("distinct_count", "is_recomputed"), [(50, False), (20_000, True)])
def test_the_token_cache_recomputes_a_value_only_after_it_fills(distinct_count, is_recomputed):
    token_cache, rng, call_counts = TokenCache(), np.random.default_rng(0), Counter()

    def compute_value(index, code, cell):
        call_counts[index, cell] += 1
        assert columns[index].tokens[code] == cell
        return index + 3 * int(cell)

    for _ in range(8):
        values = rng.integers(distinct_count, size=(1000, 3))
        columns = list(map(encode_as_text, values.T))
        numbers, strings, _ = create_batch(columns, 1000)
        assert_array_equal(
            token_cache.lookup_values(strings, compute_value)[numbers.astype(int) + strings.entry_offsets[:-1]],
            3 * values + [0, 1, 2],
        )
    assert (max(call_counts.values()) > 1) == is_recomputed


def test_each_column_encodes_its_tokens_in_order_of_first_appearance():
    tokens = ["".join(letters) for count in (1, 6, 7, 8) for letters in itertools.product("a\0é", repeat=count)]
    tokens += ["the same long start " + token for token in tokens]
    columns = [random.Random(seed).choices(tokens, k=20_000) for seed in range(2)]
    text = "".join(f"{first},{second}\n" for first, second in zip(*columns, strict=True))
    tokenized = tokenize_chunk(text.encode(), COMMA_SYNTAX, np.full(2, STRING_ROLE, np.int8))
    assert tokenized.token_ids.max() == len({*columns[0], *columns[1]})
    entry_offsets, distinct, counts = dictionary_encode_columns(tokenized, np.arange(2))
    for index, column in enumerate(columns):
        decoded = tokenized.decode_tokens(distinct[entry_offsets[index] : entry_offsets[index + 1]])
        assert list(zip(decoded, counts[entry_offsets[index] : entry_offsets[index + 1]], strict=True)) == list(
            Counter(column).items()
        )
        assert [decoded[int(code)] for code in tokenized.numbers[:, index]] == column


@settings(max_examples=60)
@given(
    st.lists(
        st.sampled_from(
            ["0", "7", "-0", "127", "-129", "40000", "16777217", "0.5", "0.1", "1e3", "5.", "", "NA", "inf"]
        ),
        min_size=4,
        max_size=4,
    )
)
def test_downcast_batches_represent_every_value_exactly(row):
    features = read_content("a,b,c,d,label\n1,1,1,1,x\n" + ",".join(row) + ",y\n")[1]
    expected = np.array([float(cell.replace("NA", "") or "nan") for cell in row])
    assert_array_equal(features[1], expected)
    assert_array_equal(np.signbit(features[1]), np.signbit(expected))


def parse_with_kernel(cells):
    """Return the kernel's values, with NaN for a cell that it leaves to the Python fallback."""
    return tokenize_chunk("\n".join([*cells, ""]).encode(), COMMA_SYNTAX, np.array([NUMBER_ROLE], np.int8)).numbers[
        :, 0
    ]


def draw_float(rng):
    return rng.uniform(-1, 1) * 10.0 ** rng.randint(-rng.choice([3, 250]), 15)


def draw_near_tie(rng):
    """Return the midpoint of two adjacent floats, exact or rounded to fewer digits."""
    value = draw_float(rng)
    return f"{(Decimal(value) + Decimal(math.nextafter(value, 0))) / 2:.{rng.randint(15, 27)}e}"


def draw_digits(rng):
    integer_part, fraction = (
        "".join(rng.choices("0001234567899", k=rng.randint(1, max_length))) for max_length in (12, 25)
    )
    return f"{rng.choice(['', '-', '+'])}{integer_part}.{fraction}{rng.choice(['', 'e-7', 'E+02', 'e-0200'])}"


@pytest.mark.parametrize(
    ("generate_cell", "min_parsed_fraction"),
    [
        (lambda rng: repr(draw_float(rng)), 0.999),
        (lambda rng: f"{draw_float(rng):.{rng.randint(0, 20)}{rng.choice('efg')}}", 0.99),
        (draw_digits, 0.95),
        (draw_near_tie, 0.1),
        (lambda rng: f"{rng.randrange(2**52, 2**53)}.5", 0),
        (lambda rng: f"{rng.randrange(10**17)}e-{rng.randint(270, 345)}", 0.1),
    ],
)
def test_parsed_numbers_equal_python_floats_and_few_need_the_fallback(generate_cell, min_parsed_fraction):
    rng = random.Random(0)
    cells = [generate_cell(rng) for _ in range(20_000)]
    expected, values = np.array(list(map(float, cells))), parse_with_kernel(cells)
    is_parsed = ~np.isnan(values)
    assert is_parsed.mean() >= min_parsed_fraction
    assert values[is_parsed].tobytes() == expected[is_parsed].tobytes()
    table = "x,label\n" + "".join(f"{cell},{row % 2}\n" for row, cell in enumerate(cells[:2000]))
    pairs = "".join(f"{row % 2} 1:{cell}\n" for row, cell in enumerate(cells[:2000]))
    assert read_content(table)[1].tobytes() == read_content(pairs)[1].tobytes() == expected[:2000].tobytes()


def test_the_kernel_reads_plain_numbers_and_nothing_else():
    cells = ["".join(cell) for count in range(1, 6) for cell in itertools.product("01-+.e/:é", repeat=count)]
    cells += [f"0.{'1234567812345678'[:index]}{non_digit}12345678" for index in range(16) for non_digit in "/:?@ é"] + [
        "1e00001"
    ]
    expected = np.array([math.nan if (value := parse_plain_number(cell)) is None else value for cell in cells])
    values = parse_with_kernel(cells)
    assert np.isnan(values[np.isnan(expected)]).all()
    is_usual = np.array([len(cell.partition("e")[2].lstrip("+-0")) < 3 for cell in cells]) & (np.abs(expected) < 2**53)
    assert values[is_usual].tobytes() == expected[is_usual].tobytes()


CHECK_PRELOADED_KERNELS = """
import sys
from harness.datasets import load_kernels
from harness.datasets.delimited import tokenizer
from harness.datasets.formats import libsvm_tokenizer
from tests.harness.reader_helpers import read_content

def count_signatures():
    members = [*vars(tokenizer).values(), *vars(libsvm_tokenizer).values()]
    return [len(getattr(member, "signatures", ())) for member in members]

load_kernels(2**40)
before = count_signatures()
read_content("label,x\\n1,a\\n2,?\\n")
assert "pyarrow" not in sys.modules
read_content('label;x;y;z\\n"a";1,5;b;2024-01-02\\nb;;c;\\n', ignore=["x"])
read_content("0 1:1\\n1 2:nan\\n")
assert count_signatures() == before, before
"""


def test_load_kernels_loads_every_kernel_and_plain_text_needs_no_arrow():
    subprocess.run([sys.executable, "-c", CHECK_PRELOADED_KERNELS], check=True, cwd=Path(__file__).parents[2])
