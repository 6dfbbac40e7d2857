"""Exact outputs, a layer at a time: each node's is computed once, and from all of its neighbours."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from paceline.arrays import Floats, Ids, Indices
from paceline.data.graph.sampling import ALL, neighbours_of
from paceline.data.graph.topology import Topology
from paceline.models.graph.features import Features, scratch, slots_of
from paceline.models.graph.network import GraphNetwork
from paceline.models.graph.sample import Sample, Sampler, StepRandomness

_CHUNK_VALUES = 1 << 24  # of the neighbours' rows
_SAMPLED_NODES = 1024


@dataclass(frozen=True)
class Inference:
    """A model at fixed values."""

    network: GraphNetwork
    sampler: Sampler
    look_up: Callable[[Ids], Floats]  # the table's rows
    row_values: int  # about the most that a layer holds for each edge

    def exact(self, graph: Topology, features: Features, nodes: Indices) -> tuple[Floats, Floats]:
        """Return these distinct nodes' outputs, and those of the last hidden layer if there is one."""
        needed = [nodes]
        while len(needed) < self.network.depth:
            needed.insert(0, _with_neighbours(graph, needed[0]))
        hidden, sampler = None, self.sampler
        for number, targets in enumerate(needed):
            outputs = None
            for span in _spans(graph, targets, self.row_values):
                sample = sampler.draw(graph, features, targets[span], [ALL], StepRandomness(0, 0), Counter())
                sample = sample if number else self._embedded(sample)
                found = self.network.layer(number, sample.inputs, sample.blocks[0])
                outputs = scratch((len(targets), found.shape[1])) if outputs is None else outputs
                outputs[span] = found
            assert outputs is not None
            features, sampler = Features(outputs, slots_of(targets, graph.count)), replace(sampler, encodes=False)
            if number == self.network.depth - 2:
                hidden = outputs if np.array_equal(targets, nodes) else features.rows(nodes, Counter())
        return features.held, features.held if hidden is None else hidden

    def sampled(
        self, graph: Topology, features: Features, nodes: Indices, fanouts: Sequence[int], noise: StepRandomness
    ) -> Floats:
        """Return these distinct nodes' outputs from one draw of their neighbours."""
        found: list[Any] = []
        for first in range(0, len(nodes), _SAMPLED_NODES):
            sample = self.sampler.draw(
                graph, features, nodes[first : first + _SAMPLED_NODES], fanouts, noise, Counter()
            )
            values = self._embedded(sample).inputs
            for number, block in enumerate(sample.blocks):
                values = self.network.layer(number, values, block)
            found.append(values)
        return np.concatenate(found)

    def _embedded(self, sample: Sample) -> Sample:
        return sample.with_rows(self.look_up(sample.inputs.ids)) if self.sampler.embeds else sample


def _with_neighbours(graph: Topology, nodes: Indices) -> Indices:
    reached = np.zeros(graph.count, bool)
    reached[nodes] = True
    for span in _spans(graph, nodes, 1) if len(nodes) < graph.count else ():
        reached[neighbours_of(graph, nodes[span], ALL, np.uint64(0))[1]] = True
    return np.flatnonzero(reached)


def _spans(graph: Topology, nodes: Indices, width: int) -> Iterator[slice]:
    """Cut the nodes where their edges have reached a chunk's size. There is at least one span."""
    sizes = (graph.offsets[nodes + 1] - graph.offsets[nodes] + 2).cumsum() * max(16, width) // _CHUNK_VALUES
    cuts = [0, *(np.flatnonzero(np.diff(sizes)) + 1).tolist(), len(nodes)]
    return map(slice, cuts, cuts[1:])
