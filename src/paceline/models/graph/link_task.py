"""Predicting links. Every link of a step is told apart from the same few nodes, which are drawn for that step.

Whatever is drawn depends on the step and not on the slice, and all of the step's links are hidden from every sample.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from paceline.arrays import Array, Floats, Ids, Indices
from paceline.data.graph.store import SPLITS, Graph
from paceline.embedding.index import distinct
from paceline.kernels.jit import compiled
from paceline.kernels.keyed import draw, key_for, permutation
from paceline.metrics.ranking import auc
from paceline.metrics.scores import Scores
from paceline.models.graph.decoder import MARGINS, LinkRows
from paceline.models.graph.model import GraphModel
from paceline.models.graph.task import OutputsOf

HITS_AT = (1, 10, 50)

_CANDIDATES = 1000  # A held-out link's target is ranked among so many nodes of its type.
_RANKED_LINKS, _REDRAWS = 2048, 16


def end_types(features: dict[str, Any]) -> Indices:
    """Return [predicted relations, 2]: the types of each one's sources and targets."""
    if "relations" not in features:
        return np.zeros((1, 2), np.int64)
    relations = [features["relations"][number] for number in features["predicted"]]
    return np.array([[features["node_types"].index(each[end]) for end in (0, 2)] for each in relations])


def nodes_by_type(graph: Graph) -> list[Indices]:
    if graph.types is None:
        return [np.arange(graph.count)]
    return [np.flatnonzero(graph.types == number) for number in range(len(graph.about["node_types"]))]


def link_figures(outputs: list[dict[str, Array]]) -> dict[str, float | None]:
    """Return the figures of all `Scores.outputs` of a split, which may come in any order."""
    ranks, linked, unlinked = (np.concatenate([each[name] for each in outputs]) for name in ("rank", "link", "pair"))
    ranks, labels = np.sort(ranks), np.arange(len(linked) + len(unlinked)) < len(linked)
    figures = {"auc": auc(np.concatenate([linked, unlinked]), labels), "mrr": float((1 / ranks).mean())}
    return figures | {f"hits_at_{k}": float((ranks <= k).mean()) for k in HITS_AT} | {"skipped_rows": 0}


