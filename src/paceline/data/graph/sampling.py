"""Drawing neighbours. A node's draw depends on the key and the node, never on who asks or on the other nodes."""

from typing import NamedTuple

import numpy as np

from paceline.arrays import Array, Floats, Indices
from paceline.data.graph.topology import NO_EDGES, Topology, first_from
from paceline.embedding.index import distinct
from paceline.kernels.jit import compiled
from paceline.kernels.keyed import draw
from paceline.kernels.memory import prefetch

ALL = -1

_AHEAD = 48


class Block(NamedTuple):
    """Each target's neighbours, as places among the sources. The targets are the first of the sources."""

    offsets: Indices
    places: Indices
    weights: Floats | None = None  # of each edge
    relations: Array | None = None  # of each edge
    types: Array | None = None  # of each target
    # Only for a model that normalises by degree:
    boosts: Floats | None = None  # For how many edges each stands, as it was drawn from among more.
    degrees: Floats | None = None  # `Topology.degrees` of each source

    @property
    def targets(self) -> int:
        return len(self.offsets) - 1

    def edge_targets(self) -> Indices:
        return np.arange(self.targets).repeat(np.diff(self.offsets))


def neighbours_of(
    graph: Topology, nodes: Indices, fanout: int, key: np.uint64, hidden: Indices = NO_EDGES
) -> tuple[Indices, Indices]:
    """Return where each node's neighbours start, and those: all, or `fanout` of each relation without replacement.

    `hidden` are edges to leave out, in rising order.
    """
    offsets, edges, _ = _edges_of(graph, nodes, fanout, key, hidden)
    return offsets, _sources(graph.neighbours, edges, edges)


def sampled_block(
    graph: Topology, nodes: Indices, fanout: int, key: np.uint64, hidden: Indices, with_degrees: bool
) -> tuple[Indices, Block]:
    """Return `block_of` the `neighbours_of` these distinct nodes, with all that the graph knows of the edges."""
    offsets, edges, (drawn, there) = _edges_of(graph, nodes, fanout, key, hidden)
    sources, block = block_of(nodes, offsets, _sources(graph.neighbours, edges, np.empty_like(edges)))
    if graph.weights is not None:
        block = block._replace(weights=graph.weights.take(edges))
    if graph.relations is not None and graph.types is not None:
        block = block._replace(relations=graph.relations.take(edges), types=graph.types.take(nodes))
    if with_degrees:
        boosts = (there / np.maximum(drawn, 1)).astype(np.float32).repeat(drawn)
        block = block._replace(boosts=boosts, degrees=_degrees_without(graph, sources, hidden))
    return sources, block


def block_of(nodes: Indices, offsets: Indices, neighbours: Indices) -> tuple[Indices, Block]:
    """Return the sources of these distinct nodes' edges, each once, and the block."""
    sources, places = distinct(np.concatenate([nodes, neighbours]).view(np.uint64))
    return sources.view(np.int64), Block(offsets, places[len(nodes) :])


def part_of(block: Block, targets: Indices, edges: Indices, edge_targets: Indices) -> tuple[Indices, Block]:
    """Return the sources of only these targets and edges, as places among those of the whole, and their block."""
    sources, own = block_of(targets, edge_targets.searchsorted(np.append(targets, block.targets)), block.places[edges])
    weights, relations, boosts = (
        None if each is None else each[edges] for each in (block.weights, block.relations, block.boosts)
    )
    degrees = None if block.degrees is None else block.degrees[sources]
    return sources, own._replace(weights=weights, relations=relations, boosts=boosts, degrees=degrees)


def expected_reads(graph: Topology, seeds: Indices, fanouts: tuple[int, ...]) -> Array:
    """Return how often each node's features are read, on average, when each seed is taken once."""
    reads = np.zeros(graph.count)
    reads[seeds] = 1
    for fanout in fanouts:
        reads = _spread_reads(graph.offsets, graph.neighbours, reads, fanout)
    return reads


