"""A graph model as its settings and stored features define it: for training and for scoring alike."""

from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from paceline.arrays import Array, Floats
from paceline.data.graph.store import Graph
from paceline.embedding.rules import rule_named
from paceline.errors import InputError
from paceline.metrics.objectives import MULTICLASS
from paceline.metrics.scores import Scores
from paceline.models.graph import sage
from paceline.models.graph.features import FeatureTransform
from paceline.models.graph.settings import GraphSettings
from paceline.ps.layout import ModelSpec

if TYPE_CHECKING:
    from paceline.models.graph.module import GraphSage


class GraphModel:
    def __init__(self, settings: GraphSettings, features: dict[str, Any], device: str = "cpu") -> None:
        self._settings, self._features, self.device = settings, features, device
        self._depth, self.classes = len(settings.fanouts), list[str](features["classes"])
        hidden = np.resize(settings.hidden, self._depth - 1).tolist()
        self._widths = [features["width"], *hidden, len(self.classes)]
        shapes = sage.shapes(self._widths, settings.aggregator, settings.pool_width)
        self.spec = ModelSpec(
            shapes,
            {},
            rule_named(settings.optimizer, settings.lr),
            settings.exact_bits if settings.exact else None,
            decays={name: settings.weight_decay * (settings.self_decay if "lin_r" in name else 1) for name in shapes},
        )
        self.form = FeatureTransform(
            settings.normalize, settings.half_features, tuple(features["mean"]), tuple(features["spread"])
        )

    def network(self, values: Mapping[str, Floats], *, training: bool) -> sage.Sage:
        """On a CPU, scores come from the kernel that `predict` uses."""
        settings = self._settings
        if settings.aggregator == "mean" and self.device == "cpu" and not (training and settings.kernel == "torch"):
            return sage.MeanSage(values, self._depth, self._features["sparse"])
        from paceline.models.graph.module import TorchSage

        ordered = {name: values[name] for name in self.spec.dense}
        return TorchSage(self.module, ordered, settings.aggregator, self.device, settings.precision)

    @cached_property
    def module(self) -> "GraphSage":
        from paceline.models.graph.module import empty_module

        settings = self._settings
        return empty_module(self._widths, settings.aggregator, settings.pool_width, self.device)

    def arranged(self, graph: Graph) -> Graph:
        """An LSTM reads neighbours in the order of their ids. One of the first release keeps that of the file."""
        if self._features.get("neighbours_by_id"):
            graph.order_neighbours_by_id()
        return graph

    def labels_of(self, graph: Graph) -> Array:
        """Return each node's class as the model numbers them, or -1. Another graph may lack some."""
        if graph.about["classes"] == self.classes:
            return graph.labels
        return np.array([*map(self.classes.index, graph.about["classes"]), -1], np.int32)[graph.labels]

    def scores(self, logits: Floats, labels: Array) -> Scores:
        """Of two classes, figures and curves are of the second, so the positive one is put there."""
        if len(self.classes) == 2 and self._features["positive"] == 0:
            logits, labels = np.ascontiguousarray(logits[:, ::-1]), 1 - labels
        return Scores(MULTICLASS, logits, labels.astype(np.float32))


def check_same_features(graph: Graph, stored: dict[str, Any], need_labels: bool) -> None:
    def shown(about: dict[str, Any]) -> str:
        names = f" ({', '.join(about['feature_names'])!s:.200})" if about["feature_names"] else ""
        return f"{about['width']:,} {'sparse' if about['sparse'] else 'dense'} features{names}"

    about = graph.about
    renamed = about["feature_names"] and stored["feature_names"] and about["feature_names"] != stored["feature_names"]
    if renamed or (about["width"], about["sparse"]) != (stored["width"], stored["sparse"]):
        raise InputError(
            f"{about['source']} has {shown(about)}, but the model was trained on {shown(stored)}. Give the same ones."
        )
    if need_labels and (unknown := [name for name in about["classes"] if name not in stored["classes"]]):
        raise InputError(
            f"{about['source']} has the label {unknown[0]!r}, but the model knows only "
            f"{', '.join(stored['classes'][:20])}. Leave such labels blank, or train from scratch."
        )
