"""An ARFF file is refused with one line, or gives a table that a prediction reads in the same way."""

_HEADER = rb"""@relation towns
@attribute size real
@attribute 'the town' {Oslo, 'St. John\'s, NL'}
@attribute day date "d/M/yy 'at' H"
@attribute label {0,1}
@data
"""
SEEDS = [
    _HEADER + b"1.5,Oslo,'1/2/24 at 3',0 % why\n? 'St. John\\'s, NL' ? 1\n",
    _HEADER + b"{0 2, 3 1}, {1}\n{2 '9/9/99 at 23'}\n",
    b"% c\n@RELATION r\n@ATTRIBUTE a STRING\n@ATTRIBUTE d DATE\n@ATTRIBUTE y NUMERIC\n"
    b'@DATA\n"a b",2024-02-01,0.5\nc,?,1\n',
]


def check_input(data):
    from tests.harness.reader_helpers import check_reader_invariants

    check_reader_invariants(data, "last", "ARFF")


if __name__ == "__main__":
    from tests.fuzz.runner import run_fuzzer

    run_fuzzer("fuzz_arff")