def _edges_of(
    graph: Topology, nodes: Indices, fanout: int, key: np.uint64, hidden: Indices
) -> tuple[Indices, Indices, tuple[Indices, Indices]]:
    """A run is a node's edges of one relation. Also return how many edges each run gave, and how many it has."""
    if graph.relations is None:
        starts, edges, there = _drawn(
            graph.offsets.take(nodes), graph.offsets.take(nodes + 1), nodes, hidden, fanout, key
        )
        return starts, edges, (np.diff(starts), there)
    first_runs, firsts, stops, counters = _runs(graph.offsets, graph.relations, nodes)
    starts, edges, there = _drawn(firsts, stops, counters, hidden, fanout, key)
    return starts.take(first_runs), edges, (np.diff(starts), there)


def _degrees_without(graph: Topology, nodes: Indices, hidden: Indices) -> Floats:
    """A link that is being predicted must not show in its ends' degrees. It is never a loop."""
    degrees = graph.degrees.take(nodes, axis=0)
    if len(hidden):
        ends, which = np.unique(graph.targets_of(hidden), return_inverse=True)
        lost = np.bincount(which, None if graph.weights is None else graph.weights[hidden])
        places = ends.searchsorted(nodes).clip(max=len(ends) - 1)
        degrees[:, 0] = (degrees[:, 0] - lost[places] * (ends[places] == nodes)).clip(0)
    return degrees


@compiled
def _runs(offsets: Indices, relations: Array, nodes: Indices) -> tuple[Indices, Indices, Indices, Indices]:
    """Return where each node's runs start; and each run's first edge, its end, and the counter of its draws."""
    first_runs, runs = np.zeros(len(nodes) + 1, np.int64), np.empty((3, 0), np.int64)
    for filling in range(2):
        runs, count = np.empty((3, first_runs[-1]), np.int64), 0
        for at in range(len(nodes)):
            start, end = offsets[nodes[at]], offsets[nodes[at] + 1]
            while start < end:
                stop = first_from(relations, start, end, relations[start] + 1)
                if filling:
                    runs[0, count], runs[1, count] = start, stop
                    runs[2, count] = np.int64(relations[start]) << 32 | nodes[at]
                start, count = stop, count + 1
            first_runs[at + 1] = count
    return first_runs, runs[0], runs[1], runs[2]


@compiled
def _drawn(
    firsts: Indices, stops: Indices, counters: Indices, hidden: Indices, fanout: int, key: np.uint64
) -> tuple[Indices, Indices, Indices]:
    """Return where each run's draws start, the edges drawn, and how many edges of each run are not hidden."""
    starts, degrees, skips = np.zeros(len(firsts) + 1, np.int64), stops - firsts, np.empty(len(firsts), np.int64)
    for at in range(len(firsts)):
        skips[at] = first_from(hidden, 0, len(hidden), firsts[at])
        if skips[at] < len(hidden) and hidden[skips[at]] < stops[at]:
            degrees[at] -= first_from(hidden, skips[at], len(hidden), stops[at]) - skips[at]
        starts[at + 1] = starts[at] + (degrees[at] if fanout == ALL else min(degrees[at], fanout))
    edges = np.empty(starts[-1], np.int64)
    for at in range(len(firsts)):
        first, start, count = firsts[at], starts[at], starts[at + 1] - starts[at]
        degree, own = degrees[at], draw(key, counters[at])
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
        # So far the edges were counted as if the hidden ones were not there.
        for skip in range(skips[at], skips[at] + stops[at] - first - degree):
            for place in range(start, start + count):
                edges[place] += edges[place] >= hidden[skip]
    return starts, edges, degrees


@compiled
def _sources(neighbours: Array, edges: Indices, out: Indices) -> Indices:
    """These loads miss the cache, so they are asked for early. `out` may be `edges`."""
    for at in range(len(edges)):
        prefetch(np.int64(neighbours.ctypes.data) + 4 * edges[np.uint64(min(at + _AHEAD, len(edges) - 1))])
        out[at] = neighbours[np.uint64(edges[at])]
    return out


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
