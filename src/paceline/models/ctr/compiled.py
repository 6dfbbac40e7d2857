"""The fast path of the click models in `module.py`: a sum of branches, with the backward pass written out."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from paceline.arrays import Floats, Indices
from paceline.metrics.objectives import Supervised
from paceline.models.ctr.attention import Attentive
from paceline.models.ctr.branches import Backward, Branch, BranchInputs, Cross, Deep
from paceline.models.ctr.experts import Experts
from paceline.models.ctr.factorisation import FactorisationMachine
from paceline.models.ctr.settings import CtrSettings
from paceline.models.layers.dropout import Dropout
from paceline.models.layers.pooling import feature_grads, pooled
from paceline.models.rows.fields import TABLE, FieldBatch
from paceline.ps.layout import Values
from paceline.trainer.batch import Gradient, RowGradients

MODELS: dict[str, tuple[type[Branch], ...]] = {
    "dnn": (Deep,),
    "deepfm": (Deep, FactorisationMachine),
    "dcn": (Deep, Cross),
    "din": (Attentive,),
    "mmoe": (Experts,),
}


class ClickNetwork:
    """A model at one step's values. `dropout` gives that of the rows at some positions in the slice."""

    def __init__(
        self,
        settings: CtrSettings,
        fields: int,
        objective: Supervised,
        branches: list[Branch],
        values: Values,
        dropout: Callable[[Indices], Dropout | None],
    ) -> None:
        self._settings, self._fields, self._objective, self._branches = settings, fields, objective, branches
        self._embeddings, self._dropout = values.rows[TABLE], dropout

    def logits(self, batch: FieldBatch, rows: slice) -> Floats:
        return self._forward(self._pass(batch, rows))[0]

    def gradients(self, batch: FieldBatch, rows: slice, logits: Floats) -> Iterator[tuple[str, Gradient]]:
        seen, weights = self._pass(batch, rows), batch.every_weight()[rows]
        logits[rows], backwards = self._forward(seen)
        grads = self._objective.gradient(logits[rows], batch.labels[rows], weights)
        of_inputs, dense, of_features = zip(*(backward(grads) for backward in backwards), strict=True)
        penalties, dim = weights * np.float32(self._settings.embedding_l2), self._settings.embedding_dim
        own = feature_grads(self._embeddings, dim, (seen.features, _total(of_inputs), penalties))
        offsets = seen.features[0]
        # The table's goes first, since servers take longest over it.
        yield TABLE, RowGradients(batch.places[offsets[0] : offsets[-1]], _total([own, *of_features]))
        for gradients in dense:
            yield from gradients

    def _pass(self, batch: FieldBatch, rows: slice) -> BranchInputs:
        dim = self._settings.embedding_dim
        features = batch.offsets[rows.start : rows.stop + 1], batch.places, batch.fields, batch.values
        inputs = pooled(features, self._embeddings, self._fields, dim, batch.numbers[rows])
        return BranchInputs(features, self._embeddings, inputs, self._dropout(batch.positions[rows]))

    def _forward(self, rows: BranchInputs) -> tuple[Floats, tuple[Backward, ...]]:
        logits, backwards = zip(*(branch.forward(rows) for branch in self._branches), strict=True)
        return _total(logits), backwards


def _total(terms: Iterable[Floats | None]) -> Floats:
    first, *others = (term for term in terms if term is not None)
    with np.errstate(all="ignore"):  # The step loop reports divergence, in better words.
        return sum(others, first)
