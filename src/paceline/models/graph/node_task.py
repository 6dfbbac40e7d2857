"""Predicting each node's label: a class, a set of classes, or a number."""

import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from paceline.arrays import Array, Floats, Indices
from paceline.data.graph.store import SPLITS, Graph
from paceline.data.graph.topology import NO_EDGES
from paceline.errors import InputError
from paceline.metrics.objectives import MULTICLASS, MULTILABEL, Regression, Supervised
from paceline.metrics.scores import Scores
from paceline.models.graph.task import OutputsOf


def label_task(features: dict[str, Any]) -> str:
    """`features` may also be a graph's `about`. The first release knew only classes."""
    return str(features.get("labels", {}).get("task", "multiclass"))


def objective_of(features: dict[str, Any]) -> Supervised:
    task = label_task(features)
    return (
        Regression(*features["label_scale"])
        if task == "regression"
        else {"multilabel": MULTILABEL}.get(task, MULTICLASS)
    )


def predictions(features: dict[str, Any], outputs: Floats) -> dict[str, Array]:
    """Return the columns that `predict` writes."""
    task, classes = label_task(features), features["classes"]
    found = objective_of(features).predictions(outputs)
    if task == "regression":
        return {"prediction": found[:, 0]}
    if task == "multilabel":
        names = np.array(classes, object)
        return {"prediction": np.array(["|".join(names[each]) for each in found > 0.5], object)} | {
            f"probability_{name}": each for name, each in zip(classes, found.T, strict=True)
        }
    whole = all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", name) for name in classes)
    return {
        "prediction": np.array(classes, np.int64 if whole else str)[found.argmax(axis=1)],
        "probability": found[:, features["positive"]] if len(classes) == 2 else found.max(axis=1),
    }


class NodeTask:
    """A `GraphTask`."""

    def __init__(self, graph: Graph, features: dict[str, Any]) -> None:
        self._graph, self._features, self._task = graph, features, label_task(features)
        self._objective, self.results = objective_of(features), len(features["classes"]) or 1
        weights = features.get("class_weights")
        self._weights = None if weights is None else np.array(weights, np.float32)
        self._nodes = {split: graph.nodes_in(split) for split in SPLITS} | {"all": np.flatnonzero(graph.labels >= 0)}
        check_known_labels(graph, features)

    def count(self, split: str) -> int:
        return len(self._nodes[split])

    def anchors(self, split: str, rows: Indices) -> Indices:
        return self._nodes[split][rows]

    def labels(self, nodes: Indices) -> Floats:
        labels: Floats = self._values[self._graph.labels[nodes]].astype(np.float32)
        return labels

    def hidden(self, batch: Indices) -> Indices:
        return NO_EDGES

    def seeds(self, step: int, rows: Indices) -> tuple[Indices, Floats]:
        return (nodes := self.anchors("train", rows)), self.labels(nodes)

    def gradient(
        self, values: Mapping[str, Any], outputs: Floats, labels: Floats
    ) -> tuple[Floats, Floats, dict[str, Floats]]:
        weights = np.ones(len(labels), np.float32) if self._weights is None else self._weights[labels.astype(np.int64)]
        return outputs, self._objective.gradient(self._logits(outputs), labels, weights).reshape(outputs.shape), {}

    def training_scores(self, rows: Indices, results: Floats) -> Scores:
        labels = self.labels(self.anchors("train", rows))
        weights = None if self._weights is None else self._weights[labels.astype(np.int64)]
        return Scores(self._objective, self._logits(results), labels, 0, weights)

    def scores(self, values: Mapping[str, Any], outputs_of: OutputsOf, split: str, rows: Indices) -> Scores:
        logits, labels = self._logits(outputs_of(nodes := self.anchors(split, rows))), self.labels(nodes)
        # Of two classes, figures and curves are of the second, so the positive one is put there.
        if self._task == "multiclass" and self.results == 2 and self._features["positive"] == 0:
            logits, labels = np.ascontiguousarray(logits[:, ::-1]), 1 - labels
        return Scores(self._objective, logits, labels)

    def _logits(self, outputs: Floats) -> Floats:
        return outputs[:, 0] if self._task == "regression" else outputs

    @cached_property
    def _values(self) -> Array:
        """What each of the graph's labels is to the model. Another graph may lack some of its classes."""
        numbers = np.array([*map(self._features["classes"].index, self._graph.about["classes"])], np.int64)
        if self._task == "multiclass":
            return numbers
        values: Array = self._graph.array("label_values")
        if self._task == "regression":
            return values
        every = np.zeros((len(values), self.results), np.uint8)
        every[:, numbers] = values
        return every


def check_known_labels(graph: Graph, features: dict[str, Any]) -> None:
    about = graph.about
    if unknown := sorted({*about["classes"]} - {*features["classes"]}):
        raise InputError(
            f"{about['source']} has the label {unknown[0]!r}, but the model knows only "
            f"{', '.join(features['classes'][:20]) or 'numbers'}. Leave such labels blank, or train from scratch."
        )
    if (graph.labels >= 0).any() and label_task(about) != label_task(features):
        raise InputError(f"{about['source']} was saved with labels for another task. Give the graph's own files.")
