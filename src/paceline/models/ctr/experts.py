"""A multi-gate mixture of experts (Ma et al., 2018): each label has a gate, which mixes the experts that all share."""

from collections.abc import Iterator, Mapping
from itertools import chain

import numpy as np

from paceline.arrays import Floats
from paceline.models.ctr.branches import Architecture, Backward, BranchGradients, BranchInputs
from paceline.models.layers import mlp
from paceline.models.layers.dropout import Dropout
from paceline.models.rows.axes import NamedAxis, Tensors, layers


class Experts:
    spare_columns = 0

    def __init__(self, architecture: Architecture, kernel: mlp.Kernel, dense: Mapping[str, Floats]) -> None:
        settings, heads = architecture.settings, architecture.wiring.heads
        self._depth = len(settings.hidden) - 1
        self._experts = [mlp.Mlp(kernel, dense, self._depth, f"experts.{each}") for each in range(settings.experts)]
        self._gates = [mlp.Mlp(kernel, dense, 0, f"gates.{key}") for key, _ in heads]
        self._heads = [mlp.Mlp(kernel, dense, 0, f"heads.{key}") for key, _ in heads]
        self._ends = np.cumsum([outputs for _, outputs in heads])

    @staticmethod
    def tensors(architecture: Architecture) -> Tensors:
        settings, found = architecture.settings, Tensors()
        for expert in range(settings.experts):
            found |= layers(f"experts.{expert}", architecture.inputs, *settings.hidden)
        for key, _ in architecture.wiring.heads:
            outputs = NamedAxis([name for name in architecture.outputs.names if name[0] == key], False)  # type: ignore[index]
            found |= layers(f"gates.{key}", architecture.inputs, settings.experts)
            found |= layers(f"heads.{key}", settings.hidden[-1], outputs)
        return found

    def forward(self, rows: BranchInputs) -> tuple[Floats, Backward]:
        dropouts = [self._dropout(rows.dropout, number) for number in range(len(self._experts))]
        outputs, in_experts = zip(
            *(each.forward(rows.inputs, own) for each, own in zip(self._experts, dropouts, strict=True)), strict=True
        )
        choices, in_gates = zip(*(each.forward(rows.inputs) for each in self._gates), strict=True)
        with np.errstate(all="ignore"):  # The step loop reports divergence, in better words.
            experts = np.maximum(np.stack([*map(mlp.as_columns, outputs)], 1), 0)  # [rows, experts, width]
            shares = np.stack(choices, 1)  # [rows, heads, experts]
            shares = np.exp(shares - shares.max(axis=2, keepdims=True))
            shares /= shares.sum(axis=2, keepdims=True)
            mixed = np.ascontiguousarray((shares @ experts).swapaxes(0, 1))
        logits, in_heads = zip(*(head.forward(own) for head, own in zip(self._heads, mixed, strict=True)), strict=True)

        def backward(grads: Floats) -> BranchGradients:
            of_logits = np.split(mlp.as_columns(grads), self._ends[:-1], axis=1)
            of_mixed, of_heads = _passed(self._heads, in_heads, of_logits)
            with np.errstate(all="ignore"):
                of_shares = (stacked := np.stack(of_mixed, 1)) @ experts.swapaxes(1, 2)
                of_choices = shares * (of_shares - (shares * of_shares).sum(axis=2, keepdims=True))
                of_outputs = (shares.swapaxes(1, 2) @ stacked) * (experts > 0)
                by_gates, of_gates = _passed(self._gates, in_gates, [*of_choices.swapaxes(0, 1)])
                by_experts, of_experts = _passed(self._experts, in_experts, [*of_outputs.swapaxes(0, 1)], dropouts)
                return BranchGradients(
                    sum(by_gates[1:] + by_experts, by_gates[0]), chain(of_experts, of_gates, of_heads)
                )

        return mlp.as_logits(np.concatenate([*map(mlp.as_columns, logits)], 1)), backward

    def _dropout(self, dropout: Dropout | None, expert: int) -> Dropout | None:
        return dropout and dropout._replace(first_layer=expert * self._depth)


def _passed(
    networks: list[mlp.Mlp],
    seen: tuple[list[Floats], ...],
    grads: list[Floats],
    dropouts: list[Dropout | None] | None = None,
) -> tuple[list[Floats], Iterator[tuple[str, Floats]]]:
    """Return the gradients of each network's inputs, and of all their tensors."""
    each = zip(networks, seen, grads, dropouts or [None] * len(networks), strict=True)
    passed = [network.backward(own, np.ascontiguousarray(grad), dropout) for network, own, grad, dropout in each]
    return [of_inputs for of_inputs, _ in passed], chain(*(dense for _, dense in passed))
