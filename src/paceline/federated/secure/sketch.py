"""Counts by key in a vector of fixed length, so that sites can add them up without a common list of keys.

It is an invertible Bloom lookup table (Goodrich and Mitzenmacher, 2011). Each key is added to one cell in each of
several rows. A cell that holds only one key gives that key away, and taking the key out frees further cells.
"""

import numpy as np

from paceline.arrays import Ids, Indices

_ROWS, _LEAST_CELLS = 5, 256
_SUMS = 4  # A cell sums the counts, and the counts times a key's two halves and its checksum.


def length(capacity: int) -> int:
    return _ROWS * max(_LEAST_CELLS, capacity // 2) * _SUMS


def encode(counts: dict[int, int], capacity: int) -> Indices:
    """The counts of all sites together must stay below 2**31."""
    cells = np.zeros(length(capacity), np.int64).reshape(_ROWS, -1, _SUMS)
    _add(cells, np.array([*counts], np.uint64), np.array([*counts.values()], np.int64))
    return cells.reshape(-1)


def decode(sketch: Indices) -> dict[int, int]:
    """Return the counts. If the sketch holds more keys than its capacity, some or all are missing."""
    cells, found = sketch.reshape(_ROWS, -1, _SUMS).copy(), dict[int, int]()
    while True:
        filled = cells[cells[:, :, 0] > 0]
        high, low = (filled[:, 1:3] // filled[:, :1]).astype(np.uint64).T
        keys = high << np.uint64(32) | low
        is_alone = (_terms(keys) * filled[:, :1] == filled).all(axis=1)
        keys, first = np.unique(keys[is_alone], return_index=True)
        if found.keys() >= set(keys.tolist()):
            return found
        counts = filled[is_alone][first, 0]
        found |= zip(keys.tolist(), counts.tolist(), strict=True)
        _add(cells, keys, -counts)


def _add(cells: Indices, keys: Ids, counts: Indices) -> None:
    terms = _terms(keys) * counts[:, None]
    for number, row in enumerate(cells):
        np.add.at(row, (mixed(keys, number + 1) % np.uint64(len(row))).astype(np.int64), terms)


def _terms(keys: Ids) -> Indices:
    half = np.uint64(32)
    parts = np.ones_like(keys), keys >> half, keys << half >> half, mixed(keys, 0) >> half
    return np.stack(parts, axis=1).astype(np.int64)


def mixed(keys: Ids, salt: int) -> Ids:
    """Return a hash of each key, by the finaliser of SplitMix64."""
    values = keys + np.uint64((salt + 1) * 0x9E3779B97F4A7C15 % 2**64)
    values = (values ^ values >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return np.asarray(values ^ values >> np.uint64(31))
