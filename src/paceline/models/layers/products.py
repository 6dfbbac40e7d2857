"""Matrix products on packed panels: by tiles, or row by row past the zeros. Both give the same values."""

import numpy as np

from paceline.arrays import Floats, Indices
from paceline.kernels.jit import borrowing, compiled, inlined
from paceline.kernels.memory import count_ones
from paceline.kernels.skipping import DEPTHS, PANELS, add_marked, nonzero_bits
from paceline.kernels.tile import GATED, RELU, TILE_COLUMNS, TILE_ROWS, multiply_tile
from paceline.kernels.vectors import LANES
from paceline.models.layers.panels import aligned

# Both keep a block of each operand in the second-level cache. Neither changes a result.
_TILED_ROWS, _SKIPPING_ROWS = 48 * TILE_ROWS, 128
_SKIPPING_COLUMNS = PANELS * TILE_COLUMNS

# With AVX2, skipping was measured to win up to 0.7. With AVX-512 it has fewer sums in flight, and is untimed.
_MOST_NONZERO = 0.45 if LANES == 16 else 0.62
_SAMPLED_EVERY = 7


@inlined
def multiply_quickest(left: Floats, panels: Floats, start: Floats, out: Floats, finish: int, gate: Floats) -> None:
    """As `multiply`, by whichever way suits `left`."""
    if len(panels) >= PANELS and left.shape[1] >= DEPTHS and _nonzero_share(left) <= _MOST_NONZERO:
        multiply_skipping(left, panels, start, out, finish, gate)
    else:
        multiply(left, panels, start, out, finish, gate)


@compiled
def multiply(left: Floats, panels: Floats, start: Floats, out: Floats, finish: int, gate: Floats) -> None:
    """out = finish(start + left @ panels), where `start` is one row or as many as `out`."""
    (rows, columns), depth = out.shape, left.shape[1]
    stride = 4 * columns
    start_stride = stride if len(start) > 1 else 0
    for block in range(0, rows, _TILED_ROWS):
        stop = min(block + _TILED_ROWS, rows)
        for column in range(0, columns, TILE_COLUMNS):
            for row in range(block, stop, TILE_ROWS):
                corner = row * stride + 4 * column
                multiply_tile((
                    min(TILE_ROWS, stop - row), min(TILE_COLUMNS, columns - column), depth,
                    np.int64(left.ctypes.data) + 4 * row * depth,
                    np.int64(panels.ctypes.data) + 4 * column * depth,
                    np.int64(start.ctypes.data) + row * start_stride + 4 * column, start_stride,
                    np.int64(out.ctypes.data) + corner, stride,
                    finish, np.int64(gate.ctypes.data) + corner,
                ))  # fmt: skip


@compiled
def multiply_skipping(left: Floats, panels: Floats, start: Floats, out: Floats, finish: int, gate: Floats) -> None:
    """As `multiply`, for a depth of at least DEPTHS."""
    depth = left.shape[1]
    bits = np.empty((-(-depth // DEPTHS), _SKIPPING_ROWS), np.int64)
    sums = aligned(_SKIPPING_ROWS * _SKIPPING_COLUMNS).reshape(_SKIPPING_ROWS, _SKIPPING_COLUMNS)
    sums.fill(0)  # Columns past the edge are summed too, and stray bits there could be slow denormal numbers.
    for first in range(0, len(out), _SKIPPING_ROWS):
        rows, corner = min(_SKIPPING_ROWS, len(out) - first), np.int64(left.ctypes.data) + 4 * first * depth
        _mark(corner, rows, depth, bits)
        for panel in range(0, len(panels), PANELS):
            column = panel * TILE_COLUMNS
            block = first, rows, column, min(_SKIPPING_COLUMNS, out.shape[1] - column)
            _begin(sums, start, block)
            for word in range(len(bits)):
                right = np.int64(panels.ctypes.data) + 4 * TILE_COLUMNS * (panel * depth + word * DEPTHS)
                for row in range(rows):
                    add_marked(
                        np.int64(sums.ctypes.data) + 4 * _SKIPPING_COLUMNS * row, bits[word, row],
                        corner + 4 * (row * depth + word * DEPTHS),
                        right, 4 * TILE_COLUMNS * depth, min(PANELS, len(panels) - panel),
                    )  # fmt: skip
            _finish(sums, out, finish, gate, block)


@borrowing
def _nonzero_share(left: Floats) -> float:
    found = seen = 0
    for row in range(0, len(left), _SAMPLED_EVERY):
        for depth in range(0, left.shape[1] - DEPTHS + 1, DEPTHS):
            found += count_ones(nonzero_bits(np.int64(left.ctypes.data) + 4 * (row * left.shape[1] + depth)))
            seen += DEPTHS
    return found / max(1, seen)


@borrowing
def _mark(address: int, rows: int, depth: int, bits: Indices) -> None:
    for row in range(rows):
        for word in range(len(bits)):
            # The last word is read from further back, so that it ends with the row.
            back = max(0, (word + 1) * DEPTHS - depth)
            found = nonzero_bits(address + 4 * (row * depth + word * DEPTHS - back))
            bits[word, row] = np.uint64(found) >> np.uint64(back)


@borrowing
def _begin(sums: Floats, start: Floats, block: tuple[int, int, int, int]) -> None:
    first, rows, column, columns = block
    for row in range(rows):
        source = np.uint64(first + row if len(start) > 1 else 0)
        for at in range(columns):
            sums[row, at] = start[source, np.uint64(column + at)]


@borrowing
def _finish(sums: Floats, out: Floats, finish: int, gate: Floats, block: tuple[int, int, int, int]) -> None:
    (first, rows, column, columns), zero = block, np.float32(0)
    for row in range(rows):
        target = np.uint64(first + row)
        if finish == GATED:
            for at in range(columns):
                total, place = sums[row, at], np.uint64(column + at)
                out[target, place] = zero if gate[target, place] <= 0 else total
        else:
            for at in range(columns):
                total = sums[row, at]
                out[target, np.uint64(column + at)] = zero if (finish == RELU) & (total <= 0) else total
