"""The matrix kernel for bfloat16 on Intel's AMX.

What passes through a ReLU, forwards or backwards, is kept in bfloat16. All other results are the float32 sums
themselves, so logits are not rounded. A matrix in bfloat16 is padded with zeros to whole blocks.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from paceline.arrays import Array, Floats
from paceline.kernels import amx
from paceline.kernels.amx import SIDE, TILE_SHAPES
from paceline.kernels.jit import compiled, inlined
from paceline.kernels.tile import GATED, PLAIN, RELU
from paceline.models.layers.panels import aligned, transpose

# These keep a block of each operand in the processor's caches.
_BLOCK_DEPTH = 512  # It decides the order of a gradient's sum, and so its last bits.
_PANEL_BYTES = 700_000


@dataclass
class _Rounded:
    bits: Array  # uint16
    shape: tuple[int, int]

    def __imul__(self, factors: Floats | float) -> "_Rounded":
        self.bits = _round(_widen(self.bits, *self.shape) * factors)
        return self


_Matrix = Floats | _Rounded


def _bits(matrix: _Matrix) -> Array:
    return matrix.bits if isinstance(matrix, _Rounded) else _round(np.ascontiguousarray(matrix))


class _RoundedLayer:
    def __init__(self, weight: Floats, bias: Floats) -> None:
        self._weight, self.bias = _bits(weight), bias
        self.forward_panels = _pack_transposed(self._weight)

    @cached_property
    def backward_panels(self) -> Floats:
        return _pack(self._weight, 0, self._weight.shape[1])


class AmxKernel:
    def __init__(self) -> None:
        amx.require()

    def upload(self, values: Floats) -> Floats:
        return values

    def download(self, values: Floats) -> Floats:
        return values

    def layer(self, weight: Floats, bias: Floats) -> _RoundedLayer:
        return _RoundedLayer(weight, bias)

    def forward(self, layer: _RoundedLayer, inputs: _Matrix, relu: bool) -> _Matrix:
        shape = inputs.shape[0], len(layer.bias)
        return _product(inputs, layer.forward_panels, shape, RELU if relu else PLAIN, layer.bias.reshape(1, -1))

    def backward(self, layer: _RoundedLayer, grads: _Matrix, inputs: _Matrix, relu: bool) -> _Matrix:
        other = _bits(inputs) if relu else np.zeros((1, inputs.shape[1]), np.float32)
        return _product(grads, layer.backward_panels, inputs.shape, GATED if relu else PLAIN, other)

    def gradients(self, grads: _Matrix, inputs: _Matrix) -> tuple[Floats, Floats]:
        return _gradients(_bits(grads), _bits(inputs), grads.shape[1], inputs.shape[1], PLAIN)


def _product(left: _Matrix, panels: Floats, shape: tuple[int, ...], finish: int, other: Array) -> _Matrix:
    rows, columns = shape
    out = aligned(rows * columns).reshape(shape) if finish == PLAIN else _blank(rows, columns)
    _multiply(_bits(left), panels, out.view(np.uint8), rows, columns, finish, other.view(np.uint8))
    return out if finish == PLAIN else _Rounded(out, (rows, columns))


@inlined
def _address(array: Array, row: float) -> int:
    return int(np.int64(array.ctypes.data) + np.int64(row * array.strides[0]))


@compiled
def _multiply(left: Array, panels: Floats, out: Array, rows: int, columns: int, finish: int, other: Array) -> None:
    """out = left @ panels, finished with `other`. Both are given as bytes, and `other` has one row or all."""
    sums = aligned(SIDE * SIDE)
    out_size, other_size = 4 if finish == PLAIN else 2, 2 if finish == GATED else 4
    other_stride = other.strides[0] if len(other) > 1 else 0
    together = max(1, _PANEL_BYTES // max(1, panels.strides[0]))
    amx.take_tiles(np.int64(TILE_SHAPES.ctypes.data))
    for first in range(0, len(panels), together):
        for top in range(0, rows, SIDE):
            for panel in range(first, min(first + together, len(panels))):
                column = panel * SIDE
                # Each panel fetches its share of the rows that come next.
                ahead = top + SIDE + SIDE * panel / len(panels)
                next_left, next_out = _address(left, ahead), _address(out, ahead)
                next_other = _address(other, ahead) if finish == GATED else next_out + (out_size - 2) * SIDE * SIDE
                amx.multiply_block(
                    np.int64(sums.ctypes.data), _address(left, top), left.strides[0],
                    _address(panels, panel), left.shape[1] // SIDE,
                    (next_left, next_out, next_other),
                )  # fmt: skip
                for row in range(top, min(top + SIDE, rows)):
                    amx.finish_line(
                        _address(out, row) + column * out_size,
                        np.int64(sums.ctypes.data) + 4 * SIDE * (row - top),
                        np.int64(other.ctypes.data) + row * other_stride + column * other_size,
                        columns - column, finish,
                    )  # fmt: skip
    amx.release_tiles()


@compiled
def _gradients(grads: Array, inputs: Array, outputs: int, width: int, finish: int) -> tuple[Floats, Floats]:
    weight, bias = aligned(outputs * width).reshape(outputs, width), np.zeros(grads.shape[1], np.float32)
    zeros = np.zeros((1, width), np.float32)
    for first in range(0, max(1, len(grads)), _BLOCK_DEPTH):
        block, panels = grads[first : first + _BLOCK_DEPTH], _pack(inputs[first : first + _BLOCK_DEPTH], 0, width)
        turned = aligned(SIDE * len(block) // 2).reshape(SIDE, len(block) // 2)
        for top in range(0, outputs, SIDE):
            pairs = _pack(block, top, top + SIDE)[0]
            _add_pairs(bias[top : top + SIDE], pairs.view(np.uint32))
            transpose(pairs, turned)
            own = weight[top : top + SIDE]
            start = own if first else zeros
            _multiply(
                turned.view(np.uint16),
                panels,
                own.view(np.uint8),
                len(own),
                width,
                finish,
                start.view(np.uint8),
            )
    return weight, bias[:outputs]


@inlined
def _add_pairs(totals: Floats, pairs: Array) -> None:
    for row in range(len(pairs)):
        for column in range(SIDE):
            pair = pairs[row, column]
            totals[column] += np.uint32(pair << 16).view(np.float32) + np.uint32(pair & 0xFFFF0000).view(np.float32)


@compiled
def _blank(rows: int, columns: int) -> Array:
    """Return a padded matrix whose spare rows are zero. The rest is for the caller to write."""
    height, width = -(-rows // SIDE) * SIDE, -(-columns // SIDE) * SIDE
    bits = aligned(height * width // 2).view(np.uint16).reshape(height, width)
    bits[rows:].fill(0)
    return bits


@compiled
def _round(values: Floats) -> Array:
    rows, columns = values.shape
    bits = _blank(rows, columns)
    for row in range(rows):
        target, source = (
            np.int64(bits.ctypes.data) + row * bits.strides[0],
            np.int64(values.ctypes.data) + 4 * row * columns,
        )
        for column in range(0, columns, SIDE):
            amx.round_line(target + 2 * column, source + 4 * column, columns - column)
    return bits


@compiled
def _widen(bits: Array, rows: int, columns: int) -> Floats:
    words = np.empty((rows, columns), np.uint32)
    for row in range(rows):
        for column in range(columns):
            words[row, column] = np.uint32(bits[row, column]) << 16
    return words.view(np.float32)


@compiled
def _pack(bits: Array, first: int, stop: int) -> Floats:
    """Cut some columns of [depth, columns] into panels of [depth / 2, SIDE]. A float holds two depths."""
    count, pairs, stride = -(-(stop - first) // SIDE), len(bits) // 2, bits.strides[0]
    panels = aligned(count * pairs * SIDE).reshape(count, pairs, SIDE)
    for pair in range(pairs):
        for panel in range(count):
            source = np.int64(bits.ctypes.data) + 2 * pair * stride + 2 * (first + panel * SIDE)
            amx.pair_lines(np.int64(panels.ctypes.data) + 4 * SIDE * (panel * pairs + pair), source, source + stride)
    return panels


@compiled
def _pack_transposed(bits: Array) -> Floats:
    """Return the panels of `bits.T`."""
    pairs = bits.view(np.float32)
    panels = aligned(pairs.size).reshape(len(bits) // SIDE, pairs.shape[1], SIDE)
    for panel in range(len(panels)):
        transpose(pairs[panel * SIDE : (panel + 1) * SIDE], panels[panel])
    return panels
