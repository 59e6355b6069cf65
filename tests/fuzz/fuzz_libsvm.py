"""A LIBSVM file is refused with one line, or gives a table that a prediction reads in the same way."""

SEEDS = [b"+1 1:0.5 3:-2\n-1\n1 2:3e-5\n", b"# made today\n0.5 qid:7 0:nan 9:1 # 9:9\r\n2\tqid:8 4:.5  1:inf\n"]


def check_input(data):
    from tests.harness.reader_helpers import check_reader_invariants

    check_reader_invariants(data, "label", "LIBSVM")


if __name__ == "__main__":
    from tests.fuzz.runner import run_fuzzer

    run_fuzzer("fuzz_libsvm")
