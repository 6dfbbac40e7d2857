"""The layers of a user's MODEL.py, which are written for a whole graph, on sampled blocks.

A block can be handed to a layer in several ways. Each layer is tried on a small graph, and gets the quickest way that
gives the outputs which it has on the whole of that graph. One for which there is none is refused: its outputs would
depend on which nodes are computed together, and so on the cluster.
"""

import inspect
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from threading import Lock
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from paceline.arrays import Array
from paceline.data.graph import matrix
from paceline.data.graph.sampling import ALL, Block, part_of, sampled_block
from paceline.data.graph.topology import NO_EDGES, Topology, read_only
from paceline.errors import InputError
from paceline.gpu import upload
from paceline.machine import keep_freed_memory
from paceline.models.graph.layers import normalised, weights_between
from paceline.models.pytorch.user_code import import_file, seed_all, user_code

if TYPE_CHECKING:
    from paceline.models.graph.model import GraphModel

# How a block is handed over, quickest first.
ADJACENCY = "adjacency"  # (sources, targets) and a sparse matrix, which some layers multiply by without copying a row
NORMALISED = "normalised"  # the sources and such a matrix, which holds what GCNConv would have normalised it to
BIPARTITE = "bipartite"  # (sources, targets) and edge_index
SQUARE = "square"  # the sources and edge_index, and only the targets' outputs are kept
DEGREES = "degrees"  # likewise, with edges and weights that give each node its degree in the whole graph
LOOPS = "loops"  # likewise, with a loop for each, since GCNConv weighs those that it adds otherwise once it has weights

_PART_EDGES = 32_768  # Smaller parts repeat more of the work on nodes that they share.
_STEP_BYTES = 1 << 30  # Autograd may hold this much for a step, and free it all at once.
_TRIAL_NODES, _TRIAL_EDGES = 24, 70
_TRIAL_TARGETS = (np.array([7, 0, 3]), np.arange(5, 24))


@dataclass(frozen=True)
class GraphShape:
    """What the function `model` is given."""

    inputs: int  # The width of the first layer's inputs,
    hidden: int  # that of --hidden,
    outputs: int  # and that which the last layer must give.
    layers: int  # one for each of --fanouts
    relations: int  # 1 without --typed


class _Edges(NamedTuple):
    sources: Array
    targets: Array
    weights: Array | None
    relations: Array | None


class OwnLayers:
    def __init__(self, model: "GraphModel") -> None:
        self._file, self._device, self._is_weighted = Path(model.code), model.device, model.features["weighted"]
        widths, self._is_typed = model.widths, bool(model.target_types)
        relations = max(1, len(model.features.get("relations", ())))
        self._shape = GraphShape(widths[0], model.settings.hidden[0], widths[-1], len(widths) - 1, relations)
        self._make = getattr(import_file(self._file, "paceline_layers"), "model", None)
        if not callable(self._make) or isinstance(self._make, nn.Module):
            raise InputError(f"{self._file} must define `def model(shape)`, which returns a list of layers.")
        seed_all(model.first_seed)
        keep_freed_memory(_STEP_BYTES)
        self.with_degrees = False
        self._ways: list[str] = []
        self._takes_relations = all("edge_type" in _arguments(layer) for layer in self._layers())

    def is_per_relation(self) -> bool:
        """Whether each relation gets layers of its own. Layers that take `edge_type` tell them apart themselves."""
        return self._is_typed and not self._takes_relations

    def stack(self) -> list[tuple[nn.Module, Any]]:
        """Return new layers, each with what calls it on a block."""
        layers, width = self._layers(), self._shape.inputs
        for number, layer in enumerate(layers):
            trial = _TrialGraph(width, self._is_weighted, self._shape.relations * self._takes_relations)
            name = f"Layer {number + 1} of {self._file.name}, {type(layer).__name__},"
            width = trial.width_of(layer, name)
            if number == len(self._ways):
                self._ways.append(trial.way_for(layer, name, on_cpu=self._device == "cpu"))
        if width != self._shape.outputs:
            raise InputError(
                f"The last layer of {self._file.name} gives {width} values for a node, and {self._shape.outputs} are "
                "needed. Make it as wide as shape.outputs."
            )
        self.with_degrees = bool({NORMALISED, DEGREES, LOOPS} & {*self._ways})
        return [(layer, partial(_in_turn, Lock(), layer, way)) for layer, way in zip(layers, self._ways, strict=True)]

    def _layers(self) -> list[nn.Module]:
        with user_code():
            made = self._make(self._shape)  # type: ignore[misc]
        layers = [*made] if isinstance(made, list | tuple | nn.ModuleList) else [made]
        if len(layers) != self._shape.layers or not all(isinstance(each, nn.Module) for each in layers):
            raise InputError(
                f"The function model of {self._file.name} must return a list of {self._shape.layers} layers, one for "
                f"each of --fanouts, but returned {', '.join(type(each).__name__ for each in layers) or 'none'}. Of a "
                "whole network, return its layers, as in [net.conv1, net.conv2]; a ReLU and dropout go between them."
            )
        return layers


