"""Plain numbers in text, read by kernels as the nearest float64.

A number is a mantissa of up to 18 digits, times a power of ten. If both are exact as floats, one division rounds it
correctly. Otherwise the product is computed to 74 bits, and accepted if both ends of its error interval round to the
same float. The rest, about one in a million, falls back to `parse_plain_number`.
"""

import math
import re
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from sim.compiler.decorators import inline
from sim.compiler.instructions import compute_bit_length, load_word

ByteBuffer = NDArray[np.uint8]
_NUMBER = re.compile(r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]{1,4})?")
_ZERO, _PLUS, _MINUS, _LOWERCASE_E, _UPPERCASE_E = b"0+-eE"
_BYTE_LOW_BITS = 0x0101010101010101
_MAX_EXPONENT = 280
"""Within this, no step overflows or underflows."""


def _split_power(power: Fraction) -> tuple[float, float]:
    """Return the power rounded up to 27 bits, and the remainder."""
    unit = Fraction(2) ** (math.frexp(power)[1] - 27)
    head = math.ceil(power / unit) * unit
    return float(head), float(power - head)


_POWERS_OF_TEN = np.array(
    [_split_power(Fraction(10) ** exponent) for exponent in range(-_MAX_EXPONENT, _MAX_EXPONENT + 1)]
)
_EXACT_POWERS_OF_TEN = np.array([float(10**exponent) for exponent in range(23)])


def parse_plain_number(cell: str) -> float | None:
    """Return `cell` as a float if it is in decimal or scientific notation, and None otherwise."""
    return float(cell) if _NUMBER.fullmatch(cell) else None


def pad_buffer(data: bytes) -> ByteBuffer:
    """Return `data` plus 8 line feeds, since kernels load up to 8 bytes from any offset in it."""
    return np.frombuffer(data + b"\n" * 8, np.uint8)


@inline
def get_byte(text: ByteBuffer, offset: int) -> int:
    """Return the byte at `offset`. The unsigned index avoids numba's check for negative indices."""
    return np.int64(text[np.uintp(offset)]).item()


@inline
def read_digits(text: ByteBuffer, offset: int, value: int) -> tuple[int, int, int]:
    """Append the digits at `offset` to `value`. Return it, their end offset, and the count of dropped digits."""
    dropped_count = 0
    while get_byte(text, offset) ^ _ZERO <= 9:
        if value < 10**17:
            value = value * 10 + (get_byte(text, offset) ^ _ZERO)
        else:
            dropped_count += 1
        offset += 1
    return value, offset, dropped_count


@inline
def read_number(text: ByteBuffer, start: int, decimal_mark: int) -> tuple[float, int]:
    """Return the number at `start` and its end offset. It is NaN if absent, or if its rounding is uncertain."""
    sign = get_byte(text, start)
    digits_start = start + ((sign == _MINUS) | (sign == _PLUS))
    mantissa, offset, exponent = read_digits(text, digits_start, 0)
    digit_count, dropped_count = offset - digits_start, exponent
    if get_byte(text, offset) == decimal_mark:
        offset = digits_start = offset + 1
        while mantissa < 10**10:
            eight_digits = _parse_eight_digits(text, offset)
            if eight_digits < 0:
                break
            mantissa, offset = mantissa * 10**8 + eight_digits, offset + 8
        mantissa, offset, dropped_fraction_count = read_digits(text, offset, mantissa)
        digit_count, dropped_count, exponent = (
            digit_count + offset - digits_start,
            dropped_count + dropped_fraction_count,
            exponent - (offset - digits_start - dropped_fraction_count),
        )
    if get_byte(text, offset) == _LOWERCASE_E or get_byte(text, offset) == _UPPERCASE_E:
        exponent_sign = get_byte(text, offset + 1)
        digits_start = offset + 1 + ((exponent_sign == _MINUS) | (exponent_sign == _PLUS))
        power, offset, _ = read_digits(text, digits_start, 0)
        exponent += -power if exponent_sign == _MINUS else power
        digit_count *= (offset > digits_start) & (offset <= digits_start + 4)
    value = _round_to_float(mantissa, exponent, dropped_count > 0) if digit_count else np.nan
    return value * (1 - 2 * (sign == _MINUS)), offset


@inline
def _parse_eight_digits(text: ByteBuffer, offset: int) -> int:
    """Return the 8 digits at `offset` as an integer, or -1. Adjacent digits merge in pairs, then fours, then all."""
    word = load_word(text, offset) ^ _ZERO * _BYTE_LOW_BITS
    if word & ~(0x0F * _BYTE_LOW_BITS) or (word + 6 * _BYTE_LOW_BITS) & 0x10 * _BYTE_LOW_BITS:
        return -1
    word = (word * 10 + (word >> 8)) & 0x00FF00FF00FF00FF
    word = (word * 100 + (word >> 16)) & 0x0000FFFF0000FFFF
    return (word * 10000 + (word >> 32)) & 0xFFFFFFFF


@inline
def _round_to_float(mantissa: int, exponent: int, is_truncated: bool) -> float:
    """Return mantissa × 10^exponent, or NaN. If `is_truncated`, the true mantissa is larger by less than 1."""
    if mantissa < 10**14 and -len(_EXACT_POWERS_OF_TEN) < exponent <= 0:
        return float(mantissa / _EXACT_POWERS_OF_TEN[np.uintp(-exponent)])
    if abs(exponent) > _MAX_EXPONENT:
        return np.nan
    power, power_remainder = _POWERS_OF_TEN[exponent + _MAX_EXPONENT, 0], _POWERS_OF_TEN[exponent + _MAX_EXPONENT, 1]
    low_mantissa = mantissa & ((1 << max(0, compute_bit_length(mantissa) - 26)) - 1)
    # The head is exact, with 26 + 27 bits. The tail is under 2^-24 of it, so its roundings stay under 2^-75.
    head, tail = (mantissa - low_mantissa) * power, low_mantissa * power + mantissa * power_remainder
    error = head * 2.0**-74
    lower_bound, upper_bound = head + (tail - error), head + (tail + (error + is_truncated * power))
    return float(lower_bound) if lower_bound == upper_bound else np.nan
