"""Each node's nearest others, by an exact search."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from paceline.arrays import Array, Floats, Indices
from paceline.data.graph.store import Graph
from paceline.metrics.nearest import top_k
from paceline.models.graph.link_task import end_types, nodes_by_type
from paceline.models.graph.model import GraphModel

_FOUND_AT_ONCE = 1 << 22


class _Near(NamedTuple):
    nodes: Indices
    others: Indices
    scores: Floats
    relations: Indices

    def take(self, picks: Array) -> "_Near":
        return _Near(self.nodes[picks], self.others[picks], self.scores[picks], self.relations[picks])


def named(graph: Graph, nodes: Indices, of_ids: str, of_types: str) -> dict[str, Array]:
    """Return the nodes' own ids, and their types if they have any, under these names."""
    found = {of_ids: np.array(graph.ids, object)[nodes]}
    if graph.types is not None:
        found[of_types] = np.array(graph.about["node_types"], object)[graph.types[nodes]]
    return found


def nearest_nodes(
    graph: Graph, model: GraphModel, values: Mapping[str, Floats], embeddings: Floats, top: int
) -> dict[str, Array]:
    """For links, those are the best targets that a node has no such link to. Otherwise, those of its type by cosine."""
    pieces = _best_links(graph, model, values, embeddings, top) if model.is_link else _alike(graph, embeddings, top)
    nothing = _Near._make(np.empty(0, np.float32 if name == "scores" else np.int64) for name in _Near._fields)
    near = _Near(*map(np.concatenate, zip(nothing, *pieces, strict=True)))
    order = np.lexsort((-near.scores, near.nodes))
    ranks = np.arange(len(order)) - near.nodes[order].searchsorted(near.nodes[order]) + 1
    near = near.take(order[ranks <= top])
    found = named(graph, near.nodes, "node", "type") | {"rank": ranks[ranks <= top]}
    found |= named(graph, near.others, "nearest", "nearest_type")
    if len(model.features.get("predicted", ())) > 1:
        found["relation"] = np.array([each[1] for each in model.features["relations"]], object)[near.relations]
    return found | {"score": near.scores}


def _alike(graph: Graph, embeddings: Floats, top: int) -> Iterator[_Near]:
    units = embeddings / np.maximum(np.linalg.norm(embeddings, axis=1, keepdims=True), np.float32(1e-12))
    for members in nodes_by_type(graph):
        for near in _searched(members, units[members], members, units, top + 1, 0):
            yield near.take(near.nodes != near.others)


def _best_links(
    graph: Graph, model: GraphModel, values: Mapping[str, Floats], embeddings: Floats, top: int
) -> Iterator[_Near]:
    assert model.decoder is not None
    members, both_ways = nodes_by_type(graph), model.settings.both_ways
    degrees = np.diff(graph.offsets) if both_ways else np.bincount(graph.neighbours, minlength=graph.count)
    for number, (relation, kinds) in enumerate(
        zip(model.features["predicted"], end_types(model.features), strict=True)
    ):
        for end in range(1 + (both_ways and kinds[0] != kinds[1])):
            nodes, others = members[kinds[end]], members[kinds[1 - end]]
            # A node's own links may fill its first places, so nodes are searched with those of about their degree.
            sizes = 1 << np.frexp(degrees[nodes] + top)[1].astype(np.int64)
            for size in np.unique(sizes).tolist():
                own = nodes[sizes == size]
                queries = model.decoder.queries(values, embeddings[own], number, end)
                for near in _searched(own, queries, others, embeddings, size, relation):
                    sources, targets = (near.others, near.nodes) if end else (near.nodes, near.others)
                    is_new = ~_has_link(graph, sources, targets, relation)
                    kept = np.flatnonzero(is_new & (near.nodes != near.others))
                    kept = kept[np.arange(len(kept)) - near.nodes[kept].searchsorted(near.nodes[kept]) < top]
                    yield near.take(kept)


def _searched(
    nodes: Indices, queries: Floats, others: Indices, embeddings: Floats, count: int, relation: int
) -> Iterator[_Near]:
    items, step = embeddings[others], max(1, _FOUND_AT_ONCE // count)
    for first in range(0, len(nodes), step):
        places, scores = top_k(queries[first : first + step], items, count)
        own = nodes[first : first + step].repeat(places.shape[1])
        yield _Near(own, others[places.reshape(-1)], scores.reshape(-1), np.full(len(own), relation))


def _has_link(graph: Graph, sources: Indices, targets: Indices, relation: int) -> Array:
    edges, pairs = graph.between(sources, targets)
    is_it = graph.neighbours[edges] == sources[pairs]
    linked = np.zeros(len(sources), bool)
    linked[pairs[is_it if graph.relations is None else is_it & (graph.relations[edges] == relation)]] = True
    return linked
