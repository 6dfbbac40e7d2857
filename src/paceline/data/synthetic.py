"""Synthetic Criteo rows, with skewed ids and a planted signal.

The signal is the same for every seed, so rows of another seed make a test set. It has a term for each
number, a term for each id, and products of pairs of ids, which a linear model cannot learn.
"""

import math
from collections.abc import Iterator

import numpy as np

from paceline.arrays import Bytes, Floats, Ids, Indices
from paceline.data.columns import CRITEO
from paceline.data.criteo import CATEGORIES, COLUMNS, NUMBERS
from paceline.data.delimited import TableParser
from paceline.data.dialect import Dialect
from paceline.data.lines import NEWLINE, SPACE, TAB
from paceline.data.requests import in_memory
from paceline.data.text_files import FileLayout
from paceline.kernels.jit import compiled
from paceline.kernels.keyed import centred, draw, key_for, mix, unit

# From a handful of values to millions, as in real logs. A value's chance falls as a power of its rank.
_VOCABULARIES = np.array([
    1500, 600, 10**7, 2 * 10**6, 300, 24, 12000, 600, 3, 90000, 5000, 8 * 10**6, 3000,
    27, 15000, 5 * 10**6, 10, 5000, 2000, 4, 7 * 10**6, 18, 15, 300000, 100, 150000,
])  # fmt: skip
_SKEW = 0.2
_CROSSES = ((5, 13), (8, 16), (19, 22))
_HEX = np.frombuffer(b"0123456789abcdef", np.uint8)
_MINUS, _COLON, _BAR = b"-:|"
_INDICES = 1 << 24
_SIGNAL = key_for("synthetic", "signal")
_MAX_ROW_BYTES = 2 + NUMBERS * 12 + CATEGORIES * 9
_CHUNK_ROWS = 16384


def criteo_text(seed: int, first: int, stop: int) -> Iterator[bytes]:
    """Yield rows `first` to `stop` of the seed's endless sequence."""
    for start in range(first, stop, _CHUNK_ROWS):
        yield _write_rows(key_for(seed, "synthetic"), start, min(start + _CHUNK_ROWS, stop)).tobytes()


def rows_text(format: str, seed: int, first: int, stop: int) -> Iterator[bytes]:
    """Yield those rows in any format: the sparse ones hold the features that `linear` finds in Criteo's."""
    if format == "criteo":
        yield from criteo_text(seed, first, stop)
        return
    parse = TableParser(CRITEO, buckets=True, blanks=False)
    for chunk in criteo_text(seed, first, stop):
        given = in_memory(chunk, FileLayout("criteo", None, Dialect("\t", COLUMNS, False, 0)))
        rows = parse(given.records, given.lines, need_labels=True, skip_bad=False)
        yield _write_sparse(rows.labels, rows.offsets, rows.ids, format == "vw", format == "libffm").tobytes()


@compiled
def _write_hex(text: Bytes, at: int, value: np.uint64) -> int:
    for place in range(8):
        text[at + place] = _HEX[(value >> np.uint64(4 * place)) & np.uint64(15)]
    return at + 8


@compiled
def _write_sparse(labels: Floats, offsets: Indices, ids: Ids, wabbit: bool, fields: bool) -> Bytes:
    text, at = np.empty(8 * len(labels) + 16 * len(ids), np.uint8), 0
    for row in range(len(labels)):
        at = _write_integer(text, at, 1 if labels[row] else -1 if wabbit else 0)
        if wabbit:
            text[at], text[at + 1] = SPACE, _BAR
            at += 2
        own = ids[offsets[row] : offsets[row + 1]]
        for feature in own if wabbit else np.unique(own % np.uint64(_INDICES)):
            text[at] = SPACE
            if wabbit:
                at = _write_hex(text, at + 1, feature)
                continue
            if fields:
                at = _write_integer(text, at + 1, int(np.int64(feature) % CATEGORIES))
                text[at] = _COLON
            at = _write_integer(text, at + 1, int(np.int64(feature) + 1))
            text[at], text[at + 1] = _COLON, _HEX[1]
            at += 2
        text[at] = NEWLINE
        at += 1
    return text[:at]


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
            if unit(chance, column) > 0.1 * (column % 4):
                size = float(centred(chance, 100 + column))
                logit += 0.2 * size * float(centred(_SIGNAL, column))
                count = int(math.exp((size + 1.7) * (0.6 + 0.2 * column)))
                at = _write_integer(text, at, count - 3 * (column == 1))
        for column in range(CATEGORIES):
            text[at] = TAB
            at += 1
            traits[column] = 0
            if column % 5 < 4 or unit(chance, 200 + column) > 0.3:
                tail = (_VOCABULARIES[column] + 1.0) ** -_SKEW
                rank = int((1 - unit(chance, 300 + column) * (1 - tail)) ** (-1 / _SKEW))
                value = mix(draw(_SIGNAL, 1000 + column) ^ np.uint64(rank))
                logit += 0.2 * float(centred(value, 0))
                traits[column] = centred(value, 1)
                at = _write_hex(text, at, value)
        for left, right in _CROSSES:
            logit += 0.4 * traits[left] * traits[right]
        text[label_at] = _HEX[int(unit(chance, 400) < 1 / (1 + math.exp(-logit)))]
        text[at] = NEWLINE
        at += 1
    return text[:at]
