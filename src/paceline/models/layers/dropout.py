"""Dropout whose draws depend on the row or node and the unit, never on who computes them."""

from typing import Any, NamedTuple

import numpy as np

from paceline.arrays import Array, Floats, Indices
from paceline.kernels.jit import borrowing, compiled
from paceline.kernels.keyed import draw

UNIT_STEP, FIRST_MIX, SECOND_MIX = 0x9E3779B9, 0x85EBCA6B, 0xC2B2AE35


class Dropout(NamedTuple):
    """One step's, for some rows."""

    rate: float
    key: np.uint64
    rows: Indices  # their positions in the global batch
    first_layer: int = 0  # So that networks side by side draw differently.

    def factors(self, layer: int, width: int) -> Floats:
        """Return 0 for each value that is dropped, and 1 / (1 - rate) for the others."""
        factors = np.ones((len(self.rows), width), np.float32)
        drop(factors, self.rows, self.key_of(layer), self.rate)
        return factors

    def key_of(self, layer: int) -> np.uint64:
        return np.uint64(draw(self.key, self.first_layer + layer))


@compiled
def row_keys(rows: Indices, key: np.uint64) -> Array:
    keys = np.empty(len(rows), np.uint32)
    for at in range(len(rows)):
        keys[at] = np.uint32(draw(key, rows[at]))
    return keys


@borrowing
def _is_kept(key: np.uint32, unit: Any, below: np.uint32) -> bool:
    # In 32 bits, which vector registers can multiply.
    word = np.uint32(key + np.uint32(np.uint32(unit) * np.uint32(UNIT_STEP)))
    word = np.uint32(np.uint32(word ^ (word >> np.uint32(16))) * np.uint32(FIRST_MIX))
    word = np.uint32(np.uint32(word ^ (word >> np.uint32(13))) * np.uint32(SECOND_MIX))
    return bool(word >= below)


@borrowing
def drop(values: Floats, nodes: Indices, key: np.uint64, rate: float) -> None:
    """Dropout in place, by (key, node, unit)."""
    below, scale = np.uint32(rate * 2**32), np.float32(1 / (1 - rate))
    for at in range(len(values)):
        own, row = np.uint32(draw(key, nodes[at])), values[at]
        for unit in range(len(row)):
            row[unit] = row[unit] * scale if _is_kept(own, unit, below) else np.float32(0)


@borrowing
def drop_sparse(values: Floats, columns: Array, offsets: Array, nodes: Indices, key: np.uint64, rate: float) -> None:
    below, scale = np.uint32(rate * 2**32), np.float32(1 / (1 - rate))
    for at in range(len(offsets) - 1):
        own = np.uint32(draw(key, nodes[at]))
        for place in range(offsets[at], offsets[at + 1]):
            values[place] = values[place] * scale if _is_kept(own, columns[place], below) else np.float32(0)
