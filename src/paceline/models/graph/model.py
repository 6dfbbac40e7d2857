"""A graph model as its settings and stored features define it: for training and for scoring alike."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from paceline.arrays import Floats, Ids, on_host
from paceline.data.graph.store import Graph
from paceline.embedding.rules import rule_named
from paceline.embedding.table import TableSpec
from paceline.errors import InputError
from paceline.kernels.keyed import key_for
from paceline.models.graph import sage
from paceline.models.graph.decoder import LinkDecoder
from paceline.models.graph.features import FeatureTransform
from paceline.models.graph.inference import Inference
from paceline.models.graph.network import GraphNetwork
from paceline.models.graph.sample import TABLE, Sampler
from paceline.models.graph.settings import GraphSettings
from paceline.models.layers import mlp
from paceline.ps.layout import ModelSpec

if TYPE_CHECKING:
    from paceline.models.graph.module import GraphModule

_EMBEDDING_SPREAD = 0.3


class GraphModel:
    def __init__(self, settings: GraphSettings, features: dict[str, Any], device: str = "cpu") -> None:
        self.settings, self.features, self.device = settings, features, device
        self.code = settings.model  # The file of a user's layers. Whoever scores must name it again.
        self.classes, self.is_link = list[str](features["classes"]), settings.task == "link"
        encodes = bool(settings.embedding_dim) or "node_types" in features
        hidden = np.resize(settings.hidden, len(settings.fanouts) - (not self.is_link)).tolist()
        inputs = (settings.embedding_dim or settings.hidden[0]) if encodes else features["width"]
        self.widths: list[int] = [inputs, *hidden, *([] if self.is_link else [len(self.classes) or 1])]
        self.is_sage = settings.model == "sage" and not encodes and not features.get("weighted")
        self.sampler = Sampler(
            may_join=self.is_sage and settings.aggregator == "mean",
            with_degrees=features.get("with_degrees", False),
            encodes=encodes,
            embeds=settings.embed if settings.embedding_dim else None,
        )
        self.decoder = LinkDecoder(settings, features, self.widths[-1]) if self.is_link else None
        self.form = FeatureTransform(
            settings.normalize, settings.half_features, tuple(features["mean"]), tuple(features["spread"])
        )

    @cached_property
    def spec(self) -> ModelSpec:
        settings = self.settings
        layers = self._layer_shapes()
        table = TableSpec(settings.embedding_dim, _EMBEDDING_SPREAD, int(key_for(self.first_seed, TABLE)))
        return ModelSpec(
            layers | (self.decoder.shapes() if self.decoder else {}),
            {TABLE: table} if settings.embedding_dim else {},
            rule_named(settings.optimizer, settings.lr),
            settings.exact_bits if settings.exact else None,
            decays={name: settings.weight_decay * (settings.self_decay if "lin_r" in name else 1) for name in layers},
        )

    @cached_property
    def target_types(self) -> list[int]:
        """The type that each relation ends at. A type at which none ends gets one with no edges, after the others."""
        types = self.features.get("node_types", [])
        ends = [types.index(target) for _, _, target in self.features.get("relations", ())]
        return ends + [number for number in range(len(types)) if number not in ends]

    @cached_property
    def module(self) -> "GraphModule":
        from paceline.models.graph.module import build_module

        module = build_module(self)
        stored, found = self.features.get("shapes"), self.shapes_of(module)
        if stored is not None and stored != found:
            raise InputError(
                f"{self.code} builds other layers than those that the model was trained with. Give the file as it was."
            )
        return module

    @staticmethod
    def shapes_of(module: "GraphModule") -> list[list[Any]]:
        return [[name, list(each.shape)] for name, each in module.learning().items()]

    def initial_values(self) -> dict[str, Floats]:
        shapes = self._layer_shapes()
        if self.settings.has_own_layers:
            values = {name: on_host(each).copy() for name, each in self.module.learning().items()}
        else:  # Weights lie within 1 / sqrt(inputs).
            flat = {name: shape[-2:] for name, shape in shapes.items()}
            values = mlp.initial_values(self.settings.seed, flat, divisor=3 if self.settings.model == "sage" else 1)
        return values | (self.decoder.initial_values() if self.decoder else {})

    def is_native(self, training: bool) -> bool:
        """On a CPU, scores come from the kernel that `predict` uses."""
        return self.sampler.may_join and self.device == "cpu" and not (training and self.settings.kernel == "torch")

    def network(self, values: Mapping[str, Floats], *, training: bool) -> GraphNetwork:
        if self.is_native(training):
            return sage.MeanSage(values, len(self.widths) - 1, self.features["sparse"])
        from paceline.models.graph.module import TorchNetwork

        return TorchNetwork(self.module, values, self.device, self.settings.precision)

    def inference(self, values: Mapping[str, Floats], look_up: Callable[[Ids], Floats]) -> Inference:
        # Only a user's layers get sparse features as dense ones.
        width = self.features["width"] if self.settings.has_own_layers else min(1024, self.features["width"])
        return Inference(self.network(values, training=False), self.sampler, look_up, max(width, *self.widths[1:]))

    def arranged(self, graph: Graph) -> Graph:
        """An LSTM reads neighbours in the order of their ids. One of the first release keeps that of the file."""
        if self.features.get("neighbours_by_id"):
            graph.order_neighbours_by_id()
        return graph

    @property
    def first_seed(self) -> int:
        """That of the run which the model began with, so that --from changes nothing that no checkpoint holds."""
        return int(self.features.get("layers_seed", 0))

    def _layer_shapes(self) -> dict[str, tuple[int, ...]]:
        if self.is_sage:  # These are known without PyTorch.
            return sage.shapes(self.widths, self.settings.aggregator, self.settings.pool_width)
        return {name: tuple(shape) for name, shape in self.features["shapes"]}
