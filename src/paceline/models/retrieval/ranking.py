"""Ranking a whole catalogue: for validation on workers, and for `eval`."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property

import numpy as np
from threadpoolctl import threadpool_limits

from paceline.arrays import Array, Floats, Ids, Indices
from paceline.data.sparse import taken
from paceline.errors import InputError
from paceline.metrics.retrieval import LOSS, OUTPUTS, PLACE, UNKNOWN
from paceline.metrics.scores import Scores
from paceline.models.retrieval.batch import ITEM
from paceline.models.retrieval.catalogue import Catalogue
from paceline.models.retrieval.model import TwoTowers
from paceline.models.rows.fields import FieldBatch
from paceline.models.rows.scoring import BATCH_ROWS
from paceline.ps.ledger import Slice
from paceline.ps.store import Store
from paceline.trainer.compute import ComputePool
from paceline.trainer.health import check_finite

_QUERIES, _ITEMS = 128, 8192  # A block of their scores stays in the cache.


class Ranker:
    """A model after some step, with the vectors of a catalogue's items."""

    def __init__(self, model: TwoTowers, store: Store, step: int, catalogue: Catalogue) -> None:
        if not catalogue.is_consistent(model.readers[ITEM].fields, model.readers[ITEM].numbers):
            raise InputError("The model's items do not fit its columns. Export it again.")
        self._model, self._step, self.catalogue = model, step, catalogue
        self.vectors = np.concatenate([*self._item_vectors(store)])
        check_finite(self.vectors, step)

    @cached_property
    def names(self) -> Array:
        """The items as the user wrote them. Those that a file declared as whole numbers stay numbers."""
        names = [each.decode(errors="replace") for each in self.catalogue.raw_names()]
        if self._model.features["whole_items"]:
            with suppress(ValueError, OverflowError):
                if [*map(str, numbers := [*map(int, names)])] == names:
                    return np.array(numbers, np.int64)
        return np.array(names, object)

    def _item_vectors(self, store: Store) -> Iterator[Floats]:
        rows = self.catalogue.rows()
        for first in range(0, len(rows), BATCH_ROWS):
            batch = self._model.readers[ITEM].batch_of(
                taken(rows, np.arange(first, min(first + BATCH_ROWS, len(rows))))
            )
            store.request(Slice(self._step, 0, 0, 0), batch.ids)
            yield self._model.network(store.receive()).item_vectors(batch)

    def scores(self, compute: ComputePool, store: Store, batch: FieldBatch, answers: Ids, size: int) -> Scores:
        """`size` counts the bad rows too."""
        queries, places = query_vectors(self._model, compute, store, self._step, batch), self.catalogue.places(answers)
        blocks = [slice(first, first + _QUERIES) for first in range(0, len(queries), _QUERIES)]
        with threadpool_limits(1, "blas"):
            parts = [*compute.map(lambda rows: self._ranked(queries[rows], places[rows]), blocks)]
        outputs = np.concatenate(parts or [np.empty((0, OUTPUTS), np.float32)])
        return Scores(self._model.retrieval, outputs, batch.labels, size - len(batch), batch.weights)

    def _ranked(self, queries: Floats, places: Indices) -> Floats:
        """The own item's score is written among the others', so that no rounding decides whether it counts itself."""
        rows, limit = np.arange(len(queries)), np.float32(1 / self._model.settings.temperature)
        own = (queries * self.vectors[places]).sum(axis=1)
        totals, ahead = np.zeros(len(queries)), np.zeros(len(queries))
        for first in range(0, len(self.vectors), _ITEMS):
            scores = queries @ self.vectors[first : first + _ITEMS].T
            is_here = (places >= first) & (places < first + _ITEMS)
            scores[rows[is_here], places[is_here] - first] = own[is_here]
            ahead += (scores >= own[:, None]).sum(axis=1, dtype=np.int32)
            totals += np.exp(np.subtract(scores, limit, out=scores), out=scores).sum(axis=1)
        outputs = np.empty((len(queries), OUTPUTS), np.float32)
        outputs[:, LOSS] = np.where(places < 0, 0, np.log(totals) + limit - own)
        outputs[:, PLACE] = np.where(places < 0, UNKNOWN, ahead - 1)
        return outputs


def query_vectors(model: TwoTowers, compute: ComputePool, store: Store, step: int, batch: FieldBatch) -> Floats:
    store.request(Slice(step, 0, 0, 0), batch.ids)
    vectors = compute.logits(model.network(store.receive()), batch, (model.outputs,))
    check_finite(vectors, step)
    return vectors
