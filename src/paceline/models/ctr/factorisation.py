"""DeepFM's factorisation machine (Guo et al., 2017): Σ wᵢxᵢ + Σᵢ<ⱼ ⟨vᵢ, vⱼ⟩ xᵢxⱼ. An id's row is v, then w."""

from collections.abc import Mapping

import numpy as np

from paceline.arrays import Floats
from paceline.kernels.jit import compiled
from paceline.models.ctr.branches import Architecture, Backward, BranchGradients, BranchInputs
from paceline.models.layers import mlp
from paceline.models.layers.pooling import Features
from paceline.models.rows.axes import Tensors

_GAINS = "gains"


class FactorisationMachine:
    """With targets, each output takes 1 + its own gain times the sum.

    Fields that --from has added stay out, since their first values would change the scores at once.
    """

    spare_columns = 1

    def __init__(self, architecture: Architecture, kernel: mlp.Kernel, dense: Mapping[str, Floats]) -> None:
        self._left_out, self._gains = architecture.wiring.added_fields, dense.get(_GAINS)

    @staticmethod
    def tensors(architecture: Architecture) -> Tensors:
        return {_GAINS: (architecture.outputs,)} if architecture.wiring.has_targets else {}

    def forward(self, rows: BranchInputs) -> tuple[Floats, Backward]:
        offsets, places, fields, values = features = rows.features
        if self._left_out:
            features = offsets, places, fields, values * ~np.isin(fields, self._left_out)
        total, sums = _factorised(features, rows.embeddings)

        def backward(grads: Floats) -> BranchGradients:
            if self._gains is None:
                return BranchGradients(of_features=_factor_grads(features, rows.embeddings, sums, grads))
            grads = mlp.as_columns(grads)
            of_features = _factor_grads(features, rows.embeddings, sums, (grads * (1 + self._gains)).sum(axis=1))
            return BranchGradients(None, [(_GAINS, (grads * total[:, None]).sum(axis=0))], of_features)

        return total if self._gains is None else mlp.as_logits(total[:, None] * (1 + self._gains)), backward


@compiled
def _factorised(features: Features, embeddings: Floats) -> tuple[Floats, Floats]:
    """Return the logits, and each row's Σ vᵢxᵢ."""
    offsets, places, _, values = features
    dim = embeddings.shape[1] - 1
    logits, sums = np.zeros(len(offsets) - 1, np.float32), np.zeros((len(offsets) - 1, dim), np.float32)
    pairs = np.empty(dim, np.float32)
    for row in range(len(logits)):
        pairs[:] = 0
        for at in range(np.uint64(offsets[row]), np.uint64(offsets[row + 1])):
            place, value = np.uint64(places[at]), values[at]
            logits[row] += value * embeddings[place, dim]
            for column in range(dim):  # Each feature pairs with the sum of those before it.
                pairs[column] += value * embeddings[place, column] * sums[row, column]
                sums[row, column] += value * embeddings[place, column]
        for column in range(dim):
            logits[row] += pairs[column]
    return logits, sums


@compiled
def _factor_grads(features: Features, embeddings: Floats, sums: Floats, of_logits: Floats) -> Floats:
    offsets, places, _, values = features
    dim = embeddings.shape[1] - 1
    grads = np.empty((offsets[-1] - offsets[0], dim + 1), np.float32)
    for row in range(len(of_logits)):
        for at in range(np.uint64(offsets[row]), np.uint64(offsets[row + 1])):
            place, value, own = np.uint64(places[at]), values[at], at - np.uint64(offsets[0])
            for column in range(dim):
                grads[own, column] = of_logits[row] * value * (sums[row, column] - value * embeddings[place, column])
            grads[own, dim] = of_logits[row] * value
    return grads
