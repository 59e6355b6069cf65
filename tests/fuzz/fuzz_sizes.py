"""A size or a duration is refused with a ValueError, or equals its number times its unit."""

import math
from decimal import Decimal, localcontext
from string import ascii_letters

SEEDS = [b"4096", b"4KiB", b"1.5 GB", b"64m", b"12B", b"3Ti", b"90s", b"1.5h", b"10 min", b"250ms"]
_BYTES_PER_UNIT = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in [("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000)]
}
_SECONDS_PER_UNIT = {"": 1, "ms": Decimal("0.001"), "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}


def check_input(data):
    from sim.units import format_duration, format_size, parse_duration, parse_size

    text = data.decode(errors="replace")
    for parse, format_value, units in [
        (parse_size, format_size, _BYTES_PER_UNIT),
        (parse_duration, format_duration, _SECONDS_PER_UNIT),
    ]:
        try:
            value = parse(text)
        except ValueError as error:
            assert len(str(error).splitlines()) == 1  # noqa: PT017
            continue
        number = text.strip().rstrip(ascii_letters)
        with localcontext(prec=99):
            expected = Decimal(number) * units[text.strip().removeprefix(number).lower()]
        assert value == int(expected) if parse is parse_size else math.isclose(value, expected)
        assert format_value(value)[0].isdigit()


if __name__ == "__main__":
    from tests.fuzz.runner import run_fuzzer

    run_fuzzer("fuzz_sizes")
