"""Synthetic Criteo rows, with skewed ids and a planted signal.

The signal is the same for every seed, so rows of another seed make a test set. It has a term for each
number, a term for each id, and products of pairs of ids, which a linear model cannot learn.
"""

import math
from collections.abc import Iterator

import numpy as np

from paceline.arrays import Bytes
from paceline.compiled.jit import compiled
from paceline.compiled.keyed import centred, draw, key_for, mix
from paceline.data.criteo import CATEGORIES, NUMBERS
from paceline.data.lines import NEWLINE, TAB

# From a handful of values to millions, as in real logs. A value's chance falls as a power of its rank.
_VOCABULARIES = np.array([
    1500, 600, 10**7, 2 * 10**6, 300, 24, 12000, 600, 3, 90000, 5000, 8 * 10**6, 3000,
    27, 15000, 5 * 10**6, 10, 5000, 2000, 4, 7 * 10**6, 18, 15, 300000, 100, 150000,
])  # fmt: skip
_SKEW = 0.2
_CROSSES = ((5, 13), (8, 16), (19, 22))
_HEX = np.frombuffer(b"0123456789abcdef", np.uint8)
_MINUS = ord("-")
_SIGNAL = key_for("synthetic", "signal")
_MAX_ROW_BYTES = 2 + NUMBERS * 12 + CATEGORIES * 9
_CHUNK_ROWS = 16384


def criteo_text(seed: int, first: int, stop: int) -> Iterator[bytes]:
    """Yield rows `first` to `stop` of the seed's endless sequence."""
    for start in range(first, stop, _CHUNK_ROWS):
        yield _write_rows(key_for(seed, "synthetic"), start, min(start + _CHUNK_ROWS, stop)).tobytes()


@compiled
def _unit(key: np.uint64, counter: int) -> float:
    return (float(draw(key, counter) >> np.uint64(11)) + 0.5) / 2.0**53


@compiled
def _write_integer(text: Bytes, at: int, value: int) -> int:
    if value < 0:
        text[at] = _MINUS
        at, value = at + 1, -value
    digits = 1
    while value >= 10**digits:
        digits += 1
    for place in range(digits):
        text[at + digits - 1 - place] = _HEX[value % 10]
        value //= 10
    return at + digits


@compiled
def _write_rows(key: np.uint64, first: int, stop: int) -> Bytes:
    text = np.empty((stop - first) * _MAX_ROW_BYTES, np.uint8)
    traits = np.empty(CATEGORIES)
    at = 0
    for row in range(first, stop):
        chance, label_at, logit = draw(key, row), at, -1.6
        at += 1
        for column in range(NUMBERS):
            text[at] = TAB
            at += 1
            if _unit(chance, column) > 0.1 * (column % 4):
                size = float(centred(chance, 100 + column))
                logit += 0.2 * size * float(centred(_SIGNAL, column))
                count = int(math.exp((size + 1.7) * (0.6 + 0.2 * column)))
                at = _write_integer(text, at, count - 3 * (column == 1))
        for column in range(CATEGORIES):
            text[at] = TAB
            at += 1
            traits[column] = 0
            if column % 5 < 4 or _unit(chance, 200 + column) > 0.3:
                tail = (_VOCABULARIES[column] + 1.0) ** -_SKEW
                rank = int((1 - _unit(chance, 300 + column) * (1 - tail)) ** (-1 / _SKEW))
                value = mix(draw(_SIGNAL, 1000 + column) ^ np.uint64(rank))
                logit += 0.2 * float(centred(value, 0))
                traits[column] = centred(value, 1)
                for place in range(8):
                    text[at + place] = _HEX[(value >> np.uint64(4 * place)) & np.uint64(15)]
                at += 8
        for left, right in _CROSSES:
            logit += 0.4 * traits[left] * traits[right]
        text[label_at] = _HEX[int(_unit(chance, 400) < 1 / (1 + math.exp(-logit)))]
        text[at] = NEWLINE
        at += 1
    return text[:at]