class LinkTask:
    """A `GraphTask`."""

    results = 1

    def __init__(self, graph: Graph, model: GraphModel) -> None:
        assert model.decoder is not None
        self._graph, self._settings, self._decoder = graph, model.settings, model.decoder
        self._predicted, self._end_types = np.array(model.features["predicted"]), end_types(model.features)
        self._links, self._members = {split: graph.links_in(split) for split in SPLITS}, nodes_by_type(graph)
        self._drawn_types = [kind for kind in np.unique(self._end_types).tolist() if len(self._members[kind])]

    def count(self, split: str) -> int:
        return len(self._links[split])

    def anchors(self, split: str, rows: Indices) -> Array:
        sources: Array = self._links[split][rows, 0]
        return sources

    def hidden(self, batch: Indices) -> Indices:
        sources, targets, _ = self._links["train"][batch].T
        return np.unique(self._graph.between(sources, targets)[0])

    def seeds(self, step: int, rows: Indices) -> tuple[Indices, LinkRows]:
        ends, relations = self._ends("train", rows)
        count, seed = self._settings.negatives, self._settings.seed
        negatives = np.concatenate([
            self._drawn(kind, key_for(seed, "negatives", step, kind) + np.arange(count, dtype=np.uint64), 0)
            for kind in self._drawn_types
        ])  # fmt: skip
        seeds, places = distinct(np.concatenate([*ends, negatives]).view(np.uint64))
        pools = np.searchsorted(self._drawn_types, self._end_types[relations].T)
        of_ends, of_negatives = places[: ends.size].reshape(2, -1), places[ends.size :].reshape(-1, count)
        return seeds.view(np.int64), LinkRows(of_ends, relations, of_negatives, pools)

    def gradient(
        self, values: Mapping[str, Any], outputs: Floats, links: LinkRows
    ) -> tuple[Floats, Floats, dict[str, Floats]]:
        with np.errstate(all="ignore"):  # The step loop reports divergence, in better words.
            losses, grads, own = self._decoder.loss(self._decoder.own_values(values), outputs, links)
        return losses[:, None], grads, own

    def training_scores(self, rows: Indices, results: Floats) -> Scores:
        return Scores.of_totals({"rows": len(rows), "loss": float(results.sum(dtype=np.float64))})

    def scores(self, values: Mapping[str, Any], outputs_of: OutputsOf, split: str, rows: Indices) -> Scores:
        """Score each link, a random pair that has none, and its source with each candidate for its target."""
        (ends, relations), values = self._ends(split, rows), self._decoder.own_values(values)
        pairs, is_unlinked = self._random_pairs(ends, relations)
        kinds = self._end_types[relations, 1]
        candidates = {kind: self._candidates(kind) for kind in np.unique(kinds).tolist()}
        nodes = np.unique(np.concatenate([*ends, *pairs, *candidates.values()]))
        embeddings = self._decoder.embeddings(outputs_of(nodes))

        def of(some: Indices) -> Floats:
            return embeddings[nodes.searchsorted(some)]

        linked, unlinked = (self._decoder.scores(values, of(each[0]), of(each[1]), relations) for each in (ends, pairs))
        ranks, loss = np.empty(len(rows)), 0.0
        for kind, others in candidates.items():
            of_kind = np.flatnonzero(kinds == kind)
            for own in np.split(of_kind, range(_RANKED_LINKS, len(of_kind), _RANKED_LINKS)):
                queries = self._decoder.queries(values, of(ends[0, own]), relations[own], 0)
                margins = queries @ of(others).T - linked[own, None]
                ranks[own] = self._ranks(ends[0, own], others, margins)
                odds = np.exp(margins.clip(*MARGINS)) * (others != ends[0, own, None]) * (others != ends[1, own, None])
                loss += float(np.log1p(odds.sum(axis=1), dtype=np.float64).sum())
        outputs: dict[str, Array] = {"rank": ranks, "link": linked, "pair": unlinked[is_unlinked]}
        return replace(Scores.of_totals({"rows": len(rows), "loss": loss}), outputs=outputs)

    def _ends(self, split: str, rows: Indices) -> tuple[Indices, Indices]:
        links = self._links[split][rows].astype(np.int64)
        return np.ascontiguousarray(links[:, :2].T), self._predicted.searchsorted(links[:, 2])

    def _drawn(self, kind: int, keys: Ids, counter: int) -> Indices:
        return self._members[kind][_below(keys, counter, len(self._members[kind]))]

    def _candidates(self, kind: int) -> Indices:
        members = self._members[kind]
        return members[permutation(key_for("candidates", kind), len(members))[:_CANDIDATES]]

    def _random_pairs(self, ends: Indices, relations: Indices) -> tuple[Indices, Array]:
        """Return a pair of the same types for each link, and whether it is one that has no link."""
        assert self._graph.keys is not None
        keys, pairs = self._graph.keys[ends[0]] ^ self._graph.keys[ends[1]], ends.copy()
        is_linked = np.ones(len(relations), bool)
        for attempt in range(_REDRAWS):
            for end, kind in ((end, kind) for end in (0, 1) for kind in self._drawn_types):
                own = is_linked & (self._end_types[relations, end] == kind)
                pairs[end, own] = self._drawn(kind, keys[own], 2 * attempt + end)
            is_linked[is_linked] = self._graph.listed.are_linked(*pairs[:, is_linked])
        return pairs, ~is_linked

    def _ranks(self, sources: Indices, candidates: Indices, margins: Floats) -> Array:
        """Candidates that are linked to the source too do not count, and a tie counts half."""
        tie = 1e-6 / self._settings.temperature  # Equal embeddings' scores differ by how they were added up.
        rows, columns = np.nonzero(margins >= -tie)
        counted = ~self._graph.listed.are_linked(sources[rows], candidates[columns])
        ranks: Array = 1 + np.bincount(rows, counted * np.where(margins[rows, columns] > tie, 1, 0.5), len(sources))
        return ranks


@compiled
def _below(keys: Ids, counter: int, limit: int) -> Indices:
    drawn = np.empty(len(keys), np.int64)
    for at in range(len(keys)):
        drawn[at] = np.int64(draw(draw(keys[at], 0), counter) % np.uint64(limit))
    return drawn
