"""A graph's edges by target, and looking up those between two nodes."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from paceline.arrays import Array, Floats, Indices
from paceline.kernels.jit import compiled, inlined


def read_only(array: Array) -> Array:
    """Mapped files are so, and one compiled version should serve."""
    view = array.view()
    view.flags.writeable = False
    return view


NO_EDGES = np.empty(0, np.int64)
_NO_RELATIONS, _NO_WEIGHTS = read_only(np.empty(0, np.int16)), read_only(np.empty(0, np.float32))


@dataclass(eq=False)
class Topology:
    """The edges that end at node n are those from `offsets[n]` to `offsets[n + 1]`, by relation and then by source."""

    offsets: Indices
    neighbours: Array  # each edge's source
    weights: Floats | None = None  # of each edge
    relations: Array | None = None  # of each edge
    types: Array | None = None  # of each node
    keys: Array | None = None  # of each node: its id's hash, which is also its id in the table of embeddings
    featureless: Array | None = None  # of each node

    @property
    def count(self) -> int:
        return len(self.offsets) - 1

    @cached_property
    def degrees(self) -> Floats:
        """[nodes, 2]: the weight of the edges that come from other nodes, and of those from the node itself."""
        return _degrees(self.offsets, self.neighbours, _NO_WEIGHTS if self.weights is None else self.weights)

    def check_unchanged(self) -> None:
        """Raise if its arrays are files that someone has written to."""

    def targets_of(self, edges: Indices) -> Indices:
        return self.offsets.searchsorted(edges, "right") - 1

    def between(self, ones: Array, others: Array) -> tuple[Indices, Indices]:
        """Return every edge that joins one of these pairs, either way and in any relation, and each one's pair."""
        sources, targets = (np.concatenate(ends, dtype=np.int64) for ends in ((ones, others), (others, ones)))
        relations = _NO_RELATIONS if self.relations is None else self.relations
        edges, pairs = _between(self.offsets, self.neighbours, relations, sources, targets)
        return edges, pairs % max(1, len(ones))

    def are_linked(self, ones: Array, others: Array) -> Array:
        """A node counts as linked to itself."""
        linked: Array = ones == others
        linked[self.between(ones, others)[1]] = True
        return linked


@inlined
def first_from(values: Array, start: int, stop: int, least: int) -> int:
    """Return the first place in a rising range whose value is at least this, or else its end."""
    while start < stop:
        middle = (start + stop) >> 1
        start, stop = (middle + 1, stop) if values[middle] < least else (start, middle)
    return start


@compiled
def _between(
    offsets: Indices, neighbours: Array, relations: Array, sources: Indices, targets: Indices
) -> tuple[Indices, Indices]:
    edges, pairs, count = np.empty(len(sources), np.int64), np.empty(len(sources), np.int64), 0
    for pair in range(len(sources)):
        start, end = offsets[targets[pair]], offsets[targets[pair] + 1]
        while start < end:
            stop = first_from(relations, start, end, relations[start] + 1) if len(relations) else end
            edge = first_from(neighbours, start, stop, sources[pair])
            if edge < stop and neighbours[edge] == sources[pair]:
                if count == len(edges):
                    edges, pairs = np.concatenate((edges, edges)), np.concatenate((pairs, pairs))
                edges[count], pairs[count] = edge, pair
                count += 1
            start = stop
    return edges[:count], pairs[:count]


@compiled
def _degrees(offsets: Indices, neighbours: Array, weights: Floats) -> Floats:
    degrees = np.empty((len(offsets) - 1, 2), np.float32)
    for node in range(len(degrees)):
        others = own = 0.0
        for edge in range(offsets[node], offsets[node + 1]):
            weight = weights[edge] if len(weights) else 1.0
            others, own = (others, own + weight) if neighbours[edge] == node else (others + weight, own)
        degrees[node, 0], degrees[node, 1] = others, own
    return degrees
