"""The definition of GraphSAGE, for every aggregator and device. `sage.MeanSage` is the fast path for the mean."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from paceline.arrays import Array, Floats, on_host
from paceline.data.graph.matrix import Matrix
from paceline.data.graph.sampling import Block
from paceline.gpu import upload
from paceline.models.graph.sage import LossGradient, Sample
from paceline.models.layers.modules import bind, dropped, for_summing, in_precision

_MAX = 2  # PyTorch's number for that mode.


@dataclass(frozen=True)
class SparseFeatures:
    """A sparse matrix on the device. `ends` is its offsets in main memory, by which its first rows are cut off."""

    columns: Tensor
    starts: Tensor
    values: Tensor
    ends: Array

    @classmethod
    def of(cls, rows: Any, device: str | torch.device) -> "SparseFeatures":
        columns, starts = (upload(each, device).long() for each in (rows.indices, rows.indptr[:-1]))
        return cls(columns, starts, upload(rows.data, device), rows.indptr)

    def __getitem__(self, first: slice) -> "SparseFeatures":
        end = self.ends[first.stop]
        return SparseFeatures(self.columns[:end], self.starts[first], self.values[:end], self.ends)


class GraphSage(nn.Module):
    """Its parameters have the names and shapes of PyTorch Geometric's GraphSAGE."""

    def __init__(self, widths: Sequence[int], aggregator: str, pool_width: int) -> None:
        super().__init__()
        self.convs = nn.ModuleList(SageLayer(*pair, aggregator, pool_width) for pair in pairwise(widths))

    def forward(self, sample: Sample) -> Tensor:
        """Return the logits of the sample's seed nodes."""
        noise, values = sample.noise, sample.inputs
        for number, block in enumerate(sample.blocks):
            outputs = self.layer(number, values, block)
            if noise.dropout and number < len(self.convs) - 1:
                outputs = dropped(outputs, sample.nodes, noise.key("dropout", number), noise.dropout)
            values = outputs
        return outputs

    def layer(self, number: int, inputs: Any, block: Block | None) -> Tensor:
        outputs: Tensor = self.convs[number](inputs, block)
        return outputs.relu() if number < len(self.convs) - 1 else outputs


