"""Matrix products on packed panels: in whole tiles, or in two ways that skip zeros. All give the same values."""

import numpy as np

from paceline.arrays import Array, Floats, Indices
from paceline.kernels.jit import borrowing, compiled, inlined
from paceline.kernels.memory import count_ones
from paceline.kernels.skipping import DEPTHS, PANELS, add_marked, nonzero_bits
from paceline.kernels.tile import GATED, RELU, TILE_COLUMNS, TILE_ROWS, multiply_listed_tile, multiply_tile
from paceline.kernels.vectors import LANES
from paceline.models.layers.panels import aligned

# These keep a block of each operand in the second-level cache. None changes a result.
_TILED_ROWS, _SKIPPING_ROWS = 48 * TILE_ROWS, 128
_GROUPED_ROWS, _GROUPED_PANEL_BYTES = 24 * TILE_ROWS, 700_000
_SKIPPING_COLUMNS = PANELS * TILE_COLUMNS

_MOST_NONZERO = 0.62  # Above this share, skipping costs more than it saves.
_SAMPLED_EVERY = 7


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


@compiled
def multiply_grouped(left: Floats, panels: Floats, start: Floats, out: Floats, finish: int, gate: Floats) -> None:
    """As `multiply`, for a depth of at least DEPTHS. A tile skips the depths at which all of its rows are zero."""
    columns, depth = out.shape[1], left.shape[1]
    stride = 4 * columns
    start_stride = stride if len(start) > 1 else 0
    bits = np.empty((-(-depth // DEPTHS), _GROUPED_ROWS), np.int64)
    order, starts = np.empty(_GROUPED_ROWS, np.uint32), np.empty(DEPTHS + 2, np.uint32)
    depths = np.empty((_GROUPED_ROWS // TILE_ROWS, len(bits) * DEPTHS + 1), np.uint32)
    counts = np.empty(len(depths), np.uint32)
    block_columns = max(1, _GROUPED_PANEL_BYTES // (4 * depth * TILE_COLUMNS)) * TILE_COLUMNS
    for first in range(0, len(out), _GROUPED_ROWS):
        rows, corner = min(_GROUPED_ROWS, len(out) - first), np.int64(left.ctypes.data) + 4 * first * depth
        _mark(corner, rows, depth, bits)
        _order_by_count(bits, rows, starts, order)
        _list_depths(bits, rows, order, depths, counts)
        for block in range(0, columns, block_columns):
            for tile in range(-(-rows // TILE_ROWS)):
                for column in range(block, min(block + block_columns, columns), TILE_COLUMNS):
                    multiply_listed_tile(
                        (
                            min(TILE_ROWS, rows - tile * TILE_ROWS), min(TILE_COLUMNS, columns - column), depth,
                            corner, np.int64(panels.ctypes.data) + 4 * column * depth,
                            np.int64(start.ctypes.data) + first * start_stride + 4 * column, start_stride,
                            np.int64(out.ctypes.data) + first * stride + 4 * column, stride,
                            finish, np.int64(gate.ctypes.data) + first * stride + 4 * column,
                        ),
                        np.int64(order.ctypes.data) + 4 * tile * TILE_ROWS,
                        np.int64(depths.ctypes.data) + tile * depths.strides[0], np.int64(counts[tile]),
                    )  # fmt: skip


# One row at a time skips the most, but loads a vector for each multiply-add. AVX-512 cannot load that fast.
_multiply_sparse, _FEWEST_PANELS = (multiply_grouped, 2) if LANES == 16 else (multiply_skipping, PANELS)


@inlined
def multiply_quickest(left: Floats, panels: Floats, start: Floats, out: Floats, finish: int, gate: Floats) -> None:
    """As `multiply`, by whichever way suits `left`."""
    if len(panels) >= _FEWEST_PANELS and left.shape[1] >= DEPTHS and _nonzero_share(left) <= _MOST_NONZERO:
        _multiply_sparse(left, panels, start, out, finish, gate)
    else:
        multiply(left, panels, start, out, finish, gate)


@borrowing
def _order_by_count(bits: Indices, rows: int, starts: Array, order: Array) -> None:
    """Sort the rows by how many values are not zero. Rows with like counts tend to have their zeros in like places."""
    for share in range(len(starts)):
        starts[share] = 0
    for row in range(rows):
        starts[_ones_per_word(bits, row) + 1] += 1
    for share in range(DEPTHS):
        starts[share + 1] += starts[share]
    for row in range(rows):
        share = _ones_per_word(bits, row)
        order[starts[share]] = row
        starts[share] += 1


@inlined
def _ones_per_word(bits: Indices, row: int) -> int:
    ones = 0
    for word in range(len(bits)):
        ones += count_ones(bits[word, row])
    return ones // len(bits)


@borrowing
def _list_depths(bits: Indices, rows: int, order: Array, depths: Array, counts: Array) -> None:
    """List, for each tile, the depths at which one of its rows is not zero."""
    for tile in range(-(-rows // TILE_ROWS)):
        count = np.uint64(0)
        for word in range(len(bits)):
            union = 0
            for at in range(tile * TILE_ROWS, min(rows, (tile + 1) * TILE_ROWS)):
                union |= bits[word, order[at]]
            for bit in range(DEPTHS):  # Every depth is written, and kept only if it counts, so that nothing branches.
                depths[tile, count] = word * DEPTHS + bit
                count += np.uint64((union >> bit) & 1)
        counts[tile] = count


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
