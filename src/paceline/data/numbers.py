"""Reading numbers and labels from text, in compiled code."""

import math

import numpy as np

from paceline.arrays import Bytes
from paceline.data.lines import SPACE
from paceline.kernels.jit import compiled, inlined
from paceline.kernels.memory import trailing_zeros

_MINUS, _PLUS, _POINT, _ZERO, _LOWER_E, _UPPER_E = b"-+.0eE"
LARGEST = 1e300  # Larger numbers, and infinite ones, are clipped to this.
BLANKS = frozenset(["", "?", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "\\n"])  # in any case
_ZEROS, _BELOW_TEN, _TOPS = (np.uint64(0x0101010101010101 * byte) for byte in (_ZERO, 0x76, 0x80))


@inlined
def parse_number(text: Bytes, start: int, stop: int) -> tuple[float, bool]:
    """Return a decimal number such as -3, 2.5 or 1e9, and whether the text was one. Blank is NaN.

    The result is finite however many digits there are, and right to float32's precision.
    """
    while start < stop and text[start] == SPACE:
        start += 1
    while stop > start and text[stop - 1] == SPACE:
        stop -= 1
    at, sign = start, 1.0
    if at < stop and (text[at] == _MINUS or text[at] == _PLUS):
        sign = -1.0 if text[at] == _MINUS else 1.0
        at += 1
    digits, mantissa, exponent, past_point = 0, 0, 0, False
    while at < stop:
        digit = np.int64(text[at]) - _ZERO
        if 0 <= digit <= 9:
            digits += 1
            if mantissa < 10**17:
                mantissa = mantissa * 10 + int(digit)
                exponent -= past_point
            else:
                exponent += not past_point
        elif text[at] == _POINT and not past_point:
            past_point = True
        else:
            break
        at += 1
    if digits and at + 1 < stop and (text[at] == _LOWER_E or text[at] == _UPPER_E):
        direction = -1 if text[at + 1] == _MINUS else 1
        at += 2 if at + 2 < stop and (text[at + 1] == _MINUS or text[at + 1] == _PLUS) else 1
        power = 0
        while at < stop and _ZERO <= text[at] <= _ZERO + 9:
            power = min(power * 10 + int(np.int64(text[at]) - _ZERO), 10**8)
            at += 1
        exponent += direction * power
    value = float(mantissa)
    if exponent and mantissa:
        factor = math.pow(10.0, min(abs(exponent), 300))
        value = min(value * factor, LARGEST) if exponent > 0 else value / factor
    return (sign * value if start < stop else math.nan), start == stop or (digits > 0 and at == stop)


@compiled
def leading_digits(word: np.uint64) -> tuple[np.uint64, int]:
    """Return the number that eight bytes of text start with, and its count of digits, without a branch."""
    digits = word ^ _ZEROS
    count = trailing_zeros(((digits + _BELOW_TEN) | digits) & _TOPS) >> 3
    digits = (digits << np.uint64(32 - 4 * count)) << np.uint64(32 - 4 * count)
    digits = (digits * np.uint64(10) + (digits >> np.uint64(8))) & np.uint64(0x00FF00FF00FF00FF)
    digits = (digits * np.uint64(100) + (digits >> np.uint64(16))) & np.uint64(0x0000FFFF0000FFFF)
    return (digits * np.uint64(10000) + (digits >> np.uint64(32))) & np.uint64(0xFFFFFFFF), count


@inlined
def as_label(value: float) -> float:
    """Return 1 for 1, 0 for 0 and -1, and NaN for anything else."""
    return 1.0 if value == 1 else 0.0 if value == 0 or value == -1 else math.nan