class SageLayer(nn.Module):
    """lin_l(aggregate of the neighbours) + lin_r(the node itself). A node with no neighbours aggregates to zeros."""

    def __init__(self, inputs: int, outputs: int, aggregator: str, pool_width: int) -> None:
        super().__init__()
        self._aggregator, pooled = aggregator, inputs if aggregator == "mean" else min(inputs, pool_width)
        self.lin_l, self.lin_r = nn.Linear(pooled, outputs), nn.Linear(inputs, outputs, bias=False)
        if aggregator == "lstm":
            self.aggr_module = nn.ModuleDict({"lstm": nn.LSTM(inputs, pooled)})
        elif aggregator != "mean":
            self.lin = nn.Linear(inputs, pooled)

    def forward(self, inputs: Any, block: Block | None) -> Tensor:
        """`inputs` is a tensor, an array or a sparse matrix. With no block, they hold the neighbours' mean already."""
        if isinstance(inputs, np.ndarray):
            inputs = self._upload(inputs)
        elif not isinstance(inputs, Tensor | SparseFeatures):
            inputs = SparseFeatures.of(inputs, self.lin_l.weight.device)
        left, right = self.lin_l.weight, self.lin_r.weight
        if block is None:
            outputs = functional.linear(inputs, torch.cat([left, right], 1))
        elif self._aggregator == "mean" and not isinstance(inputs, Tensor):
            outputs = self._pooled(self._linear(inputs, left), block, "mean")
        elif self._aggregator == "mean":
            outputs = self._pooled(inputs, block, "mean") @ left.T
        elif self._aggregator == "lstm":
            weight, recurrent, *biases = self.aggr_module["lstm"].parameters()
            outputs = self._lstm(self._linear(inputs, weight) + sum(biases), recurrent, block) @ left.T
        else:
            projected = (self._linear(inputs, self.lin.weight) + self.lin.bias).relu()
            outputs = self._pooled(projected, block, self._aggregator.removesuffix("pool")) @ left.T
        if block is not None:
            outputs = outputs + self._linear(inputs[: block.targets], right)
        return outputs + self.lin_l.bias

    def _upload(self, array: Array) -> Tensor:
        return upload(array, self.lin_l.weight.device)

    def _linear(self, inputs: Any, weight: Tensor) -> Tensor:
        if isinstance(inputs, Tensor):
            return inputs @ weight.T
        return functional.embedding_bag(
            inputs.columns, weight.T.contiguous(), inputs.starts, mode="sum", per_sample_weights=inputs.values
        )

    def _pooled(self, rows: Tensor, block: Block, mode: str) -> Tensor:
        offsets, places = map(self._upload, block)
        if mode == "max" and torch.are_deterministic_algorithms_enabled():
            # A GPU has no repeatable backward pass for a bag's maximum, but has one for gathering the winners.
            winners = torch.embedding_bag(rows.detach(), places, offsets[:-1], mode=_MAX)[3]
            has_neighbours = (offsets.diff() > 0)[:, None]
            return rows.gather(0, winners * has_neighbours) * has_neighbours
        return functional.embedding_bag(places, rows, offsets[:-1], mode=mode)

    def _lstm(self, gates: Tensor, recurrent: Tensor, block: Block) -> Tensor:
        """Each target's output is that after its own last neighbour, so that no other target's degree matters."""
        degrees = np.diff(block.offsets)
        order = np.argsort(-degrees, kind="stable")
        reading = (-degrees[order]).searchsorted(-np.arange(degrees.max(initial=0))).tolist()  # at each turn
        edges = [block.offsets[order[:count]] + turn for turn, count in enumerate(reading)]
        in_turn = gates.index_select(0, self._upload(block.places[np.concatenate([order[:0], *edges])]))
        turns = torch.split(in_turn, reading)
        hidden = cell = gates.new_zeros((block.targets, recurrent.shape[1]))
        finished = []
        for count, inputs in zip(reading, turns, strict=False):
            finished.append(hidden[count:])
            enter, forget, new, leave = (inputs + hidden[:count] @ recurrent.T).chunk(4, 1)
            cell = forget.sigmoid() * cell[:count] + enter.sigmoid() * new.tanh()
            hidden = leave.sigmoid() * cell.tanh()
        return torch.cat([hidden, *reversed(finished)]).index_select(0, self._upload(order.argsort()))


class TorchSage:
    """A `Sage` that runs the module, at one step's values."""

    def __init__(
        self, module: GraphSage, values: Mapping[str, Floats], aggregator: str, device: str, precision: str = "fp32"
    ) -> None:
        self._device, self._precision = device, precision
        self._module, self.depth, self.takes_joined = module, len(module.convs), aggregator == "mean"
        parameters = bind(module, values, device)
        self._parameters = {name: parameters[name] for name in values}

    def layer(self, number: int, inputs: Matrix, block: Block | None) -> Floats:
        with torch.no_grad():
            return on_host(self._module.layer(number, inputs, block))

    def gradients(self, sample: Sample, loss_gradient: LossGradient) -> Iterator[tuple[str, Floats]]:
        with torch.enable_grad(), in_precision(self._device, self._precision):
            logits = self._module(sample)
        of_logits = upload(loss_gradient(on_host(logits)), self._device)
        found = torch.autograd.grad(logits, list(self._parameters.values()), of_logits, materialize_grads=True)
        return zip(self._parameters, map(for_summing, found), strict=True)


def empty_module(widths: Sequence[int], aggregator: str, pool_width: int, device: str) -> GraphSage:
    """Return one whose values are yet to be bound."""
    torch.set_num_threads(1)  # The worker's own threads share out the nodes.
    with torch.random.fork_rng([]):  # Scoring must not use up the caller's random numbers.
        return GraphSage(widths, aggregator, pool_width).to(device)
