"""From two nodes' outputs to the score of a link between them, and the loss that trains it.

An embedding is a node's output at the length 1 / sqrt(temperature), and a link's score is the product of its ends'.
With several relations, each has a `scale` for every dimension of that product (DistMult; Yang et al., 2015). One-way
links also have a `cross` term, which pairs each dimension of the target with its opposite in the source.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from paceline.arrays import Array, Floats, Indices, on_host
from paceline.embedding.repeats import add_rows
from paceline.models.graph.settings import GraphSettings
from paceline.models.layers.native import NativeKernel

SCALE, CROSS = "links.scale", "links.cross"
MARGINS = -40, 60  # Between these, odds neither overflow nor become slow denormal numbers.

_SHORTEST = 1e-6  # An output of zeros has no direction.


class LinkRows(NamedTuple):
    """Some links and their negatives, as places among the seeds."""

    ends: Indices  # [2, links]: the sources and the targets
    relations: Indices  # among those that are predicted
    negatives: Indices  # [pools, negatives]: a pool for each type of node
    pools: Indices  # [2, links]: that of each end's type


class LinkDecoder:
    def __init__(self, settings: GraphSettings, features: dict[str, Any], width: int) -> None:
        self._length, self._shape = np.float32(settings.temperature**-0.5), (len(features["predicted"]), width)
        self._names = [SCALE] * (self._shape[0] > 1) + [CROSS] * (not settings.both_ways)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return dict.fromkeys(self._names, self._shape)

    def initial_values(self) -> dict[str, Floats]:
        return {name: np.full(self._shape, name == SCALE, np.float32) for name in self._names}

    def own_values(self, values: Mapping[str, Any]) -> dict[str, Floats]:
        return {name: on_host(values[name]) for name in self._names}

    def embeddings(self, outputs: Floats) -> Floats:
        return outputs * self._factors(outputs)

    def queries(self, values: Mapping[str, Floats], rows: Floats, relations: Any, end: int) -> Floats:
        """Return the vectors whose products with the other ends' embeddings are the scores. `end` 0 is the source."""
        queries = rows * values[SCALE][relations] if SCALE in values else rows
        if CROSS in values:
            cross = values[CROSS][relations]
            queries = queries + (cross * rows[:, ::-1] if end == 0 else (cross * rows)[:, ::-1])
        return queries

    def scores(self, values: Mapping[str, Floats], sources: Floats, targets: Floats, relations: Any) -> Floats:
        found: Floats = np.einsum("ij,ij->i", self.queries(values, sources, relations, 0), targets)
        return found

    def loss(
        self, values: Mapping[str, Floats], outputs: Floats, links: LinkRows
    ) -> tuple[Floats, Floats, dict[str, Floats]]:
        """Return each link's loss, and the sum's gradients for the outputs and for the decoder's own values.

        The loss is the cross-entropy of choosing the true end from among the negatives, averaged over the two ends.
        """
        factors = self._factors(outputs)
        embeddings, losses = outputs * factors, np.zeros(len(links.relations), np.float32)
        grads, own = np.zeros_like(embeddings), {name: np.zeros(self._shape, np.float32) for name in self._names}
        for end, pool in [(each, pool) for each in (0, 1) for pool in np.unique(links.pools[1 - each])]:
            some = np.flatnonzero(links.pools[1 - end] == pool)
            asking, true, negatives = links.ends[end, some], links.ends[1 - end, some], links.negatives[pool]
            rows, relations = embeddings[asking], links.relations[some]
            queries = np.ascontiguousarray(self.queries(values, rows, relations, end))
            allowed = (negatives != asking[:, None]) & (negatives != true[:, None])
            found, of_queries, of_true, of_negatives = _chosen(
                queries, embeddings[true], embeddings[negatives], allowed
            )
            losses[some] += found
            add_rows(grads, negatives, of_negatives)
            add_rows(grads, true, of_true)
            add_rows(grads, asking, self.queries(values, of_queries, relations, 1 - end))
            if SCALE in own:
                add_rows(own[SCALE], relations, of_queries * rows)
            if CROSS in own:
                add_rows(own[CROSS], relations, of_queries[:, ::-1] * rows if end else of_queries * rows[:, ::-1])
        along = np.einsum("ij,ij->i", grads, embeddings)[:, None] / self._length**2
        return losses, (grads - along * embeddings) * factors, own

    def _factors(self, outputs: Floats) -> Floats:
        lengths = np.sqrt(np.einsum("ij,ij->i", outputs, outputs))[:, None]
        factors: Floats = np.where(lengths < _SHORTEST, np.float32(0), self._length / np.maximum(lengths, _SHORTEST))
        return factors


def _chosen(queries: Floats, true: Floats, negatives: Floats, allowed: Array) -> tuple[Floats, Floats, Floats, Floats]:
    """Return half of each query's cross-entropy, and the sum's gradients for the three arrays."""
    kernel = NativeKernel()
    layer = kernel.layer(negatives, np.zeros(len(negatives), np.float32))
    odds = kernel.forward(layer, queries, False)
    odds -= np.einsum("ij,ij->i", queries, true)[:, None]
    np.exp(odds.clip(*MARGINS, out=odds), out=odds)
    odds *= allowed
    totals = 1 + odds.sum(axis=1, keepdims=True)
    odds *= 0.5 / totals
    pull = odds.sum(axis=1, keepdims=True)
    of_queries = kernel.backward(layer, odds, queries, False) - pull * true
    return np.log(totals[:, 0]) / 2, of_queries, -pull * queries, kernel.gradients(odds, queries)[0]
