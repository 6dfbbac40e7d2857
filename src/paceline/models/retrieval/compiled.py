"""The fast path of the two towers in `module.py`, with the backward pass written out."""

import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from paceline.arrays import Floats, Indices
from paceline.embedding.repeats import add_rows
from paceline.metrics.retrieval import LOSS, PLACE
from paceline.models.layers import mlp
from paceline.models.layers.dropout import Dropout
from paceline.models.layers.pooling import Features, feature_grads, pooled
from paceline.models.retrieval.batch import ITEM, QUERY, PairBatch
from paceline.models.retrieval.settings import RetrievalSettings
from paceline.models.rows.fields import TABLE, FieldBatch
from paceline.ps.layout import Values
from paceline.trainer.batch import Gradient, RowGradients

LEAST_LENGTH = 1e-6  # A shorter vector is divided by this.
_BLOCK_ROWS = 256  # Their scores stay in the cache.


class _Pass(NamedTuple):
    """Some rows, through one tower."""

    features: Features
    seen: list[Any]
    vectors: Floats
    lengths: Floats  # before they were made 1


class TowerNetwork:
    """The towers at one step's values. Dropout acts on the query's, since an item belongs to no one row."""

    def __init__(
        self,
        settings: RetrievalSettings,
        fields: dict[str, int],
        kernel: mlp.Kernel,
        values: Values,
        dropout: Callable[[Indices], Dropout | None],
    ) -> None:
        self._settings, self._fields, self._kernel, self._dropout = settings, fields, kernel, dropout
        self._towers = {tower: mlp.Mlp(kernel, values.dense, len(settings.hidden), tower) for tower in fields}
        self._embeddings, self._scale = values.rows[TABLE], np.float32(1 / settings.temperature)
        self._lock = threading.Lock()
        self._items: tuple[_Pass, Any] | None = None

    def logits(self, batch: FieldBatch, rows: slice) -> Floats:
        return self._forward(QUERY, batch, rows).vectors * self._scale

    def item_vectors(self, batch: FieldBatch) -> Floats:
        return self._forward(ITEM, batch, slice(0, len(batch))).vectors

    def gradients(self, batch: PairBatch, rows: slice, logits: Floats) -> Iterator[tuple[str, Gradient]]:
        dropout, weights, answers = (
            self._dropout(batch.positions[rows]),
            batch.every_weight()[rows],
            batch.answers[rows],
        )
        queries, (items, scoring) = self._forward(QUERY, batch, rows, dropout), self._candidates(batch)
        of_queries, of_items = np.empty_like(queries.vectors), np.zeros_like(items.vectors)
        for first in range(0, len(answers), _BLOCK_ROWS):
            own = slice(first, first + _BLOCK_ROWS)
            scaled, right, counted = queries.vectors[own] * self._scale, answers[own], weights[own, None]
            with np.errstate(all="ignore"):  # The step loop reports divergence, in better words.
                scores = self._kernel.forward(scoring, scaled, False)
                of_answers = scores[np.arange(len(right)), right]
                totals = np.exp(scores, out=scores).sum(axis=1, keepdims=True)
                logits[rows][own, LOSS], logits[rows][own, PLACE] = np.log(totals[:, 0]) - of_answers, 0
                expected = self._kernel.backward(scoring, scores, scaled, False) / totals
                of_queries[own] = (expected - items.vectors[right]) * (counted * self._scale)
                # The small factor goes in as the gradient, so that the scores need not be transposed.
                of_items += self._kernel.gradients(scaled * (counted / totals), scores)[0].T
                add_rows(of_items, right, -scaled * counted)
        penalties = weights * np.float32(self._settings.embedding_l2)
        item_penalties = np.bincount(answers, penalties, len(of_items)).astype(np.float32)
        of_query_inputs, by_queries = self._backward(QUERY, queries, of_queries, dropout)
        of_item_inputs, by_items = self._backward(ITEM, items, of_items, None)
        parts = (queries.features, of_query_inputs, penalties), (items.features, of_item_inputs, item_penalties)
        places = np.concatenate([batch.places[queries.features[0][0] : queries.features[0][-1]], batch.items.places])
        yield TABLE, RowGradients(places, feature_grads(self._embeddings, self._settings.embedding_dim, *parts))
        yield from by_queries
        yield from by_items

    def _candidates(self, batch: PairBatch) -> tuple[_Pass, Any]:
        """Return the items' pass, and the layer that scores them. The threads share both."""
        with self._lock:
            if self._items is None:
                items = self._forward(ITEM, batch.items, slice(0, len(batch.items)))
                # No score is above 1 / temperature, so this keeps their exponentials within float32.
                self._items = items, self._kernel.layer(items.vectors, -batch.corrections - self._scale)
            return self._items

    def _forward(self, tower: str, batch: FieldBatch, rows: slice, dropout: Dropout | None = None) -> _Pass:
        features = batch.offsets[rows.start : rows.stop + 1], batch.places, batch.fields, batch.values
        inputs = pooled(
            features, self._embeddings, self._fields[tower], self._settings.embedding_dim, batch.numbers[rows]
        )
        outputs, seen = self._towers[tower].forward(inputs, dropout)
        with np.errstate(all="ignore"):
            lengths = np.sqrt(np.square(outputs := mlp.as_columns(outputs)).sum(axis=1, keepdims=True)).clip(
                LEAST_LENGTH
            )
            return _Pass(features, seen, outputs / lengths, lengths)

    def _backward(
        self, tower: str, passed: _Pass, grads: Floats, dropout: Dropout | None
    ) -> tuple[Floats, Iterator[tuple[str, Floats]]]:
        with np.errstate(all="ignore"):
            grads = (grads - passed.vectors * (grads * passed.vectors).sum(axis=1, keepdims=True)) / passed.lengths
        return self._towers[tower].backward(passed.seen, grads, dropout)
