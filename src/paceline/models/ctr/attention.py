"""Target attention, as in DIN (Zhou et al., 2018): how much each item of a history counts depends on the row's item."""

from collections.abc import Mapping
from itertools import chain

import numpy as np

from paceline.arrays import Floats, Indices
from paceline.kernels.jit import compiled
from paceline.kernels.runs import add_scaled
from paceline.models.ctr.branches import Architecture, Backward, BranchGradients, BranchInputs
from paceline.models.layers import mlp
from paceline.models.layers.pooling import Features
from paceline.models.rows.axes import NamedAxis, Tensors, layers

ATTENTION_WIDTH = 32


class Attentive:
    """A small network scores each item e of a sequence against the row's own item q, from e, q, e ⊙ q and 1 / e's
    place from the end. With a = Σ score·e / √items, the deep layers get a and a ⊙ q beside the other inputs."""

    spare_columns = 0

    def __init__(self, architecture: Architecture, kernel: mlp.Kernel, dense: Mapping[str, Floats]) -> None:
        self._dim, self._layers = (
            architecture.settings.embedding_dim,
            mlp.Mlp(kernel, dense, len(architecture.settings.hidden)),
        )
        self._sequences = [
            (field, item, mlp.Mlp(kernel, dense, 1, f"attention.{name}"))
            for field, item, name in architecture.wiring.sequences
        ]

    @staticmethod
    def tensors(architecture: Architecture) -> Tensors:
        dim, names = architecture.settings.embedding_dim, [name for _, _, name in architecture.wiring.sequences]
        inputs = NamedAxis([*architecture.inputs.names, *((name, at) for name in names for at in range(2 * dim))])
        found = layers("layers", inputs, *architecture.settings.hidden, architecture.outputs)
        for name in names:
            found |= layers(f"attention.{name}", 3 * dim + 1, ATTENTION_WIDTH, 1)
        return found

    def forward(self, rows: BranchInputs) -> tuple[Floats, Backward]:
        dim, width, kept = self._dim, rows.inputs.shape[1], []
        inputs = np.empty((len(rows.inputs), width + 2 * dim * len(self._sequences)), np.float32)
        inputs[:, :width] = rows.inputs
        for number, (field, item, network) in enumerate(self._sequences):
            pairs, starts, places = _pairs(rows.features, rows.embeddings, inputs, field, item * dim)
            scores, seen = network.forward(pairs)
            _attend(pairs, starts, scores, inputs, item * dim, width + 2 * dim * number)
            kept.append((pairs, starts, places, scores, seen))
        logits, deep = self._layers.forward(inputs, rows.dropout)

        def backward(grads: Floats) -> BranchGradients:
            of_inputs, dense = self._layers.backward(deep, grads, rows.dropout)
            offsets = rows.features[0]
            of_features = np.zeros((offsets[-1] - offsets[0], dim), np.float32)
            for number, (_, item, network) in enumerate(self._sequences):
                (pairs, starts, places, scores, seen), at = kept[number], (item * dim, width + 2 * dim * number)
                of_sums, of_scores = _score_grads(pairs, starts, inputs, of_inputs, *at)
                of_pairs, own = network.backward(seen, of_scores)
                _pair_grads((pairs, starts, places, scores), of_sums, of_pairs, of_inputs, at[0], of_features)
                dense = chain(dense, own)
            return BranchGradients(of_inputs, dense, of_features)

        return logits, backward


@compiled
def _pairs(
    features: Features, embeddings: Floats, inputs: Floats, field: int, item: int
) -> tuple[Floats, Indices, Indices]:
    """Return the attention's inputs, where each row's start, and the place of each among these rows' features."""
    (offsets, places, fields, _), dim = features, embeddings.shape[1]
    own = np.flatnonzero(fields[offsets[0] : offsets[-1]] == field)
    pairs, starts = np.empty((len(own), 3 * dim + 1), np.float32), np.searchsorted(own, offsets - offsets[0])
    for row in range(len(inputs)):
        target = inputs[row, item : item + dim]
        for at in range(starts[row], starts[row + 1]):
            vector, pair = embeddings[places[offsets[0] + own[at]]], pairs[at]
            for column in range(np.uint64(dim)):
                pair[column], pair[np.uint64(dim) + column] = vector[column], target[column]
                pair[np.uint64(2 * dim) + column] = vector[column] * target[column]
            pair[3 * dim] = 1 / (starts[row + 1] - at)
    return pairs, starts, own


@compiled
def _attend(pairs: Floats, starts: Indices, scores: Floats, inputs: Floats, item: int, first: int) -> None:
    dim = pairs.shape[1] // 3
    for row in range(len(inputs)):
        sums, scale = inputs[row, first : first + dim], np.float32(max(1, starts[row + 1] - starts[row]) ** -0.5)
        sums[:] = 0
        for at in range(starts[row], starts[row + 1]):
            add_scaled(
                np.int64(sums.ctypes.data), np.int64(pairs.ctypes.data) + at * pairs.strides[0], scores[at] * scale, dim
            )
        for column in range(dim):
            inputs[row, first + dim + column] = sums[column] * inputs[row, item + column]


@compiled
def _score_grads(
    pairs: Floats, starts: Indices, inputs: Floats, of_inputs: Floats, item: int, first: int
) -> tuple[Floats, Floats]:
    """Return the gradients of the sums, over √items, and of the scores. Add the item's own to `of_inputs`."""
    dim = pairs.shape[1] // 3
    of_sums, of_scores = np.empty((len(inputs), dim), np.float32), np.empty(len(pairs), np.float32)
    for row in range(len(inputs)):
        scale = np.float32(max(1, starts[row + 1] - starts[row]) ** -0.5)
        for column in range(dim):
            of_product = of_inputs[row, first + dim + column]
            of_sums[row, column] = (of_inputs[row, first + column] + of_product * inputs[row, item + column]) * scale
            of_inputs[row, item + column] += of_product * inputs[row, first + column]
        for at in range(starts[row], starts[row + 1]):
            total, pair, own = np.float32(0), pairs[at], of_sums[row]
            for column in range(np.uint64(dim)):
                total += own[column] * pair[column]
            of_scores[at] = total
    return of_sums, of_scores


@compiled
def _pair_grads(
    kept: tuple[Floats, Indices, Indices, Floats],
    of_sums: Floats,
    of_pairs: Floats,
    of_inputs: Floats,
    item: int,
    of_features: Floats,
) -> None:
    (pairs, starts, places, scores), dim = kept, np.uint64(of_sums.shape[1])
    for row in range(len(of_sums)):
        of_target, own = of_inputs[row, item:], of_sums[row]
        for at in range(starts[row], starts[row + 1]):
            pair, of_pair, of_vector = pairs[at], of_pairs[at], of_features[places[at]]
            for column in range(dim):
                of_product = of_pair[dim + dim + column]
                of_vector[column] = scores[at] * own[column] + of_pair[column] + of_product * pair[dim + column]
                of_target[column] += of_pair[dim + column] + of_product * pair[column]
