"""paceline's own matrix kernel. It starts without PyTorch, and packs a step's weights only once."""

from typing import NamedTuple

import numpy as np

from paceline.arrays import Floats
from paceline.compiled.jit import compiled
from paceline.compiled.tile import GATED, LANES, PLAIN, RELU, TILE_COLUMNS, TILE_ROWS, multiply_tile, transpose_square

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
        return _Layer(pack_transposed(weight), pack(weight), bias)

    def forward(self, layer: _Layer, inputs: Floats, relu: bool) -> Floats:
        return _product(inputs, layer.forward_panels, layer.bias, RELU if relu else PLAIN, inputs)

    def backward(self, layer: _Layer, errors: Floats, inputs: Floats, relu: bool) -> Floats:
        zeros = np.zeros(inputs.shape[1], np.float32)
        return _product(errors, layer.backward_panels, zeros, GATED if relu else PLAIN, inputs)

    def gradients(self, errors: Floats, inputs: Floats) -> tuple[Floats, Floats]:
        return _gradients(errors, inputs, PLAIN)  # An argument, since a constant would compile the tiles again.


@compiled
def _aligned(count: int) -> Floats:
    """Start on a cache line: a vector that straddles two costs two loads."""
    spare = np.empty(count + 16, np.float32)
    skip = (-np.int64(spare.ctypes.data) % 64) // 4
    return spare[skip : skip + count]


@compiled
def pack(matrix: Floats) -> Floats:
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
def _transpose(source: Floats, target: Floats) -> None:
    """Write `source.T` to the top left of `target`."""
    rows, columns = source.shape
    whole_rows, whole_columns = rows - rows % LANES, columns - columns % LANES
    for row in range(0, whole_rows, LANES):
        for column in range(0, whole_columns, LANES):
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
    panels = _aligned(count * depth * TILE_COLUMNS).reshape(count, depth, TILE_COLUMNS)
    if columns % TILE_COLUMNS:
        panels[count - 1].fill(0)
    for panel in range(count):
        _transpose(matrix[panel * TILE_COLUMNS : (panel + 1) * TILE_COLUMNS], panels[panel])
    return panels


@compiled
def multiply(left: Floats, panels: Floats, start: Floats, out: Floats, finish: int, gate: Floats) -> None:
    """out = finish(start + left @ panels), where `start` is one row or as many as `out`."""
    (rows, columns), depth = out.shape, left.shape[1]
    stride = 4 * columns
    start_stride = stride if len(start) > 1 else 0
    for block in range(0, rows, _BLOCK_ROWS):
        stop = min(block + _BLOCK_ROWS, rows)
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
def _product(left: Floats, panels: Floats, bias: Floats, finish: int, gate: Floats) -> Floats:
    out = _aligned(len(left) * len(bias)).reshape(len(left), len(bias))
    multiply(left, panels, bias.reshape(1, -1), out, finish, gate)
    return out


@compiled
def _gradients(errors: Floats, inputs: Floats, finish: int) -> tuple[Floats, Floats]:
    (rows, outputs), width = errors.shape, inputs.shape[1]
    weight = _aligned(outputs * width).reshape(outputs, width)
    bias = np.zeros(outputs, np.float32)
    for first in range(0, max(1, rows), _BLOCK_DEPTH):
        block = errors[first : first + _BLOCK_DEPTH]
        for row in range(len(block)):
            for output in range(outputs):
                bias[output] += block[row, output]
        turned = _aligned(block.size).reshape(outputs, len(block))
        _transpose(block, turned)
        start = weight if first else np.zeros((1, width), np.float32)
        multiply(turned, pack(inputs[first : first + _BLOCK_DEPTH]), start, weight, finish, weight)
    return weight, bias
