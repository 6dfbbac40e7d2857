"""The fast path of the click models in `module.py`: a sum of branches, with the backward pass written out."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from paceline.arrays import Array, Floats, Indices
from paceline.kernels.jit import compiled
from paceline.metrics.objectives import BINARY
from paceline.models.ctr.settings import CtrSettings
from paceline.models.layers import cross, mlp
from paceline.models.layers.dropout import Dropout
from paceline.models.rows.fields import TABLE, FieldBatch
from paceline.ps.layout import Values
from paceline.trainer.batch import Gradient, RowGradients

Features = tuple[Indices, Indices, Array, Floats]  # each row's offset; each feature's place, field and value


@dataclass(frozen=True)
class BranchInputs:
    """What the branches see of some rows."""

    features: Features
    embeddings: Floats
    inputs: Floats  # Each field's sum of value times embedding, side by side, and then the numbers.
    dropout: Dropout | None


class BranchGradients(NamedTuple):
    """What a branch passes back."""

    of_inputs: Floats | None = None
    dense: Iterable[tuple[str, Floats]] = ()  # its own tensors' gradients
    of_features: Floats | None = None  # each one's row of the table


Backward = Callable[[Floats], BranchGradients]  # from the logits' gradients


class Branch(Protocol):
    spare_columns: int  # How many values it needs in an id's row, after the embedding.

    def __init__(self, settings: CtrSettings, kernel: mlp.Kernel, dense: dict[str, Floats]) -> None: ...

    @staticmethod
    def shapes(settings: CtrSettings, width: int) -> dict[str, tuple[int, ...]]: ...

    def forward(self, rows: BranchInputs) -> tuple[Floats, Backward]: ...


class Deep:
    """ReLU layers, and one linear output."""

    spare_columns = 0

    def __init__(self, settings: CtrSettings, kernel: mlp.Kernel, dense: dict[str, Floats]) -> None:
        self._layers = mlp.Mlp(kernel, dense, len(settings.hidden))

    @staticmethod
    def shapes(settings: CtrSettings, width: int) -> dict[str, tuple[int, ...]]:
        return mlp.shapes(width, settings.hidden)

    def forward(self, rows: BranchInputs) -> tuple[Floats, Backward]:
        logits, seen = self._layers.forward(rows.inputs, rows.dropout)
        return logits, lambda grads: BranchGradients(*self._layers.backward(seen, grads, rows.dropout))


class FactorisationMachine:
    """DeepFM's factorisation machine (Guo et al., 2017): Σ wᵢxᵢ + Σᵢ<ⱼ ⟨vᵢ, vⱼ⟩ xᵢxⱼ. An id's row is v, then w."""

    spare_columns = 1

    def __init__(self, settings: CtrSettings, kernel: mlp.Kernel, dense: dict[str, Floats]) -> None:
        pass

    @staticmethod
    def shapes(settings: CtrSettings, width: int) -> dict[str, tuple[int, ...]]:
        return {}

    def forward(self, rows: BranchInputs) -> tuple[Floats, Backward]:
        logits, sums = _factorised(rows.features, rows.embeddings)
        return logits, lambda grads: BranchGradients(
            of_features=_factor_grads(rows.features, rows.embeddings, sums, grads)
        )


class Cross:
    """DCNv2's cross network (Wang et al., 2021), beside the deep layers."""

    spare_columns = 0

    def __init__(self, settings: CtrSettings, kernel: mlp.Kernel, dense: dict[str, Floats]) -> None:
        self._layers = cross.CrossNetwork(kernel, dense, settings.cross_layers)

    @staticmethod
    def shapes(settings: CtrSettings, width: int) -> dict[str, tuple[int, ...]]:
        return cross.shapes(width, settings.cross_layers)

    def forward(self, rows: BranchInputs) -> tuple[Floats, Backward]:
        logits, seen = self._layers.forward(rows.inputs)
        return logits, lambda grads: BranchGradients(*self._layers.backward(seen, grads))


MODELS: dict[str, tuple[type[Branch], ...]] = {
    "dnn": (Deep,),
    "deepfm": (Deep, FactorisationMachine),
    "dcn": (Deep, Cross),
}


class ClickNetwork:
    """A model at one step's values. `dropout` gives that of the rows at some positions in the slice."""

    def __init__(
        self,
        settings: CtrSettings,
        fields: int,
        kernel: mlp.Kernel,
        values: Values,
        dropout: Callable[[Indices], Dropout | None],
    ) -> None:
        self._settings, self._fields, self._embeddings, self._dropout = settings, fields, values.rows[TABLE], dropout
        self._branches = [branch(settings, kernel, values.dense) for branch in MODELS[settings.model]]

    def logits(self, batch: FieldBatch, rows: slice) -> Floats:
        return self._forward(self._pass(batch, rows))[0]

    def gradients(self, batch: FieldBatch, rows: slice, logits: Floats) -> Iterator[tuple[str, Gradient]]:
        seen, weights = self._pass(batch, rows), batch.every_weight()[rows]
        logits[rows], backwards = self._forward(seen)
        grads = BINARY.gradient(logits[rows], batch.labels[rows], weights)
        of_inputs, dense, of_features = zip(*(backward(grads) for backward in backwards), strict=True)
        penalties, dim = weights * np.float32(self._settings.embedding_l2), self._settings.embedding_dim
        own = _feature_grads(seen.features, self._embeddings, dim, _total(of_inputs), penalties)
        offsets = seen.features[0]
        # The table's goes first, since servers take longest over it.
        yield TABLE, RowGradients(batch.places[offsets[0] : offsets[-1]], _total([own, *of_features]))
        for gradients in dense:
            yield from gradients

    def _pass(self, batch: FieldBatch, rows: slice) -> BranchInputs:
        dim = self._settings.embedding_dim
        features = batch.offsets[rows.start : rows.stop + 1], batch.places, batch.fields, batch.values
        inputs = _inputs(features, self._embeddings, self._fields, dim, batch.numbers[rows])
        return BranchInputs(features, self._embeddings, inputs, self._dropout(batch.positions[rows]))

    def _forward(self, rows: BranchInputs) -> tuple[Floats, tuple[Backward, ...]]:
        logits, backwards = zip(*(branch.forward(rows) for branch in self._branches), strict=True)
        return _total(logits), backwards


def _total(terms: Iterable[Floats | None]) -> Floats:
    first, *others = (term for term in terms if term is not None)
    with np.errstate(all="ignore"):  # The step loop reports divergence, in better words.
        return sum(others, first)


@compiled
def _inputs(features: Features, embeddings: Floats, count: int, dim: int, numbers: Floats) -> Floats:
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
def _feature_grads(features: Features, embeddings: Floats, dim: int, of_inputs: Floats, penalties: Floats) -> Floats:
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
