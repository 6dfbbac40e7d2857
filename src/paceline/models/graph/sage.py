"""GraphSAGE (Hamilton et al., 2017): its parameters, and the mean aggregator without PyTorch.

A layer is lin_l(aggregate of the neighbours) + lin_r(the node itself), with a ReLU and dropout after all
but the last. Parameters have the names and shapes of PyTorch Geometric's GraphSAGE.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from paceline.arrays import Floats
from paceline.data.graph import matrix
from paceline.data.graph.matrix import Matrix
from paceline.data.graph.sampling import Block
from paceline.models.graph import kernels
from paceline.models.graph.network import LossGradient
from paceline.models.graph.sample import Sample
from paceline.models.graph.sparse_layer import SparseLayer
from paceline.models.layers.dropout import drop
from paceline.models.layers.native import NativeKernel


def shapes(widths: Sequence[int], aggregator: str, pool_width: int) -> dict[str, tuple[int, ...]]:
    """Last layer first, the order in which a backward pass finishes them."""
    found: dict[str, tuple[int, ...]] = {}
    for number, (inputs, outputs) in reversed(list(enumerate(itertools.pairwise(widths)))):
        pooled = inputs if aggregator == "mean" else min(inputs, pool_width)
        own = {"lin_l.bias": (outputs,), "lin_l.weight": (outputs, pooled), "lin_r.weight": (outputs, inputs)}
        if aggregator == "lstm":
            gates = {"weight_ih": (inputs,), "weight_hh": (pooled,), "bias_ih": (), "bias_hh": ()}
            own |= {f"aggr_module.lstm.{name}_l0": (4 * pooled, *rest) for name, rest in gates.items()}
        elif aggregator != "mean":
            own |= {"lin.bias": (pooled,), "lin.weight": (pooled, inputs)}
        found |= {f"convs.{number}.{name}": shape for name, shape in own.items()}
    return found


class MeanSage:
    """A `GraphNetwork`."""

    def __init__(self, values: Mapping[str, Floats], depth: int, sparse: bool) -> None:
        self.depth, self._kernel = depth, NativeKernel()
        self._layers: list[Any] = []
        for number in range(depth):
            left, right, bias = (
                values[f"convs.{number}.{name}"] for name in ("lin_l.weight", "lin_r.weight", "lin_l.bias")
            )
            if sparse and number == 0:
                self._layers.append(SparseLayer(left, right, bias))
            else:
                self._layers.append(self._kernel.layer(np.concatenate([left, right], axis=1), bias))

    def layer(self, number: int, inputs: Matrix, block: Block | None) -> Floats:
        return self._forward(number, inputs, block)[0]

    def gradients(self, sample: Sample, loss_gradient: LossGradient) -> Iterator[tuple[str, Floats]]:
        noise, values, seen = sample.noise, list[Any]([sample.inputs]), []
        for number, block in enumerate(sample.blocks):
            outputs, joined = self._forward(number, values[-1], block)
            if noise.dropout and number < self.depth - 1:
                drop(outputs, sample.nodes, noise.key("dropout", number), noise.dropout)
            values.append(outputs)
            seen.append(joined)
        grads = loss_gradient(values.pop())
        for number, block in reversed(list(enumerate(sample.blocks))):
            inputs, joined = values.pop(), seen.pop()
            if joined is None:
                assert block is not None
                left, right, bias = self._layers[number].gradients(inputs, block, grads)
            else:
                weight, bias = self._kernel.gradients(grads, joined)
                left, right = np.hsplit(weight, 2)
            yield f"convs.{number}.lin_l.bias", bias
            yield f"convs.{number}.lin_l.weight", np.ascontiguousarray(left)
            yield f"convs.{number}.lin_r.weight", np.ascontiguousarray(right)
            if number and block is not None:
                grads = kernels.spread(
                    self._kernel.backward(self._layers[number], grads, joined, False), block, len(inputs)
                )
                kernels.gate(grads, inputs, np.float32(1 / (1 - noise.dropout)))

    def _forward(self, number: int, inputs: Matrix, block: Block | None) -> tuple[Floats, Any]:
        """Return the outputs, and the joined inputs unless they are sparse."""
        relu = number < self.depth - 1
        if not matrix.is_sparse(inputs):
            joined = inputs if block is None else kernels.joined_block(inputs, block)
            return self._kernel.forward(self._layers[number], joined, relu), joined
        assert block is not None
        outputs = self._layers[number].forward(inputs, block)
        return np.maximum(outputs, 0, out=outputs) if relu else outputs, None
