"""GraphSAGE on PyTorch's autograd: for every aggregator, and for GPUs."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from paceline.arrays import Array, Floats, on_host
from paceline.data.graph import matrix
from paceline.data.graph.matrix import Matrix
from paceline.data.graph.sampling import Block
from paceline.models.graph.sage import ErrorsOf, Sample
from paceline.models.layers.dropout import drop


def prepare(device: str, exact: bool) -> None:
    torch.set_num_threads(1)  # The worker's own threads share out the nodes.
    if exact and device != "cpu":
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)


class TorchSage:
    """A `Sage`. A node with no neighbours aggregates to zeros."""

    def __init__(self, values: Mapping[str, Floats], depth: int, aggregator: str, device: str) -> None:
        self.depth, self.takes_joined, self._aggregator = depth, aggregator == "mean", aggregator
        self._device = torch.device(device)
        self._values = {name: self._upload(array).requires_grad_() for name, array in values.items()}

    def layer(self, number: int, inputs: Matrix, block: Block | None) -> Floats:
        with torch.no_grad():
            return on_host(self._layer(number, inputs if matrix.is_sparse(inputs) else self._upload(inputs), block))

    def gradients(self, sample: Sample, errors_of: ErrorsOf) -> Iterator[tuple[str, Floats]]:
        noise, values = sample.noise, sample.inputs if matrix.is_sparse(sample.inputs) else self._upload(sample.inputs)
        with torch.enable_grad():
            for number, block in enumerate(sample.blocks):
                values = self._layer(number, values, block)
                if noise.dropout and number < self.depth - 1:
                    mask = np.ones(values.shape, np.float32)
                    drop(mask, sample.nodes, noise.key("dropout", number), noise.dropout)
                    values = values * self._upload(mask)
        errors = self._upload(errors_of(on_host(values)))
        found = torch.autograd.grad(values, list(self._values.values()), errors, materialize_grads=True)
        return ((name, on_host(each.contiguous())) for name, each in zip(self._values, found, strict=True))

    def _upload(self, array: Array) -> Tensor:
        return torch.from_numpy(array).to(self._device)

    def _layer(self, number: int, inputs: Any, block: Block | None) -> Tensor:
        def value(name: str) -> Tensor:
            return self._values[f"convs.{number}.{name}"]

        left, right = value("lin_l.weight"), value("lin_r.weight")
        if block is None:
            outputs = functional.linear(inputs, torch.cat([left, right], 1))
        elif self._aggregator == "mean" and not isinstance(inputs, Tensor):
            outputs = self._pooled(self._linear(inputs, left), block, "mean")
        elif self._aggregator == "mean":
            outputs = self._pooled(inputs, block, "mean") @ left.T
        elif self._aggregator == "lstm":
            weight, recurrent, *biases = (
                value(f"aggr_module.lstm.{name}_l0") for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
            )
            outputs = self._lstm(self._linear(inputs, weight) + sum(biases), recurrent, block) @ left.T
        else:
            projected = (self._linear(inputs, value("lin.weight")) + value("lin.bias")).relu()
            outputs = self._pooled(projected, block, self._aggregator.removesuffix("pool")) @ left.T
        if block is not None:
            outputs = outputs + self._linear(inputs[: block.targets], right)
        outputs = outputs + value("lin_l.bias")
        return outputs.relu() if number < self.depth - 1 else outputs

    def _linear(self, inputs: Any, weight: Tensor) -> Tensor:
        if isinstance(inputs, Tensor):
            return inputs @ weight.T
        columns, offsets = (self._upload(each.astype(np.int64)) for each in (inputs.indices, inputs.indptr[:-1]))
        return functional.embedding_bag(
            columns, weight.T.contiguous(), offsets, mode="sum", per_sample_weights=self._upload(inputs.data)
        )

    def _pooled(self, rows: Tensor, block: Block, mode: str) -> Tensor:
        return functional.embedding_bag(self._upload(block.places), rows, self._upload(block.offsets[:-1]), mode=mode)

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
