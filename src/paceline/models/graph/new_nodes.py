"""A node that a served graph lacks. Its outputs are those that it would have if it were added to the graph."""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from paceline.arrays import Array, Floats, Indices
from paceline.data.graph import matrix
from paceline.data.graph.matrix import Matrix
from paceline.data.graph.sampling import ALL, sampled_block
from paceline.data.graph.store import Graph
from paceline.data.graph.topology import NO_EDGES, Topology, read_only
from paceline.models.graph.features import Features
from paceline.models.graph.inference import Inference
from paceline.models.graph.model import GraphModel


class NewNode(NamedTuple):
    id: str
    key: np.uint64
    type: int
    features: Matrix  # one row, as it would be stored
    is_featureless: bool
    neighbours: Indices  # the sources of the edges that end at it
    relations: Indices  # of those edges
    weights: Floats


def outputs_of(
    node: NewNode, graph: Graph, features: Features, model: GraphModel, inference: Inference
) -> tuple[Floats, Floats]:
    """Return `Inference.exact` of the node, computed on as much of the graph as can reach it."""
    nodes, edges = _around(graph, np.unique(node.neighbours), inference.network.depth)
    new, places = len(nodes), np.unique(node.neighbours, return_inverse=True)[1]
    own = np.full(len(places), new)
    edges.append((places, own, node.relations, node.weights))
    if model.settings.both_ways:  # Its neighbours hear it too.
        relations = model.features.get("relations", ["-"])
        reverses = np.array([relations.index(each[::-1]) for each in relations])
        edges.append((own, places, reverses[node.relations], node.weights))
    sources, targets, kinds, weights = map(np.concatenate, zip(*edges, strict=True))
    ranks = np.arange(new + 1)
    if model.features.get("neighbours_by_id"):
        ids = [*(graph.ids[each] for each in nodes.tolist()), node.id]
        ranks[sorted(ranks, key=lambda each: (len(ids[each]), ids[each]))] = np.arange(new + 1)
    elif model.settings.aggregator == "lstm":
        ranks[:-1] = nodes - graph.count
    order = np.lexsort((ranks[sources], kinds, targets))
    assert graph.keys is not None
    is_featureless = np.zeros(new, bool) if graph.featureless is None else graph.featureless[nodes]
    near = Topology(
        read_only(targets[order].searchsorted(np.arange(new + 2))),
        read_only(sources[order].astype(np.int32)),
        None if graph.weights is None else read_only(weights[order].astype(np.float32)),
        None if graph.relations is None else read_only(kinds[order].astype(np.int16)),
        None if graph.types is None else np.append(graph.types[nodes], node.type),
        np.append(graph.keys[nodes], node.key),
        np.append(is_featureless, node.is_featureless),
    )
    if model.sampler.with_degrees:  # The farthest nodes are there without their edges.
        near.degrees = np.vstack([graph.degrees[nodes], np.array([[node.weights.sum(), 0]], np.float32)])
        np.add.at(near.degrees[:, 0], places, node.weights * model.settings.both_ways)
    rows = matrix.stack([features.rows(nodes, Counter()), matrix.widened(model.form.apply(node.features))])
    return inference.exact(near, Features(rows), np.array([new]))


def _around(graph: Graph, nodes: Indices, depth: int) -> tuple[Indices, list[tuple[Array, ...]]]:
    """Return these nodes and those within depth - 1 hops of them, and the edges of all but the farthest."""
    edges: list[tuple[Any, ...]] = []
    for _ in range(depth - 1):
        nodes, block = sampled_block(graph, nodes, ALL, np.uint64(0), NO_EDGES, False)
        kinds = np.zeros(len(block.places), np.int64) if block.relations is None else block.relations
        edges = [
            (block.places, block.edge_targets(), kinds, np.ones(len(kinds)) if block.weights is None else block.weights)
        ]
    return nodes, edges
