"""Drawing neighbours. A node's draw depends on the key and the node, never on who asks or on the other nodes."""

from typing import NamedTuple

import numpy as np

from paceline.arrays import Array, Indices
from paceline.data.graph.store import Graph
from paceline.embedding.index import distinct
from paceline.kernels.jit import compiled
from paceline.kernels.keyed import draw
from paceline.kernels.memory import prefetch

ALL = -1

_AHEAD = 24


class Block(NamedTuple):
    """Each target's neighbours, as places among the sources. The targets are the first of the sources."""

    offsets: Indices
    places: Indices

    @property
    def targets(self) -> int:
        return len(self.offsets) - 1


def neighbours_of(graph: Graph, nodes: Indices, fanout: int, key: np.uint64) -> tuple[Indices, Indices]:
    """Return where each node's neighbours start, and those: all, or `fanout` of them without replacement."""
    return _drawn(graph.offsets, graph.neighbours, nodes, fanout, key)


def block_of(nodes: Indices, offsets: Indices, neighbours: Indices) -> tuple[Indices, Block]:
    """Return the sources of these distinct nodes' edges, each once, and the block."""
    sources, places = distinct(np.concatenate([nodes, neighbours]).view(np.uint64))
    return sources.view(np.int64), Block(offsets, places[len(nodes) :])


def expected_reads(graph: Graph, seeds: Indices, fanouts: tuple[int, ...]) -> Array:
    """Return how often each node's features are read, on average, when each seed is taken once."""
    reads = np.zeros(graph.count)
    reads[seeds] = 1
    for fanout in fanouts:
        reads = _spread_reads(graph.offsets, graph.neighbours, reads, fanout)
    return reads


@compiled
def _drawn(offsets: Indices, neighbours: Array, nodes: Indices, fanout: int, key: np.uint64) -> tuple[Indices, Indices]:
    starts = np.zeros(len(nodes) + 1, np.int64)
    for at in range(len(nodes)):
        prefetch(np.int64(offsets.ctypes.data) + 8 * nodes[min(at + _AHEAD, len(nodes) - 1)])
        degree = offsets[nodes[at] + 1] - offsets[nodes[at]]
        starts[at + 1] = starts[at] + (degree if fanout == ALL else min(degree, fanout))
    # First the edges and then their sources, so that the loads, which miss the cache, can be asked for early.
    edges = np.empty(starts[-1], np.int64)
    for at in range(len(nodes)):
        first, start, count = offsets[nodes[at]], starts[at], starts[at + 1] - starts[at]
        degree, own = offsets[nodes[at] + 1] - first, draw(key, nodes[at])
        for number in range(count):
            edge = first + number
            if count < degree:  # Floyd's algorithm
                last = degree - count + number
                edge = first + np.int64((draw(own, number) >> np.uint64(32)) * np.uint64(last + 1) >> np.uint64(32))
                taken = False
                for earlier in range(np.uint64(start), np.uint64(start + number)):
                    taken |= edges[earlier] == edge
                edge = first + last if taken else edge
            edges[np.uint64(start + number)] = edge
    for at in range(len(edges)):
        prefetch(np.int64(neighbours.ctypes.data) + 4 * edges[np.uint64(min(at + 2 * _AHEAD, len(edges) - 1))])
        edges[at] = neighbours[np.uint64(edges[at])]
    return starts, edges


@compiled
def _spread_reads(offsets: Indices, neighbours: Array, reads: Array, fanout: int) -> Array:
    further = reads.copy()
    for node in range(len(reads)):
        degree = offsets[node + 1] - offsets[node]
        if reads[node] > 0 and degree > 0:
            share = reads[node] * (1.0 if fanout == ALL else min(1.0, fanout / degree))
            for edge in range(offsets[node], offsets[node + 1]):
                further[neighbours[edge]] += share
    return further
