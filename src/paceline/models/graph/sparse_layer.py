"""GraphSAGE's first layer on sparse features. They are multiplied first and averaged after, as means would be dense."""

import numpy as np

from paceline.arrays import Array, Floats, Indices
from paceline.data.graph.matrix import Matrix
from paceline.data.graph.sampling import Block
from paceline.kernels.jit import compiled
from paceline.models.layers.panels import transpose

_Rows = tuple[Indices, Array, Floats]  # each row's offset; each value's column, and the values


class SparseLayer:
    """lin_l(mean of the neighbours) + lin_r(the node itself). Several threads may use it at once."""

    def __init__(self, left: Floats, right: Floats, bias: Floats) -> None:
        self._left, self._right, self._bias = _transposed(left), _transposed(right), bias

    def forward(self, inputs: Matrix, block: Block) -> Floats:
        rows = _rows_of(inputs)
        outputs = _product(rows, block.targets, self._right)
        _add_means(outputs, self._bias, _product(rows, inputs.shape[0], self._left), block.offsets, block.places)
        return outputs

    def gradients(self, inputs: Matrix, block: Block, grads: Floats) -> tuple[Floats, Floats, Floats]:
        """Return those of the left weight, the right weight and the bias."""
        rows, of_sources = _rows_of(inputs), _through_means(grads, block.offsets, block.places, inputs.shape[0])
        left, right = (_transposed(_gradient(rows, each, len(self._left))) for each in (of_sources, grads))
        return left, right, grads.sum(axis=0)


def _rows_of(inputs: Matrix) -> _Rows:
    """SciPy chooses the indices' type by the size, and one compiled version should serve."""
    return inputs.indptr.astype(np.int64), inputs.indices.astype(np.uint32), np.require(inputs.data, None, "W")


def _transposed(matrix: Floats) -> Floats:
    turned = np.empty(matrix.shape[::-1], np.float32)
    transpose(np.require(matrix, None, ["C", "W"]), turned)
    return turned


@compiled
def _product(rows: _Rows, count: int, weights: Floats) -> Floats:
    """Return the first `count` rows times [inputs, outputs] weights."""
    offsets, columns, values = rows
    out = np.zeros((count, weights.shape[1]), np.float32)
    for row in range(count):
        for at in range(np.uint64(offsets[row]), np.uint64(offsets[row + 1])):
            column, value = columns[at], values[at]
            for unit in range(weights.shape[1]):
                out[row, unit] += value * weights[column, unit]
    return out


@compiled
def _gradient(rows: _Rows, grads: Floats, width: int) -> Floats:
    offsets, columns, values = rows
    out = np.zeros((width, grads.shape[1]), np.float32)
    for row in range(len(grads)):
        for at in range(np.uint64(offsets[row]), np.uint64(offsets[row + 1])):
            column, value = columns[at], values[at]
            for unit in range(grads.shape[1]):
                out[column, unit] += value * grads[row, unit]
    return out


@compiled
def _add_means(outputs: Floats, bias: Floats, sources: Floats, offsets: Indices, places: Indices) -> None:
    total = np.empty(len(bias), np.float32)
    for target in range(len(outputs)):
        total[:] = 0
        for edge in range(np.uint64(offsets[target]), np.uint64(offsets[target + 1])):
            place = np.uint64(places[edge])
            for unit in range(len(bias)):
                total[unit] += sources[place, unit]
        share = np.float32(1 / max(1, offsets[target + 1] - offsets[target]))
        for unit in range(len(bias)):
            outputs[target, unit] = outputs[target, unit] + bias[unit] + total[unit] * share


@compiled
def _through_means(grads: Floats, offsets: Indices, places: Indices, sources: int) -> Floats:
    out = np.zeros((sources, grads.shape[1]), np.float32)
    for target in range(len(grads)):
        share = np.float32(1 / max(1, offsets[target + 1] - offsets[target]))
        for edge in range(np.uint64(offsets[target]), np.uint64(offsets[target + 1])):
            place = np.uint64(places[edge])
            for unit in range(grads.shape[1]):
                out[place, unit] += share * grads[target, unit]
    return out
