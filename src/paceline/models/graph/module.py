"""The definition of every graph model, on any device. `sage.MeanSage` is the fast path for plain GraphSAGE."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from paceline.arrays import Floats, on_host
from paceline.data.graph.sampling import Block
from paceline.generators import generators_kept
from paceline.gpu import upload
from paceline.models.graph.layers import GatLayer, GcnLayer, SageLayer
from paceline.models.graph.network import LossGradient
from paceline.models.graph.sample import TABLE, NodeInputs, Sample
from paceline.models.graph.settings import GraphSettings
from paceline.models.graph.typed import ByRelation, Hop, InputEncoder
from paceline.models.layers.modules import dropped, for_summing, in_precision

if TYPE_CHECKING:
    from paceline.models.graph.model import GraphModel

Stack = list[tuple[nn.Module, Hop]]  # For each layer, what holds its parameters, and what computes it.


class GraphModule(nn.Module):
    """Layers with a ReLU and dropout between each two. Without types, its parameters are named as those of PyTorch
    Geometric's GraphSAGE, GCN and GAT."""

    def __init__(self, stack: Stack, encoder: InputEncoder | None, with_degrees: bool) -> None:
        super().__init__()
        self.inputs, self.convs = encoder, nn.ModuleList(module for module, _ in stack)
        self._hops, self.with_degrees = [hop for _, hop in stack], with_degrees

    def forward(self, sample: Sample) -> Tensor:
        """Return the outputs of the sample's seed nodes."""
        noise, values = sample.noise, sample.inputs
        if isinstance(values, NodeInputs) and values.rows is not None and noise.input_dropout:
            nodes, key = sample.nodes[values.embedded], noise.key("dropout", -2)
            values = values._replace(rows=dropped(values.rows, nodes, key, noise.input_dropout))
        for number, block in enumerate(sample.blocks):
            outputs = self.layer(number, values, block)
            if noise.dropout and number < len(self.convs) - 1:
                outputs = dropped(outputs, sample.nodes, noise.key("dropout", number), noise.dropout)
            values = outputs
        return outputs

    def layer(self, number: int, inputs: Any, block: Block | None) -> Tensor:
        device = next(self.parameters()).device
        if self.inputs is not None and number == 0:
            inputs = self.inputs(inputs, None if inputs.rows is None else upload(inputs.rows, device), device)
        elif number:
            inputs = upload(inputs, device)
        outputs = self._hops[number](inputs, block)
        return outputs.relu() if number < len(self.convs) - 1 else outputs

    def learning(self) -> dict[str, Tensor]:
        """Return the parameters that learn, last layer first."""
        return {name: each for name, each in reversed([*self.named_parameters()]) if each.requires_grad}


def build_module(model: "GraphModel") -> GraphModule:
    """Only a user's layers keep the values that they are built with."""
    settings, widths = model.settings, model.widths
    torch.set_num_threads(1)  # The worker's own threads share out the nodes.
    with generators_kept():  # Scoring must not use up the caller's random numbers.
        if settings.has_own_layers:
            from paceline.models.graph.own_layers import OwnLayers

            own = OwnLayers(model)
            stacks = [own.stack() for _ in (model.target_types if own.is_per_relation() else ()) or [0]]
            with_degrees, is_per_relation = own.with_degrees, own.is_per_relation()
        else:
            stacks = [_built_in(settings, widths) for _ in model.target_types or [0]]
            with_degrees, is_per_relation = settings.model == "gcn", bool(model.target_types)
        encoder = None
        if model.sampler.encodes:
            inputs = model.features["width"] * model.features["has_features"]
            encoder = InputEncoder(inputs, len(model.features.get("node_types", [0])), widths[0])
    stack = _by_relation(stacks, model.target_types) if is_per_relation else stacks[0]
    return GraphModule(stack, encoder, with_degrees).eval().to(model.device)


def _built_in(settings: GraphSettings, widths: Sequence[int]) -> Stack:
    layers: list[nn.Module] = []
    for number, pair in enumerate(pairwise(widths), 2):
        if settings.model == "sage":
            layers.append(SageLayer(*pair, settings.aggregator, settings.pool_width))
        else:
            layers.append(
                GcnLayer(*pair) if settings.model == "gcn" else GatLayer(*pair, settings.heads, number < len(widths))
            )
    return [(layer, layer) for layer in layers]


def _by_relation(stacks: list[Stack], target_types: list[int]) -> Stack:
    return [
        (nn.ModuleList(module for module, _ in layers), ByRelation([hop for _, hop in layers], target_types))
        for layers in zip(*stacks, strict=True)
    ]


class TorchNetwork:
    """A `GraphNetwork` that runs the module, at one step's values."""

    def __init__(self, module: GraphModule, values: Mapping[str, Floats], device: str, precision: str) -> None:
        self._module, self.depth, self._device, self._precision = module, len(module.convs), device, precision
        self._parameters = module.learning()
        for name, parameter in self._parameters.items():
            value = upload(values[name], device)
            if not parameter.is_set_to(value):  # Threads that score share the module, and bring the same values.
                parameter.data = value

    def layer(self, number: int, inputs: Any, block: Block | None) -> Floats:
        with torch.no_grad():
            return on_host(self._module.layer(number, inputs, block))

    def gradients(self, sample: Sample, loss_gradient: LossGradient) -> Iterator[tuple[str, Floats]]:
        leaves = self._parameters
        if isinstance(sample.inputs, NodeInputs) and sample.inputs.rows is not None:
            leaves = {TABLE: upload(sample.inputs.rows, self._device).requires_grad_()} | leaves
            sample = sample.with_rows(leaves[TABLE])
        with torch.enable_grad(), in_precision(self._device, self._precision):
            outputs = self._module(sample).float()
        of_outputs = upload(loss_gradient(on_host(outputs)), self._device)
        found = torch.autograd.grad(outputs, list(leaves.values()), of_outputs, materialize_grads=True)
        return zip(leaves, map(for_summing, found), strict=True)
