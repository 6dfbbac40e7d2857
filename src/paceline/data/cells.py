"""What one cell of text means, in compiled code: a blank, a number, a category or a label."""

import math

import numpy as np

from paceline.arrays import Bytes
from paceline.data.lines import SPACE
from paceline.data.numbers import BLANKS, LARGEST, leading_digits, parse_number
from paceline.kernels.hashing import hash_text
from paceline.kernels.jit import borrowing, compiled, inlined
from paceline.kernels.memory import load_word

_POINT, _ZERO, _MINUS, _PLUS, _UPPER_A, _UPPER_Z, _LOWER_E = b".0-+AZe"
_LONGEST_WORD = 5

# How a category's text is read: with 3.0 as 3, TRUE as true and NA as a blank; so, but with NA as a value; or as it is.
USUAL, NO_BLANK_WORDS, VERBATIM = range(3)


def _packed(word: str) -> int:
    return int.from_bytes(word.encode(), "big")


_BLANKS = tuple(sorted(map(_packed, BLANKS)))
_TRUE, _FALSE, _NO_EXPONENT, _INF, _INITY = map(_packed, ("true", "false", "+00", "inf", "inity"))
_TRUTHS = np.frombuffer(b"truefalse", np.uint8)
_WRAPPING = tuple(b" \t[]{}'\"")


def as_bytes(text: str) -> Bytes:
    return np.frombuffer(bytearray(text.encode()), np.uint8)


def hashed(text: str, seed: int) -> np.uint64:
    """Return XXH64 of a text as it is."""
    return np.uint64(_hash(as_bytes(text), np.uint64(seed)))


@compiled
def _hash(text: Bytes, seed: np.uint64) -> np.uint64:
    return hash_text(text, 0, len(text), seed)


@inlined
def _lower(byte: np.uint8) -> int:
    return int(np.int64(byte)) + (32 if _UPPER_A <= byte <= _UPPER_Z else 0)


@inlined
def trimmed(text: Bytes, start: int, stop: int) -> tuple[int, int]:
    while start < stop and text[np.uint64(start)] <= SPACE:
        start += 1
    while stop > start and text[np.uint64(stop - 1)] <= SPACE:
        stop -= 1
    return start, stop


@inlined
def _short_word(text: Bytes, start: int, stop: int) -> int:
    """Return a few bytes in lower case as one number, or -1 for more."""
    word = 0 if stop - start <= _LONGEST_WORD else -1
    for at in range(start, stop if word == 0 else start):
        word = word << 8 | _lower(text[np.uint64(at)])
    return word


@inlined
def _without_zero_fraction(text: Bytes, start: int, stop: int) -> int:
    end = stop
    while end > start and text[np.uint64(end - 1)] == _ZERO:
        end -= 1
    return end - 1 if end > start + 1 and text[np.uint64(end - 1)] == _POINT else stop


@borrowing
def is_blank(text: Bytes, start: int, stop: int, rule: int) -> bool:
    start, stop = trimmed(text, start, stop)
    return _short_word(text, start, stop) in _BLANKS if rule == USUAL else start == stop


@borrowing
def infinity(text: Bytes, start: int, stop: int) -> float:
    """Return the largest number of that sign for inf or -Infinity in any case, and NaN for other text."""
    start, stop = trimmed(text, start, stop)
    sign = -1.0 if start < stop and text[start] == _MINUS else 1.0
    start += start < stop and (text[start] == _MINUS or text[start] == _PLUS)
    stop -= 5 * (stop - start == 8 and _short_word(text, start + 3, stop) == _INITY)
    return sign * LARGEST if _short_word(text, start, stop) == _INF else math.nan


@inlined
def number(text: Bytes, start: int, stop: int) -> tuple[float, bool]:
    """Return a cell's number, NaN for a blank, and whether it was either.

    Most are a few digits or empty, and are read without a branch on their length.
    """
    whole, digits = np.uint64(0), -1
    if start + 8 <= len(text):
        whole, digits = leading_digits(load_word(np.int64(text.ctypes.data) + start))
    value, valid = float(np.int64(whole)) if digits else math.nan, True
    if digits != stop - start:
        value, valid = _unusual_number(text, start, stop)
    return value, valid


@borrowing
def _unusual_number(text: Bytes, start: int, stop: int) -> tuple[float, bool]:
    start, stop = trimmed(text, start, stop)
    value, valid = parse_number(text, start, stop)
    return (value, True) if valid else (math.nan, _short_word(text, start, stop) in _BLANKS)


@inlined
def category(text: Bytes, start: int, stop: int, seed: np.uint64, rule: int) -> tuple[np.uint64, bool]:
    """Return a cell's id, and whether it is filled. Every blank has the id of the empty text."""
    hashed, filled = hash_text(text, start, stop, seed), start < stop
    if filled:
        last = text[np.uint64(stop - 1)]
        odd = (stop - start <= _LONGEST_WORD) | (text[np.uint64(start)] <= SPACE) | (last <= SPACE)
        if odd or (last == _ZERO) & (text[np.uint64(stop - 2)] <= _ZERO):
            hashed, filled = any_category(text, start, stop, seed, rule)
    return hashed, filled


@borrowing
def any_category(text: Bytes, start: int, stop: int, seed: np.uint64, rule: int) -> tuple[np.uint64, bool]:
    start, stop = trimmed(text, start, stop)
    if rule == VERBATIM:
        return hash_text(text, start, stop, seed), start < stop
    word = _short_word(text, start, stop)
    if word in (_TRUE, _FALSE):
        return hash_text(_TRUTHS, 0 if word == _TRUE else 4, 4 if word == _TRUE else 9, seed), True
    end = start if rule == USUAL and word in _BLANKS else _without_zero_fraction(text, start, stop)
    for at in range(start, end if start < end < stop and text[stop - 1] == _ZERO else start):
        if not (_ZERO <= text[at] <= _ZERO + 9 or (at == start and text[at] == _MINUS)):
            end = stop
    if start < end and text[stop - 1] == _POINT:
        end = stop
    return hash_text(text, start, end, seed), start < end


@inlined
def unwrapped(text: Bytes, start: int, stop: int) -> tuple[int, int]:
    """Leave out the brackets and quotes that the items of a printed list have."""
    while start < stop and np.int64(text[start]) in _WRAPPING:
        start += 1
    while stop > start and np.int64(text[stop - 1]) in _WRAPPING:
        stop -= 1
    return start, stop


@borrowing
def item(text: Bytes, start: int, stop: int, seed: np.uint64, rule: int) -> tuple[np.uint64, bool]:
    """Return `category` for one of a list's items."""
    start, stop = unwrapped(text, start, stop)
    return any_category(text, start, stop, seed, rule)


@borrowing
def label_code(text: Bytes, start: int, stop: int) -> np.uint64:
    """Return a hash (FNV-1a) of the cell as `labels.label_key` spells it."""
    start, stop = trimmed(text, start, stop)
    code, end = np.uint64(0xCBF29CE484222325), _without_zero_fraction(text, start, stop)
    if stop - start > 4 and _lower(text[stop - 4]) == _LOWER_E and _short_word(text, stop - 3, stop) == _NO_EXPONENT:
        end = _without_zero_fraction(text, start, stop - 4)
    for at in range(start, end):
        code = (code ^ np.uint64(_lower(text[np.uint64(at)]))) * np.uint64(0x100000001B3)
    return code
