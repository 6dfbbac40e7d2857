"""Exact outputs, a layer at a time: each node's is computed once, and from all of its neighbours."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from paceline.arrays import Floats, Indices
from paceline.data.graph.sampling import ALL, neighbours_of
from paceline.data.graph.store import Graph
from paceline.models.graph.features import Features, scratch, slots_of
from paceline.models.graph.sage import Sage, Sample, StepRandomness

_CHUNK_VALUES = 1 << 24  # of the neighbours' rows


def infer(graph: Graph, features: Features, network: Sage, nodes: Indices) -> tuple[Floats, Floats]:
    """Return these distinct nodes' logits, and their embeddings: the last hidden layer, or else the logits."""
    needed = [nodes]
    while len(needed) < network.depth:
        needed.insert(0, _with_neighbours(graph, needed[0]))
    embeddings = None
    for number, targets in enumerate(needed):
        outputs = None
        for span in _spans(graph, targets, min(1024, features.held.shape[1])):
            sample = Sample.draw(
                graph, features, targets[span], [ALL], StepRandomness(0, 0), network.takes_joined, Counter()
            )
            found = network.layer(number, sample.inputs, sample.blocks[0])
            outputs = scratch((len(targets), found.shape[1])) if outputs is None else outputs
            outputs[span] = found
        assert outputs is not None
        features = Features(outputs, slots_of(targets, graph.count))
        if number == network.depth - 2:
            embeddings = outputs if np.array_equal(targets, nodes) else features.rows(nodes, Counter())
    return features.held, features.held if embeddings is None else embeddings


def sampled_logits(network: Sage, sample: Sample) -> Floats:
    values = sample.inputs
    for number, block in enumerate(sample.blocks):
        values = network.layer(number, values, block)
    return np.asarray(values)


def _with_neighbours(graph: Graph, nodes: Indices) -> Indices:
    reached = np.zeros(graph.count, bool)
    reached[nodes] = True
    for span in _spans(graph, nodes, 1) if len(nodes) < graph.count else ():
        reached[neighbours_of(graph, nodes[span], ALL, np.uint64(0))[1]] = True
    return np.flatnonzero(reached)


def _spans(graph: Graph, nodes: Indices, width: int) -> Iterator[slice]:
    """Cut the nodes where their edges have reached a chunk's size. There is at least one span."""
    sizes = (graph.offsets[nodes + 1] - graph.offsets[nodes] + 2).cumsum() * max(16, width) // _CHUNK_VALUES
    cuts = [0, *(np.flatnonzero(np.diff(sizes)) + 1).tolist(), len(nodes)]
    return map(slice, cuts, cuts[1:])
