"""Criteo rows as sparse features: each category, and each number's bucket, is an id with the value 1."""

import math

import numpy as np

from paceline.arrays import Array, Ids, Indices
from paceline.compiled.hashing import hash_text
from paceline.compiled.jit import compiled, inlined
from paceline.compiled.keyed import draw, key_for
from paceline.data import criteo
from paceline.data.lines import Lines
from paceline.data.records import Records
from paceline.data.sparse import SparseRows

_KEYS = np.array([key_for("number", column) for column in range(criteo.NUMBERS)])
_SMALL = 4096  # Most counts lie below this, and a table of their buckets spares a logarithm.
_SMALL_BUCKETS = np.array([4 * size if size <= 2 else 9 + int(math.log(size) ** 2) for size in range(_SMALL)])


def parse(records: Records, lines: Lines, *, need_labels: bool, skip_bad: bool) -> SparseRows:
    rows = criteo.parse(records, lines, need_labels=need_labels, skip_bad=skip_bad)
    offsets, ids = features(rows.numbers, rows.ids)
    ones = np.ones(max(len(ids), len(rows.labels)), np.float32)
    return SparseRows(rows.positions, rows.labels, ones[: len(rows.labels)].copy(), offsets, ids, ones[: len(ids)])


@inlined
def _bucket(number: float) -> int:
    """Quarters up to 2, and beyond that the whole part of the squared logarithm."""
    size = abs(number)
    if size < _SMALL and size == math.floor(size):
        bucket = int(_SMALL_BUCKETS[np.uint64(size)])
    else:
        bucket = int(4 * size) if size <= 2 else 9 + int(math.log(size) ** 2)
    return 2 * bucket + (number < 0)


@compiled
def features(numbers: Array, categories: Ids) -> tuple[Indices, Ids]:
    """A blank is no feature: a column that is always blank would only be one more intercept."""
    nothing = np.zeros(0, np.uint8)
    blanks = np.empty(categories.shape[1], np.uint64)
    for column in range(len(blanks)):
        blanks[column] = hash_text(nothing, 0, 0, np.uint64(column))
    offsets, ids = np.zeros(len(numbers) + 1, np.int64), np.empty(numbers.size + categories.size, np.uint64)
    count = 0
    for row in range(len(numbers)):
        for column in range(numbers.shape[1]):
            known = not math.isnan(numbers[row, column])
            ids[np.uint64(count)] = draw(_KEYS[column], _bucket(numbers[row, column] if known else 0.0))
            count += known
        for column in range(len(blanks)):
            ids[np.uint64(count)] = categories[row, column]
            count += categories[row, column] != blanks[column]
        offsets[row + 1] = count
    return offsets, ids[:count]
