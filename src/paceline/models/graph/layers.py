"""The built-in layers. Their parameters have the names and shapes of PyTorch Geometric's.

A layer takes a block and a row for each of its sources, as a tensor or as `SparseFeatures`, and returns a row for each
of its targets.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from paceline.arrays import Array, Floats
from paceline.data.graph.sampling import Block
from paceline.gpu import upload

_MAX = 2  # PyTorch's number for that mode.
_SLOPE = 0.2  # of the leaky ReLU on attention's logits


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


def on_device(rows: Any, device: str | torch.device) -> Tensor | SparseFeatures:
    if isinstance(rows, SparseFeatures):
        return rows
    return upload(rows, device) if isinstance(rows, np.ndarray | Tensor) else SparseFeatures.of(rows, device)


def product(inputs: Tensor | SparseFeatures, weight: Tensor) -> Tensor:
    if isinstance(inputs, Tensor):
        return inputs @ weight.T
    return functional.embedding_bag(
        inputs.columns, weight.T.contiguous(), inputs.starts, mode="sum", per_sample_weights=inputs.values
    )


def _summed(rows: Tensor, block: Block, shares: Array) -> Tensor:
    """Return each target's sum of its sources' rows, each times its edge's share."""
    places, starts, factors = (upload(each, rows.device) for each in (block.places, block.offsets[:-1], shares))
    return functional.embedding_bag(places, rows, starts, mode="sum", per_sample_weights=factors.to(rows.dtype))


def _pooled(rows: Tensor, block: Block, mode: str) -> Tensor:
    if block.weights is not None:
        targets = block.edge_targets()
        return _summed(rows, block, (block.weights / np.bincount(targets, block.weights)[targets]).astype(np.float32))
    offsets, places = upload(block.offsets, rows.device), upload(block.places, rows.device)
    if mode == "max" and torch.are_deterministic_algorithms_enabled():
        # A GPU has no repeatable backward pass for a bag's maximum, but has one for gathering the winners.
        winners = torch.embedding_bag(rows.detach(), places, offsets[:-1], mode=_MAX)[3]
        has_neighbours = (offsets.diff() > 0)[:, None]
        return rows.gather(0, winners * has_neighbours) * has_neighbours
    return functional.embedding_bag(places, rows, offsets[:-1], mode=mode)


def weights_between(block: Block) -> Floats:
    """Return each edge's weight, times the edges that it stands for. A loop gets 0, since its node adds itself."""
    weights: Floats = (block.places != block.edge_targets()).astype(np.float32)
    for factors in (block.weights, block.boosts):
        weights *= 1 if factors is None else factors
    return weights


def normalised(block: Block, by_draw: bool = False) -> tuple[Floats, Floats]:
    """Return GCN's share of each edge, and of each target's own row.

    With `by_draw`, a target's degree is what its edges in the block stand for, which is all that a user's layer sees.
    """
    assert block.degrees is not None
    weights, targets = weights_between(block), block.edge_targets()
    others, loops = block.degrees[:, 0], np.where(block.degrees[:, 1] > 0, block.degrees[:, 1], np.float32(1))
    heard = np.bincount(targets, weights, block.targets).astype(np.float32) if by_draw else others[: block.targets]
    of_sources, of_targets = ((each + loops[: len(each)]) ** np.float32(-0.5) for each in (others, heard))
    return weights * of_sources[block.places] * of_targets[targets], loops[: block.targets] * of_targets**2


class SageLayer(nn.Module):
    """GraphSAGE (Hamilton et al., 2017): lin_l(aggregate of the neighbours) + lin_r(the node itself).

    A node with no neighbours aggregates to zeros. With edge weights, a mean is a weighted one.
    """

    def __init__(self, inputs: int, outputs: int, aggregator: str, pool_width: int) -> None:
        super().__init__()
        self._aggregator, pooled = aggregator, inputs if aggregator == "mean" else min(inputs, pool_width)
        self.lin_l, self.lin_r = nn.Linear(pooled, outputs), nn.Linear(inputs, outputs, bias=False)
        if aggregator == "lstm":
            self.aggr_module = nn.ModuleDict({"lstm": nn.LSTM(inputs, pooled)})
        elif aggregator != "mean":
            self.lin = nn.Linear(inputs, pooled)

    def forward(self, inputs: Any, block: Block | None) -> Tensor:
        """With no block, the inputs hold the neighbours' mean already."""
        left, right = self.lin_l.weight, self.lin_r.weight
        inputs = on_device(inputs, left.device)
        if block is None:
            return functional.linear(inputs, torch.cat([left, right], 1)) + self.lin_l.bias
        if self._aggregator == "mean" and not isinstance(inputs, Tensor):
            outputs = _pooled(product(inputs, left), block, "mean")
        elif self._aggregator == "mean":
            outputs = _pooled(inputs, block, "mean") @ left.T
        elif self._aggregator == "lstm":
            weight, recurrent, *biases = self.aggr_module["lstm"].parameters()
            outputs = _lstm(product(inputs, weight) + sum(biases), recurrent, block) @ left.T
        else:
            projected = (product(inputs, self.lin.weight) + self.lin.bias).relu()
            outputs = _pooled(projected, block, self._aggregator.removesuffix("pool")) @ left.T
        return outputs + product(inputs[: block.targets], right) + self.lin_l.bias


