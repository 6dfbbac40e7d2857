"""paceline's own matrix kernel. It starts without PyTorch, and packs a step's weights only once."""

from typing import NamedTuple

import numpy as np

from paceline.arrays import Floats
from paceline.compiled.jit import compiled
from paceline.compiled.tile import GATED, PLAIN, RELU, TILE_COLUMNS, TILE_ROWS, multiply_tile

# Both keep a block of each operand in the second-level cache. Neither changes a result.
_BLOCK_ROWS = 48 * TILE_ROWS
_BLOCK_DEPTH = 256


class _Layer(NamedTuple):
    forward_panels: Floats
    backward_panels: Floats
    bias: Floats


class NativeKernel:
    def upload(self, values: Floats) -> Floats:
        return values

    def download(self, values: Floats) -> Floats:
        return values

    def layer(self, weight: Floats, bias: Floats) -> _Layer:
        return _Layer(_pack_transposed(weight), _pack(weight), bias)

    def forward(self, layer: _Layer, inputs: Floats, relu: bool) -> Floats:
        return _product(inputs, layer.forward_panels, layer.bias, RELU if relu else PLAIN, inputs)

    def backward(self, layer: _Layer, errors: Floats, inputs: Floats, relu: bool) -> Floats:
        zeros = np.zeros(inputs.shape[1], np.float32)
        return _product(errors, layer.backward_panels, zeros, GATED if relu else PLAIN, inputs)

    def gradients(self, errors: Floats, inputs: Floats) -> tuple[Floats, Floats]:
        return _gradients(errors, inputs)


@compiled
def _aligned(count: int) -> Floats:
    """Start on a cache line: a vector that straddles two costs two loads."""
    spare = np.empty(count + 16, np.float32)
    skip = (-np.int64(spare.ctypes.data) % 64) // 4
    return spare[skip : skip + count]


@compiled
def _pack(matrix: Floats) -> Floats:
    """Cut [depth, columns] into contiguous panels of [depth, TILE_COLUMNS], padded with zeros."""
    depth, columns = matrix.shape
    whole, count = columns // TILE_COLUMNS, -(-columns // TILE_COLUMNS)
    panels = _aligned(count * depth * TILE_COLUMNS).reshape(count, depth, TILE_COLUMNS)
    # Unsigned indices, here and below, spare the test for negative ones that stops vectorisation.
    for row in range(depth):
        for panel in range(whole):
            for column in range(TILE_COLUMNS):
                panels[panel, row, column] = matrix[row, np.uint64(panel * TILE_COLUMNS + column)]
        for panel in range(whole, count):
            for column in range(TILE_COLUMNS):
                panels[count - 1, row, column] = 0
            for column in range(columns - panel * TILE_COLUMNS):
                panels[count - 1, row, column] = matrix[row, np.uint64(panel * TILE_COLUMNS + column)]
    return panels


@compiled
def _pack_transposed(matrix: Floats) -> Floats:
    """Return `_pack(matrix.T)`."""
    columns, depth = matrix.shape
    count = -(-columns // TILE_COLUMNS)
    panels = _aligned(count * depth * TILE_COLUMNS).reshape(count, depth, TILE_COLUMNS)
    for panel in range(count):
        first = panel * TILE_COLUMNS
        width = min(TILE_COLUMNS, columns - first)
        for row in range(depth):
            for column in range(width):
                panels[panel, row, column] = matrix[np.uint64(first + column), row]
            for column in range(width, TILE_COLUMNS):
                panels[panel, row, np.uint64(column)] = 0
    return panels


@compiled
def _pack_strips(matrix: Floats, column_sums: Floats) -> Floats:
    """Cut [depth, columns] into contiguous strips of [depth, TILE_ROWS], and add up its columns."""
    depth, columns = matrix.shape
    whole = columns // TILE_ROWS
    strips = np.empty((-(-columns // TILE_ROWS), depth, TILE_ROWS), np.float32)
    for row in range(depth):
        for column in range(columns):
            column_sums[column] += matrix[row, column]
        for column in range(columns - whole * TILE_ROWS):
            strips[whole, row, column] = matrix[row, np.uint64(whole * TILE_ROWS + column)]
    for first in range(0, depth, 16):
        for strip in range(whole):
            for row in range(np.uint64(first), np.uint64(min(first + 16, depth))):
                for column in range(TILE_ROWS):
                    strips[strip, row, column] = matrix[row, np.uint64(strip * TILE_ROWS + column)]
    return strips


@compiled
def _multiply(
    left: Floats,
    left_strides: tuple[int, int],
    panels: Floats,
    start: Floats,
    out: Floats,
    finish: int,
    gate: Floats,
) -> None:
    """out = finish(start + left @ panels), where `start` is one row or as many as `out`.

    Each TILE_ROWS rows of `left` are contiguous; within them, `left_strides` are a row's and a depth's bytes.
    """
    rows, columns = out.shape
    depth = panels.shape[1]
    stride = 4 * columns
    start_stride = stride if len(start) > 1 else 0
    for block in range(0, rows, _BLOCK_ROWS):
        stop = min(block + _BLOCK_ROWS, rows)
        for column in range(0, columns, TILE_COLUMNS):
            for row in range(block, stop, TILE_ROWS):
                strip = np.int64(left.ctypes.data) + 4 * row * depth
                corner = row * stride + 4 * column
                multiply_tile((
                    min(TILE_ROWS, stop - row), min(TILE_COLUMNS, columns - column), depth,
                    strip, left_strides[0], left_strides[1],
                    np.int64(panels.ctypes.data) + 4 * column * depth,
                    np.int64(start.ctypes.data) + row * start_stride + 4 * column, start_stride,
                    np.int64(out.ctypes.data) + corner, stride,
                    finish, np.int64(gate.ctypes.data) + corner,
                    strip + 4 * TILE_ROWS * depth, 4 * TILE_ROWS,
                ))  # fmt: skip


@compiled
def _product(left: Floats, panels: Floats, bias: Floats, finish: int, gate: Floats) -> Floats:
    rows, depth = left.shape
    out = _aligned(rows * len(bias)).reshape(rows, len(bias))
    _multiply(left.reshape(-1), (4 * depth, 4), panels, bias.reshape(1, -1), out, finish, gate)
    return out


@compiled
def _gradients(errors: Floats, inputs: Floats) -> tuple[Floats, Floats]:
    (rows, outputs), width = errors.shape, inputs.shape[1]
    weight = _aligned(outputs * width).reshape(outputs, width)
    bias = np.zeros(outputs, np.float32)
    blocks = max(1, -(-rows // _BLOCK_DEPTH))
    for block in range(blocks):
        first, stop = rows * block // blocks, rows * (block + 1) // blocks
        strips = _pack_strips(errors[first:stop], bias).reshape(-1)
        start = weight if block else np.zeros((1, width), np.float32)
        strides = (np.int64(4), np.int64(4 * TILE_ROWS))
        _multiply(strips, strides, _pack(inputs[first:stop]), start, weight, np.int64(PLAIN), weight)  # type: ignore[arg-type]
    return weight, bias
