"""From the rows of a table to a network's inputs, and back."""

import numpy as np

from paceline.arrays import Array, Floats, Indices
from paceline.kernels.jit import compiled
from paceline.kernels.runs import add_scaled, write_scaled

Features = tuple[Indices, Indices, Array, Floats]  # each row's offset; each feature's place, field and value


def pooled(features: Features, embeddings: Floats, count: int, dim: int, numbers: Floats) -> Floats:
    """Return the sum of value times embedding in each of `count` fields, side by side, and then the numbers."""
    inputs = np.zeros((len(numbers), count * dim + numbers.shape[1]), np.float32)
    inputs[:, count * dim :] = numbers
    _pool(features, np.ascontiguousarray(embeddings, np.float32), dim, inputs)
    return inputs


@compiled
def _pool(features: Features, embeddings: Floats, dim: int, inputs: Floats) -> None:
    (offsets, places, fields, values), table = features, np.int64(embeddings.ctypes.data)
    for row in range(len(inputs)):
        own = np.int64(inputs.ctypes.data) + row * inputs.strides[0]
        for at in range(np.uint64(offsets[row]), np.uint64(offsets[row + 1])):
            add_scaled(own + 4 * dim * fields[at], table + places[at] * embeddings.strides[0], values[at], dim)


def feature_grads(embeddings: Floats, dim: int, *parts: tuple[Features, Floats, Floats]) -> Floats:
    """Return the gradient of each feature's embedding, for one part after another.

    A part is some rows' features, the gradients of their inputs, and their penalties. The penalty is a part of each
    row's loss, so that it too is the same under any slicing.
    """
    starts = np.cumsum([0, *(offsets[-1] - offsets[0] for (offsets, *_), _, _ in parts)])
    embeddings, width = np.ascontiguousarray(embeddings, np.float32), embeddings.shape[1]
    grads = (np.empty if width == dim else np.zeros)((starts[-1], width), np.float32)
    for start, (features, of_inputs, penalties) in zip(starts, parts, strict=False):
        _spread(features, embeddings, dim, np.ascontiguousarray(of_inputs, np.float32), penalties, grads[start:])
    return grads


@compiled
def _spread(
    features: Features, embeddings: Floats, dim: int, of_inputs: Floats, penalties: Floats, grads: Floats
) -> None:
    (offsets, places, fields, values), table = features, np.int64(embeddings.ctypes.data)
    out, width = np.int64(grads.ctypes.data), embeddings.shape[1]
    for row in range(len(penalties)):
        own, penalty = np.int64(of_inputs.ctypes.data) + row * of_inputs.strides[0], penalties[row]
        for at in range(np.uint64(offsets[row]), np.uint64(offsets[row + 1])):
            write_scaled(out, own + 4 * dim * fields[at], values[at], dim)
            if penalty:
                add_scaled(out, table + places[at] * embeddings.strides[0], penalty, width)
            out += 4 * width