def _lstm(gates: Tensor, recurrent: Tensor, block: Block) -> Tensor:
    """Each target's output is that after its own last neighbour, so that no other target's degree matters."""
    degrees = np.diff(block.offsets)
    order = np.argsort(-degrees, kind="stable")
    reading = (-degrees[order]).searchsorted(-np.arange(degrees.max(initial=0))).tolist()  # at each turn
    edges = [block.offsets[order[:count]] + turn for turn, count in enumerate(reading)]
    in_turn = gates.index_select(0, upload(block.places[np.concatenate([order[:0], *edges])], gates.device))
    turns = torch.split(in_turn, reading)
    hidden = cell = gates.new_zeros((block.targets, recurrent.shape[1]))
    finished = []
    for count, inputs in zip(reading, turns, strict=False):
        finished.append(hidden[count:])
        enter, forget, new, leave = (inputs + hidden[:count] @ recurrent.T).chunk(4, 1)
        cell = forget.sigmoid() * cell[:count] + enter.sigmoid() * new.tanh()
        hidden = leave.sigmoid() * cell.tanh()
    return torch.cat([hidden, *reversed(finished)]).index_select(0, upload(order.argsort(), gates.device))


class GcnLayer(nn.Module):
    """GCN (Kipf and Welling, 2017): the sum over a node and its neighbours of lin(x) / sqrt(their two degrees).

    Degrees are those in the whole graph. A draw of neighbours is scaled up to stand for all of them.
    """

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.bias, self.lin = nn.Parameter(torch.zeros(outputs)), nn.Linear(inputs, outputs, bias=False)

    def forward(self, inputs: Any, block: Block) -> Tensor:
        inputs, (shares, own) = on_device(inputs, self.bias.device), normalised(block)
        # Dense rows are added up first, since a block has far fewer targets than sources.
        rows = inputs if isinstance(inputs, Tensor) else product(inputs, self.lin.weight)
        sums = _summed(rows, block, shares) + upload(own[:, None], rows.device) * rows[: block.targets]
        return (sums @ self.lin.weight.T if rows is inputs else sums) + self.bias


class GatLayer(nn.Module):
    """GAT (Veličković et al., 2018): in each head, a mean of lin(x) over a node and its neighbours, by attention.

    The heads' outputs stand side by side, or are averaged. An edge's weight multiplies its attention.
    """

    def __init__(self, inputs: int, outputs: int, heads: int, concat: bool) -> None:
        super().__init__()
        self._concat, width = concat, outputs // heads if concat else outputs
        self.att_src, self.att_dst = (nn.Parameter(torch.zeros(1, heads, width)) for _ in range(2))
        self.bias, self.lin = nn.Parameter(torch.zeros(outputs)), nn.Linear(inputs, heads * width, bias=False)

    def forward(self, inputs: Any, block: Block) -> Tensor:
        device, (_, heads, width), count = self.bias.device, self.att_src.shape, block.targets
        rows = product(on_device(inputs, device), self.lin.weight).float().view(-1, heads, width)
        of_source, of_target = (rows * self.att_src).sum(2), (rows[:count] * self.att_dst).sum(2)
        block = _with_own_loops(block)
        places, starts, targets = (upload(each, device) for each in (block.places, block.offsets, block.edge_targets()))
        logits = functional.leaky_relu(of_source.index_select(0, places) + of_target.index_select(0, targets), _SLOPE)
        with torch.no_grad():  # Each target's largest logit, which keeps the exponentials in range.
            largest = functional.embedding_bag(places, of_source.detach(), starts[:-1], mode="max") + of_target
        terms = (logits - functional.leaky_relu(largest, _SLOPE).index_select(0, targets)).exp()
        if block.weights is not None:
            terms = terms * upload(block.weights[:, None], device)
        totals = terms.new_zeros((count, heads)).index_add(0, targets, terms)
        # One bag for each head and target, so that no row is ever copied for each edge.
        numbers = torch.arange(heads, device=device)[:, None]
        sums = functional.embedding_bag(
            (places * heads + numbers).reshape(-1),
            rows.view(-1, width),
            (starts[:-1] + numbers * len(places)).reshape(-1),
            mode="sum",
            per_sample_weights=terms.T.reshape(-1),
        )
        means = sums.view(heads, count, width).transpose(0, 1) / totals[:, :, None]
        return (means.reshape(count, heads * width) if self._concat else means.mean(1)) + self.bias


def _with_own_loops(block: Block) -> Block:
    """Give each target one loop, of weight 1, in place of any that it has."""
    targets, own = block.edge_targets(), np.arange(block.targets)
    kept = block.places != targets
    starts = targets[kept].searchsorted(np.arange(block.targets + 1))
    weights = None if block.weights is None else np.insert(block.weights[kept], starts[:-1], 1)
    return Block(starts + np.arange(len(starts)), np.insert(block.places[kept], starts[:-1], own), weights)