def _arguments(layer: nn.Module) -> list[str]:
    return list(inspect.signature(layer.forward).parameters)


def _in_turn(lock: Lock, layer: nn.Module, way: str, inputs: Any, block: Block) -> Tensor:
    """Some layers keep a value in an attribute while they compute, so threads take turns."""
    device = next(layer.parameters(), torch.empty(0)).device if not isinstance(inputs, Tensor) else inputs.device
    if not isinstance(inputs, Tensor):
        inputs = upload(inputs.toarray() if matrix.is_sparse(inputs) else inputs, device)
    with lock, user_code():
        if way in (ADJACENCY, NORMALISED) or not inputs.is_cpu or len(block.places) < 2 * _PART_EDGES:
            return _on_block(layer, way, inputs, block)
        # Such a layer makes several arrays with a row for each edge. In parts, those stay in the cache.
        sources, parts = zip(*_parts(block), strict=True)
        rows: Iterable[Tensor] = (inputs.index_select(0, torch.from_numpy(each)) for each in sources)
        if inputs.requires_grad:  # Each selection would otherwise pass back a gradient as large as the inputs.
            rows = inputs.index_select(0, torch.from_numpy(np.concatenate(sources))).split([*map(len, sources)])
        return torch.cat([_on_block(layer, way, *each) for each in zip(rows, parts, strict=True)])


