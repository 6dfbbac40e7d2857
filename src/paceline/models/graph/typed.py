"""What a model needs for types and embeddings: an encoder before its layers, and a layer for each relation."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from paceline.data.graph.sampling import Block, part_of
from paceline.gpu import upload
from paceline.models.graph.layers import on_device, product
from paceline.models.graph.sample import NodeInputs

Hop = Callable[[Any, Any], Tensor]  # From a row for each source of a block, and the block, to a row for each target.


class InputEncoder(nn.ModuleList):
    """Maps each type's features to one width, since they may mean other things for each. Embeddings are added."""

    def __init__(self, features: int, types: int, width: int) -> None:
        super().__init__(nn.Linear(features, width) for _ in range(types if features else 0))
        self._width = width

    def forward(self, inputs: NodeInputs, embeddings: Tensor | None, device: torch.device) -> Tensor:
        count, features = inputs.features.shape[0], inputs.features
        outputs = torch.zeros((count, self._width), device=device)
        for number, layer in enumerate(self):
            assert isinstance(layer, nn.Linear)
            own = np.arange(count) if inputs.types is None else np.flatnonzero(inputs.types == number)
            if len(own):
                places = upload(own, device)
                rows = features if len(own) == count else features[places if isinstance(features, Tensor) else own]
                outputs = outputs.index_add(0, places, product(on_device(rows, device), layer.weight) + layer.bias)
        if embeddings is None:
            return outputs
        is_all = len(embeddings) == count
        return outputs + embeddings if is_all else outputs.index_add(0, upload(inputs.embedded, device), embeddings)


class ByRelation:
    """A `Hop`. A node's output is the mean over the relations that end at its type, each by a layer of its own."""

    def __init__(self, hops: Sequence[Hop], target_types: Sequence[int]) -> None:
        self._hops, self._target_types = hops, target_types

    def __call__(self, inputs: Tensor, block: Block) -> Tensor:
        assert block.types is not None
        assert block.relations is not None
        outputs, edge_targets = None, block.edge_targets()
        by_relation = block.relations.argsort(kind="stable")
        ends = np.bincount(block.relations, minlength=len(self._hops)).cumsum()
        for hop, kind, edges in zip(self._hops, self._target_types, np.split(by_relation, ends[:-1]), strict=True):
            if len(targets := np.flatnonzero(block.types == kind)):
                sources, own = part_of(block, targets, edges, edge_targets[edges])
                found = hop(inputs.index_select(0, upload(sources, inputs.device)), own).float()
                outputs = found.new_zeros((block.targets, found.shape[1])) if outputs is None else outputs
                outputs = outputs.index_add(0, upload(targets, inputs.device), found / self._target_types.count(kind))
        assert outputs is not None
        return outputs
