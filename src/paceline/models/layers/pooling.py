"""From the rows of a table to a network's inputs, and back."""

import numpy as np

from paceline.arrays import Array, Floats, Indices
from paceline.kernels.jit import compiled

Features = tuple[Indices, Indices, Array, Floats]  # each row's offset; each feature's place, field and value


@compiled
def pooled(features: Features, embeddings: Floats, count: int, dim: int, numbers: Floats) -> Floats:
    """Return the sum of value times embedding in each of `count` fields, side by side, and then the numbers."""
    offsets, places, fields, values = features
    inputs = np.zeros((len(numbers), count * dim + numbers.shape[1]), np.float32)
    for row in range(len(numbers)):
        for at in range(np.uint64(offsets[row]), np.uint64(offsets[row + 1])):
            place, first, value = np.uint64(places[at]), fields[at] * dim, values[at]
            for column in range(dim):
                inputs[row, np.uint64(first + column)] += value * embeddings[place, column]
        for column in range(numbers.shape[1]):
            inputs[row, np.uint64(count * dim + column)] = numbers[row, column]
    return inputs


@compiled
def feature_grads(features: Features, embeddings: Floats, dim: int, of_inputs: Floats, penalties: Floats) -> Floats:
    """The penalty is a part of each row's loss, so that it too is the same under any slicing."""
    offsets, places, fields, values = features
    grads = np.zeros((offsets[-1] - offsets[0], embeddings.shape[1]), np.float32)
    for row in range(len(penalties)):
        for at in range(np.uint64(offsets[row]), np.uint64(offsets[row + 1])):
            first, value, own = fields[at] * dim, values[at], at - np.uint64(offsets[0])
            for column in range(dim):
                grads[own, column] = value * of_inputs[row, np.uint64(first + column)]
            for column in range(embeddings.shape[1] if penalties[row] else 0):
                grads[own, column] += penalties[row] * embeddings[places[at], column]
    return grads
