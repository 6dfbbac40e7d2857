"""All that the outputs of some seed nodes depend on: a block of edges for each layer, and the inputs of the first."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from paceline.arrays import Array, Ids, Indices
from paceline.data.graph import matrix
from paceline.data.graph.matrix import Matrix
from paceline.data.graph.sampling import Block, neighbours_of, sampled_block
from paceline.data.graph.topology import NO_EDGES, Topology
from paceline.kernels.keyed import key_for
from paceline.models.graph.features import Features
from paceline.models.layers.dropout import drop, drop_sparse

TABLE = "embedding"


@dataclass(frozen=True)
class StepRandomness:
    """What is random in one step."""

    seed: int
    step: int | str
    dropout: float = 0.0
    input_dropout: float = 0.0

    def key(self, purpose: str, layer: int) -> np.uint64:
        return key_for(self.seed, purpose, self.step, layer)


class NodeInputs(NamedTuple):
    """The inputs of a model with types or embeddings, which its encoder turns into one row for each node."""

    features: Matrix
    types: Array | None
    embedded: Indices  # the places of the nodes that have an embedding
    ids: Ids  # of those, in the table
    rows: Any = None  # of those, once they have been pulled


@dataclass(frozen=True)
class Sample:
    """Each layer's targets are the first of `nodes`."""

    nodes: Indices
    inputs: Matrix | NodeInputs
    blocks: list[Block | None]  # First layer first. None: the inputs are `kernels.joined` already.
    noise: StepRandomness

    def with_rows(self, rows: Any) -> "Sample":
        return replace(self, inputs=self.inputs._replace(rows=rows))


@dataclass(frozen=True)
class Sampler:
    """What a model needs in its samples."""

    may_join: bool = False  # Whether its first layer starts with a plain mean of the features.
    with_degrees: bool = False
    encodes: bool = False  # Whether it takes `NodeInputs`.
    embeds: str | None = None  # Which nodes have an embedding: all, or the featureless.

    def draw(
        self,
        graph: Topology,
        features: Features,
        seeds: Indices,
        fanouts: Sequence[int],
        noise: StepRandomness,
        counts: Counter[str],
        hidden: Indices = NO_EDGES,
    ) -> Sample:
        """`hidden` are edges that carry no message, in rising order."""
        graph.check_unchanged()  # Reading from a file that was cut would kill the process.
        nodes, blocks = seeds, list[Block | None]()
        inputs: Any = None
        for layer, fanout in zip(reversed(range(len(fanouts))), fanouts, strict=True):
            key = noise.key("neighbours", layer)
            # The outermost hop is most of the work, and its mean needs no parameter.
            if layer == 0 and self.may_join and not noise.input_dropout and not matrix.is_sparse(features.held):
                inputs, block = features.joined(nodes, *neighbours_of(graph, nodes, fanout, key, hidden), counts), None
            else:
                nodes, block = sampled_block(graph, nodes, fanout, key, hidden, self.with_degrees)
            blocks.insert(0, block)
        inputs = self._inputs(graph, features.rows(nodes, counts), nodes, noise) if inputs is None else inputs
        graph.check_unchanged()
        return Sample(nodes, inputs, blocks, noise)

    def _inputs(self, graph: Topology, rows: Matrix, nodes: Indices, noise: StepRandomness) -> Matrix | NodeInputs:
        if noise.input_dropout:
            dropping = nodes, noise.key("dropout", -1), noise.input_dropout
            if matrix.is_sparse(rows):
                drop_sparse(rows.data, rows.indices, rows.indptr, *dropping)
            else:
                drop(rows, *dropping)
        if not self.encodes:
            return rows
        assert graph.keys is not None
        embedded = np.arange(len(nodes) * (self.embeds == "all"))
        if self.embeds == "featureless" and graph.featureless is not None:
            embedded = np.flatnonzero(graph.featureless.take(nodes))
        types = None if graph.types is None else graph.types.take(nodes)
        return NodeInputs(rows, types, embedded, graph.keys.take(nodes.take(embedded)))
