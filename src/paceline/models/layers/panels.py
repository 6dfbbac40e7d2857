"""Laying a matrix out as the native products read it."""

import numpy as np

from paceline.arrays import Floats
from paceline.kernels.jit import compiled
from paceline.kernels.memory import copy_bytes
from paceline.kernels.runs import write_scaled
from paceline.kernels.tile import TILE_COLUMNS, transpose_square
from paceline.kernels.vectors import LANES

_PACKED_ROWS = 16  # Panels crowd the same cache sets, so each gets several rows at once.


@compiled
def aligned(count: int) -> Floats:
    """Start on a cache line: a vector that straddles two costs two loads."""
    spare = np.empty(count + 16, np.float32)
    skip = (-np.int64(spare.ctypes.data) % 64) // 4
    return spare[skip : skip + count]


@compiled
def pack(matrix: Floats) -> Floats:
    """Cut [depth, columns] into contiguous panels of [depth, TILE_COLUMNS], padded with zeros."""
    depth, columns = matrix.shape
    whole, count = columns // TILE_COLUMNS, -(-columns // TILE_COLUMNS)
    panels = aligned(count * depth * TILE_COLUMNS).reshape(count, depth, TILE_COLUMNS)
    assert columns < 2 or not depth or matrix.strides[1] == 4
    source, target = np.int64(matrix.ctypes.data), np.int64(panels.ctypes.data)
    for first in range(0, depth, _PACKED_ROWS):
        for panel in range(whole):
            for row in range(first, min(first + _PACKED_ROWS, depth)):
                own = source + row * matrix.strides[0] + 4 * panel * TILE_COLUMNS
                copy_bytes(target + 4 * (panel * depth + row) * TILE_COLUMNS, own, 4 * TILE_COLUMNS)
    for row in range(depth):
        for panel in range(whole, count):
            for column in range(TILE_COLUMNS):
                panels[count - 1, row, column] = 0
            own = source + row * matrix.strides[0] + 4 * panel * TILE_COLUMNS
            write_scaled(target + 4 * (panel * depth + row) * TILE_COLUMNS, own, 1, columns - panel * TILE_COLUMNS)
    return panels


@compiled
def transpose(source: Floats, target: Floats) -> None:
    """Write `source.T` to the top left of `target`."""
    rows, columns = source.shape
    whole_rows, whole_columns = rows - rows % LANES, columns - columns % LANES
    for column in range(0, whole_columns, LANES):  # In the target's order, whose rows would crowd the same cache sets.
        for row in range(0, whole_rows, LANES):
            transpose_square(
                np.int64(source.ctypes.data) + row * source.strides[0] + 4 * column, source.strides[0],
                np.int64(target.ctypes.data) + column * target.strides[0] + 4 * row, target.strides[0],
            )  # fmt: skip
    for row in range(rows):
        for column in range(whole_columns if row < whole_rows else 0, columns):
            target[np.uint64(column), row] = source[row, np.uint64(column)]


@compiled
def pack_transposed(matrix: Floats) -> Floats:
    """Return `pack(matrix.T)`."""
    columns, depth = matrix.shape
    count = -(-columns // TILE_COLUMNS)
    panels = aligned(count * depth * TILE_COLUMNS).reshape(count, depth, TILE_COLUMNS)
    if columns % TILE_COLUMNS:
        panels[count - 1].fill(0)
    for panel in range(count):
        transpose(matrix[panel * TILE_COLUMNS : (panel + 1) * TILE_COLUMNS], panels[panel])
    return panels
