"""A slice of queries with the items of its whole batch, and what computes the two towers."""

from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from paceline.arrays import Array, Floats, Indices
from paceline.embedding.index import distinct
from paceline.embedding.limited import rows_holding
from paceline.models.rows.fields import TABLE, FieldBatch
from paceline.trainer.batch import RowNetwork

QUERY, ITEM = "query", "item"


@dataclass(frozen=True)
class PairBatch(FieldBatch):
    """Its own features are the queries'. The items' places are among the same ids."""

    items: FieldBatch
    answers: Indices  # each query's own item, among those
    corrections: Floats  # What is taken from each item's scores.

    @classmethod
    def of(cls, queries: FieldBatch, items: FieldBatch, answers: Indices, corrections: Floats) -> "PairBatch":
        ids, places = distinct(np.concatenate([queries.ids[TABLE], items.ids[TABLE]]))
        items = replace(items, ids={TABLE: ids}, places=places[len(queries.ids[TABLE]) :][items.places])
        own = vars(replace(queries, ids={TABLE: ids}, places=places[queries.places]))
        return cls(**own, items=items, answers=answers, corrections=corrections)

    def sightings(self) -> dict[str, Array]:
        """A row holds its query's ids and its own item's, and not its negatives'."""
        count, items = len(self.ids[TABLE]), self.items
        sizes = np.diff(items.offsets)[self.answers]
        own = np.arange(sizes.sum()) + np.repeat(items.offsets[self.answers] - (sizes.cumsum() - sizes), sizes)
        rows = np.concatenate([np.arange(len(self)).repeat(each) for each in (np.diff(self.offsets), sizes)])
        places = np.concatenate([self.places, items.places[own]])[rows.argsort(kind="stable")]
        return {TABLE: rows_holding(self.offsets + np.append(0, sizes.cumsum()), places, count)}


class Towers(RowNetwork, Protocol):
    """Its `logits` are the queries' vectors, over the temperature."""

    def item_vectors(self, batch: FieldBatch) -> Floats: ...
