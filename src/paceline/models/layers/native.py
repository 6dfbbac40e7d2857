"""paceline's own matrix kernel. It starts without PyTorch, and packs a step's weights only once."""

from functools import cached_property

import numpy as np

from paceline.arrays import Floats
from paceline.kernels.jit import compiled
from paceline.kernels.tile import GATED, PLAIN, RELU
from paceline.models.layers.panels import aligned, pack, pack_transposed, transpose
from paceline.models.layers.products import multiply_quickest

_BLOCK_DEPTH = 256  # It keeps a block of each operand in the second-level cache, and changes no result.


class _Layer:
    def __init__(self, weight: Floats, bias: Floats) -> None:
        self._weight, self.forward_panels, self.bias = weight, pack_transposed(weight), bias

    @cached_property
    def backward_panels(self) -> Floats:
        return pack(self._weight)


class NativeKernel:
    def upload(self, values: Floats) -> Floats:
        return values

    def download(self, values: Floats) -> Floats:
        return values

    def layer(self, weight: Floats, bias: Floats) -> _Layer:
        return _Layer(weight, bias)

    def forward(self, layer: _Layer, inputs: Floats, relu: bool) -> Floats:
        return _product(inputs, layer.forward_panels, layer.bias, RELU if relu else PLAIN, inputs)

    def backward(self, layer: _Layer, grads: Floats, inputs: Floats, relu: bool) -> Floats:
        zeros = np.zeros(inputs.shape[1], np.float32)
        return _product(grads, layer.backward_panels, zeros, GATED if relu else PLAIN, inputs)

    def gradients(self, grads: Floats, inputs: Floats) -> tuple[Floats, Floats]:
        return _gradients(grads, inputs, PLAIN)  # An argument, since a constant would compile the tiles again.


@compiled
def _product(left: Floats, panels: Floats, bias: Floats, finish: int, gate: Floats) -> Floats:
    out = aligned(len(left) * len(bias)).reshape(len(left), len(bias))
    multiply_quickest(left, panels, bias.reshape(1, -1), out, finish, gate)
    return out


@compiled
def _gradients(grads: Floats, inputs: Floats, finish: int) -> tuple[Floats, Floats]:
    (rows, outputs), width = grads.shape, inputs.shape[1]
    weight = aligned(outputs * width).reshape(outputs, width)
    bias = np.zeros(outputs, np.float32)
    for first in range(0, max(1, rows), _BLOCK_DEPTH):
        block = grads[first : first + _BLOCK_DEPTH]
        for row in range(len(block)):
            for output in range(outputs):
                bias[output] += block[row, output]
        turned = aligned(block.size).reshape(outputs, len(block))
        transpose(block, turned)
        start = weight if first else np.zeros((1, width), np.float32)
        multiply_quickest(turned, pack(inputs[first : first + _BLOCK_DEPTH]), start, weight, finish, weight)
    return weight, bias