def _parts(block: Block) -> Iterator[tuple[Array, Block]]:
    firsts, targets = np.flatnonzero(np.diff(block.offsets[:-1] // _PART_EDGES, prepend=-1)), block.edge_targets()
    for start, stop in pairwise([*firsts, block.targets]):
        edges = np.arange(block.offsets[start], block.offsets[stop])
        yield part_of(block, np.arange(start, stop), edges, targets[edges])


def _adjacency(offsets: Array, places: Array, values: Array, sources: int) -> Tensor:
    starts, columns, entries = map(torch.from_numpy, (offsets, places, values))
    with warnings.catch_warnings(action="ignore"):  # PyTorch calls this layout a beta.
        return torch.sparse_csr_tensor(starts, columns, entries, (len(offsets) - 1, sources))


def _normalised_for(layer: Any, rows: Tensor, block: Block) -> Any:
    """It must equal DEGREES, which a GPU gets, also on a draw of the neighbours."""
    (shares, own), starts, numbers = normalised(block, by_draw=True), block.offsets[:-1], np.arange(block.targets + 1)
    entries = np.insert(block.places, starts, numbers[:-1]), np.insert(shares, starts, own)
    layer.normalize = False
    try:
        return layer(rows, _adjacency(block.offsets + numbers, *entries, len(rows)))
    finally:
        layer.normalize = True


def _on_block(layer: nn.Module, way: str, rows: Tensor, block: Block) -> Tensor:
    count = block.targets
    if way == ADJACENCY:
        ones = np.ones(len(block.places), np.float32)
        return torch.as_tensor(layer((rows, rows[:count]), _adjacency(block.offsets, block.places, ones, len(rows))))
    if way == NORMALISED:
        return torch.as_tensor(_normalised_for(layer, rows, block))
    edges = _Edges(block.places, block.edge_targets(), block.weights, block.relations)
    if way in (DEGREES, LOOPS):
        rows = torch.cat([rows[:count], rows, rows.new_zeros((1, rows.shape[1]))])
        edges = _with_degrees(block, least_loop=float(way == LOOPS))
    return _called(layer, (rows, rows[:count]) if way == BIPARTITE else rows, edges, rows.device)[:count]


def _with_degrees(block: Block, least_loop: float) -> _Edges:
    """The rows are the targets, then all the sources, and then a row of zeros, whose edges make up their degrees."""
    assert block.degrees is not None
    count, (others, loops) = block.targets, block.degrees.T
    weights, loops = weights_between(block), np.concatenate([loops[:count], loops]).clip(np.float32(least_loop))
    drawn, looped, copies = np.flatnonzero(weights), np.flatnonzero(loops), np.arange(len(others)) + count
    sources = np.concatenate([block.places[drawn] + count, looped, np.full(len(others), len(loops))])
    targets = np.concatenate([block.edge_targets()[drawn], looped, copies])
    return _Edges(sources, targets, np.concatenate([weights[drawn], loops[looped], others]), None)


def _called(layer: nn.Module, rows: Any, edges: _Edges, device: torch.device) -> Tensor:
    arguments, more = _arguments(layer), {}
    if edges.weights is not None:
        weights = upload(edges.weights, device)
        more = {"edge_weight": weights} if "edge_weight" in arguments else {"edge_attr": weights[:, None]}
    if "edge_type" in arguments:
        relations = np.zeros(len(edges.sources)) if edges.relations is None else edges.relations
        more["edge_type"] = upload(relations.astype(np.int64), device)
    outputs: Tensor = layer(rows, upload(np.stack([edges.sources, edges.targets]), device), **more)
    return outputs


class _TrialGraph:
    """A small directed graph with a hub, loops and nodes that hear nothing."""

    def __init__(self, width: int, is_weighted: bool, relations: int) -> None:
        random = np.random.default_rng(0)
        pairs = np.stack([random.integers(high, size=_TRIAL_EDGES) for high in (_TRIAL_NODES - 2, _TRIAL_NODES)], 1)
        pairs = np.concatenate([pairs, [(3, 3), (9, 9)], [(7, source) for source in range(0, _TRIAL_NODES, 2)]])
        targets, sources = np.unique(pairs, axis=0).T
        kinds = sources * relations // _TRIAL_NODES if relations else None
        weights = random.uniform(0.5, 2, len(sources)).astype(np.float32) if is_weighted else None
        self._edges = _Edges(sources, targets, weights, kinds)
        offsets = targets.searchsorted(np.arange(_TRIAL_NODES + 1))
        arrays = offsets, sources.astype(np.int32), weights, None if kinds is None else kinds.astype(np.int16)
        self._graph = Topology(*(None if each is None else read_only(each) for each in arrays))  # type: ignore[arg-type]
        self._graph.types = np.zeros(_TRIAL_NODES, np.int16)
        self._rows = torch.from_numpy(random.standard_normal((_TRIAL_NODES, width), np.float32))

    def width_of(self, layer: nn.Module, name: str) -> int:
        """This first call also gives a lazy layer its shapes."""
        if self._edges.weights is not None and not {"edge_weight", "edge_attr"} & {*_arguments(layer)}:
            raise InputError(
                f"{name} takes neither edge_weight nor edge_attr, and so would drop the edges' weights. Use one that "
                "does, such as GraphConv or GCNConv, or leave --edge-weight out."
            )
        with user_code(), torch.no_grad():
            outputs = self._whole(layer.eval())
        if not isinstance(outputs, Tensor) or outputs.ndim != 2 or len(outputs) != _TRIAL_NODES:
            raise InputError(f"{name} must take (x, edge_index), and return one tensor with a row for each node.")
        if any(each.dtype != torch.float32 for each in layer.parameters()):
            raise InputError(f"{name} has parameters that are not float32. Build it in float32.")
        return outputs.shape[1]

    def way_for(self, layer: nn.Module, name: str, on_cpu: bool) -> str:
        with torch.random.fork_rng([]):
            layer = deepcopy(layer)
            for parameter in layer.parameters():  # One that starts at zero could hide a term.
                parameter.data += 0.1 * torch.randn_like(parameter)
            with user_code(), torch.no_grad():
                expected = self._whole(layer.eval())
                self._check_steady(layer, expected, name)
            multiplies = on_cpu and self._edges.relations is None and getattr(layer, "fuse", False)
            ways = [ADJACENCY] * (multiplies and self._edges.weights is None)
            ways += [NORMALISED] * (multiplies and getattr(layer, "normalize", None) is True)
            for way in (*ways, BIPARTITE, SQUARE, DEGREES, LOOPS):
                with suppress(Exception):  # A layer refuses the ways that it does not know.
                    if all(self._agrees(layer, way, targets, expected) for targets in _TRIAL_TARGETS):
                        return way
        raise InputError(
            f"{name} gives other outputs on a node's neighbours than on the whole graph. A layer must take one hop, "
            "and no statistics across nodes: give a layer for each hop, and leave cached=True out. A module of your "
            "own around GCNConv must take edge_weight, and hand it on."
        )

    def _whole(self, layer: nn.Module) -> Tensor:
        return _called(layer, self._rows, self._edges, self._rows.device)

    def _check_steady(self, layer: nn.Module, expected: Tensor, name: str) -> None:
        if not torch.equal(self._whole(layer.train()), expected):
            raise InputError(
                f"{name} draws random numbers or takes a batch's statistics in training, which would differ on each "
                "cluster. Give --dropout in place of its own dropout, and use LayerNorm in place of BatchNorm."
            )
        layer.eval()
        if self._edges.weights is not None:
            flipped = self._edges._replace(weights=self._edges.weights[::-1].copy())
            if torch.equal(_called(layer, self._rows, flipped, self._rows.device), expected):
                raise InputError(f"{name} ignores the edges' weights. Give it edge_dim=1, or leave --edge-weight out.")

    def _agrees(self, layer: nn.Module, way: str, targets: Array, expected: Tensor) -> bool:
        sources, block = sampled_block(self._graph, targets, ALL, np.uint64(0), NO_EDGES, with_degrees=True)
        with torch.enable_grad():
            found = _on_block(layer, way, self._rows[sources].requires_grad_(), block)
            found.sum().backward()  # type: ignore[no-untyped-call]
        limit = 1e-4 * float(expected.abs().max())
        return found.shape == expected[targets].shape and bool(((found - expected[targets]).abs() <= limit).all())
